"""Tool calls that wait for a person, as the record keeps them.

A decision is sealed together with its note, its session and the call that the person saw. One whose seal doesn't
verify counts as not made. A withdrawal needs no seal, since it only keeps a call from running.
"""

from dataclasses import dataclass
from typing import TypeVar

import orjson

from actors.errors import UsageError
from actors.ports import Trust
from orchestrator.approvals import Approval, Decision
from orchestrator.clock import moment
from orchestrator.errors import NotFound
from orchestrator.record.sql import Row, Sql, as_bytes

T = TypeVar("T")

_COLUMNS = "id, session, tool, arguments, asked_at_ms"


@dataclass(frozen=True, slots=True)
class Status:
    """An approval and what was decided. `is_forged` says that its row has a decision which doesn't match its seal."""

    approval: Approval
    decision: Decision | None = None
    note: str = ""
    is_forged: bool = False


def ask(sql: Sql, approval: Approval, at_ms: int) -> None:
    """`at_ms` keeps the order of those asked in one second."""
    sql.defer(
        "INSERT INTO approvals (id, session, tool, arguments, asked_at_ms) "
        "SELECT ?, id, ?, ?, ? FROM sessions WHERE id = ? AND erased = 0 ON CONFLICT DO NOTHING",
        (approval.id, approval.tool, approval.arguments.encode(), at_ms, approval.session_id),
    )


def pending(sql: Sql, session_id: str | None = None) -> list[Approval]:
    """All that wait, or those of one session and its descendants."""
    columns = f"SELECT {_COLUMNS} FROM approvals WHERE decision IS NULL"
    if session_id is None:
        return [_approval(row) for row in sql.query(f"{columns} ORDER BY asked_at_ms, id")]
    rows = sql.query(
        "WITH RECURSIVE family (member) AS (SELECT CAST(? AS TEXT) UNION SELECT id FROM sessions, family "
        f"WHERE parent = member) {columns} AND session IN (SELECT member FROM family) ORDER BY asked_at_ms, id",
        (session_id,),
    )
    return [_approval(row) for row in rows]


def find(sql: Sql, approval_id: str) -> Approval | None:
    rows = sql.query(f"SELECT {_COLUMNS} FROM approvals WHERE id = ?", (approval_id,))
    return _approval(rows[0]) if rows else None


def look_up(sql: Sql, trust: Trust, approval_id: str) -> Status | None:
    for row in sql.query(f"SELECT {_COLUMNS}, decision, note, seal FROM approvals WHERE id = ?", (approval_id,)):
        status = _status(row)
        if status.decision in (None, "withdrawn"):
            return Status(status.approval, status.decision)
        is_sealed = isinstance(row[7], str) and trust.verify(_content(status), row[7])
        return status if is_sealed else Status(status.approval, is_forged=True)
    return None


def existing(found: T | None, approval_id: str) -> T:
    if found is None:
        raise NotFound(f"No approval {approval_id!r} is in the record. List them with: orchestrator approvals list")
    return found


def decide(sql: Sql, trust: Trust, approval_id: str, decision: Decision, note: str) -> Approval:
    """The first decision stands. Repeating it does nothing."""
    lock(sql, approval_id)
    found = existing(look_up(sql, trust, approval_id), approval_id)
    if found.decision is None:
        save(sql, trust, Status(found.approval, decision, note))
    elif found.decision != decision:
        raise UsageError(f"Approval {approval_id} was already {found.decision}, and that can't change.")
    return found.approval


def save(sql: Sql, trust: Trust, status: Status) -> None:
    """Write an approval's session and decision, and seal them. With no decision, it waits again."""
    seal = status.decision and trust.seal(_content(status))
    sql.execute(
        "UPDATE approvals SET session = ?, decision = ?, note = ?, seal = ? WHERE id = ?",
        (status.approval.session_id, status.decision, status.note.encode(), seal, status.approval.id),
    )


def seal_all(sql: Sql, trust: Trust) -> None:
    """For a migration, which takes the decisions of a format that had no seals as they stand."""
    for (approval_id,) in sql.query("SELECT id FROM approvals WHERE decision IN ('approved', 'denied')"):
        [row] = sql.query(f"SELECT {_COLUMNS}, decision, note FROM approvals WHERE id = ?", (approval_id,))
        save(sql, trust, _status(row))


def withdraw(sql: Sql, approval_id: str) -> None:
    sql.execute("UPDATE approvals SET decision = 'withdrawn' WHERE id = ? AND decision IS NULL", (approval_id,))


def lock(sql: Sql, approval_id: str) -> None:
    """Keep other transactions from the approval until this one ends."""
    sql.execute("UPDATE approvals SET session = session WHERE id = ?", (approval_id,))


def blank(sql: Sql, approval_id: str) -> None:
    """Erase its text and withdraw it. The row stays, so that a job's item that waits for it goes on."""
    sql.execute(
        "UPDATE approvals SET arguments = ?, note = NULL, decision = 'withdrawn', seal = NULL WHERE id = ?",
        (b"", approval_id),
    )


def _content(status: Status) -> bytes:
    approval = status.approval
    call = (approval.id, approval.session_id, approval.tool, approval.arguments)
    return orjson.dumps(("decision", *call, status.decision, status.note))


def _status(row: Row) -> Status:
    return Status(_approval(row), row[5], as_bytes(row[6] or b"").decode(errors="replace"))


def _approval(row: Row) -> Approval:
    approval_id, session_id, tool, arguments, asked_at_ms = row[:5]
    text = as_bytes(arguments).decode(errors="replace")
    return Approval(str(approval_id), str(session_id), str(tool), text, moment(asked_at_ms))
