"""The endpoints about the caller: its agents, cost and approvals. A docstring is the OpenAPI description."""

from functools import partial
from itertools import islice

from starlette.responses import Response

from actors.errors import UsageError
from orchestrator.admin import deciding
from orchestrator.approvals import Approval
from orchestrator.errors import NotYours
from orchestrator.record import ownership, waits
from orchestrator.record.sql import Sql
from orchestrator.server.bodies import Count, Decision
from orchestrator.server.refusals import Refusal
from orchestrator.server.request_context import RequestContext, ceiling, json_response
from orchestrator.server.views import Agents, AgentView, Approvals, CostView, Spending
from orchestrator.waits import Wait, WaitKind, kind_of


async def list_agents(context: RequestContext) -> Response:
    """The agents on offer, each with the highest ceiling of one of its sessions."""
    offers = context.policy.offers.items()
    views = [AgentView(name, each.description, ceiling(each.max_microusd, None)) for name, each in offers]
    return json_response(Agents(views))


async def get_cost(context: RequestContext) -> Response:
    """What has been spent from your allowance in this period, and what is left."""
    allowance = await context.allowance()
    return json_response(Spending(allowance.period, CostView.of(await allowance.cost()), await allowance.ceiling()))


async def list_approvals(context: RequestContext, count: Count) -> Response:
    """The tool calls that wait for a decision in your sessions and jobs, oldest first."""
    found = await waits_of(context, "approval", count.limit, is_due=False)
    return json_response(Approvals(deciding.undecided(found)))


async def waits_of(context: RequestContext, kind: WaitKind | None, limit: int, *, is_due: bool | None) -> list[Wait]:
    """The caller's oldest waits: those that are due, those that aren't, or both if `is_due` is None."""
    trust, now_ms = context.engine.adapters.trust, context.engine.clock.now_ms()

    def read(sql: Sql) -> list[Wait]:
        stored = waits.of_caller(sql, trust, context.caller.id, kind, now_ms if is_due else None)
        found = (status.at(now_ms).wait for status in stored)
        return list(islice((wait for wait in found if is_due in (None, wait.state != "waiting")), limit))

    return await context.read(read)


def _check_approval(sql: Sql, caller: str, approval_id: str) -> None:
    session_id = approval_id.isprintable() and waits.session_of(sql, approval_id)
    if not session_id or kind_of(approval_id) != "approval":
        raise NotYours("approval")
    ownership.find(sql, caller, session_id, "approval")


async def decide_approval(context: RequestContext, body: Decision) -> Response:
    """Approve or deny a call. A job then goes on by itself; a session goes on at its next run with no prompt."""
    await context.read(partial(_check_approval, caller=context.caller.id, approval_id=context.id))
    return json_response(await decide(context, context.id, body))


async def decide(context: RequestContext, approval_id: str, body: Decision) -> Approval:
    """Decide an approval that is already known to be the caller's."""
    if not context.caller.may_approve:
        raise Refusal(403, "forbidden", "You may not decide approvals. Ask someone who may.")
    try:
        return await context.orchestrator.decide(approval_id, approve=body.approve, note=body.note)
    except deciding.TooLate:
        raise Refusal(409, "too_late", "The time to decide ran out, so that call is not run.") from None
    except UsageError:
        raise Refusal(409, "already_decided", "That call was decided otherwise, or withdrawn.") from None
