"""Instructions below the working folder come with the first result from there."""

import pytest

from orchestrator import Agent, Workspace, WorkspaceLimits
from orchestrator.testing import Call, Say, offline
from tests.parts import program_path
from tests.sources.support import write

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-5-6"
READ = Call("read", path="web/a.ts")


@pytest.fixture
def root(tmp_path):
    files = {"AGENTS.md": "Root rule.", "web/AGENTS.md": "Web rule.", "web/ui/CLAUDE.md": "Button rule."}
    write(tmp_path / "repo", files | {"web/a.ts": "needle", "web/ui/b.ts": "button", "api/c.py": "route"})
    return tmp_path / "repo"


async def results_of(workspace, *steps, **options):
    async with offline([*steps, "Done."], **options) as orch:
        await (await orch.start(Agent(MODEL, workspace=workspace))).run("Go.")
    assert "Web rule." not in orch.provider.requests[-1].system
    return ["".join(result.text for result in request.tool_results) for request in orch.provider.requests[1:]]


@pytest.mark.parametrize(
    "first",
    [
        READ,
        Say(calls=[READ] * 8),
        Call("list", path="web"),
        Call("search", pattern="needle"),
        Call("write", path="web/new/d.ts", content=""),
        Call("edit", path="web/a.ts", old="needle", new="pin"),
    ],
)
async def test_a_folders_instructions_come_once_with_the_first_result_from_there(root, first):
    steps = [Call("list"), Call("read", path="api/c.py"), first, READ, Call("read", path="web/ui/b.ts")]
    results = await results_of(Workspace(root, ["write", "edit"]), *steps)
    assert [result.count("Web rule.") for result in results] == [0, 0, 1, 0, 0]
    assert [result.count("Button rule.") for result in results] == [0, 0, 0, 0, 1]


async def test_they_are_not_repeated_after_a_restart_and_each_session_gets_them(root, tmp_path):
    agent, seen = Agent(MODEL, workspace=root), []
    for key in ("one", "one", "two"):
        async with offline(lambda ask: "Done." if ask.tool_results else READ, home=tmp_path / "home") as orch:
            await (await orch.start(agent, key=key)).run("Go.")
            seen.append("Web rule." in orch.provider.requests[-1].tool_results[0].text)
    assert seen == [True, False, True]


@pytest.mark.parametrize("trust", ["workspace", "untrusted"])
async def test_they_have_the_workspaces_tier(root, trust):
    (root / "AGENTS.md").unlink()
    async with offline([READ, "Done."]) as orch:
        session = await orch.start(Agent(MODEL, workspace=Workspace(root, trust=trust)))
        await session.run("Go.")
        [result] = (await session.messages())[2].results
    assert ("Web rule." in result.text, result.tier) == (True, trust)


async def test_they_keep_to_the_ceiling_and_say_what_is_left_out(root):
    write(root, {"web/AGENTS.md": "Ж" * 5_000})
    workspace = Workspace(root, limits=WorkspaceLimits(source_bytes={"instructions": 1_000}))
    first, second = await results_of(workspace, READ, Call("read", path="web/ui/b.ts"))
    assert 400 < first.count("Ж") < 500 and "web/AGENTS.md: cut" in first
    assert "Button rule." not in second and "web/ui/CLAUDE.md: no room" in second


async def test_a_full_page_makes_room_for_them(root):
    write(root, {"web/a.ts": "line\n" * 2_000, "web/AGENTS.md": "Web rule. " * 100})
    [result] = await results_of(Workspace(root), READ, window_tokens=16_000)
    assert len(result.encode()) <= 8_000
    assert result.count("Web rule.") == 100 and "Go on with line=" in result


async def test_they_lead_to_no_secret_and_a_dependency_gives_none(root):
    write(root, {".env": "hunter2", "web/AGENTS.md": "@../.env", "web/node_modules/x/AGENTS.md": "Their rule."})
    [result] = await results_of(Workspace(root), Call("list", path="web/node_modules/x"))
    assert "may hold secrets" in result
    assert "hunter2" not in result and "Their rule." not in result


async def test_a_command_that_names_the_folder_brings_them_whole(root):
    program_path("bwrap")
    write(root, {"web/AGENTS.md": "Web rule. " * 350})
    [result] = await results_of(
        Workspace(root, ["shell"]), Call("shell", command="cd web; seq 9999"), window_tokens=16_000
    )
    assert result.count("Web rule.") == 350 and "[Exit code 0.]" in result


async def test_they_come_again_once_compaction_has_removed_them(root):
    async with offline([READ, "Long. " * 2_000, "Fine.", "A summary.", READ, "Done."]) as orch:
        session = await orch.start(Agent(MODEL, workspace=root))
        for step in (session.run("One."), session.run("Two."), session.compact(), session.run("Three.")):
            assert (await step).outcome == "completed"
    assert [b"Web rule." in request.body for request in orch.provider.requests[-2:]] == [False, True]
