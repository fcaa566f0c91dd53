"""Bringing a record of an earlier format up to date, when it is opened.

- All steps and the new version commit as one transaction, which has the record to itself. A process that is killed
  leaves the old format whole, and one that races with another finds the work done.
- No sealed entry, recipe or job's settings is rewritten. Readers take the JSON of every format.
- A migration is refused while a process of the earlier release has the record open, since that one could no longer book
  what it has in flight. A process that has lost its lock can't be seen, so each step also makes the old writes fail.
- From format 2, a SQLite record may be in the middle of a purge, or have indexes that one renamed. A step that changes
  a table with text must allow for both: see `sqlite_purge.py`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from actors.budget.stored_ledger import Chain
from actors.errors import RecordError, UnverifiedRecord
from actors.ports import Trust
from orchestrator import log
from orchestrator.record import days, last_use, old_waits, schema
from orchestrator.record.jobs import waking
from orchestrator.record.sql import Sql


@dataclass(frozen=True, slots=True)
class Dialect:
    """Where the two databases differ. `body_has` is the test that a `body` contains the bytes of a parameter."""

    bytes_type: str
    body_has: str
    can_drop_default: bool


SQLITE = Dialect("BLOB", "instr(body, ?) > 0", can_drop_default=False)
POSTGRES = Dialect("BYTEA", "position(? IN body) > 0", can_drop_default=True)


def version_of(sql: Sql, where: str) -> int:
    """The record's format version. Raises `RecordError` for one that this release can't read."""
    version = sql.query("SELECT max(version) FROM record_format")[0][0]
    schema.check_readable(version, where)
    return int(version)


def migrate(sql: Sql, dialect: Dialect, trust: Trust, where: str, others: Callable[[], Sequence[str]]) -> None:
    """Migrate the record to the current format. `others` describes the live processes that have it open."""
    if (version := version_of(sql, where)) == schema.FORMAT_VERSION:
        return
    if running := others():
        raise RecordError(
            f"The record at {where} has format {version}, and can't be migrated to format {schema.FORMAT_VERSION} "
            f"while an earlier release has it open ({', '.join(running[:5])}). It was left untouched. "
            "Stop those processes, then start this one again."
        )
    if not _can_seal_decisions(sql, trust):
        raise RecordError(
            f"The record at {where} has format {version}, and another HMAC key wrote it, so it was left untouched. "
            "Open it first with that key, in ORCHESTRATOR_HMAC_KEY or in the home folder. "
            "If the key is lost, point ORCHESTRATOR_RECORD at a new record."
        )
    for step in _STEPS[version - 1 :]:
        step(sql, dialect, trust)
    sql.execute("UPDATE record_format SET version = ?", (schema.FORMAT_VERSION,))
    log.warn("record_migrating", record=where, was=version, now=schema.FORMAT_VERSION)


def _can_seal_decisions(sql: Sql, trust: Trust) -> bool:
    """Whether our key is the ledgers' key, without which sealed decisions would be void. One tree may be damaged."""
    trees = sql.query(
        "SELECT DISTINCT tree FROM sessions JOIN approvals ON approvals.session = sessions.id "
        "WHERE decision IN ('approved', 'denied')"
    )
    for (tree,) in trees:
        with suppress(UnverifiedRecord):
            if next(Chain(str(tree), trust).read_page(sql), None):
                return True
    return not trees


