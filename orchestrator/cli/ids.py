"""Ids as people type them: cut short, without their prefix, or a job's where a session's is wanted."""

import re
from functools import partial

from actors.errors import UsageError
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.orchestrator import Orchestrator
from orchestrator.record import sessions
from orchestrator.record.jobs import rows
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Sql
from orchestrator.running import opening

SESSION_HELP = "a session's id, or a unique beginning of it"
ACCOUNT_HELP = "a session's or a job's id, or a unique beginning of it; or allowance:KEY"

_ID = re.compile(r"(?:([sj])_)?([0-9a-f]{1,64})")
_KINDS = {"s": "sessions", "j": "jobs"}


def is_job_id(given: str) -> bool:
    return given.strip().lower().startswith("j_")


async def find_session(orch: Orchestrator, given: str, *, or_job: bool = False) -> str:
    """Resolve a session's id. A job has no turns and is refused, unless `or_job`, which gives its items' parent."""

    def find(sql: Sql) -> str:
        found = _completed(sql, given, "s")
        job = rows.find(sql, found) if is_job_id(found) else rows.of_session(sql, found)
        if job and not or_job:
            raise UsageError(
                f"{given.strip()} is a job, which workers run. To follow it: orchestrator jobs watch {job.id}. "
                f"For its items' sessions: orchestrator sessions --parent {job.id}"
            )
        return job.session if job else sessions.find(sql, found).id

    return await orch.engine.record.read(find)


async def find_account(orch: Orchestrator, given: str, *, whole: bool = False) -> str:
    """Resolve the id of a session, a job or an allowance. `whole` is for a change that no one is asked to confirm."""
    if given.lstrip().lower().startswith(ALLOWANCE_PREFIX):
        return (await opening.find_account(orch.engine, given))[1]
    found = await orch.engine.record.read(partial(_completed, given=given, usual_kind="s"))
    if whole and given.strip().lower() not in (found, found[2:]):
        raise UsageError(f"Nothing was changed: with --yes, give the whole id. {given.strip()} begins {found}.")
    return await find_session(orch, found, or_job=True)


async def find_job(orch: Orchestrator, given: str) -> str:
    """Resolve a job's id. The id of its own session is accepted too."""

    def find(sql: Sql) -> str:
        found = _completed(sql, given, "j")
        if not found.startswith("s_"):
            return rows.find(sql, found).id
        if job := rows.of_session(sql, found):
            return job.id
        above = job_above(sql, found)
        advice = f"It is part of job {above.id}." if above else "List jobs with: orchestrator jobs list"
        raise UsageError(f"{found} is a session, not a job. {advice}")

    return await orch.engine.record.read(find)


def job_above(sql: Sql, session_id: str) -> JobRow | None:
    """The job that has this session as an item."""
    parent = sessions.find(sql, session_id).parent
    return rows.of_session(sql, parent) if parent else None


def _completed(sql: Sql, given: str, usual_kind: str) -> str:
    """The one id that `given` is or begins. With none, `given` itself."""
    given = given.strip().lower()
    if not (parts := _ID.fullmatch(given)):
        return given
    kind, digits = parts[1] or usual_kind, parts[2]
    found = (sessions.ids_beginning if kind == "s" else rows.ids_beginning)(sql, digits, 2)
    if len(found) > 1 and found[0] != f"{kind}_{digits}":
        raise UsageError(f"{given} begins several {_KINDS[kind]}' ids, such as {' and '.join(found)}. Give more of it.")
    return found[0] if found else given
