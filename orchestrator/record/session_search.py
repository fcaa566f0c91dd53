"""The rows of `sessions` that may match a list's filters."""

from dataclasses import dataclass

from orchestrator.record import pacing, sessions
from orchestrator.record.sessions import Listed, Scope, SessionRow
from orchestrator.record.sql import Sql

_NEVER_A_JOB = ("new", "interrupted", "erased")
_ENDED_JOB = ("completed", "failed", "cancelled", "budget_exhausted")


@dataclass(frozen=True, slots=True)
class Search:
    """The filters on a list of sessions. The times are those of their beginning, and both are included."""

    parent: str | None
    scope: Scope
    states: tuple[str, ...]
    since_ms: int | None
    until_ms: int | None


def page(sql: Sql, search: Search, size: int, after: SessionRow | None) -> tuple[list[Listed], list[str]]:
    """Some sessions in the list's order, and the ids of the jobs among them. The caller checks their states."""
    condition, values = search.scope.condition()
    if search.since_ms is not None:
        condition += " AND created_at_us >= ?"
        values.append(search.since_ms * 1_000)
    if search.until_ms is not None:
        condition += " AND created_at_us < ?"
        values.append((search.until_ms + 1) * 1_000)
    if search.states:
        condition += f" AND ({' OR '.join(map(_may_be, search.states))})"
    found = sessions.listed(sql, search.parent, size, condition, values, after)
    ids = [each.row.id for each in found if each.row.parent is None]
    jobs = sql.query(f"SELECT id FROM jobs WHERE session IN ({pacing.marks(ids)})", ids) if ids else ()
    return found, [job_id for (job_id,) in jobs]


def _may_be(state: str) -> str:
    """An SQL test for sessions that may be in `state`, which is one of our own names and never a user's text."""
    if state == "erased":
        return "erased <> 0"
    claimed = "process IS NOT NULL"
    own = {"new": "outcome IS NULL", "running": claimed, "interrupted": claimed}.get(state, f"outcome = '{state}'")
    if state not in _NEVER_A_JOB:
        jobs = "SELECT session FROM jobs" if state in _ENDED_JOB else "SELECT session FROM jobs WHERE is_open = 1"
        own += f" OR (outcome IS NULL AND id IN ({jobs}))"
    return f"(erased = 0 AND ({own}))"
