"""A tool that needs deps is never paid for without them."""

from typing import Any, Optional, TypeVar

import pytest

from orchestrator import Agent, ToolContext, UsageError, tool
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio

T = TypeVar("T")
Context = ToolContext[dict]
MaybeShop = dict | None


def agent_taking(annotation, **options):
    def peek(ctx) -> str:
        """Peek."""
        return repr(ctx.deps)

    peek.__annotations__["ctx"] = annotation
    return Agent(EXAMPLE, tools=[tool(peek, **options)])


def peeking(request):
    return request.tool_results[0].text if request.turn else Call("peek")


@pytest.mark.parametrize(
    "annotation",
    [ToolContext[dict], ToolContext["Shop"], "ToolContext[Shop]", "ToolContext[dict[str, int | None]]", "Context"],
    ids=str,
)
async def test_a_run_without_needed_deps_is_refused_before_anything_is_sent(annotation):
    async with offline(peeking) as orch:
        session = await orch.start(agent_taking(annotation), max_usd=1)
        for start in (session.run("Peek."), session.fan_out(["Peek."])):
            with pytest.raises(UsageError, match=r"Tool peek takes ToolContext\[.*--deps"):
                await start
        assert (orch.provider.requests, await session.messages(), await session.children()) == ([], [], [])
        assert (await session.run("Peek.", deps={})).text == (await session.run()).text == "{}"


@pytest.mark.parametrize(
    "annotation",
    [
        *(ToolContext[each] for each in (None, Any, object, T, dict | None, Optional[dict])),  # noqa: UP045
        *(f"ToolContext[{each}]" for each in ("None", "Any", "T", "Shop | None", "Optional[Shop]", "MaybeShop")),
        ToolContext,
        "ToolContext",
    ],
    ids=str,
)
async def test_a_tool_that_admits_none_needs_no_deps(annotation):
    async with offline(peeking) as orch:
        assert (await (await orch.start(agent_taking(annotation))).run("Peek.")).text == "None"


async def test_an_approved_call_waits_for_a_run_that_has_its_deps():
    async with offline(peeking) as orch:
        session = await orch.start(agent_taking(ToolContext[dict], approval=True))
        await orch.decide((await session.run("Peek.", deps={})).approvals[0], approve=True)
        with pytest.raises(UsageError, match="no deps"):
            await session.run()
        assert (await session.run(deps={"a": 1})).text == "{'a': 1}"
