"""Finds the other copies of an item's text: in its earlier sessions, and in jobs that took it over."""

import re
from collections.abc import Iterator

from orchestrator.record.jobs import rows
from orchestrator.record.jobs.intake import item_session_id, successor_id
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sessions import is_erased
from orchestrator.record.sql import Sql

_ITEM_KEY = re.compile(r"item ([0-9]{1,9})\.[0-9]+")
_BEGUN_AND_MOVED = (
    "state = 'moved' AND (generation > 0 OR EXISTS (SELECT 1 FROM sessions WHERE id = job_items.session))"
)


def sessions_of_same_items(sql: Sql, session_id: str) -> list[str]:
    """What must be erased with a session that is a job or an item. Some of these may never have begun.

    An item that has moved on belongs to its new job, so it outlasts the erasing of the old job as a whole.
    """
    if job := rows.of_session(sql, session_id):
        return [each for old in _earlier_jobs(sql, job) for each in _sessions(sql, old, _BEGUN_AND_MOVED)]
    for parent, key in sql.query("SELECT parent, key FROM sessions WHERE id = ?", (session_id,)):
        if (found := _ITEM_KEY.fullmatch(key or "")) and parent and (job := rows.of_session(sql, parent)):
            return [each for each in dict.fromkeys(_sessions_of_item(sql, job, int(found[1]))) if each != session_id]
    return []


def sessions_of_later_jobs(sql: Sql, session_id: str) -> list[str]:
    """The sessions of the jobs that took over from this session's job. Erased ones are left out."""
    job = rows.of_session(sql, session_id)
    return [each.session for each in (_later_jobs(sql, job) if job else ()) if not is_erased(sql, each.session)]


def _sessions_of_item(sql: Sql, job: JobRow, position: int) -> Iterator[str]:
    yield from _sessions(sql, job, "position = ?", position)
    for item in sql.query("SELECT digest, key FROM job_items WHERE job = ? AND position = ?", (job.id, position)):
        for other in (*_earlier_jobs(sql, job), *_later_jobs(sql, job)) if item[0] else ():
            yield from _sessions(sql, other, "digest = ? AND key = ?", *item)


def _sessions(sql: Sql, job: JobRow, condition: str, *values: object) -> Iterator[str]:
    statement = f"SELECT position, generation, session FROM job_items WHERE job = ? AND {condition}"
    topped_up = set()
    for position, last, session_id in sql.query(statement, (job.id, *values)):
        yield from (under_first := [item_session_id(job, position, generation) for generation in range(last + 1)])
        if session_id not in under_first:
            topped_up.add(position)
    # Only the ledger names the later ceilings, so the sessions under them are found among all the job's.
    for session_id, key in (
        sql.query("SELECT id, key FROM sessions WHERE parent = ?", (job.session,)) if topped_up else ()
    ):
        if (found := _ITEM_KEY.fullmatch(key or "")) and int(found[1]) in topped_up:
            yield session_id


def _earlier_jobs(sql: Sql, job: JobRow) -> Iterator[JobRow]:
    if job.key is not None:  # A job that took over from another has no key.
        return
    earlier = {successor_id(job_id): job_id for (job_id,) in sql.query("SELECT id FROM jobs")}
    while job.id in earlier:
        yield (job := rows.find(sql, earlier[job.id]))


def _later_jobs(sql: Sql, job: JobRow) -> Iterator[JobRow]:
    while later := rows.look_up(sql, successor_id(job.id)):
        yield (job := later)
