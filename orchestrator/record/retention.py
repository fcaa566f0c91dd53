"""What the record says of old sessions: which are still in use, and which others depend on."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from orchestrator.record import erasing, pacing, processes
from orchestrator.record.jobs import copies
from orchestrator.record.sessions import CLOSED, Scope
from orchestrator.record.sql import Row, Sql

Reason = Literal["running", "waiting", "unfinished_job", "used_since", "continued"]

_PAGE = 1_000
_SELECT = "SELECT id, created_at_us, parent, base, erased, used_at_ms, process, outcome FROM sessions"
# Each fact is a statement of its own, with the ids spelled out. In a subquery, one large job would make PostgreSQL
# expect many children of every session, and read the whole table for each.
_JOBS = "SELECT session, is_open FROM jobs WHERE session IN ({})"
_CHATS = "SELECT chat, max(created_at_us) / 1000 FROM runs WHERE chat IN ({}) GROUP BY chat"
# A wait that ran out before the cutoff, and was never taken up, keeps nothing.
_WAITING = (
    "SELECT DISTINCT session FROM waits WHERE session IN ({}) AND decision IS NULL "
    "AND (until_ms IS NULL OR until_ms >= ?)"
)
_ITEMS_USED = "SELECT DISTINCT parent FROM sessions WHERE parent IN ({}) AND used_at_ms >= ?"


class Old(NamedTuple):
    """A session that began before the cutoff, and still has text.

    `is_one_piece` says that it is a job's or a chat's, or that its last run stopped short, and so needs its sub-agents
    to go on. `use` is its own reason to stay. `is_needed` says that a session which was not asked for is below it or
    went on from it. `later_jobs` are the sessions of the jobs that took over its job's items.
    """

    id: str
    created_at_us: int
    parent: str | None
    base: str | None
    is_closed: bool
    is_one_piece: bool
    use: Reason | None
    is_needed: bool
    later_jobs: Sequence[str]


def page(sql: Sql, scope: Scope, cutoff_ms: int, after: Old | None) -> list[Old]:
    """The next page of old sessions, oldest first. It is empty after the last."""
    in_scope, values = scope.condition()
    among, values = f"created_at_us < ? AND {in_scope}", [cutoff_ms * 1_000, *values]
    at_us, last_id = (after.created_at_us, after.id) if after else (-1, "")
    rest = f"created_at_us >= ? AND (created_at_us > ? OR id > ?) ORDER BY created_at_us, id LIMIT {_PAGE}"
    rows = sql.query(f"{_SELECT} WHERE erased <> 1 AND {among} AND {rest}", (*values, at_us, at_us, last_id))
    return _described(sql, rows, cutoff_ms, _needed(sql, [row[0] for row in rows], among, values))


def again(sql: Sql, session_ids: Sequence[str], cutoff_ms: int) -> tuple[list[Old], list[Old]]:
    """Read these sessions again. Returns them as they are now, and their other ancestors."""
    select = f"{_SELECT} WHERE id IN ({{}}) AND erased <> 1"
    level = rows = pacing.query_in(sql, select, session_ids)
    above, known = list[Row](), set(session_ids)
    while parents := list({row[2] for row in level if row[2]} - known):
        known.update(parents)
        above += (level := pacing.query_in(sql, select, parents))
    needed = _needed(sql, session_ids, f"id IN ({pacing.marks(session_ids)})", session_ids)
    return _described(sql, rows, cutoff_ms, needed), _described(sql, above, cutoff_ms, set())


def open_ids(sql: Sql, after: str) -> list[str]:
    """A page of the sessions that are not closed, whatever their age."""
    rows = sql.query(f"SELECT id FROM sessions WHERE erased = 0 AND id > ? ORDER BY id LIMIT {_PAGE}", (after,))
    return [session_id for (session_id,) in rows]


def close(sql: Sql, session_ids: Sequence[str]) -> None:
    """Close these sessions, so that no run, fork or submission can begin in them."""
    statement = f"UPDATE sessions SET erased = {CLOSED}, title = NULL, process = NULL WHERE id IN ({{}}) AND erased = 0"
    pacing.execute_in(sql, statement, session_ids)


def count_old_deliveries(sql: Sql, scope: Scope, cutoff_ms: int) -> int:
    which, values = _old_deliveries(scope, cutoff_ms)
    return int(sql.query(f"SELECT count(*) {which}", values)[0][0])


def erase_old_deliveries(sql: Sql, scope: Scope, cutoff_ms: int) -> int:
    """Erase one step's worth of old deliveries that no call took. Their marks stay, so that a repeat is still known."""
    which, values = _old_deliveries(scope, cutoff_ms)
    ids = [row[0] for row in pacing.within_step(sql, f"SELECT id, length(body) {which}", values)[0]]
    pacing.execute_in(sql, "UPDATE deliveries SET body = NULL, tier = NULL, seal = NULL WHERE id IN ({})", ids)
    erasing.ask_for_purge(sql)
    return len(ids)


def _old_deliveries(scope: Scope, cutoff_ms: int) -> tuple[str, Row]:
    in_scope, values = ("1 = 0", []) if scope.tags else scope.condition()  # A delivery has no tags.
    return f"FROM deliveries WHERE at_us < ? AND body IS NOT NULL AND {in_scope}", (cutoff_ms * 1_000, *values)


def _needed(sql: Sql, session_ids: Sequence[str], among: str, values: Row) -> set[str]:
    """The sessions that are still needed, as the parent or history of an unerased session that fails the test
    `among`."""
    select = "SELECT DISTINCT {0} FROM sessions WHERE {0} IN ({{}}) AND erased <> 1 AND ({1}) IS NOT TRUE".format
    statements = (select(column, among) for column in ("parent", "base"))
    return {row[0] for statement in statements for row in pacing.query_in(sql, statement, session_ids, values)}


def _described(sql: Sql, rows: Sequence[Row], cutoff_ms: int, needed: set[str]) -> list[Old]:
    ids, unclosed = [row[0] for row in rows], {row[0] for row in rows if not row[4]}
    jobs = {row[0]: row[1] for row in pacing.query_in(sql, _JOBS, ids)}
    chats = {row[0]: row[1] for row in pacing.query_in(sql, _CHATS, ids)}
    waiting = {row[0] for row in pacing.query_in(sql, _WAITING, ids, (cutoff_ms,))}
    stopped_short = {row[0] for row in rows if row[6] or row[7] not in (None, "completed")}
    used_jobs = {row[0] for row in pacing.query_in(sql, _ITEMS_USED, list(unclosed & jobs.keys()), (cutoff_ms,))}

    def use_of(session_id: str, used_at_ms: int, process: str | None) -> Reason | None:
        if processes.is_live(sql, process):
            return "running"
        if jobs.get(session_id):
            return "unfinished_job"
        if session_id in waiting:
            return "waiting"
        is_used = max(used_at_ms, chats.get(session_id, 0)) >= cutoff_ms or session_id in used_jobs
        return "used_since" if is_used else None

    return [
        Old(
            session_id,
            created_at_us,
            parent,
            base,
            is_closed=bool(erased),
            is_one_piece=session_id in jobs or session_id in chats or session_id in stopped_short,
            use=None if erased else use_of(session_id, used_at_ms, process),
            is_needed=session_id in needed,
            later_jobs=copies.sessions_of_later_jobs(sql, session_id) if session_id in jobs else (),
        )
        for session_id, created_at_us, parent, base, erased, used_at_ms, process, _ in rows
    ]
