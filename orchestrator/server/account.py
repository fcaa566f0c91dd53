"""The endpoints about the caller: its agents, cost and approvals. A docstring is the OpenAPI description."""

from functools import partial

from starlette.responses import Response

from actors.errors import UsageError
from orchestrator.record import ownership
from orchestrator.server.bodies import Count, Decision
from orchestrator.server.refusals import Refusal
from orchestrator.server.request_context import RequestContext, ceiling, json_response
from orchestrator.server.views import Agents, AgentView, Approvals, CostView, Spending


async def list_agents(context: RequestContext) -> Response:
    """The agents on offer, each with the highest ceiling of one of its sessions."""
    offers = context.policy.offers.items()
    return json_response(Agents([AgentView(name, each.description, ceiling(each, None)) for name, each in offers]))


async def get_cost(context: RequestContext) -> Response:
    """What has been spent from your allowance in this period, and what is left."""
    allowance = await context.allowance()
    return json_response(Spending(allowance.period, CostView.of(await allowance.cost()), await allowance.ceiling()))


async def list_approvals(context: RequestContext, count: Count) -> Response:
    """The tool calls that wait for a decision in your sessions and jobs, oldest first."""
    waiting = await context.read(partial(ownership.pending_approvals, caller=context.caller.id, limit=count.limit))
    return json_response(Approvals(waiting))


async def decide_approval(context: RequestContext, body: Decision) -> Response:
    """Approve or deny a call. A job then goes on by itself; a session goes on at its next run with no prompt."""
    await context.read(partial(ownership.check_approval, caller=context.caller.id, approval_id=context.id))
    if not context.caller.may_approve:
        raise Refusal(403, "forbidden", "You may not decide approvals. Ask someone who may.")
    try:
        return json_response(await context.orchestrator.decide(context.id, approve=body.approve, note=body.note))
    except UsageError:
        raise Refusal(409, "already_decided", "That call was decided otherwise, or withdrawn.") from None
