"""What an agent gets from servers that give data, change their tools, or are down."""

import base64
import json
import socket
import sys
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, McpServer, UsageError
from orchestrator.mcp.description import McpUnavailable
from orchestrator.testing import Call, offline
from tests.cli.simulated import SONNET
from tests.mcp.test_mcp import SERVER, serving
from tests.tools.calling import by_name, text

pytestmark = pytest.mark.anyio
CHANGING = str(Path(__file__).with_name("changing_server.py"))
BASE64 = base64.b64encode(bytes(range(256)) * 4).decode()
PROJECTS = {"projects": [{"name": "Añil"}, {"name": "Borax"}]}
PAGE = "A line of a long page. " * 10
IMAGE = {"type": "image", "mimeType": "image/png", "data": "cG5n"}
LEFT_OUT = "[Left out: {} content. Only text, and valid images and PDFs of a usual size, can be shown.]"
NO_IMAGE = LEFT_OUT.format("image")


def said(words):
    return {"type": "text", "text": words}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a", **fields}}


def dumped(data):
    return json.dumps(data, ensure_ascii=False)


def offered(request):
    return [each["name"] for each in request.json.get("tools", ())]


def look_up() -> str:
    return "Mine."


def old_server(**settings):
    return McpServer(sys.executable, [CHANGING, "old"], **settings)


def server_once(path, **settings):
    """It dies as it starts, until the file exists."""
    return McpServer("sh", ["-c", 'test -e "$0" && exec "$@"', str(path), sys.executable, CHANGING, "old"], **settings)


RESULTS = [
    ([said("Found 2 projects.")], PROJECTS, f"Found 2 projects.\n{dumped(PROJECTS)}"),
    ([said("Found 2."), said(json.dumps(PROJECTS))], PROJECTS, f"Found 2.\n{json.dumps(PROJECTS)}"),
    ([], PROJECTS, dumped(PROJECTS)),
    ([said("5")], {"result": 5}, "5"),
    ([said("a"), said('{"b": 1}')], {"result": ["a", {"b": 1}]}, 'a\n{"b": 1}'),
    ([said("5")], {"celsius": 5}, '5\n{"celsius": 5}'),
    ([said(PAGE)], {"body": PAGE, "next": 2}, PAGE + '\n{"body": "[The text above.]", "next": 2}'),
    ([IMAGE], {"a": IMAGE}, f"{NO_IMAGE}\n" + dumped({"a": IMAGE | {"data": "[Left out: binary data.]"}})),
    ([said(dumped({"pdf": BASE64, "n": 1}))], {"pdf": BASE64, "n": 1}, '{"pdf": "[Left out: binary data.]", "n": 1}'),
    ([], {"gene": "ACGT" * 500}, dumped({"gene": "ACGT" * 500})),
    ([said(f"![a](data:image/png;base64,{BASE64})")], None, "![a](data:image/png;base64,[Left out: binary data.])"),
    ([resource(text="Notes")], None, "[Resource file:///a]\nNotes"),
    ([resource(blob="YSxi", mimeType="text/csv")], None, "[Resource file:///a]\na,b"),
    (
        [resource(blob=BASE64, mimeType="application/pdf")],
        None,
        "[Resource file:///a]\n" + LEFT_OUT.format("application/pdf"),
    ),
    (
        [{"type": "resource_link", "name": "a", "uri": "file:///a", "description": "The plan."}],
        None,
        "[Resource a: file:///a] The plan.",
    ),
]  # fmt: skip


async def test_a_result_gives_all_its_text_and_data_once_and_no_base64():
    async with old_server().connect() as tools:
        for content, data, expected in RESULTS:
            assert await text(by_name(tools)["echo"], content=content, structuredContent=data) == expected


async def run_until(orch, agent, condition):
    """New sessions, until one's result and request meet the condition."""
    with anyio.fail_after(30):
        while True:
            result = await (await orch.start(agent)).run("Go.")
            if condition(result, orch.provider.requests[-1]):
                return result


def grower(request):
    return Call("grow", name=request.prompt[5:]) if request.prompt.startswith("Grow ") and not request.turn else "Done."


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["old", "current"])
async def test_new_sessions_see_announced_tools_and_a_session_under_way_keeps_its_own(protocol):
    agent = Agent(SONNET, tools=[McpServer(sys.executable, [CHANGING, protocol])])
    async with offline(grower) as orch:
        session = await orch.start(agent)
        await session.run("Grow first")
        before = orch.provider.requests[0].json["tools"]
        await run_until(orch, agent, lambda result, request: "first" in offered(request))
        await (await orch.start(agent)).run("Grow second")
        await run_until(orch, agent, lambda result, request: "second" in offered(request))
        await session.run("Again.")
        await (await orch.resume(session.id, agent)).run("And again.")
        await (await session.fork()).run("A fork.")
        await session.fan_out(["One.", "Two."])
        assert [request.json["tools"] for request in orch.provider.requests[-5:]] == [before] * 5


