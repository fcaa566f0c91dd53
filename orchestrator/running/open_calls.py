"""Calls that an earlier run left with no result: which session may still run them, and answering those that won't be.

Sessions that share a history share its waiting calls. Only the one that has a call's approval may run it.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from actors.context.transcript import Deferred, Postponed
from actors.messages import ToolCall, ToolResult
from actors.ports import Trust
from orchestrator.approvals import Approval
from orchestrator.record import approvals, sessions
from orchestrator.record.approvals import Status
from orchestrator.record.sql import Sql
from orchestrator.running.journal import load_journal
from orchestrator.running.run import Run

MAY_HAVE_RUN = "This call was interrupted. It may or may not have taken effect, and it was not run again."
TAKEN_OVER = "Another session with this history took this call over. It may have taken effect, and was not run here."
_INHERITED = "This call is the parent session's, and its result goes there. You are a fork: do only the task below."
_NOT_RUN = "This call was not run: the user moved on before it was approved or begun."


async def settle_inherited(
    run: Run, run_calls: Callable[[list[ToolCall]], Awaitable[None]], *, has_prompt: bool
) -> None:
    """Deal with open calls that came with the history. A fork never runs its parent's.

    Any other session runs one that was approved elsewhere, even before a new prompt.
    """
    if run.journal.reply_position >= 0 or not (inherited := run.transcript.open_calls):
        return
    is_fork = run.row.parent is not None and await run.transact(partial(sessions.is_fork, row=run.row))
    for call in inherited:
        state, tool = run.transcript.call_states.get(call.id), run.resolved.tools.get(call.name)
        if is_fork:
            run.add(ToolResult(call.id, call.name, _INHERITED, tier="operator"))
        elif has_prompt and isinstance(state, Deferred) and await _is_approved_elsewhere(run, state.approval_id):
            await run_calls([call])
        elif isinstance(state, Postponed) and not (tool and tool.idempotent):
            await _give_up(run, call)  # The old session may yet run it.


async def drop_open(run: Run) -> None:
    """Answer what a new prompt would otherwise leave hanging."""
    for call in run.transcript.open_calls:
        await _give_up(run, call)


def take_over(sql: Sql, trust: Trust, approval_id: str, session_id: str) -> Status | None:
    """Look an approval up, and make it this session's if the one that has it can't have run the call."""
    approvals.lock(sql, approval_id)
    if (found := approvals.look_up(sql, trust, approval_id)) is None:
        return None
    approval = found.approval
    is_free = approval.session_id != session_id and not sessions.is_running(sql, approval.session_id)
    if is_free and _still_waits(sql, approval):
        # A decision goes with it. If it was withdrawn, as by cancelling a job, it waits again.
        decision = None if found.decision == "withdrawn" else found.decision
        found = replace(found, approval=replace(approval, session_id=session_id), decision=decision)
    if found.is_forged or found.approval != approval:
        approvals.save(sql, trust, found)
    return found


async def _give_up(run: Run, call: ToolCall) -> None:
    match run.transcript.call_states.get(call.id):
        case Deferred(approval_id=approval_id) if await _is_approved_elsewhere(run, approval_id):
            text, asked = TAKEN_OVER, []
        case Deferred(approval_id=approval_id):
            text, asked = _NOT_RUN, [approval_id]
        case Postponed(approval_ids=approval_ids):
            text, asked = MAY_HAVE_RUN if approval_ids else _NOT_RUN, list(approval_ids)
        case _:
            text, asked = MAY_HAVE_RUN, []
    if asked:
        run.warnings += [
            f"A call to {each.tool} was approved ({each.id}), and the session went on without running it. "
            "If it is still wanted, ask for it again."
            for each in await run.transact(
                partial(_withdraw, trust=run.engine.adapters.trust, approval_ids=asked, session_id=run.id)
            )
        ]
    run.add(ToolResult(call.id, call.name, text, is_error=True, tier="operator"))


async def _is_approved_elsewhere(run: Run, approval_id: str) -> bool:
    """One that is missing was erased with the session that took it over, which may have run the call."""
    found = await run.transact(partial(approvals.look_up, trust=run.engine.adapters.trust, approval_id=approval_id))
    return found is None or (found.approval.session_id != run.id and found.decision == "approved")


def _withdraw(sql: Sql, trust: Trust, approval_ids: list[str], session_id: str) -> list[Approval]:
    """Withdraws those that the session or its sub-agents have. Gives the ones that were approved and never used."""
    for approval in approvals.pending(sql, session_id):
        if approval.id in approval_ids:
            approvals.withdraw(sql, approval.id)
    found = filter(None, (approvals.look_up(sql, trust, each) for each in approval_ids))
    return [each.approval for each in found if each.decision == "approved" and _still_waits(sql, each.approval)]


def _still_waits(sql: Sql, approval: Approval) -> bool:
    """Whether the session that has the approval has neither begun its call nor dropped it."""
    states = load_journal(sql, sessions.find(sql, approval.session_id)).transcript.call_states
    return any(isinstance(state, Deferred) and state.approval_id == approval.id for state in states.values())
