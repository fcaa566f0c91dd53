"""Items that wait for a decision, a delivery or a time, and the one way in which they wake.

Each of an item's waits has a time at which it is due: its limit, or 0 once it is settled. A worker asks only for the
earliest of all, so waiting items cost it nothing. An item that wakes too early just goes back to waiting.
"""

from collections.abc import Iterable

from orchestrator.record.jobs import rows
from orchestrator.record.sql import Sql

_MOST_AT_ONCE = 2_000


def park(sql: Sql, job_id: str, position: int, wait_ids: Iterable[str]) -> None:
    """Record the waits of an item that has just stopped for them. One may have been settled while it ran."""
    sql.execute("DELETE FROM job_waits WHERE job = ? AND position = ?", (job_id, position))
    for wait_id in wait_ids:
        sql.defer(
            "INSERT INTO job_waits (job, position, wait, due_at_ms) "
            "SELECT ?, ?, id, CASE WHEN decision IS NULL THEN until_ms ELSE 0 END FROM waits WHERE id = ? "
            "ON CONFLICT DO NOTHING",
            (job_id, position, wait_id),
        )
    if sql.query("SELECT 1 FROM job_waits WHERE job = ? AND position = ? AND due_at_ms = 0", (job_id, position)):
        _wake(sql, job_id, position)


def is_any_due(sql: Sql, now_ms: int) -> bool:
    [(earliest,)] = sql.query("SELECT min(due_at_ms) FROM job_waits WHERE due_at_ms IS NOT NULL")
    return earliest is not None and earliest <= now_ms


def wake_due(sql: Sql, now_ms: int) -> None:
    """Queue the items that are due, the earliest first. It writes to any job, so it needs the record to itself."""
    statement = "SELECT job, position FROM job_waits WHERE due_at_ms <= ? ORDER BY due_at_ms LIMIT ?"
    due = sql.query(statement, (now_ms, _MOST_AT_ONCE))
    for job_id, position in due:
        _wake(sql, job_id, position)
    for job_id in {job_id for job_id, _ in due}:
        rows.update_openness(sql, job_id)


def _wake(sql: Sql, job_id: str, position: int) -> None:
    """Queue a waiting item again. Its `job_waits` rows stay, so that cancelling the job still finds its waits."""
    item = (job_id, position)
    queue = "UPDATE job_items SET state = 'queued', result = NULL WHERE job = ? AND position = ?"
    sql.defer(f"{queue} AND state IN {rows.WAITING}", item)
    sql.defer("UPDATE job_waits SET due_at_ms = NULL WHERE job = ? AND position = ?", item)
