"""Jobs and their items as rows: finding, counting, cancelling and erasing them.

A job's writers go one at a time, since each has either the job's tree or the whole record to itself.
"""

import secrets
from collections import Counter
from dataclasses import dataclass, fields
from typing import Literal, get_args

from orchestrator.errors import NotFound
from orchestrator.record import processes, waits
from orchestrator.record.jobs import arrivals
from orchestrator.record.sql import Row, Sql, as_bytes
from orchestrator.result import Outcome

JobState = Literal["queued", "running", "paused"] | Outcome
ItemState = JobState | Literal["moved", "erased"]

WAITING: tuple[ItemState, ...] = ("awaiting_approval", "suspended")
_AWAKE: tuple[ItemState, ...] = ("queued", "running", "cost_unknown")
UNFINISHED = (*_AWAKE, *WAITING)
IS_UNFINISHED = f"state IN {UNFINISHED}"
# The jobs that workers look at, at the time that is its parameter.
IS_DUE = "is_open = 1 AND is_asleep = 0 AND (not_before_ms IS NULL OR not_before_ms <= ?)"
_STATES = tuple(state for group in get_args(ItemState) for state in get_args(group))


@dataclass(frozen=True, slots=True)
class JobRow:
    """A job's row.

    `dry_at_microusd` is what was left when money ran out, and `dry_need` what that request needed, with a seal.
    `trouble` is why a worker last could not go on. While a job has a `sample`, only the items in that start.
    """

    id: str
    session: str
    tree: str
    key: str | None
    owner: str | None
    agent: str
    created_at_ms: int
    concurrency: int
    seal: str
    cancelled: int = 0
    dry_at_microusd: int | None = None
    trouble: bytes | None = None
    dry_need: str | None = None
    priority: int = 0
    not_before_ms: int | None = None
    sample: int | None = None


COLUMNS = ", ".join(field.name for field in fields(JobRow))


def look_up(sql: Sql, job_id: str) -> JobRow | None:
    rows = sql.query(f"SELECT {COLUMNS} FROM jobs WHERE id = ?", (job_id,)) if job_id.isprintable() else ()
    return JobRow(*rows[0]) if rows else None


def find(sql: Sql, job_id: str, owner: str | None = None) -> JobRow:
    """Find a job's row, or raise `NotFound`. With an `owner`, anyone else's job counts as not found."""
    job = look_up(sql, job_id)
    if job is None or owner not in (None, job.owner):
        raise NotFound(f"No job {job_id[:80]!r} is in the record. List them with: orchestrator jobs list")
    return job


def of_session(sql: Sql, session_id: str) -> JobRow | None:
    """The job whose items are this session's children."""
    rows = session_id.isprintable() and sql.query(f"SELECT {COLUMNS} FROM jobs WHERE session = ?", (session_id,))
    return JobRow(*rows[0]) if rows else None


def ids_beginning(sql: Sql, digits: str, limit: int) -> list[str]:
    """The job ids that begin with these hexadecimal `digits` after `j_`."""
    rows = sql.query("SELECT id FROM jobs WHERE id LIKE ? ORDER BY id LIMIT ?", (f"j_{digits}%", limit))
    return [job_id for (job_id,) in rows]


def set_plan(sql: Sql, job_id: str, sample: int | None, priority: int, not_before_ms: int | None) -> None:
    statement = "UPDATE jobs SET sample = ?, priority = ?, not_before_ms = ? WHERE id = ?"
    sql.execute(statement, (sample, priority, not_before_ms, job_id))


def mark(sql: Sql, job_id: str, *, has_changed: bool = False, asks: bool = False) -> None:
    """Mark a job as possibly stopped. Each write that may stop one calls this, as `stop_calls.py` explains."""
    new = secrets.token_hex(8)
    sql.defer(
        "UPDATE jobs SET mark = ?, change_mark = coalesce(?, change_mark), ask_mark = coalesce(?, ask_mark) "
        "WHERE id = ?",
        (new, new if has_changed else None, new if asks else None, job_id),
    )


def newest(sql: Sql, owner: str | None, limit: int | None) -> list[JobRow]:
    where, values = ("", ()) if owner is None else ("WHERE owner = ?", (owner,))
    statement = f"SELECT {COLUMNS} FROM jobs {where} ORDER BY created_at_ms DESC, id LIMIT ?"
    return [JobRow(*row) for row in sql.query(statement, (*values, limit or 2**31))]


def spec_body(sql: Sql, job_id: str) -> tuple[str, bytes]:
    for seal, body in sql.query("SELECT seal, body FROM job_specs WHERE job = ?", (job_id,)):
        return seal, as_bytes(body)
    raise NotFound(f"Job {job_id} has been erased. Submit the items under another name.")


