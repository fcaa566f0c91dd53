"""Tool calls that wait, as the record keeps them. An approval and a suspension are the same kind of row.

A row has two seals. One is of its terms: what it waits for, and until when. The other is of how it was settled, with
the note or the delivered text, its session and the call. A settlement whose seal doesn't verify counts as not made. A
withdrawal needs no seal, since it only keeps a call from running. A row is open until its session has gone on.

Decisions and deliveries are written with the record to themselves, so none falls between a run's read and its write.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson

from actors.messages import Tier
from actors.ports import Trust
from orchestrator.clock import moment
from orchestrator.record import deliveries, pacing
from orchestrator.record.sql import Row, Sql, as_bytes
from orchestrator.waits import Wait, WaitKind, WaitState

_EPOCH, _MILLISECOND = datetime.fromtimestamp(0, UTC), timedelta(milliseconds=1)
_COLUMNS = (
    "id, kind, session, tool, arguments, key, allowance, asked_at_ms, until_ms, coalesce(resumes, session), "
    "(SELECT min(job) FROM job_items WHERE job_items.session = coalesce(resumes, waits.session)), "
    "decision, note, tier, seal, terms_seal"
)
_OLDEST_FIRST = "ORDER BY asked_at_ms, id"
# The server's caller who has a session, or a session or a job above it.
_CALLER_OF = (
    "(WITH RECURSIVE above (member) AS (SELECT CAST(? AS TEXT) UNION "
    "SELECT parent FROM above JOIN sessions ON id = member WHERE parent IS NOT NULL) "
    "SELECT caller FROM above JOIN served ON served.id = member "
    "UNION SELECT owner FROM above JOIN jobs ON jobs.session = member WHERE owner IS NOT NULL LIMIT 1)"
)
_PAGE_ROWS = 100


@dataclass(frozen=True, slots=True)
class Status:
    """A wait and how it was settled. `text` is the approver's note or the delivery, which has a `tier`.

    `is_forged` says that its row has a settlement which doesn't match its seal, and `is_damaged` that its terms don't.
    """

    wait: Wait
    text: str = ""
    tier: Tier | None = None
    is_forged: bool = False
    is_damaged: bool = False

    def settled(self, state: WaitState, text: str = "", tier: Tier | None = None) -> "Status":
        return replace(self, wait=replace(self.wait, state=state), text=text, tier=tier)

    def at(self, now_ms: int) -> "Status":
        """The status at that time. A wait whose time has run out is expired, even if its row doesn't say so yet."""
        is_over = self.wait.until is not None and self.wait.until <= exact_moment(now_ms) and not self.is_damaged
        return self.settled("expired") if is_over and self.wait.state == "waiting" else self


def exact_moment(at_ms: int) -> datetime:
    """A time with its milliseconds. Without them, a caller who slept until a time limit would come too early."""
    return _EPOCH + at_ms * _MILLISECOND


def until_ms(wait: Wait) -> int | None:
    return None if wait.until is None else (wait.until - _EPOCH) // _MILLISECOND


def add(sql: Sql, trust: Trust, wait: Wait, at_ms: int) -> None:
    """Store a new wait. `at_ms` keeps the order of those that began in one second."""
    call = (wait.id, wait.kind, wait.tool, wait.arguments.encode(), at_ms)
    terms = (wait.key, wait.allowance_id, until_ms(wait), trust.seal(_terms(wait)))
    sql.defer(
        "INSERT INTO waits (id, kind, tool, arguments, asked_at_ms, key, allowance, until_ms, terms_seal, resumes, "
        f"caller, session) SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_CALLER_OF}, id FROM sessions "
        "WHERE id = ? AND erased = 0 ON CONFLICT DO NOTHING",
        (*call, *terms, wait.resume_id, wait.session_id, wait.session_id),
    )


def name_callers(sql: Sql) -> None:
    """Fill in each wait's caller, for a migration."""
    for (session_id,) in sql.query("SELECT DISTINCT session FROM waits"):
        sql.execute(f"UPDATE waits SET caller = {_CALLER_OF} WHERE session = ?", (session_id, session_id))


def look_up(sql: Sql, trust: Trust, wait_id: str) -> Status | None:
    return next(iter(_select(sql, trust, "WHERE id = ?", (wait_id,))), None)


