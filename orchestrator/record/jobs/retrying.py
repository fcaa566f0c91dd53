"""Putting a job's failed, cancelled and stopped items back in its queue. Very many go back by parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from actors.errors import UsageError
from orchestrator.record.jobs import arrivals, intake, rows, samples
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Database, Row, Sql

_STOPPED = (
    "SELECT position, state FROM job_items WHERE state IN ('failed', 'cancelled', 'budget_exhausted') AND job = ?"
)


@dataclass(slots=True)
class Retried:
    """What a retry has done. `at_ceiling` counts the items that it left, since they have used up their own ceiling."""

    items: int = 0
    at_ceiling: int = 0


async def in_parts(record: Database, job: JobRow, settings: tuple[str, bytes] | None, now_ms: int) -> Retried:
    """Retry a job's items over several commits; if cut short, it can be repeated. `settings` are a seal and a body,
    with a new ceiling on each item."""
    done = Retried()

    def first(sql: Sql) -> Sequence[Row]:
        intake.wake(sql, job, now_ms)
        if settings:
            if rows.find(sql, job.id).seal not in (job.seal, settings[0]):
                raise UsageError(f"The settings of job {job.id} changed meanwhile, so nothing was done. Repeat this.")
            intake.save_spec(sql, job.id, *settings)
        sql.execute("UPDATE jobs SET cancelled = 0 WHERE id = ?", (job.id,))
        return part(sql, sorted(map(tuple, sql.query(_STOPPED, (job.id,)))))

    def part(sql: Sql, stopped: Sequence[Row]) -> Sequence[Row]:
        """Retry one part of the stopped items, and return the rest."""
        intake.check_same_session(sql, now := rows.find(sql, job.id), job.session)
        if now.cancelled:
            raise UsageError(f"Job {job.id} was cancelled meanwhile. To go on: orchestrator jobs retry {job.id}")
        some, rest = stopped[: intake.PART_ITEMS], stopped[intake.PART_ITEMS :]
        if some:
            queued, left = intake.try_all_again(sql, job, some, has_new_ceiling=settings is not None)
            done.items, done.at_ceiling = done.items + queued, done.at_ceiling + left
        if not rest and now.sample is not None and not arrivals.state(sql, job.id):
            samples.draw(sql, job.id, now.sample)  # A submission that was cancelled halfway has drawn none.
        rows.update_openness(sql, job.id)
        return rest

    rest = await record.transact(first)
    while rest:
        await intake.pause()
        rest = await record.transact(partial(part, stopped=rest))
    return done