def _to_format_2(sql: Sql, dialect: Dialect, trust: Trust) -> None:
    # Format 1 inserts four values into the ledger, and names these columns in every claim. So it can do neither now.
    sql.execute("ALTER TABLE ledger ADD COLUMN format INTEGER NOT NULL DEFAULT 1")
    if dialect.can_drop_default:  # SQLite refuses too few values even where there is one.
        sql.execute("ALTER TABLE ledger ALTER COLUMN format DROP DEFAULT")
    for table, column in (("sessions", "owner"), ("runs", "owner"), ("job_items", "worker")):
        sql.execute(f"ALTER TABLE {table} RENAME COLUMN {column} TO process")

    sql.execute(
        "CREATE TABLE ledger_days (tree TEXT NOT NULL, day BIGINT NOT NULL, first_seq BIGINT NOT NULL, "
        "last_opening_seq BIGINT NOT NULL, PRIMARY KEY (tree, day))"
    )
    days.mark_all(sql)

    _add_suspensions(sql, dialect)
    old_waits.fill_in(sql, trust, dialect.body_has)
    _add_queueing(sql)

    # Such a checkpoint doesn't say which request passed its bound. The entries do, and it is made again from them.
    exceeded = f"SELECT tree FROM checkpoints WHERE {dialect.body_has}"
    sql.execute(f"DELETE FROM checkpoints WHERE tree IN ({exceeded})", (b'"bound_exceeded":true',))

    sql.execute(
        f"CREATE TABLE set_aside (session TEXT NOT NULL, position INTEGER NOT NULL, "
        f"body {dialect.bytes_type} NOT NULL, PRIMARY KEY (session, position))"
    )
    sql.execute("INSERT INTO set_aside SELECT session, -1 - position, body FROM transcripts WHERE position < 0")
    sql.execute("DELETE FROM transcripts WHERE position < 0")

    sql.execute(f"CREATE TABLE files (id TEXT PRIMARY KEY, base64 {dialect.bytes_type} NOT NULL)")
    sql.execute("CREATE TABLE file_uses (session TEXT NOT NULL, file TEXT NOT NULL, PRIMARY KEY (session, file))")
    sql.execute("CREATE INDEX file_uses_by_file ON file_uses (file)")

    sql.execute(
        "CREATE TABLE job_arrivals (job TEXT NOT NULL, token TEXT NOT NULL, process TEXT, "
        "has_new_settings INTEGER NOT NULL, PRIMARY KEY (job, token))"
    )
    sql.execute(
        "INSERT INTO job_arrivals SELECT job, wait, NULL, max(-position) FROM job_waits WHERE position <= 0 "
        "GROUP BY job, wait"
    )
    sql.execute("DELETE FROM job_waits WHERE position <= 0")

    sql.execute("ALTER TABLE jobs ADD COLUMN dry_need TEXT")
    sql.execute("ALTER TABLE job_items ADD COLUMN has_warnings INTEGER NOT NULL DEFAULT 0")
    sql.execute("UPDATE job_items SET has_warnings = 1 WHERE substr(result, length(result) - 2, 3) = ?", (b'"]}',))
    sql.execute(
        "CREATE INDEX job_warnings ON job_items (job, has_warnings) WHERE has_warnings = 1 AND result IS NOT NULL"
    )

    is_allowance = "substr(tree, 1, 10) = 'allowance:'"
    sql.execute("CREATE TABLE allowances (id TEXT PRIMARY KEY, tree TEXT NOT NULL, parent TEXT)")
    sql.execute("CREATE INDEX allowances_by_parent ON allowances (parent)")
    sql.execute(f"INSERT INTO allowances (id, tree) SELECT DISTINCT tree, tree FROM ledger WHERE {is_allowance}")
    sql.execute("ALTER TABLE sessions ADD COLUMN allowance TEXT")
    sql.execute(f"UPDATE sessions SET allowance = tree WHERE {is_allowance}")
    sql.execute("ALTER TABLE sessions ADD COLUMN given_length INTEGER NOT NULL DEFAULT 0")

    sql.execute("ALTER TABLE sessions ADD COLUMN used_at_ms BIGINT NOT NULL DEFAULT 0")
    last_use.fill_in(sql)
    sql.execute("ALTER TABLE sessions ADD COLUMN tags TEXT NOT NULL DEFAULT ''")
    sql.execute("CREATE INDEX sessions_with_text ON sessions (created_at_us) WHERE erased <> 1")
    sql.execute(
        "CREATE TABLE purge (id INTEGER PRIMARY KEY, asked BIGINT NOT NULL, begun BIGINT NOT NULL DEFAULT 0, "
        "done BIGINT NOT NULL DEFAULT 0, at_table TEXT, at_row BIGINT NOT NULL DEFAULT 0)"
    )

    for column in ("chat TEXT", "chat_number INTEGER", f"chat_turn {dialect.bytes_type}"):
        sql.execute(f"ALTER TABLE runs ADD COLUMN {column}")
    sql.execute("CREATE UNIQUE INDEX runs_by_chat ON runs (chat, chat_number) WHERE chat IS NOT NULL")

    sql.execute(
        f"CREATE TABLE api_keys (digest TEXT PRIMARY KEY, name TEXT NOT NULL, body {dialect.bytes_type} NOT NULL, "
        "seal TEXT NOT NULL)"
    )

    while waking.is_any_due(sql, 0):  # Format 1 left an item as waiting from its decision until a worker took it.
        waking.wake_due(sql, 0)