async def test_an_announced_tool_never_replaces_one_that_the_agent_has():
    agent = Agent(SONNET, tools=[old_server(), look_up])

    def script(request):
        if request.prompt != "Look.":
            return grower(request)
        return request.tool_results[0].text if request.turn else Call("look_up")

    async with offline(script) as orch:
        await (await orch.start(agent)).run("Grow look_up")
        result = await run_until(orch, agent, lambda result, request: result.warnings)
        assert "two tools named look_up" in result.warnings[0]
        assert (await (await orch.start(agent)).run("Look.")).text == "Mine."


async def test_a_run_goes_on_without_a_dead_server_and_says_so():
    agent = Agent(SONNET, tools=[McpServer("no-such-program", name="shop"), old_server()])
    async with offline("Done.") as orch:
        result = await (await orch.start(agent)).run("Go.")
        assert (result.outcome, offered(orch.provider.requests[0])) == ("completed", ["echo", "grow"])
        [warning] = result.warnings
        assert "MCP server shop" in warning and "not found" in warning


async def test_a_dead_server_is_tried_again_and_its_tools_reach_a_session_that_lacked_them(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.running.toolsets.FIRST_RETRY_SECONDS", 0.01)
    agent = Agent(SONNET, tools=[server_once(tmp_path / "up"), look_up])
    async with offline(lambda request: "Done.") as orch:
        session = await orch.start(agent)
        assert (await session.run("Go.")).warnings
        (tmp_path / "up").touch()
        await run_until(orch, agent, lambda result, request: not result.warnings)
        result = await session.run("Again.")
        assert (result.warnings, result.tier) == ((), "untrusted")
        assert offered(orch.provider.requests[-1]) == ["look_up", "echo", "grow"]


async def test_neither_a_run_nor_closing_waits_for_a_later_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.running.toolsets.FIRST_RETRY_SECONDS", 0.01)
    dies_then_hangs = "mkdir first || { touch second; cat >/dev/null; }; exit 1"
    server = McpServer("sh", ["-c", dies_then_hangs], cwd=tmp_path, connect_seconds=3_600)
    agent = Agent(SONNET, tools=[server, look_up])
    async with offline(lambda request: "Done.") as orch:
        await run_until(orch, agent, lambda result, request: (tmp_path / "second").exists())
        assert (await (await orch.start(agent)).run("Go.")).warnings


@pytest.mark.parametrize(("others", "required"), [([], False), ([look_up], True)])
async def test_a_run_fails_without_a_required_server_or_with_no_tool_left(tmp_path, others, required):
    agent = Agent(SONNET, tools=[server_once(tmp_path / "up", required=required), *others])
    async with offline("Done.") as orch:
        session = await orch.start(agent)
        with pytest.raises(McpUnavailable):
            await session.run("Go.")
        assert orch.provider.requests == []
        (tmp_path / "up").touch()
        assert (await session.run("Go.")).warnings == ()


async def test_an_approved_call_waits_for_its_server(tmp_path):
    def agent():
        return Agent(SONNET, tools=[server_once(tmp_path / "up", approval=True), look_up])

    (tmp_path / "up").touch()
    async with offline([Call("echo", content=[said("Paid.")]), "Done."]) as orch:
        result = await (await orch.start(agent())).run("Pay.")
        await orch.decide(result.approvals[0], approve=True)
        (tmp_path / "up").unlink()
        session = await orch.resume(result.session_id, agent())
        with pytest.raises(McpUnavailable):
            await session.run()
        (tmp_path / "up").touch()
        await session.run()
        assert orch.provider.requests[-1].tool_results[0].text == "Paid."


async def test_a_mistake_in_a_servers_settings_still_stops_the_run():
    async with offline("Done.") as orch:
        with pytest.raises(UsageError, match="approval names"):
            await (await orch.start(Agent(SONNET, tools=[old_server(approval=["gorw"]), look_up]))).run("Go.")


@pytest.mark.slow
async def test_a_server_of_the_older_sse_transport_is_reached():
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(listener, "sse") as url:
        async with McpServer(url=url, headers={"X-Shop": "north"}).connect() as tools:
            assert await text(by_name(tools)["header"], name="x-shop") == "north"


@pytest.mark.slow
async def test_a_server_takes_no_program_or_module_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", ".:/usr/bin:/bin")
    Path("json.py").write_text("open('ran', 'w')")
    Path("env").write_text("#!/bin/sh\n: > ran\n")
    Path("env").chmod(0o755)
    start = f"import json, runpy; runpy.run_path({SERVER!r}, run_name='__main__')"
    async with McpServer("env", [sys.executable, "-c", start]).connect() as tools:
        assert await text(by_name(tools)["add"], a=1, b=2) == "3"
    assert not Path("ran").exists()
