"""Whose each session and job is, as the record keeps it. A sub-agent's session belongs to whoever has one above it."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

import orjson

from orchestrator.errors import NotYours
from orchestrator.record.jobs import rows as job_rows
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Sql

Kind = Literal["session", "fork", "job"]

_COLUMNS = "id, caller, kind, agent, key, created_at_us"
_ABOVE = (
    "WITH RECURSIVE above (member, depth) AS (SELECT CAST(? AS TEXT), 0 UNION ALL "
    "SELECT parent, depth + 1 FROM above JOIN sessions ON id = member WHERE parent IS NOT NULL AND depth < 1000)"
)


@dataclass(frozen=True, slots=True)
class Owned:
    """A session that belongs to a server's caller. `id` is a session's, and `agent` the name of its offer."""

    id: str
    caller: str
    kind: Kind
    agent: str
    key: str | None
    created_at_us: int


def private_key(caller: str, scope: str, key: str | None) -> str | None:
    """A client's key, made one that no other caller's can equal."""
    return key and f"served:{sha256(orjson.dumps((caller, scope, key))).hexdigest()}"


def add(sql: Sql, owned: Owned) -> bool:
    """Record a session's owner. Returns False if it has one already, or if another session has the key."""
    values = (owned.id, owned.caller, owned.kind, owned.agent, owned.key, owned.created_at_us)
    statement = f"INSERT INTO served ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return bool(sql.execute(statement, values))


def by_key(sql: Sql, key: str) -> Owned | None:
    rows = sql.query(f"SELECT {_COLUMNS} FROM served WHERE key = ?", (key,))
    return Owned(*rows[0]) if rows else None


def find(sql: Sql, caller: str, session_id: str, what: str = "session") -> Owned:
    """The caller's own entry for the session, or else for the nearest one above it."""
    for nearest in (
        f"SELECT {_COLUMNS} FROM above JOIN served ON id = member WHERE caller = ? ORDER BY depth LIMIT 1",
        "SELECT session, owner, 'job', agent, NULL, 0 FROM above JOIN jobs ON session = member WHERE owner = ?",
    ):
        if session_id.isprintable() and (rows := sql.query(f"{_ABOVE} {nearest}", (session_id, caller))):
            return Owned(*rows[0])
    raise NotYours(what)


def newest(sql: Sql, caller: str, kind: Kind, after: str, limit: int) -> list[Owned]:
    start = find(sql, caller, after, kind).created_at_us if after else 2**62
    rows = sql.query(
        f"SELECT {_COLUMNS} FROM served WHERE caller = ? AND kind = ? AND (created_at_us, id) < (?, ?) "
        "ORDER BY created_at_us DESC, id DESC LIMIT ?",
        (caller, kind, start, after, limit),
    )
    return [Owned(*row) for row in rows]


def children(sql: Sql, caller: str, parent: str, after: str, limit: int) -> list[tuple[str, str | None]]:
    """The id of each, oldest first, with the name of its offer if it has one."""
    find(sql, caller, parent)
    start = -1
    if after:
        find(sql, caller, after)
        start = sql.query("SELECT created_at_us FROM sessions WHERE id = ?", (after,))[0][0]
    rows = sql.query(
        "SELECT s.id, served.agent FROM sessions s LEFT JOIN served ON served.id = s.id "
        "WHERE s.parent = ? AND (s.created_at_us, s.id) > (?, ?) ORDER BY s.created_at_us, s.id LIMIT ?",
        (parent, start, after, limit),
    )
    return [(session_id, agent) for session_id, agent in rows]


def find_job(sql: Sql, caller: str, job_id: str) -> JobRow:
    job = job_rows.look_up(sql, job_id)
    if job is None or job.owner != caller:
        raise NotYours("job")
    return job


def newest_jobs(sql: Sql, caller: str, after: str, limit: int) -> list[str]:
    start = find_job(sql, caller, after).created_at_ms if after else 2**62
    rows = sql.query(
        "SELECT id FROM jobs WHERE owner = ? AND (created_at_ms, id) < (?, ?) "
        "ORDER BY created_at_ms DESC, id DESC LIMIT ?",
        (caller, start, after, limit),
    )
    return [job_id for (job_id,) in rows]


def open_jobs(sql: Sql, caller: str) -> int:
    return int(sql.query("SELECT count(*) FROM jobs WHERE owner = ? AND is_open = 1", (caller,))[0][0])
