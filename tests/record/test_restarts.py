"""What a key finds after a deploy has changed the program."""

from decimal import Decimal
from functools import partial

import pytest

from orchestrator import Agent, tool
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio

OLD = Agent("anthropic:claude-sonnet-4-5", instructions="Old.")
NEW = Agent("openai:gpt-5", instructions="New.")


@pytest.fixture
def opened(record, tmp_path):
    return partial(offline, record=record.location, home=tmp_path)


async def test_a_changed_agent_applies_from_the_next_request_and_the_ceiling_only_tightens(opened):
    async with opened("Old answer.") as orch:
        first = await (await orch.start(OLD, max_usd=2, key="night")).run("Work.", once=True)
    async with opened("New answer.") as orch:
        for asked, recorded in ((9, 2), (None, 2), (1, 1)):
            session = await orch.start(NEW, max_usd=asked, key="night")
            assert (session.id, session.created, session.max_usd) == (first.session_id, False, Decimal(recorded))
            assert (session.notice is None) == (asked == recorded)
        assert (await session.run("Work.", once=True)).text == "Old answer."

        result = await (await orch.resume(session.id)).run("More.")
        (request,) = orch.provider.requests
        assert (request.model, request.system, request.first_prompt) == ("gpt-5", "New.", "Work.")
        assert result.cost_usd == first.cost_usd + orch.provider.invoice_usd


async def test_an_approved_call_of_a_tool_that_is_gone_gives_the_model_an_error(opened):
    @tool(approval=True)
    def refund() -> str:
        """Refund the order."""
        return "Refunded."

    async with opened(Call("refund")) as orch:
        waiting = await (await orch.start(Agent(OLD.model, tools=[refund]), key="night")).run("Work.")
    async with opened("Sorry.") as orch:
        await orch.decide(waiting.approvals[0], approve=True)
        assert (await (await orch.start(OLD, key="night")).run()).text == "Sorry."
        (result,) = orch.provider.requests[0].tool_results
        assert result.is_error and "no tool named refund" in result.text
