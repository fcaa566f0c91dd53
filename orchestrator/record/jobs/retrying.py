"""Putting a job's failed, cancelled and stopped items back in its queue. Very many go back by parts."""

from dataclasses import dataclass

from actors.errors import UsageError
from orchestrator.record.jobs import arrivals, intake, rows, samples
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Database, Sql


@dataclass(slots=True)
class Retried:
    """What a retry has done. `at_ceiling` counts the items that it left, since they have used up their own ceiling.

    `position` is that of the last item dealt with.
    """

    items: int = 0
    at_ceiling: int = 0
    position: int = 0


async def in_parts(record: Database, job: JobRow, settings: tuple[str, bytes] | None, now_ms: int) -> Retried:
    """`settings` are a seal and a body, with a new ceiling on each item. One that is cut short can be repeated."""
    done = Retried()

    def part(sql: Sql) -> bool:
        intake.wake(sql, job, now_ms)
        now = rows.find(sql, job.id)
        if done.position and now.cancelled:
            raise UsageError(f"Job {job.id} was cancelled meanwhile. To go on: orchestrator jobs retry {job.id}")
        if settings and not done.position:
            if now.seal not in (job.seal, settings[0]):
                raise UsageError(f"The settings of job {job.id} changed meanwhile, so nothing was done. Repeat this.")
            intake.save_spec(sql, job.id, *settings)
        sql.execute("UPDATE jobs SET cancelled = 0 WHERE id = ?", (job.id,))
        end = done.position + intake.PART_ITEMS
        while (page := intake.stopped_items(sql, job, done.position)) and done.position < end:
            for done.position, state, result in page:
                if state not in ("failed", "cancelled", "budget_exhausted"):
                    continue
                if intake.try_again(sql, job, done.position, state, result, has_new_ceiling=settings is not None):
                    done.items += 1
                else:
                    done.at_ceiling += 1
        if not page and now.sample is not None and not arrivals.state(sql, job.id):
            samples.draw(sql, job.id, now.sample)  # A submission that was cancelled halfway has drawn none.
        rows.update_openness(sql, job.id)
        return not page

    while not await record.transact(part):
        await intake.pause()
    return done
