"""Tool calls that wait for a person, as the record keeps them."""

from collections.abc import Sequence

from actors.errors import UsageError
from orchestrator.approvals import Approval, Decision
from orchestrator.clock import moment
from orchestrator.errors import NotFound
from orchestrator.record.sql import Sql


def ask(sql: Sql, approval: Approval, at_ms: int) -> None:
    """`at_ms` keeps the order of those asked in one second."""
    sql.defer(
        "INSERT INTO approvals (id, session, tool, arguments, asked_at_ms) "
        "SELECT ?, id, ?, ?, ? FROM sessions WHERE id = ? AND erased = 0 ON CONFLICT DO NOTHING",
        (approval.id, approval.tool, approval.arguments.encode(), at_ms, approval.session_id),
    )


def pending(sql: Sql, session_id: str | None = None) -> list[Approval]:
    """All that wait, or those of one session and its descendants."""
    columns = "SELECT id, session, tool, arguments, asked_at_ms FROM approvals WHERE decision IS NULL"
    if session_id is None:
        return [_approval(row) for row in sql.query(f"{columns} ORDER BY asked_at_ms, id")]
    rows = sql.query(
        "WITH RECURSIVE family (member) AS (SELECT CAST(? AS TEXT) UNION SELECT id FROM sessions, family "
        f"WHERE parent = member) {columns} AND session IN (SELECT member FROM family) ORDER BY asked_at_ms, id",
        (session_id,),
    )
    return [_approval(row) for row in rows]


def look_up(sql: Sql, approval_id: str) -> tuple[Approval, Decision | None, str] | None:
    """The approval, its decision if it has one, and the note that came with that."""
    rows = sql.query(
        "SELECT id, session, tool, arguments, asked_at_ms, decision, note FROM approvals WHERE id = ?", (approval_id,)
    )
    return (_approval(rows[0]), rows[0][5], bytes(rows[0][6] or b"").decode()) if rows else None


def decide(sql: Sql, approval_id: str, decision: Decision, note: str) -> Approval:
    """The first decision stands. Repeating it does nothing."""
    close(sql, approval_id, decision, note)
    found = look_up(sql, approval_id)
    if found is None:
        raise NotFound(f"No approval {approval_id!r} is in the record. List them with: orchestrator approvals list")
    if found[1] != decision:
        raise UsageError(f"Approval {approval_id} was already {found[1]}, and that can't change.")
    return found[0]


def close(sql: Sql, approval_id: str, decision: Decision, note: str = "") -> None:
    sql.execute(
        "UPDATE approvals SET decision = ?, note = ? WHERE id = ? AND decision IS NULL",
        (decision, note.encode(), approval_id),
    )


def lock(sql: Sql, approval_id: str) -> None:
    """Keep other transactions from the approval until this one ends."""
    sql.execute("UPDATE approvals SET session = session WHERE id = ?", (approval_id,))


def move(sql: Sql, approval_id: str, session_id: str) -> None:
    """A decision goes with it. If it was withdrawn, as by cancelling a job, it waits again."""
    sql.execute(
        "UPDATE approvals SET session = ?, decision = nullif(decision, 'withdrawn') WHERE id = ?",
        (session_id, approval_id),
    )


def blank(sql: Sql, approval_id: str) -> None:
    """Erase its text and withdraw it. The row stays, so that a job's item that waits for it goes on."""
    sql.execute(
        "UPDATE approvals SET arguments = ?, note = NULL, decision = coalesce(decision, 'withdrawn') WHERE id = ?",
        (b"", approval_id),
    )


def _approval(row: Sequence[object]) -> Approval:
    approval_id, session_id, tool, arguments, asked_at_ms = row[:5]
    assert isinstance(arguments, bytes) and isinstance(asked_at_ms, int)
    return Approval(
        str(approval_id), str(session_id), str(tool), arguments.decode(errors="replace"), moment(asked_at_ms)
    )
