"""Mistakes in setting sources up, or in their files, are named."""

import pytest

from orchestrator import Agent, Instructions, Memory, Outlines, Passage, Section, Skills, UsageError
from orchestrator.testing import offline
from tests.sources.support import load, origins, write

pytestmark = pytest.mark.anyio
MODEL = "anthropic:claude-sonnet-4-5"


def source(section=None, **changes):
    async def load(self, query):
        return section

    return type("Wiki", (), {"name": "wiki", "max_bytes": 1_000, "max_entries": 5, "load": load, **changes})()


async def report(*sources, **options):
    async with offline([], **options) as orch:
        return {each.name: each for each in (await orch.context(Agent(MODEL, sources=sources))).sources}


@pytest.mark.parametrize("kind", [Instructions, Skills, Outlines])
def test_sources_of_a_folder_take_the_same_arguments(kind, repo, monkeypatch):
    monkeypatch.setenv("HOME", str(repo))
    made = kind("~", "untrusted")
    assert (made.folder, made.trust) == (repo.resolve(), "untrusted")
    with pytest.raises(UsageError, match="missing is not a folder"):
        kind(repo / "missing")


async def test_instructions_come_from_the_orchestrators_own_home(repo, home):
    write(home, {"AGENTS.md": "Never push."})
    assert (await report(Instructions(repo), home=home))["instructions"].origins == ("operator's AGENTS.md",)


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([Memory], r"Give an instance: Memory\("),
        ([source(name=None)], "needs a name"),
        ([source(max_bytes=None)], "max_bytes of the wiki source"),
        ([source(load=lambda self, query: None)], "must be async"),
        ([Memory(scope="a"), Memory(scope="b")], "Keep one memory source"),
    ],
)
async def test_a_source_that_could_never_load_is_refused(sources, cause):
    with pytest.raises(UsageError, match=cause):
        await report(*sources)


@pytest.mark.parametrize(
    "section", ["text", Section("wiki", "", (), "one line"), Section("wiki", "", (Passage("a", 5, "workspace"),))]
)
async def test_a_load_that_returns_another_shape_is_told_the_right_one(section):
    [line] = (await report(source(section)))["wiki"].left_out
    assert "load must return Section(" in line


async def test_memory_refuses_what_is_not_text(tmp_path):
    memory = Memory(tmp_path / "notes.db")
    note = await memory.save("Use tabs.")
    for call, given in ((memory.delete, note), (memory.delete, [note.id]), (memory.save, None), (memory.search, None)):
        with pytest.raises(UsageError, match="must be a string"):
            await call(given)
    assert await memory.notes() == [note]


async def test_a_skill_with_no_folder_of_its_own_is_named(repo):
    write(repo, {".claude/skills/ship.md": "---\ndescription: Ships.\n---\n", ".claude/skills/README.md": "About."})
    assert (await load(Skills(repo))).left_out == (
        "ship: .claude/skills/ship.md is not in a folder; move it to ship/SKILL.md",
    )


async def test_claude_md_loads_from_its_dot_folder_unless_that_leads_outside(repo, home, tmp_path):
    write(repo, {"CLAUDE.md": "One.", ".claude/CLAUDE.md": "Two.", "app/a.txt": ""})
    write(tmp_path / "outside", {"CLAUDE.md": "Three."})
    (repo / "app/.claude").symlink_to(tmp_path / "outside")
    section = await load(Instructions(repo / "app", home=home))
    assert origins(section) == ["../CLAUDE.md", "../.claude/CLAUDE.md"]
    assert section.left_out == (".claude/CLAUDE.md: leads outside the repository",)


async def test_a_run_warns_once_of_instructions_that_the_model_does_not_get(repo, caplog):
    write(repo, {"AGENTS.md": "Old.", "AGENTS.override.md": "New."})
    (repo / "CLAUDE.md").write_text("Use tabs.", encoding="utf-16")
    agent = Agent(MODEL, workspace=repo)
    async with offline("Fine.") as orch:
        for _ in range(2):
            await (await orch.start(agent)).run("Go.")
    [warning] = [line for line in caplog.messages if "instructions_left_out" in line]
    assert "CLAUDE.md: is not UTF-8 text" in warning
    assert "count=1" in warning