def session_of(sql: Sql, wait_id: str) -> str | None:
    return next((str(row[0]) for row in sql.query("SELECT session FROM waits WHERE id = ?", (wait_id,))), None)


def session_for(sql: Sql, key: str) -> str | None:
    """A session that has waited for the key, or else the newest. Its ledger shows if the HMAC key is this record's."""
    rows = sql.query("SELECT session FROM waits WHERE key = ? ORDER BY is_open DESC LIMIT 1", (key,))
    rows = rows or sql.query("SELECT id FROM sessions WHERE erased <> 1 ORDER BY created_at_us DESC LIMIT 1")
    return str(rows[0][0]) if rows else None


def still_open(sql: Sql, trust: Trust, session_id: str | None = None, kind: WaitKind | None = None) -> list[Status]:
    """The waits whose sessions have not resumed: all, or those of one session and its descendants."""
    if session_id is None:
        return _select(sql, trust, f"WHERE {_is_open(kind)} {_OLDEST_FIRST}", ())
    family = (
        "WITH RECURSIVE family (member) AS (SELECT CAST(? AS TEXT) UNION SELECT id FROM sessions, family "
        "WHERE parent = member) SELECT member FROM family"
    )
    return _select(sql, trust, f"WHERE {_is_open(kind)} AND session IN ({family}) {_OLDEST_FIRST}", (session_id,))


def of_caller(sql: Sql, trust: Trust, caller: str, kind: WaitKind | None, due_by_ms: int | None) -> Iterator[Status]:
    """Yield the open waits in the sessions and jobs of a server's caller, oldest first, reading them as needed.

    With `due_by_ms`, it leaves out those whose rows say that they still wait then.
    """
    due, times = ("", ()) if due_by_ms is None else ("AND (decision IS NOT NULL OR until_ms <= ?)", (due_by_ms,))
    statement = (
        f"SELECT {_COLUMNS} FROM waits WHERE caller = ? AND {_is_open(kind)} AND (asked_at_ms, id) > (?, ?) {due} "
        f"{_OLDEST_FIRST} LIMIT {_PAGE_ROWS}"
    )
    after = (-1, "")
    while True:
        rows = sql.query(statement, (caller, *after, *times))
        yield from (_verified(trust, row) for row in rows)
        if len(rows) < _PAGE_ROWS:
            return
        after = rows[-1][7], rows[-1][0]


def on_key(sql: Sql, trust: Trust, key: str, since_ms: int) -> list[Status]:
    """The waits on a key that are open, or that began or were due to end since that time."""
    recent = "(is_open = 1 OR coalesce(until_ms, asked_at_ms) >= ?)"
    found = _select(sql, trust, f"WHERE key = ? AND {recent} {_OLDEST_FIRST}", (key, since_ms))
    return [each for each in found if not each.is_damaged]


def save(sql: Sql, trust: Trust, status: Status) -> None:
    """Write whose a wait is and how it was settled, and seal that. One that is `waiting` is open again."""
    wait = status.wait
    state = None if wait.state == "waiting" else wait.state
    settlement = (state, status.text.encode(), status.tier, state and trust.seal(_settlement(status)))
    terms_seal = None if status.is_damaged else trust.seal(_terms(wait))
    sql.execute(
        "UPDATE waits SET decision = ?, note = ?, tier = ?, seal = ?, session = ?, resumes = ?, allowance = ?, "
        f"terms_seal = ?{'' if state else ', is_open = 1'} WHERE id = ?",
        (*settlement, wait.session_id, wait.resume_id, wait.allowance_id, terms_seal, wait.id),
    )
    if state:
        _mark_due(sql, wait.id)


def seal_all(sql: Sql, trust: Trust) -> None:
    """Seal every wait as it stands, for the migration from a format that had no seals."""
    for (wait_id,) in sql.query("SELECT id FROM waits"):
        [row] = sql.query(f"SELECT {_COLUMNS} FROM waits WHERE id = ?", (wait_id,))
        save(sql, trust, _unverified(row))


def close(sql: Sql, wait_id: str, session_id: str) -> None:
    """Close the wait of a session that has gone on, unless another session has taken the wait over."""
    sql.execute("UPDATE waits SET is_open = 0 WHERE id = ? AND session = ?", (wait_id, session_id))


