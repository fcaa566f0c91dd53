"""Removing the prompts, results and names of jobs and their items."""

from collections.abc import Mapping, Sequence

from orchestrator.record import pacing
from orchestrator.record.jobs import rows
from orchestrator.record.sql import Sql

ITEM_BYTES = "coalesce(length(prompt), 0) + coalesce(length(result), 0)"
_JOB_ROWS = 50  # A job's own statements take about as long as this many items.
_BLANK = "UPDATE job_items SET state = 'erased', claim = NULL, prompt = NULL, digest = '', result = NULL"


def jobs_of(sql: Sql, session_ids: Sequence[str]) -> list[str]:
    """The jobs that these sessions are."""
    return [job_id for (job_id,) in pacing.query_in(sql, "SELECT id FROM jobs WHERE session IN ({})", session_ids)]


def erase_some(sql: Sql, jobs: Mapping[str, int]) -> dict[str, int]:
    """Do one step of erasing whole jobs. `jobs` maps each to the position reached, as does the result for those
    left."""
    left, work = dict(jobs), 0.0
    for job_id, after in jobs.items():
        if not after:
            rows.cancel(sql, job_id)
        among = "WHERE job = ? AND position > ? AND position <= ?"
        select = f"SELECT position, {ITEM_BYTES} FROM job_items {among} ORDER BY position"
        found, are_all = pacing.within_step(sql, select, (job_id, after, after + pacing.STEP_ROWS))
        left[job_id] = found[-1][0] if found else after
        sql.execute(f"{_BLANK}, key = CAST(position AS TEXT) {among}", (job_id, after, left[job_id]))
        if are_all:
            sql.execute("UPDATE jobs SET key = NULL, trouble = NULL WHERE id = ?", (job_id,))
            sql.execute("DELETE FROM job_specs WHERE job = ?", (job_id,))
            del left[job_id]
        work += (len(found) + _JOB_ROWS) / pacing.STEP_ROWS + sum(size for _, size in found) / pacing.STEP_BYTES
        if work >= 1:
            break
    return left


def erase_items(sql: Sql, session_ids: Sequence[str]) -> None:
    """The items that these sessions are."""
    select = "SELECT job, position, state FROM job_items WHERE session IN ({}) AND state <> 'erased'"
    found = pacing.query_in(sql, select, session_ids)
    unfinished = [(job_id, position) for job_id, position, state in found if state in rows.UNFINISHED]
    for job_id, position in unfinished:
        rows.withdraw_waits(sql, job_id, position)
    for job_id, position, _ in found:
        sql.defer(f"{_BLANK} WHERE job = ? AND position = ?", (job_id, position))
    for job_id in {job_id for job_id, *_ in found}:
        sql.execute("UPDATE jobs SET trouble = NULL WHERE id = ?", (job_id,))  # It may quote a provider on the item.
    for job_id in {job_id for job_id, _ in unfinished}:
        rows.update_openness(sql, job_id)
