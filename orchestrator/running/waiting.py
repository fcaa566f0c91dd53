"""Putting a call off, and finding out later what came of it. Approvals and suspensions both go this way.

Sessions that share a history share its waiting calls. Only the one that has a call's wait may go on with it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil

from actors.context.transcript import CallState, Deferred
from actors.messages import ToolCall
from orchestrator import log
from orchestrator.clock import moment
from orchestrator.record import deliveries, sessions, waits
from orchestrator.record.deliveries import Sent
from orchestrator.record.sql import Sql
from orchestrator.record.waits import Status
from orchestrator.result import Stopped
from orchestrator.running.journal import load_journal
from orchestrator.running.run import Run
from orchestrator.tools.tool import ToolOutput
from orchestrator.waits import Wait, WaitKind, as_approval, new_wait_id, next_step, time_of

GROUP_PREFIX = "delegate:"  # Begins the id of the account for the sub-agents that one call started.


class CallWaits(Exception):
    """The signal that a call stays open, since it waits, or its sub-agents or an earlier call do."""

    def __init__(self, waiting: list[Wait]) -> None:
        self.waiting = waiting

    @property
    def outcome(self) -> str:
        return "suspended" if {each.kind for each in self.waiting} == {"suspension"} else "awaiting_approval"


def stopped_for(run: Run, waiting: list[Wait]) -> Stopped:
    """The stop for a run whose calls wait. Approvals are listed first, since they need a person."""
    ordered = tuple(sorted(waiting, key=lambda wait: wait.kind != "approval"))
    approvals = tuple(as_approval(wait) for wait in ordered if wait.kind == "approval")
    message = next_step(ordered, run.id)
    return Stopped(
        "awaiting_approval" if approvals else "suspended", ordered[0].tool, message, None, approvals, ordered
    )


def put_off(
    run: Run, call: ToolCall, kind: WaitKind, seconds: float | None, key: str | None = None, approved_by: str = ""
) -> str:
    """Record a wait for a call, and return its id. `call` has the arguments that the tool is given."""
    at_ms = run.engine.clock.now_ms()
    wait = Wait(
        id=new_wait_id(kind),
        kind=kind,
        state="waiting",
        session_id=run.id,
        tool=call.name,
        arguments=call.arguments,
        key=key,
        allowance_id=run.row.allowance_id,
        since=moment(at_ms),
        until=None if seconds is None else waits.exact_moment(at_ms + ceil(max(0, seconds) * 1_000)),
        resume_id=_resume_id(run),
    )
    add = partial(waits.add, trust=run.engine.adapters.trust, wait=wait, at_ms=at_ms)
    move_on(run, Deferred(call.id, wait.id, approved_by), add)
    return wait.id


def move_on(run: Run, state: CallState, *works: Callable[[Sql], None]) -> None:
    """Give a call its next state. If it was waiting, that wait is no longer listed."""
    if isinstance(last := run.transcript.call_states.get(state.call_id), Deferred):
        works = (*works, partial(waits.close, wait_id=last.wait_id, session_id=run.id))
    run.add(state, *works)


async def follow(run: Run, wait_id: str) -> Status | None:
    """How the wait stands, once this session has taken it over if it may. None if it has been erased."""
    now_ms = run.engine.clock.now_ms()
    found, has_delivery = await run.transact(partial(_follow, run=run, wait_id=wait_id, now_ms=now_ms))
    if has_delivery:
        found = await run.engine.record.transact(partial(_collect, run=run, wait_id=wait_id, now_ms=now_ms))
    if found and found.is_forged:
        log.warn("decision_unverified", wait=wait_id, effect="the call waits again")
    return found


def result_of(status: Status) -> ToolOutput:
    """The tool's result for a suspension that has ended."""
    wait = status.wait
    if wait.state == "delivered":
        return ToolOutput(status.text, status.tier or "untrusted")
    until = time_of(wait.until or wait.since)
    if wait.key is None:
        return ToolOutput(f"The wait is over. It ended at {until}.")
    return ToolOutput(f"The time ran out at {until}, and nothing had been delivered.", is_error=True)


def still_waits(sql: Sql, wait: Wait) -> bool:
    """Whether the session that has the wait has neither gone on with its call nor dropped it."""
    states = load_journal(sql, sessions.find(sql, wait.session_id)).transcript.call_states
    return any(isinstance(state, Deferred) and state.wait_id == wait.id for state in states.values())


def _resume_id(run: Run) -> str:
    """The session to run to resume this one. A sub-agent resumes when the session that delegated to it does."""
    lineage = run.state.lineage
    while len(lineage) > 2 and lineage[1].startswith(GROUP_PREFIX):
        lineage = lineage[2:]
    return lineage[0]


def _follow(sql: Sql, run: Run, wait_id: str, now_ms: int) -> tuple[Status | None, bool]:
    """A wait's status, and whether a delivery is kept for it, which a transaction on one tree may not take."""
    trust = run.engine.adapters.trust
    waits.lock(sql, wait_id)
    if (stored := waits.look_up(sql, trust, wait_id)) is None:
        return None, False
    found = _taken_over(sql, run, stored)
    has_delivery = _kept_for(sql, run, found, now_ms) is not None
    if not has_delivery and found.wait.session_id == run.id:
        found = found.at(now_ms)
    if found.is_forged or found != stored:
        waits.save(sql, trust, found)
    if found.wait.resume_id != stored.wait.resume_id:  # It may be another job's now.
        found = waits.look_up(sql, trust, wait_id) or found
    return found, has_delivery


def _taken_over(sql: Sql, run: Run, found: Status) -> Status:
    """The wait becomes this session's if the one that has it can't have gone on. How it was settled goes with it.

    If it was withdrawn, as by cancelling a job, it waits again. So does a session's own suspension.
    """
    wait = found.wait
    if wait.session_id != run.id and (sessions.is_running(sql, wait.session_id) or not still_waits(sql, wait)):
        return found
    if wait.state == "withdrawn" and (wait.session_id != run.id or wait.kind == "suspension"):
        wait = replace(wait, state="waiting")
    ours = replace(wait, session_id=run.id, allowance_id=run.row.allowance_id, resume_id=_resume_id(run))
    return replace(found, wait=ours)


def _collect(sql: Sql, run: Run, wait_id: str, now_ms: int) -> Status | None:
    trust = run.engine.adapters.trust
    if (stored := waits.look_up(sql, trust, wait_id)) is None:
        return None
    if sent := _kept_for(sql, run, stored, now_ms):
        deliveries.take(sql, sent, stored.wait.allowance_id or "")
        found = stored.settled("delivered", sent.text, sent.tier)
    else:  # Another call was quicker.
        found = stored.at(now_ms)
    if found != stored:
        waits.save(sql, trust, found)
    return found


def _kept_for(sql: Sql, run: Run, found: Status, now_ms: int) -> Sent | None:
    """The oldest delivery that came in time."""
    wait, trust = found.wait, run.engine.adapters.trust
    if wait.key is None or wait.state != "waiting" or wait.session_id != run.id or found.is_damaged:
        return None
    sent = deliveries.oldest_kept(sql, trust, wait.key, wait.allowance_id or "", now_ms)
    until_ms = waits.until_ms(wait)
    return sent if sent and (until_ms is None or sent.at_us // 1_000 <= until_ms) else None
