"""The endpoints about the caller: its agents, cost and approvals. A docstring is the OpenAPI description."""

from functools import partial

from starlette.responses import Response

from actors.errors import UsageError
from actors.money import to_usd
from orchestrator.record import ownership
from orchestrator.server.bodies import Count, Decision
from orchestrator.server.refusals import Refusal
from orchestrator.server.views import Agents, AgentView, Approvals, CostView, Spending
from orchestrator.server.visit import Visit, json_response


async def list_agents(visit: Visit) -> Response:
    """The agents on offer, each with the highest ceiling of one of its sessions."""
    offers = visit.policy.offers.items()
    return json_response(
        Agents([AgentView(name, each.description, to_usd(each.max_microusd)) for name, each in offers])
    )


async def get_cost(visit: Visit) -> Response:
    """What has been spent from your allowance in this period, and what is left."""
    allowance = await visit.allowance()
    return json_response(Spending(allowance.period, CostView.of(await allowance.cost()), await allowance.ceiling()))


async def list_approvals(visit: Visit, count: Count) -> Response:
    """The tool calls that wait for a decision in your sessions and jobs, oldest first."""
    waiting = await visit.read(partial(ownership.pending_approvals, caller=visit.caller.id, limit=count.limit))
    return json_response(Approvals(waiting))


async def decide_approval(visit: Visit, body: Decision) -> Response:
    """Approve or deny a call. A job then goes on by itself; a session goes on at its next run with no prompt."""
    await visit.read(partial(ownership.check_approval, caller=visit.caller.id, approval_id=visit.id))
    if not visit.caller.may_approve:
        raise Refusal(403, "forbidden", "You may not decide approvals. Ask someone who may.")
    try:
        return json_response(await visit.orchestrator.decide(visit.id, approve=body.approve, note=body.note))
    except UsageError:
        raise Refusal(409, "already_decided", "That call was decided otherwise, or withdrawn.") from None
