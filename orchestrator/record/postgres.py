"""The record in a PostgreSQL schema, which many machines may share.

Writers can't deadlock, because each takes its locks in one order:

1. The record's lock. A transaction that begins by locking trees shares it, and then writes only those trees' rows.
   Any other has it alone, as on SQLite, so it may read and then write whatever it likes.
2. Its trees, sorted. These are row locks, since the server's table of advisory locks holds only a few thousand.
3. One more such row, if it makes an allowance (`allowances.claim`).
4. Rows that trees have in common, sorted (`Sql.defer_common`).

A process's own lock belongs to its writing connection, so one that has lost it can commit nothing.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import psycopg

from actors.errors import RecordError
from actors.ports import Trust
from orchestrator.record import migrations, schema
from orchestrator.record.postgres_link import SCHEMA, PostgresServer
from orchestrator.record.sql import Row, Sql
from orchestrator.record.threads import STALL_SECONDS, Call, RecordThreads
from orchestrator.redaction import url_secrets

T = TypeVar("T")

# A lock with two keys can't collide with a process's, which has one.
_LOCK_CLASS = int.from_bytes(b"orch")
_RECORD_LOCK = f"{_LOCK_CLASS}, 0"
# The server's own idle timer doesn't run inside a batch, so a writer that froze there is ended by one that waited.
_END_FROZEN_WRITERS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
    "AND usename = current_user AND wait_event = 'ClientRead' "
    "AND query_start < now() - CAST(current_setting('lock_timeout') AS INTERVAL) / 2 "
    f"AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {_LOCK_CLASS} AND objsubid = 2)"
)
_TREE_LOCKS = "CREATE TABLE tree_locks (tree TEXT PRIMARY KEY)"
# On a conflict the row is locked even though the update's condition fails.
_LOCK_TREES = (
    "INSERT INTO tree_locks SELECT unnest(CAST($1 AS TEXT[])) ORDER BY 1 "
    "ON CONFLICT (tree) DO UPDATE SET tree = excluded.tree WHERE false"
)
_LAST_SEQS = (
    "SELECT name, coalesce((SELECT seq FROM ledger WHERE tree = name ORDER BY seq DESC LIMIT 1), 0) "
    "FROM unnest(CAST($1 AS TEXT[])) AS name"
)
# The server shows a lock's one key in two halves. A process's key has 60 bits, of which the highest is set.
_LIVING = (
    "SELECT pid, host(client_addr) FROM pg_locks LEFT JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND objsubid = 1 "
    "AND mode = 'ExclusiveLock' AND CAST(classid AS BIGINT) >> 27 = 1"
)
_IS_ALIVE = "SELECT CASE WHEN pg_try_advisory_lock_shared($1) THEN NOT pg_advisory_unlock_shared($1) ELSE true END"


class _Transaction:
    """A `Connection` on PostgreSQL, which takes the record's lock at its first statement."""

    def __init__(self, db: psycopg.Connection[Any], process: str, *, needs_lock: bool) -> None:
        self.process = process
        self._cursor = db.cursor()
        self._needs_lock = needs_lock

    def is_alive(self, process: str) -> bool:
        if not re.fullmatch("[0-9a-f]{15}", process):
            return False
        return bool(self._cursor.execute(_IS_ALIVE, (int(process, 16),)).fetchall()[0][0])

    def is_own_failure(self, error: BaseException) -> bool:
        if isinstance(error, psycopg.errors.ProgramLimitExceeded):  # Such as a key too long for an index.
            return False
        own = psycopg.OperationalError | psycopg.InternalError | psycopg.errors.InsufficientPrivilege
        return isinstance(error, own) or self._cursor.connection.closed

    def lock_trees(self, trees: Sequence[str]) -> Mapping[str, int]:
        self._lock_record("pg_advisory_xact_lock_shared")
        self._cursor.execute(_LOCK_TREES, (list(trees),))
        # A statement of its own, so that it sees what was committed while the first one waited.
        return dict(self._cursor.execute(_LAST_SEQS, (list(trees),)).fetchall())

    def query(self, statement: str, parameters: Row) -> Sequence[Row]:
        self._lock_record()
        return self._cursor.execute(_numbered(statement), parameters).fetchall()

    def execute(self, statement: str, parameters: Row) -> int:
        self._lock_record()
        return self._cursor.execute(_numbered(statement), parameters).rowcount

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._lock_record()
        if len(rows) == 1:
            self._cursor.execute(_numbered(statement), rows[0])
        else:
            self._cursor.executemany(_numbered(statement), rows)

    def _lock_record(self, function: str = "pg_advisory_xact_lock") -> None:
        if self._needs_lock:
            self._needs_lock = False
            self._cursor.execute(f"SELECT {function}({_RECORD_LOCK})")


