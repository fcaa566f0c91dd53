"""What `on_stop` has been told of each job, and which jobs it may have to be told of.

Whether a job has stopped is worked out from its items and its ledger, so no one write knows it. So each write that
could stop a job marks the job's row in the same commit. The mark stays until a worker has looked at the job, and any
call has returned. Workers read only marked rows. Each mark is new random text, and a worker clears only the one that
it saw, so a mark that is made during a call stays.

| Column | Meaning |
|---|---|
| `mark` | The job may have stopped |
| `change_mark` | A run has ended, or the job was cancelled, which tells one stop from the next |
| `ask_mark` | An item has stopped for approval, or there is a new reason why a worker can't run the job |
| `told_stop` | The kind of stop, as of the last call that returned |
| `call_*` | The process that is calling, the failures in a row, and when to try again |
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from orchestrator.record import processes
from orchestrator.record.jobs import arrivals, rows
from orchestrator.record.sql import Sql


@dataclass(frozen=True, slots=True)
class Marked:
    """A job that may have stopped."""

    id: str
    is_open: int
    mark: str
    change_mark: str | None
    ask_mark: str | None
    told_stop: str | None
    call_failures: int


_COLUMNS = ", ".join(field.name for field in fields(Marked))
_DUE = f"SELECT {_COLUMNS}, call_process FROM jobs WHERE mark IS NOT NULL AND call_at_ms <= ?"
_SETTLED = "call_process = NULL, call_failures = 0, call_at_ms = 0"


def switch_on(sql: Sql, now_ms: int) -> None:
    """The first time, the jobs that have already ended are passed over."""
    if not sql.query("SELECT 1 FROM job_stops_told"):
        sql.execute("INSERT INTO job_stops_told VALUES (?)", (now_ms,))
        sql.execute("UPDATE jobs SET mark = NULL, change_mark = NULL WHERE mark IS NOT NULL AND is_open = 0")


def due(sql: Sql, now_ms: int, most: int) -> list[tuple[Marked, bool]]:
    """The marked jobs that no worker has claimed, and whether each is running. It ends after `most` stopped ones."""
    found = []
    for *columns, process in sql.query(_DUE, (now_ms,)):
        job = Marked(*columns)
        if not (processes.is_live(sql, process) or (job.is_open and arrivals.state(sql, job.id) == "under_way")):
            found.append((job, is_running := bool(job.is_open and rows.running(sql, job.id)[0])))
            if not (most := most - (not is_running)):
                break
    return found


def claim(sql: Sql, job: Marked, now_ms: int) -> bool:
    """Claim a job's stop call. False if another process has it, or if the job has changed since it was read, other than
    by work in progress."""
    for *columns, process in sql.query(f"{_DUE} AND id = ?", (now_ms, job.id)):
        now = Marked(*columns)
        is_current = now == job or (job.ask_mark and now.ask_mark and rows.running(sql, job.id)[0])
        if is_current and not processes.is_live(sql, process):
            return bool(sql.execute("UPDATE jobs SET call_process = ? WHERE id = ?", (sql.process, job.id)))
    return False


def clear(sql: Sql, jobs: Sequence[Marked]) -> None:
    """Unmark jobs that needed no stop call. One that is running, or was marked again meanwhile, stays marked."""
    for job in jobs:
        sql.defer("UPDATE jobs SET ask_mark = NULL WHERE id = ? AND ask_mark = ?", (job.id, job.ask_mark))
        if not (job.is_open and rows.running(sql, job.id)[0]):
            sql.defer(f"UPDATE jobs SET mark = NULL, {_SETTLED} WHERE id = ? AND mark = ?", (job.id, job.mark))


def told(sql: Sql, job: Marked, stop: str | None) -> None:
    """Record that the stop call returned. `stop` is None if it was about asks in a job that runs on and stays
    marked."""
    sql.execute(
        "UPDATE jobs SET mark = nullif(mark, ?), change_mark = nullif(change_mark, ?), "
        f"ask_mark = nullif(ask_mark, ?), told_stop = ?, {_SETTLED} WHERE id = ?",
        (job.mark if stop else None, job.change_mark, job.ask_mark, stop, job.id),
    )


def release(sql: Sql, job_id: str, failures: int, at_ms: int) -> None:
    """Release a stop call that has not returned, to be made again at that time."""
    sql.execute(
        "UPDATE jobs SET call_process = NULL, call_failures = ?, call_at_ms = ? WHERE id = ? AND call_process = ?",
        (failures, at_ms, job_id, sql.process),
    )
