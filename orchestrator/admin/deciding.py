"""Listing the calls that wait, and recording a person's decision on one."""

from collections.abc import Iterable
from functools import partial

from actors.errors import UnverifiedRecord, UsageError
from actors.ports import Trust
from orchestrator.approvals import Approval, Decision
from orchestrator.errors import NotFound
from orchestrator.record import sessions, waits
from orchestrator.record.jobs import waking
from orchestrator.record.sql import Sql
from orchestrator.record.waits import Status
from orchestrator.running.engine import Engine
from orchestrator.waits import Wait, as_approval, time_of


class TooLate(UsageError):
    """The error for a decision on an approval whose time has run out."""


async def list_waits(engine: Engine, session_id: str | None, due: bool = False) -> list[Wait]:
    found = await engine.record.read(partial(waits.still_open, trust=engine.adapters.trust, session_id=session_id))
    return [wait for wait in as_they_stand(engine, found) if not (due and wait.state == "waiting")]


async def list_approvals(engine: Engine, session_id: str | None) -> list[Approval]:
    read = partial(waits.still_open, trust=engine.adapters.trust, session_id=session_id, kind="approval")
    return undecided(as_they_stand(engine, await engine.record.read(read)))


def as_they_stand(engine: Engine, found: Iterable[Status]) -> list[Wait]:
    now_ms = engine.clock.now_ms()
    return [each.at(now_ms).wait for each in found]


def undecided(found: Iterable[Wait]) -> list[Approval]:
    return [as_approval(wait) for wait in found if (wait.kind, wait.state) == ("approval", "waiting")]


async def decide(engine: Engine, approval_id: str, decision: Decision, note: str) -> Approval:
    """The first decision stands. Repeating it does nothing."""
    trust, now_ms = engine.adapters.trust, engine.clock.now_ms()

    def work(sql: Sql) -> Approval:
        found = decidable(sql, trust, approval_id, decision, now_ms)
        if found.wait.state == "waiting":
            settle(sql, trust, [found.settled(decision, note)], now_ms)
        return as_approval(found.wait)

    await check_key_fits(engine, await engine.record.read(partial(waits.session_of, wait_id=approval_id)), "decided")
    return await engine.record.transact(work)


def decidable(sql: Sql, trust: Trust, approval_id: str, decision: Decision, now_ms: int) -> Status:
    """The approval's status. Raises `UsageError` unless it still waits, or already has this decision."""
    if (stored := waits.look_up(sql, trust, approval_id)) is None:
        raise NotFound(f"No approval {approval_id!r} is in the record. List them with: orchestrator approvals list")
    wait = (found := stored.at(now_ms)).wait
    if wait.kind != "approval":
        raise UsageError(f"{approval_id} waits for a delivery or a time, not for a decision. See: orchestrator waits")
    if wait.state == "expired":
        raise TooLate(
            f"The time to decide approval {approval_id} ran out at {time_of(wait.until or wait.since)}, so its call "
            "is not run, and the model is told so. If it is still wanted, ask for it again."
        )
    if wait.state not in ("waiting", decision):
        raise UsageError(f"Approval {approval_id} was already {wait.state}, and that can't change.")
    return found


def settle(sql: Sql, trust: Trust, settled: Iterable[Status], now_ms: int) -> None:
    """Record how these waits ended, and wake the jobs' items that have them. It needs the record to itself."""
    for status in settled:
        waits.save(sql, trust, status)
        for session_id in {status.wait.session_id, status.wait.resume_id}:
            sessions.mark_used(sql, session_id, now_ms)
    waking.wake_due(sql, 0)


async def check_key_fits(engine: Engine, session_id: str | None, verb: str) -> None:
    """Check that the session's ledger verifies. With the wrong HMAC key, no worker would accept what we seal."""
    if session_id is None:
        return
    row = await engine.record.read(partial(sessions.find, session_id=session_id))
    try:
        await engine.budget.report(row.tree, row.id)
    except UnverifiedRecord as error:
        raise UnverifiedRecord(
            f"Nothing was {verb}, since the record of session {row.id} can't be verified: {error}. "
            "Check that the HMAC key is the one that wrote it."
        ) from None
