"""Faults that only a tool's developer can mend stop the run, and say what to change."""

import asyncio

import anyio.from_thread
import pytest

from orchestrator import Agent, ToolContext, delegate, tool
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "value", [b"\x89PNG\xff", {"image": b"\xff"}, object()], ids=lambda value: type(value).__name__
)
async def test_a_result_that_is_not_json_fails_the_run_and_the_call_is_not_repeated(value):
    calls = []

    @tool
    def chart() -> object:
        """Draw."""
        calls.append(1)
        return value

    async with offline([Call("chart"), "Done."]) as orch:
        session = await orch.start(Agent(EXAMPLE, tools=[chart]))
        result = await session.run("Draw.")
        assert (result.outcome, result.reason, len(orch.provider.requests)) == ("failed", "broken_tool", 1)
        assert "Tool chart" in result.message and f"a {type(value).__name__} object" in result.message
        assert ((await session.run()).text, calls) == ("Done.", [1])


async def test_a_sub_agents_broken_tool_reaches_the_developer():
    chart = tool(lambda: b"\xff", name="chart")
    async with offline([Call("delegate", tasks=[{"prompt": "Draw."}]), Call("chart")]) as orch:
        result = await (await orch.start(Agent(EXAMPLE, tools=[chart, delegate()]))).run("Lead.")
    assert result.reason == "broken_tool" and "Tool chart" in result.message


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "use",
    [
        *(lambda orch, session, name=name: getattr(session, name)() for name in ("cost", "spawn", "fork", "run")),
        *(lambda orch, session, name=name: getattr(session, name)() for name in ("cancel", "children", "compact")),
        lambda orch, session: session.fan_out(["Hi."]),
        lambda orch, session: orch.sessions(),
        lambda orch, session: session.messages(),
        lambda orch, session: session.stream("Hi.").__aenter__(),
    ],
)
async def test_a_second_event_loop_in_a_sync_tool_is_refused(use):
    @tool
    def ask(ctx: ToolContext) -> str:
        """Ask."""
        return str(asyncio.run(use(orch, ctx.session)))

    async with offline([Call("ask")]) as orch:
        result = await (await orch.start(Agent(EXAMPLE, tools=[ask]))).run("Ask.")
    assert result.reason == "broken_tool" and "anyio.from_thread.run" in result.message


async def test_a_sync_tool_can_use_its_session_as_the_message_says():
    @tool
    def ask(ctx: ToolContext) -> str:
        """Ask."""
        return anyio.from_thread.run(ctx.session.cost).status

    async with offline([Call("ask"), "Done."]) as orch:
        await (await orch.start(Agent(EXAMPLE, tools=[ask]))).run("Ask.")
    assert orch.provider.requests[1].tool_results[0].text == "known"


def test_a_sync_program_can_stream_through_a_portal(anyio_backend):
    with anyio.from_thread.start_blocking_portal(anyio_backend) as portal:
        enter = portal.wrap_async_context_manager
        with enter(offline("Hello.")) as orch, enter(portal.call(orch.start, Agent(EXAMPLE)).stream("Hi.")) as events:
            assert portal.call(events.result).text == "Hello."
