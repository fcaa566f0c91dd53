"""An approved call that a cancel stops before it begins is run when the session goes on."""

from types import SimpleNamespace

import pytest

from orchestrator import Agent, tool
from orchestrator.testing import Call, offline
from tests.cli.simulated import SONNET

pytestmark = pytest.mark.anyio


async def test_a_cancel_while_the_start_is_recorded_loses_no_approved_call(record):
    paid = []

    @tool(approval=True)
    async def pay(usd: int) -> str:
        """Pay."""
        paid.append(usd)
        return "Paid."

    async def cancel(ctx, call):
        await ctx.session.cancel()

    async with offline([Call("pay", usd=7), "Done."], record=record.location) as orch:
        session = await orch.start(agent := Agent(SONNET, tools=[pay]), max_usd=5)
        await orch.decide((await session.run("Pay.")).approvals[0], approve=True)
        session.agent = Agent(SONNET, tools=[pay], hooks=[SimpleNamespace(before_tool=cancel)])
        assert ((await session.run()).outcome, paid) == ("cancelled", [])
        assert (await (await orch.resume(session.id, agent)).run()).text == "Done."
        assert (paid, orch.provider.requests[-1].tool_results[0].text) == ([7], "Paid.")
