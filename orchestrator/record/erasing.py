"""The statements that remove sessions' text. `admin/erasing.py` and `admin/keeping.py` decide whose."""

from collections.abc import Sequence

from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.record import files, pacing
from orchestrator.record.allowances import BELOW
from orchestrator.record.jobs import erasing as job_erasing
from orchestrator.record.sql import Row, Sql

# What a purge must rewrite. Each of these has a statement here, in `jobs/erasing.py` or in `retention.py`.
TABLES_WITH_TEXT = (
    "transcripts",
    "files",
    "sessions",
    "set_aside",
    "waits",
    "deliveries",
    "jobs",
    "job_specs",
    "job_items",
    "runs",
    "run_events",
)

_FILE_USES = (
    "SELECT session, file, (SELECT length(base64) FROM files WHERE id = file) FROM file_uses WHERE session IN ({})"
)
_EVENTS = "FROM run_events WHERE run IN (SELECT id FROM runs WHERE session IN ({}))"
# What some sessions may have too much of for one step: the rows' keys and sizes, and how to remove one row's text.
_BULKY = (
    (
        "SELECT session, position, length(body) FROM transcripts WHERE session IN ({})",
        "DELETE FROM transcripts WHERE session = ? AND position = ?",
    ),
    (f"SELECT run, last_number, length(body) {_EVENTS}", "DELETE FROM run_events WHERE run = ? AND last_number = ?"),
    (
        "SELECT id, coalesce(length(ending), 0) + coalesce(length(chat_turn), 0) FROM runs WHERE session IN ({})",
        "DELETE FROM runs WHERE id = ?",
    ),
    (
        "SELECT id, length(arguments) + coalesce(length(note), 0) FROM waits WHERE session IN ({})",
        "DELETE FROM waits WHERE id = ?",
    ),
    (
        f"SELECT job, position, {job_erasing.ITEM_BYTES} FROM job_items "
        "WHERE session IN ({}) AND (prompt IS NOT NULL OR result IS NOT NULL)",
        "UPDATE job_items SET prompt = NULL, result = NULL WHERE job = ? AND position = ?",
    ),
)


def family_and_readers(sql: Sql, account: str) -> Sequence[Row]:
    """The sessions under an account and those that began from them. A row's last column says if it is under it."""
    seed = "allowance" if account.startswith(ALLOWANCE_PREFIX) else "id"
    return sql.query(
        f"{BELOW}, family (member) AS (SELECT id FROM sessions WHERE {seed} IN (SELECT name FROM below) "
        "UNION SELECT id FROM sessions, family WHERE parent = member), "
        "readers (member) AS (SELECT member FROM family UNION SELECT id FROM sessions, readers WHERE base = member) "
        "SELECT id, process, base, erased, id IN (SELECT member FROM family) FROM sessions "
        "WHERE id IN (SELECT member FROM readers) ORDER BY created_at_us",
        (account,),
    )


def count_erasure(sql: Sql, session_id: str) -> None:
    """A handle that loaded its history before this finds the count changed, and loads it again."""
    sql.defer("UPDATE sessions SET erasures = erasures + 1 WHERE id = ?", (session_id,))


def remove_some(sql: Sql, session_ids: Sequence[str]) -> bool:
    """One step of `remove_text`, for a few sessions that are closed. True when it was the last."""
    marks = pacing.marks(session_ids)
    for select, remove in _BULKY:
        rows, are_all = pacing.within_step(sql, select.format(marks), session_ids)
        if not are_all:
            for row in rows:
                sql.defer(remove, row[:-1])
            return False
    uses, are_all = pacing.within_step(sql, _FILE_USES.format(marks), session_ids)
    if are_all:
        remove_text(sql, session_ids, session_ids)
    else:
        files.erase(sql, uses)
    return are_all


def remove_text(sql: Sql, session_ids: Sequence[str], unerased: Sequence[str]) -> None:
    """Remove all of these sessions' text, except what `jobs/erasing.py` removes from a whole job."""
    job_erasing.erase_items(sql, session_ids)
    files.erase(sql, pacing.query_in(sql, _FILE_USES, session_ids))
    # A run's events include its sub-agents'.
    pacing.execute_in(sql, f"DELETE {_EVENTS}", [*session_ids, *_above(sql, session_ids)])
    for statement in (
        # With no process, a run that has lost its lock and still goes on can store nothing.
        "UPDATE sessions SET erased = 1, title = NULL, process = NULL WHERE id IN ({})",
        "DELETE FROM waits WHERE session IN ({})",
        "DELETE FROM runs WHERE session IN ({})",
        "DELETE FROM set_aside WHERE session IN ({})",
    ):
        pacing.execute_in(sql, statement, session_ids)
    pacing.execute_in(sql, "DELETE FROM transcripts WHERE session IN ({})", unerased)
    ask_for_purge(sql)


def ask_for_purge(sql: Sql) -> None:
    """Note that text has been erased. A purge does nothing unless that has happened since the last one began."""
    sql.execute("INSERT INTO purge (id, asked) VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET asked = purge.asked + 1")


def _above(sql: Sql, session_ids: Sequence[str]) -> set[str]:
    """The other sessions that these are below."""
    known, level = set(session_ids), session_ids
    while level:
        rows = pacing.query_in(sql, "SELECT parent FROM sessions WHERE id IN ({})", level)
        level = list({parent for (parent,) in rows if parent and parent not in known})
        known.update(level)
    return known - set(session_ids)


def leave_items(sql: Sql, items: Sequence[tuple[str, int, bytes]]) -> None:
    """Put these in transcripts that have just been erased. Each is a session, a position and a body."""
    sql.flush()
    for item in items:
        sql.defer("INSERT INTO transcripts VALUES (?, ?, ?)", item)
