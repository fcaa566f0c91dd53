"""`orch.sessions()`: the sessions that match some filters, with each job's session in the job's state."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from actors.errors import UsageError
from orchestrator.admin.selection import Names, When, find_scope, select
from orchestrator.jobs.job import Job
from orchestrator.jobs.status import describe
from orchestrator.record import session_search
from orchestrator.record.jobs.rows import JobState
from orchestrator.record.session_search import Search
from orchestrator.record.sessions import Listed
from orchestrator.running.engine import Engine
from orchestrator.running.listing import SessionInfo, with_costs

_JOB_STATES = [state for group in get_args(JobState) for state in get_args(group)]
STATES = tuple(dict.fromkeys(["new", *_JOB_STATES, "interrupted", "erased"]))
_PAGE = 1_000


async def find_sessions(
    engine: Engine,
    parent_id: str | None,
    limit: int | None,
    allowance: object,
    tags: object,
    state: Names | None,
    since: When | None,
    until: When | None,
) -> list[SessionInfo]:
    """List the matching sessions. Rows don't hold a process's or a job's state, so pages are read until enough
    match."""
    when, states = select(engine.clock.now_ms(), since, until, None, None), _states(state)
    search = Search(parent_id, await find_scope(engine, allowance, tags), states, when.since_ms, when.until_ms)
    found: list[tuple[Listed, Job | None]] = []
    size, after = min(limit or _PAGE, _PAGE), None
    while limit is None or len(found) < limit:
        page, job_ids = await engine.record.read(partial(session_search.page, search=search, size=size, after=after))
        jobs = {job.session_id: job for job in await describe(engine, job_ids)}
        shown = [(_as_its_job(each, job := jobs.get(each.row.id)), job) for each in page]
        found += [(each, job) for each, job in shown if not states or each.state in states]
        if len(page) < size:
            break
        size, after = min(2 * size, _PAGE), page[-1].row
    found = found[:limit]
    infos = await with_costs(engine, [each for each, _ in found])
    return [replace(info, job_id=job.job_id) if job else info for info, (_, job) in zip(infos, found, strict=True)]


def _as_its_job(listed: Listed, job: Job | None) -> Listed:
    return replace(listed, state=job.state, reason=job.reason) if job and listed.state != "erased" else listed


def _states(given: Names | None) -> tuple[str, ...]:
    if given is None:
        return ()
    listed: Sequence[object] = given if isinstance(given, list | tuple) and given else [given]
    states = tuple(re.sub(r"[-\s]+", "_", name.strip().lower()) for each in listed for name in str(each).split(","))
    for state in states:
        if state not in STATES:
            raise UsageError(f"No state is called {state[:40]!r}. Choose from: {', '.join(STATES)}.")
    return states