def counts(sql: Sql, job_id: str, sample: int | None = None) -> dict[ItemState, int]:
    """The job's items by state. A dead worker's item counts as queued, since a worker can take it now.

    For a job that has a `sample`, the queued items that it holds back count as `paused`.
    """
    # Positions have no gaps, so one state needn't be counted. That of the middle item is likely the commonest.
    [(total, commonest)] = sql.query(
        "SELECT total, (SELECT state FROM job_items WHERE job = ? AND position = (total + 1) / 2) "
        "FROM (SELECT max(position) AS total FROM job_items WHERE job = ?) AS last",
        (job_id, job_id),
    )
    others = tuple(state for state in _STATES if state != commonest)  # Naming them lets the count use their index.
    statement = f"SELECT state, count(*) FROM job_items WHERE state IN {others} AND job = ? GROUP BY state"
    found = Counter[ItemState]({row[0]: row[1] for row in sql.query(statement, (job_id,))})
    if commonest:
        found[commonest] = total - found.total()
    if sample is not None and found["queued"]:
        statement = "SELECT count(*) FROM job_items WHERE job = ? AND is_sampled = 1 AND state = 'queued'"
        [(sampled,)] = sql.query(statement, (job_id,))
        found["paused"], found["queued"] = found["queued"] - sampled, sampled
    if found["running"]:
        found["running"], dead = running(sql, job_id)
        found["queued"] += sum(dead.values())
    return {
        state: found[state] for state in sorted(found, key=lambda state: (state != "queued", state)) if found[state]
    }


def count_with_warnings(sql: Sql, job_id: str) -> int:
    statement = "SELECT count(*) FROM job_items WHERE job = ? AND has_warnings = 1 AND result IS NOT NULL"
    return int(sql.query(statement, (job_id,))[0][0])


def running(sql: Sql, job_id: str) -> tuple[int, dict[str, int]]:
    """How many items live workers have claimed, and how many each dead worker has."""
    statement = "SELECT process, count(*) FROM job_items WHERE state = 'running' AND job = ? GROUP BY process"
    return processes.count_claims(sql, sql.query(statement, (job_id,)))


def parked_sessions(sql: Sql, job_id: str) -> list[str]:
    """The sessions of the items whose own ceiling is closed."""
    statement = "SELECT session FROM job_items WHERE state = 'cost_unknown' AND job = ?"
    return [session for (session,) in sql.query(statement, (job_id,))]


def page(sql: Sql, job_id: str, after: int, limit: int, columns: str) -> list[Row]:
    """A page of a job's items, as rows that each begin with the position. Positions have no gaps."""
    statement = f"SELECT position, {columns} FROM job_items WHERE job = ? AND position > ? AND position <= ?"
    return list(sql.query(f"{statement} ORDER BY position", (job_id, after, after + limit)))


def if_any(state: ItemState) -> str:
    """A subquery for a query on `jobs`. It gives this state if one of the job's items has it, and otherwise NULL."""
    # The order is the index's, which keeps PostgreSQL from scanning past every finished item for a queued one.
    order = "ORDER BY is_suspect, setbacks, position"
    return f"(SELECT state FROM job_items WHERE state = '{state}' AND job = jobs.id {order} LIMIT 1)"


def update_openness(sql: Sql, job_id: str) -> None:
    """Update whether a job is open and awake. Workers look only at those, so a finished or waiting one costs
    nothing."""
    statement = f"SELECT is_open, is_asleep, coalesce({', '.join(map(if_any, UNFINISHED))}) FROM jobs WHERE id = ?"
    for was_open, was_asleep, found in sql.query(statement, (job_id,)):
        is_open, is_asleep = int(found is not None), int(found in WAITING)
        if (is_open, is_asleep) != (was_open, was_asleep):
            sql.defer("UPDATE jobs SET is_open = ?, is_asleep = ? WHERE id = ?", (is_open, is_asleep, job_id))
        mark(sql, job_id, has_changed=is_open != was_open)


def withdraw_waits(sql: Sql, job_id: str, position: int | None = None) -> None:
    """Withdraw the waits of a job or of one item, so that no one is asked about a call that will never run."""
    where, values = ("job = ?", (job_id,)) if position is None else ("job = ? AND position = ?", (job_id, position))
    for (wait_id,) in sql.query(f"SELECT wait FROM job_waits WHERE {where}", values):
        waits.withdraw(sql, wait_id)
    sql.execute(f"DELETE FROM job_waits WHERE {where}", values)
    if position is None:  # Nor will the rest of a submission.
        arrivals.forget(sql, job_id)


def cancel(sql: Sql, job_id: str) -> None:
    """Cancel a job's unfinished items. A worker stops a run when it sees that its claim has gone."""
    was_partial = arrivals.state(sql, job_id) is not None
    withdraw_waits(sql, job_id)
    ended = f"UPDATE job_items SET state = 'cancelled', claim = NULL, result = NULL WHERE {IS_UNFINISHED} AND job = ?"
    if sql.execute(ended, (job_id,)) or was_partial:
        waits.withdraw_cancelled(sql, job_id)
        sql.execute("UPDATE jobs SET cancelled = 1, is_open = 0, trouble = NULL WHERE id = ?", (job_id,))
        mark(sql, job_id, has_changed=True)