def withdraw(sql: Sql, wait_id: str) -> None:
    """Close a wait. A settled one keeps its decision or delivery, in case a session takes the call up again."""
    sql.execute("UPDATE waits SET decision = coalesce(decision, 'withdrawn'), is_open = 0 WHERE id = ?", (wait_id,))
    _mark_due(sql, wait_id)


def withdraw_cancelled(sql: Sql, job_id: str) -> None:
    """Withdraw the waits of a job's cancelled items. An item that was running has waits unknown to its job."""
    for (wait_id,) in sql.query(
        "SELECT id FROM waits WHERE is_open = 1 AND EXISTS "
        "(SELECT 1 FROM job_items WHERE job_items.session = resumes AND job = ? AND state = 'cancelled')",
        (job_id,),
    ):
        withdraw(sql, wait_id)


def blank(sql: Sql, wait_id: str) -> None:
    """Erase its text and withdraw it."""
    erased = "arguments = ?, key = NULL, note = NULL, decision = NULL, seal = NULL"
    sql.execute(f"UPDATE waits SET {erased} WHERE id = ?", (b"", wait_id))
    withdraw(sql, wait_id)


def erase_deliveries(sql: Sql, session_ids: Sequence[str], before_ms: int = 2**52) -> None:
    """Erase the deliveries that came too late for these sessions' calls, and are still kept."""
    statement = "SELECT key, allowance FROM waits WHERE key IS NOT NULL AND decision = 'expired' AND session IN ({})"
    for key, allowance_id in pacing.query_in(sql, statement, session_ids):
        deliveries.erase_key(sql, str(key), allowance_id or "", before_ms)


def lock(sql: Sql, wait_id: str) -> None:
    """Keep other transactions from the row until this one ends."""
    sql.execute("UPDATE waits SET session = session WHERE id = ?", (wait_id,))


def _mark_due(sql: Sql, wait_id: str) -> None:
    """Mark a wait as due for any job's item that waits for it. `jobs/waking.py` then wakes the item."""
    sql.execute("UPDATE job_waits SET due_at_ms = 0 WHERE wait = ?", (wait_id,))


def _is_open(kind: WaitKind | None) -> str:
    return "is_open = 1" if kind is None else f"is_open = 1 AND kind = '{kind}'"


def _select(sql: Sql, trust: Trust, condition: str, values: Row) -> list[Status]:
    return [_verified(trust, row) for row in sql.query(f"SELECT {_COLUMNS} FROM waits {condition}", values)]


def _verified(trust: Trust, row: Row) -> Status:
    status, (seal, terms_seal) = _unverified(row), row[-2:]
    if not (isinstance(terms_seal, str) and trust.verify(_terms(status.wait), terms_seal)):
        status = replace(status, is_damaged=True)
    if status.wait.state in ("waiting", "withdrawn"):
        return status.settled(status.wait.state)
    if isinstance(seal, str) and trust.verify(_settlement(status), seal):
        return status
    return replace(status.settled("waiting"), is_forged=True)


def _unverified(row: Row) -> Status:
    """Read a wait's row without checking its seals, which later catch any column whose type an edit changed."""
    wait_id, kind, session_id, tool, arguments, key, allowance_id, at_ms, until, resume_id, job_id = row[:11]
    state, text, tier = (each and _text(each) for each in row[11:14])
    wait = Wait(
        id=str(wait_id),
        kind="approval" if kind == "approval" else "suspension",
        state=state or "waiting",
        session_id=str(session_id),
        tool=str(tool),
        arguments=_text(arguments),
        key=None if key is None else str(key),
        allowance_id=None if allowance_id is None else str(allowance_id),
        since=moment(at_ms),
        until=exact_moment(until) if isinstance(until, int) and 0 <= until < 2**47 else None,
        resume_id=str(resume_id),
        job_id=job_id,
    )
    return Status(wait, text or "", tier)


def _text(value: object) -> Any:
    return as_bytes(value).decode(errors="replace")


def _terms(wait: Wait) -> bytes:
    return orjson.dumps(("terms", wait.id, wait.kind, wait.key, wait.allowance_id, until_ms(wait)))


def _settlement(status: Status) -> bytes:
    wait = status.wait
    call = (wait.id, wait.session_id, wait.tool, wait.arguments)
    return orjson.dumps(("decision", *call, wait.state, status.text, *filter(None, [status.tier])))