def _add_suspensions(sql: Sql, dialect: Dialect) -> None:
    """Extend the waits to suspensions. Format 1's only waits are approvals, which have no time limit."""
    sql.execute("ALTER TABLE approvals RENAME TO waits")
    if dialect is POSTGRES:  # SQLite renames a table's own index with it.
        sql.execute("ALTER INDEX approvals_pkey RENAME TO waits_pkey")
    sql.execute("ALTER TABLE job_waits RENAME COLUMN approval TO wait")
    terms = ("seal TEXT", "kind TEXT NOT NULL DEFAULT 'approval'", "key TEXT", "allowance TEXT", "until_ms BIGINT")
    for column in (*terms, "terms_seal TEXT", "tier TEXT", "resumes TEXT", "is_open INTEGER NOT NULL DEFAULT 1"):
        sql.execute(f"ALTER TABLE waits ADD COLUMN {column}")
    for statement in (
        "UPDATE waits SET is_open = 0 WHERE decision IS NOT NULL",
        "DROP INDEX approvals_pending",
        "CREATE INDEX waits_open ON waits (asked_at_ms) WHERE is_open = 1",
        "ALTER TABLE waits ADD COLUMN caller TEXT",
        "CREATE INDEX waits_by_caller ON waits (caller, asked_at_ms, id) WHERE is_open = 1 AND caller IS NOT NULL",
        "CREATE INDEX waits_by_session ON waits (session)",
        "CREATE INDEX waits_by_key ON waits (key) WHERE key IS NOT NULL",
        "CREATE TABLE deliveries (id TEXT PRIMARY KEY, address TEXT NOT NULL, allowance TEXT NOT NULL, "
        f"at_us BIGINT NOT NULL, mark TEXT NOT NULL, body {dialect.bytes_type}, tier TEXT, seal TEXT)",
        "CREATE INDEX deliveries_by_address ON deliveries (address, at_us)",
        "CREATE INDEX deliveries_by_age ON deliveries (at_us)",
        "ALTER TABLE jobs ADD COLUMN is_asleep INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX jobs_open",
        "CREATE INDEX jobs_open ON jobs (created_at_ms) WHERE is_open = 1 AND is_asleep = 0",
        "ALTER TABLE job_waits ADD COLUMN due_at_ms BIGINT",
        "UPDATE job_waits SET due_at_ms = 0 WHERE wait IN (SELECT id FROM waits WHERE decision IS NOT NULL)",
        "CREATE INDEX job_waits_by_wait ON job_waits (wait)",
        "CREATE INDEX job_waits_by_time ON job_waits (due_at_ms)",
    ):
        sql.execute(statement)


def _add_queueing(sql: Sql) -> None:
    """Add what jobs need for priorities, start times, samples, and what `on_stop` has been told."""
    small, large = "INTEGER NOT NULL DEFAULT 0", "BIGINT NOT NULL DEFAULT 0"
    columns = {"priority": small, "not_before_ms": "BIGINT", "sample": "INTEGER"}
    columns |= dict.fromkeys(("mark", "change_mark", "ask_mark", "told_stop"), "TEXT")
    columns |= {"call_process": "TEXT", "call_failures": small, "call_at_ms": large}
    for column, kind in columns.items():
        sql.execute(f"ALTER TABLE jobs ADD COLUMN {column} {kind}")
    sql.execute("UPDATE jobs SET mark = 'migrated' WHERE is_open = 1")
    sql.execute("CREATE INDEX jobs_marked ON jobs (call_at_ms) WHERE mark IS NOT NULL")
    sql.execute("CREATE INDEX jobs_by_age ON jobs (created_at_ms)")
    sql.execute("CREATE TABLE job_stops_told (since_ms BIGINT NOT NULL)")
    sql.execute(f"ALTER TABLE job_items ADD COLUMN is_sampled {small}")
    sql.execute(
        "CREATE INDEX job_samples ON job_items (job, is_sampled, state, is_suspect, setbacks, position) "
        "WHERE is_sampled = 1"
    )


# The first takes format 1 to format 2, and so on.
_STEPS = (_to_format_2,)
