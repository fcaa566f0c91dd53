"""Calls that an earlier run left with no result: which of them a session goes on with, and answering the others."""

from collections.abc import Awaitable, Callable
from functools import partial

from actors.context.transcript import Deferred, Postponed
from actors.messages import ToolCall, ToolResult
from actors.ports import Trust
from orchestrator.record import sessions, waits
from orchestrator.record.sql import Sql
from orchestrator.running.job_ceilings import takes_over
from orchestrator.running.run import Run
from orchestrator.running.waiting import still_waits
from orchestrator.waits import Wait

RunCalls = Callable[[list[ToolCall]], Awaitable[None]]

MAY_HAVE_RUN = "This call was interrupted. It may or may not have taken effect, and it was not run again."
TAKEN_OVER = "Another session with this history took this call over. It may have taken effect, and was not run here."
_INHERITED = "This call is the parent session's, and its result goes there. You are a fork: do only the task below."
_NOT_RUN = "This call was not run: the user moved on before it was approved or begun."
_NOT_AWAITED = "This call ran and began to wait, but the user moved on before its result came."


async def settle_inherited(run: Run, run_calls: RunCalls, *, has_prompt: bool) -> None:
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
        elif has_prompt and isinstance(state, Deferred) and _is_approved_elsewhere(run, await _wait_of(run, state)):
            await run_calls([call])
        elif isinstance(state, Postponed) and not ((tool and tool.idempotent) or await takes_over(run)):
            await _give_up(run, call)  # The old session may yet run it.


async def drop_open(run: Run, run_calls: RunCalls) -> None:
    """Answer what a new prompt would otherwise leave hanging. A suspension that has ended still gives its result."""
    for call in run.transcript.open_calls:
        state = run.transcript.call_states.get(call.id)
        wait = await _wait_of(run, state) if isinstance(state, Deferred) else None
        if wait and wait.kind == "suspension" and wait.state in ("delivered", "expired"):
            await run_calls([call])
        else:
            await _give_up(run, call)


async def _give_up(run: Run, call: ToolCall) -> None:
    match state := run.transcript.call_states.get(call.id):
        case Deferred():
            wait, asked = await _wait_of(run, state), [state.wait_id]
            if wait is None or _is_approved_elsewhere(run, wait):
                text, asked = TAKEN_OVER, []
            else:
                text = _NOT_RUN if wait.kind == "approval" else _NOT_AWAITED
        case Postponed():
            text, asked = MAY_HAVE_RUN if state.wait_ids else _NOT_RUN, list(state.wait_ids)
        case _:
            text, asked = MAY_HAVE_RUN, []
    if asked:
        withdraw = partial(_withdraw, trust=run.engine.adapters.trust, wait_ids=asked, session_id=run.id)
        run.warnings += map(_went_unused, await run.transact(withdraw))
    run.add(ToolResult(call.id, call.name, text, is_error=True, tier="operator"))


def _went_unused(wait: Wait) -> str:
    if wait.kind == "suspension":
        return f"A call to {wait.tool} had its delivery ({wait.id}), and the session went on without reading it."
    return (
        f"A call to {wait.tool} was approved ({wait.id}), and the session went on without running it. "
        "If it is still wanted, ask for it again."
    )


async def _wait_of(run: Run, state: Deferred) -> Wait | None:
    found = await run.transact(partial(waits.look_up, trust=run.engine.adapters.trust, wait_id=state.wait_id))
    return found.at(run.engine.clock.now_ms()).wait if found else None


def _is_approved_elsewhere(run: Run, wait: Wait | None) -> bool:
    """Whether another session has the call's approval. A missing wait counts: it was erased with a session that took it
    over and may have run the call."""
    return wait is None or (wait.session_id != run.id and wait.state == "approved")


def _withdraw(sql: Sql, trust: Trust, wait_ids: list[str], session_id: str) -> list[Wait]:
    """Withdraw these waits if the session or its sub-agents have them. Returns those whose answer was never used."""
    for each in waits.still_open(sql, trust, session_id):
        if each.wait.id in wait_ids:
            waits.withdraw(sql, each.wait.id)
    found = filter(None, (waits.look_up(sql, trust, each) for each in wait_ids))
    return [each.wait for each in found if each.wait.state in ("approved", "delivered") and still_waits(sql, each.wait)]
