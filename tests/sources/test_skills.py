import re

import pytest

from orchestrator.sources.skills import Skills
from tests.sources.support import SAMPLES, SAVED_FORMS, call, load, origins, texts, write

pytestmark = pytest.mark.anyio

DESCRIPTION = "Write release notes. Use when a café's version ships."


def skill(description="Helps.", body="Do it."):
    return f"---\ndescription: {description}\n---\n{body}\n"


async def test_skills_are_listed_most_specific_first_without_their_bodies(repo):
    files = {".agents/skills/a": "Root a.", ".claude/skills/group/b": "Root b.", "app/.claude/skills/a": "App a."}
    write(repo, {f"{folder}/SKILL.md": skill(description) for folder, description in files.items()})
    section = await load(Skills(repo / "app"))
    assert (origins(section), texts(section)) == (["a", "b"], ["App a.", "Root b."])
    assert section.left_out == ("a: ../.agents/skills/a/SKILL.md is hidden by .claude/skills/a/SKILL.md",)


async def test_a_linked_skills_folder_is_listed_once(repo):
    write(repo, {".agents/skills/a/skill.md": skill(), ".claude/settings.json": "{}"})
    (repo / ".claude/skills").symlink_to("../.agents/skills")
    section = await load(Skills(repo))
    assert (origins(section), section.left_out) == (["a"], ())


@pytest.mark.parametrize("form", SAVED_FORMS)
async def test_a_saved_variant_is_listed_and_loaded_like_the_clean_file(repo, form):
    clean = (SAMPLES / "skill.md").read_text("utf-8")
    write(repo, {".agents/skills/x/SKILL.md": SAVED_FORMS[form](clean)})
    section = await load(Skills(repo))
    assert (origins(section), texts(section), section.left_out) == (["release-notes"], [DESCRIPTION], ())
    loaded = await call(Skills(repo), "load_skill", name="release-notes")
    assert loaded.text.endswith(clean.split("---")[2].strip())


@pytest.mark.parametrize(
    "front",
    [
        "description: >\n  Use when: it's\n  late",
        "description: |-\n  Use when: it's\n  late",
        "description: Use when: it's late",
        "description: Use when:\n  it's late\nmetadata:\n  description: other",
        "description:\n  Use when: it's late",
        'Description: "Use when: it\'s late"  ',
        "x: &text 'Use when: it''s late'\ndescription: *text",
        'argument-hint: [issue] [branch]\ndescription: "Use when: it\'s late"',
    ],
)
async def test_every_way_of_writing_a_description_gives_the_same_text(repo, front):
    write(repo, {".agents/skills/a/SKILL.md": f"---\n{front}\n---\nBody"})
    assert texts(await load(Skills(repo))) == ["Use when: it's late"]


async def test_aliases_are_not_expanded(repo):
    levels = "".join(f"l{n + 1}: &l{n + 1} [*l{n}, *l{n}, *l{n}]\n" for n in range(100))
    write(repo, {".agents/skills/a/SKILL.md": f"---\nl0: &l0 x\n{levels}description: Fine.\n---\n"})
    assert texts(await load(Skills(repo))) == ["Fine."]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Just text", "no front matter"),
        ("---\ndescription: x\n", "no --- line"),
        ("---\nname: bad\n---\n", "no description"),
        ("---\n- a\n---\n", "not `name: value`"),
        ("---\nname: x\ndescription: 'open\n---\n", "invalid YAML at line"),
        ("---\nname: [open\ndescription: x\n---\n", "invalid YAML at line"),
        (skill("[" * 40 + "]" * 40), "nested more than"),
        (skill("[" * 5000), "nest"),
        (skill("x" * 40_000), "characters of front matter"),
        (skill("\x07"), "control character"),
        (skill().encode("utf-16"), "save it as UTF-8"),
        (skill("x\ndisable-model-invocation: true"), "not for models"),
    ],
    ids=range(12),
)
async def test_a_broken_skill_is_named_and_the_rest_load(repo, content, cause):
    write(repo, {".agents/skills/bad/SKILL.md": content, ".agents/skills/good/SKILL.md": skill()})
    section = await load(Skills(repo))
    assert origins(section) == ["good"]
    [line] = section.left_out
    assert line.startswith("bad: ") and cause in line
    refusal = await call(Skills(repo), "load_skill", name="bad")
    assert refusal.is_error and refusal.text.endswith("The skills are: good.")


async def test_a_skill_linked_from_outside_the_repository_is_not_followed(repo):
    write(repo, {"../outside/SKILL.md": skill(), ".agents/skills/README.md": ""})
    (repo / ".agents/skills/a").symlink_to(repo.parent / "outside")
    section = await load(Skills(repo))
    assert (section.passages, section.left_out) == ((), ("a: .agents/skills/a leads outside the repository",))


async def test_descriptions_shrink_before_any_skill_goes(repo):
    write(repo, {f".agents/skills/s{n}/SKILL.md": skill("word " * 150) for n in range(8)})
    section = await load(Skills(repo, max_bytes=1200))
    assert len(section.passages) == 8
    assert section.left_out == ("descriptions cut to 128 bytes by the byte ceiling: 8",)
    assert (await load(Skills(repo, max_entries=7))).left_out == ("s7: no room under the entry ceiling",)


@pytest.mark.parametrize("tier", ["workspace", "untrusted"])
async def test_a_loaded_skill_is_pinned_and_its_files_are_reachable_above_the_working_folder(repo, tier):
    write(repo / ".agents/skills/a", {"SKILL.md": skill(), "references/api.md": "The API.", "server.key": "SECRET"})
    (repo / "app").mkdir()
    skills = Skills(repo / "app", tier)
    body = await call(skills, "load_skill", name="A")
    assert (body.pinned, body.tier) == (True, tier)
    assert "Do it." in body.text and body.text.endswith("include: references/api.md")
    file = await call(skills, "load_skill", name="a", file="./references/api.md")
    assert (file.text, file.pinned, file.tier) == ("The API.", False, tier)


@pytest.mark.parametrize("file", ["../../../private.md", "/private.md", ".env", "out.md", "gone.md", "a\0b", "."])
async def test_load_skill_reads_nothing_but_bundled_files(repo, file):
    write(repo, {"private.md": "SECRET", "../outside.md": "SECRET"})
    write(repo / ".agents/skills/a", {"SKILL.md": skill(), ".env": "SECRET"})
    (repo / ".agents/skills/a/out.md").symlink_to(repo.parent / "outside.md")
    result = await call(Skills(repo), "load_skill", name="a", file=file)
    assert result.is_error and "SECRET" not in result.text


async def test_a_long_file_is_read_whole_in_pages_that_fit(repo):
    content = "".join(f"é{n} " for n in range(600))
    write(repo / ".agents/skills/a", {"SKILL.md": skill(), "long.md": content})
    pages, offset = [], 0
    while offset is not None:
        page = await call(Skills(repo), "load_skill", name="a", file="long.md", offset=offset, max_result_bytes=1000)
        assert len(page.text.encode()) <= 1000
        pages.append(page.text.split("\n")[0])
        offset = int(more[1]) if (more := re.search(r"offset=(\d+)", page.text)) else None
    assert "".join(pages) == content