class _Channel:
    """One connection at a time, made when it is needed."""

    def __init__(
        self, link: PostgresServer, begin: str, set_up: Callable[[psycopg.Connection[Any]], None] | None = None
    ) -> None:
        self._link = link
        self._begin = begin
        self._set_up = set_up
        self._db: psycopg.Connection[Any] | None = None
        self._closed = False

    @contextmanager
    def transaction(self) -> Iterator[psycopg.Connection[Any]]:
        with self._link.explained():
            db = self._begun()
            try:
                yield db
                if db.execute("COMMIT").statusmessage != "COMMIT":
                    raise RecordError(f"The record at {self._link.location} refused a statement. Nothing was written.")
            except BaseException as error:
                try:
                    db.rollback()
                    if isinstance(error, psycopg.errors.LockNotAvailable):
                        db.execute(_END_FROZEN_WRITERS)
                except psycopg.Error:
                    db.close()
                raise

    def open(self, _: Call) -> None:
        with self._link.explained():
            self._closed = False
            self._connect()

    def close(self) -> None:
        self._closed = True
        if self._db:
            with suppress(psycopg.Error):  # The server would free it only a moment after the close.
                self._db.execute("SELECT pg_advisory_unlock_all()")
            self._db.close()

    def _begun(self) -> psycopg.Connection[Any]:
        """A connection that died while idle is replaced here, where no work has run on it yet."""
        if self._closed:
            raise RecordError(f"The record at {self._link.location} has been closed.")
        if self._db:
            try:
                self._db.execute(self._begin)
                return self._db
            except psycopg.Error:
                self._db.close()
        db = self._connect()
        db.execute(self._begin)
        return db

    def _connect(self) -> psycopg.Connection[Any]:
        db = self._link.connect()
        try:
            if self._set_up:
                self._set_up(db)
        except BaseException:
            db.close()
            raise
        self._db = db
        return db


class PostgresRecord:
    """The `Database` in a PostgreSQL schema."""

    _trust: Trust

    def __init__(self, url: str) -> None:
        self.secrets = url_secrets(url)
        self._link = PostgresServer(url)
        self.threads = RecordThreads(self.location)
        self._process = ""
        self._writer = _Channel(self._link, "BEGIN ISOLATION LEVEL READ COMMITTED", self._become_process)
        self._reader = _Channel(self._link, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    @property
    def location(self) -> str:
        return self._link.location

    async def open(self, trust: Trust) -> None:
        self._trust = trust
        await self.threads.write(self._writer.open)
        await self.threads.read(self._reader.open)

    async def transact(self, work: Callable[[Sql], T]) -> T:
        return await self.threads.write(partial(self._transact, work))

    async def read(self, work: Callable[[Sql], T]) -> T:
        return await self.threads.read(partial(self._read, work))

    async def purge(self) -> bool:
        """PostgreSQL keeps deleted rows until it vacuums, and its log for as long as its operator chooses."""
        return False

    async def aclose(self) -> None:
        await self.threads.close(self._close, STALL_SECONDS)

    def _close(self) -> None:
        self._writer.close()
        self._reader.close()

    def _transact(self, work: Callable[[Sql], T], call: Call) -> T:
        with self._writer.transaction() as db:
            return Sql(_Transaction(db, self._process, needs_lock=True), call).perform(work)

    def _read(self, work: Callable[[Sql], T], call: Call) -> T:
        with self._reader.transaction() as db:
            return Sql(_Transaction(db, self._process, needs_lock=False), call).perform(work)

    def _become_process(self, db: psycopg.Connection[Any]) -> None:
        if not _tables(db):
            self._create(db)
        if "record_format" not in _tables(db):
            raise RecordError(
                f"The schema {SCHEMA} at {self.location} holds other tables. Point ORCHESTRATOR_RECORD at another "
                "database."
            )
        sql = Sql(_Transaction(db, "", needs_lock=False))
        if migrations.version_of(sql, self.location) < schema.FORMAT_VERSION:
            db.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            db.execute(f"SELECT pg_advisory_xact_lock({_RECORD_LOCK})")
            db.execute("LOCK TABLE record_format")
            migrations.migrate(sql, migrations.POSTGRES, self._trust, self.location, lambda: _describe_living(db))
            db.execute("COMMIT")
        key = 1 << 59 | secrets.randbits(59)
        db.execute("SELECT pg_advisory_lock($1)", (key,))
        # Again, so that a later release's migration has either seen our lock or been seen here.
        migrations.version_of(sql, self.location)
        self._process = f"{key:x}"

    def _create(self, db: psycopg.Connection[Any]) -> None:
        if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise RecordError(f"The database at {self.location} is in {encoding}. Create one with ENCODING 'UTF8'.")
        db.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        db.execute(f"SELECT pg_advisory_xact_lock({_RECORD_LOCK})")
        if not _tables(db):
            # IF NOT EXISTS would ask for a right that the owner of a ready-made schema may lack.
            if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = $1", (SCHEMA,)).fetchall():
                db.execute(f"CREATE SCHEMA {SCHEMA}")
            db.execute(";".join([*schema.statements(migrations.POSTGRES.bytes_type), _TREE_LOCKS]))
        db.execute("COMMIT")


def _describe_living(db: psycopg.Connection[Any]) -> list[str]:
    return [f"connection {pid}, from {address or 'an unknown address'}" for pid, address in db.execute(_LIVING)]


def _tables(db: psycopg.Connection[Any]) -> set[str]:
    return {name for (name,) in db.execute("SELECT tablename FROM pg_tables WHERE schemaname = $1", (SCHEMA,))}


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    """PostgreSQL writes its parameters as $1, $2 and so on."""
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], statement)
