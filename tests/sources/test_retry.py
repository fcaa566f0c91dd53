"""A source that fails is tried again, and the prefix changes only when it loads."""

import errno
import os
from dataclasses import dataclass, field

import pytest

from orchestrator import Agent, Passage, Section, Workspace
from orchestrator.testing import Call, offline
from tests.sources.support import write

pytestmark = pytest.mark.anyio
MODEL = "anthropic:claude-sonnet-4-5"


@dataclass
class Wiki:
    name: str = "wiki"
    max_bytes: int = 32_000
    max_entries: int = 5
    text: str = field(default="The shop opens at nine.", repr=False)
    tier: str = field(default="workspace", repr=False)
    is_down: bool = field(default=False, repr=False)
    prompts: list = field(default_factory=list, repr=False)

    async def load(self, query):
        self.prompts.append(query.prompt)
        if self.is_down:
            raise ConnectionError
        return Section(self.name, self.name.title(), (Passage("page", self.text, self.tier),))


async def test_a_failed_source_is_tried_at_each_run_until_it_loads_after_a_restart_too(tmp_path, caplog):
    wiki, steady = Wiki(is_down=True), Wiki("notes", text="As first read.")
    agent = Agent(MODEL, sources=[wiki, steady])
    async with offline("Fine.", home=tmp_path) as orch:
        session = await orch.start(agent)
        await session.run("One.")
        steady.text = "Edited."
        await session.run("Two.")
    first, second = (request.system for request in orch.provider.requests)
    wiki.is_down = False
    async with offline("Fine.", home=tmp_path) as orch:
        session = await orch.resume(session.id, agent)
        await session.run("Three.")
        await session.run("Four.")
        report = await session.context()
    third, fourth = (request.system for request in orch.provider.requests)

    assert first == second == "# Notes\n\n## page\nAs first read."
    assert third == fourth == f"# Wiki\n\n## page\nThe shop opens at nine.\n\n{first}"
    assert (wiki.prompts, steady.prompts) == (["One."] * 3, ["One."])
    assert not any(source.left_out for source in report.sources)
    assert caplog.text.count("event=source_failed source=wiki") == 2


@pytest.mark.parametrize("name", ["wiki", "skills", "instructions"])
async def test_a_late_source_gets_the_room_that_it_would_have_had(name):
    late = Wiki(name, text="late " * 9_000, is_down=True)
    agent = Agent(MODEL, sources=[late, Wiki("notes", text="note " * 9_000)])
    async with offline("Fine.", window_tokens=8_000) as orch:
        session = await orch.start(agent)
        await session.run("One.")
        late.is_down = False
        await session.run("Two.")
        await (await orch.start(agent)).run("One.")

    _, recovered, never_failed = (request.system for request in orch.provider.requests)
    assert len(recovered) <= 6_000
    assert recovered.count("late") == pytest.approx(never_failed.count("late"), rel=0.05)


async def test_late_untrusted_text_lowers_the_tier_and_stays_out_of_the_system_prompt():
    wiki = Wiki(tier="untrusted", is_down=True)
    async with offline("Fine.") as orch:
        session = await orch.start(Agent(MODEL, sources=[wiki]))
        before = await session.run("One.")
        wiki.is_down = False
        after = await session.run("Two.")

    assert (before.tier, after.tier) == ("operator", "untrusted")
    assert (orch.provider.requests[-1].system, wiki.text in orch.provider.requests[-1].first_prompt) == ("", True)


async def test_a_fan_out_loads_a_recovered_source_once_for_all_its_forks():
    wiki = Wiki(is_down=True)
    async with offline("Fine.") as orch:
        session = await orch.start(Agent(MODEL, sources=[wiki]))
        await session.run("One.")
        wiki.is_down = False
        await session.fan_out(["A.", "B.", "C."])

    assert [wiki.text in request.system for request in orch.provider.requests] == [False, True, True, True]
    assert len(wiki.prompts) == 2


async def test_the_forks_of_a_fan_out_do_not_each_try_a_source_that_is_still_down():
    wiki = Wiki(is_down=True)
    async with offline("Fine.") as orch:
        session = await orch.start(Agent(MODEL, sources=[wiki]))
        await session.run("One.")
        await session.fan_out(["A.", "B.", "C."])

    assert len(wiki.prompts) == 2


async def test_a_long_tool_loop_gets_the_source_after_compaction():
    wiki = Wiki(is_down=True)

    def look() -> str:
        wiki.is_down = False
        return "word " * 1_000

    def model(request):
        if not request.tools:
            return "A summary."
        return "Found." if wiki.text in request.system else Call("look")

    async with offline(model, window_tokens=8_000) as orch:
        result = await (await orch.start(Agent(MODEL, sources=[wiki], tools=[look], max_turns=20))).run("Go.")

    assert (result.text, len(wiki.prompts)) == ("Found.", 2)


async def test_a_shortage_of_descriptors_is_a_failure_and_not_an_empty_repository(repo, monkeypatch):
    skill = "---\ndescription: Ships it.\n---\n"
    write(repo, {"AGENTS.md": "Use tabs.", ".agents/skills/a/SKILL.md": skill, "a.py": "def total(): ..."})

    def short_of_descriptors(real):
        def call(path="."):
            if str(path).startswith(str(repo)):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            return real(path)

        return call

    async with offline("Fine.") as orch:
        session = await orch.start(Agent(MODEL, workspace=Workspace(repo)))
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", short_of_descriptors(os.listdir))
            patch.setattr(os, "scandir", short_of_descriptors(os.scandir))
            await session.run("One.")
        await session.run("Two.")

    blind, seeing = (request.system for request in orch.provider.requests)
    assert blind == ""
    assert [text in seeing for text in ("Use tabs.", "Ships it.", "def total")] == [True] * 3
