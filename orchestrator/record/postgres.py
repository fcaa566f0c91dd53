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
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import psycopg

from actors.errors import RecordError
from actors.ports import Trust
from orchestrator.record import migrations, schema
from orchestrator.record.postgres_channels import (
    BEGIN_WRITING,
    LOCK_CLASS,
    PROCESS_LOCKS,
    ReadingChannel,
    WritingChannel,
)
from orchestrator.record.postgres_link import NEEDS_TO_WRITE, SCHEMA, PostgresServer
from orchestrator.record.postgres_pipeline import Cursor, Pipeline
from orchestrator.record.postgres_pooling import Db
from orchestrator.record.sql import Row, Sql
from orchestrator.record.threads import STALL_SECONDS, Call, RecordThreads
from orchestrator.redaction import url_secrets

T = TypeVar("T")

_RECORD_LOCK = f"{LOCK_CLASS}, 0"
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
_LIVING = f"SELECT pid, host(client_addr) FROM {PROCESS_LOCKS} LEFT JOIN pg_stat_activity USING (pid)"
# Slower than trying the lock, but right even on the connection that holds it.
_IS_LISTED = f"SELECT count(*) > 0 FROM {PROCESS_LOCKS} WHERE process = $1"
_MAY_WRITE = f"SELECT has_table_privilege('{SCHEMA}.ledger', 'INSERT')"
_IS_ALIVE = "SELECT CASE WHEN pg_try_advisory_lock_shared($1) THEN NOT pg_advisory_unlock_shared($1) ELSE true END"


class PostgresTransaction:
    """A `Connection` on PostgreSQL, which takes the record's lock at its first statement if it `needs_lock`.

    One that `only_looks` finds who is alive without trying their locks.
    """

    def __init__(self, pipeline: Pipeline, process: str, *, needs_lock: bool, only_looks: bool = False) -> None:
        self.process = process
        self.pipeline = pipeline
        self._needs_lock = needs_lock
        self._only_looks = only_looks

    def is_alive(self, process: str) -> bool:
        if not re.fullmatch("[0-9a-f]{15}", process):
            return False
        statement, key = (_IS_LISTED, process) if self._only_looks else (_IS_ALIVE, int(process, 16))
        return bool(self.pipeline.ask(statement, (key,)).fetchall()[0][0])

    def is_own_failure(self, error: BaseException) -> bool:
        if isinstance(error, psycopg.errors.ProgramLimitExceeded):  # Such as a key too long for an index.
            return False
        own = psycopg.OperationalError | psycopg.InternalError | psycopg.errors.InsufficientPrivilege
        return isinstance(error, own) or self.pipeline.db.closed or not self.pipeline.has_begun

    def lock_trees(self, trees: Sequence[str]) -> Mapping[str, int]:
        cursor = self.begin_locking(trees)
        self.pipeline.send()
        return dict(cursor.fetchall())

    def begin_locking(self, trees: Sequence[str]) -> Cursor:
        """What follows waits for the locks at the server. The cursor will have each tree's last sequence number."""
        self._lock_record("pg_advisory_xact_lock_shared")
        self.pipeline.add(_LOCK_TREES, (list(trees),))
        # A statement of its own, so that it sees what was committed while the first one waited.
        return self.pipeline.add(_LAST_SEQS, (list(trees),))

    def query(self, statement: str, parameters: Row) -> Sequence[Row]:
        self._lock_record()
        return self.pipeline.ask(_numbered(statement), parameters).fetchall()

    def execute(self, statement: str, parameters: Row) -> int:
        self._lock_record()
        return self.pipeline.ask(_numbered(statement), parameters).rowcount

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._lock_record()
        self.pipeline.add_many(_numbered(statement), rows)

    def _lock_record(self, function: str = "pg_advisory_xact_lock") -> None:
        if self._needs_lock:
            self._needs_lock = False
            self.pipeline.add(f"SELECT {function}({_RECORD_LOCK})")


class _PipelinedSql(Sql):
    """A transaction whose first writes go out with its locks, and whose last go out with its commit."""

    _connection: PostgresTransaction

    def lock_trees(self, trees: Sequence[str], first: Callable[[], object] | None = None) -> Mapping[str, int]:
        if not (trees and first):
            return super().lock_trees(trees, first)
        cursor = self._connection.begin_locking(trees)
        first()
        self.flush()
        return dict(cursor.fetchall())

    def flush(self) -> None:
        super().flush()
        self._send(self._connection.pipeline.send)

    def finish(self) -> None:
        super().finish()
        pipeline = self._connection.pipeline
        if not pipeline.has_begun:  # Its caller may give up while it waits for a lock.
            self._send(pipeline.send)
        self._send(pipeline.commit)


class PostgresRecord:
    """The `Database` in a PostgreSQL schema."""

    _trust: Trust

    def __init__(self, url: str) -> None:
        self.secrets = url_secrets(url)
        self._link = PostgresServer(url)
        self.threads = RecordThreads(self.location)
        self._reader = ReadingChannel(self._link)
        self._writer = WritingChannel(self._link, self._reader, self._become_process)

    @property
    def location(self) -> str:
        return self._link.location

    async def open(self, trust: Trust) -> None:
        self._trust = trust
        await self.threads.read(lambda _: self._reader.open())
        await self.threads.write(lambda _: self._writer.open())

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
        def perform(pipeline: Pipeline) -> T:
            connection = PostgresTransaction(pipeline, self._writer.process, needs_lock=True)
            return _PipelinedSql(connection, call).perform(work)

        return self._writer.transact(perform, call)

    def _read(self, work: Callable[[Sql], T], call: Call) -> T:
        def perform(pipeline: Pipeline) -> T:
            process, only_looks = self._writer.process, self._reader.is_pooled
            connection = PostgresTransaction(pipeline, process, needs_lock=False, only_looks=only_looks)
            return Sql(connection, call).perform(work)

        return self._reader.transact(perform, call)

    def _become_process(self, db: Db) -> str:
        if not tables(db):
            self._create(db)
        if "record_format" not in tables(db):
            raise other_tables(self.location)
        if not db.execute(_MAY_WRITE).fetchall()[0][0]:
            raise RecordError(f"The record at {self.location} can't be written by this role. {NEEDS_TO_WRITE}")
        sql = _PipelinedSql(PostgresTransaction(Pipeline(db), "", needs_lock=False))
        if migrations.version_of(sql, self.location) < schema.FORMAT_VERSION:
            db.execute(BEGIN_WRITING)
            db.execute(f"SELECT pg_advisory_xact_lock({_RECORD_LOCK})")
            db.execute("LOCK TABLE record_format")
            migrations.migrate(sql, migrations.POSTGRES, self._trust, self.location, lambda: _describe_living(db))
            sql.finish()
        key = 1 << 59 | secrets.randbits(59)
        db.execute("SELECT pg_advisory_lock($1)", (key,))
        # Again, so that a later release's migration has either seen our lock or been seen here.
        migrations.version_of(sql, self.location)
        return f"{key:x}"

    def _create(self, db: Db) -> None:
        if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise RecordError(f"The database at {self.location} is in {encoding}. Create one with ENCODING 'UTF8'.")
        db.execute(BEGIN_WRITING)
        db.execute(f"SELECT pg_advisory_xact_lock({_RECORD_LOCK})")
        if not tables(db):
            # IF NOT EXISTS would ask for a right that the owner of a ready-made schema may lack.
            if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = $1", (SCHEMA,)).fetchall():
                db.execute(f"CREATE SCHEMA {SCHEMA}")
            db.execute(";".join([*schema.statements(migrations.POSTGRES.bytes_type), _TREE_LOCKS]))
        db.execute("COMMIT")


def other_tables(location: str) -> RecordError:
    return RecordError(
        f"The schema {SCHEMA} at {location} holds other tables. Point ORCHESTRATOR_RECORD at another database."
    )


def _describe_living(db: Db) -> list[str]:
    return [f"connection {pid}, from {address or 'an unknown address'}" for pid, address in db.execute(_LIVING)]


def tables(db: Db) -> set[str]:
    return {name for (name,) in db.execute("SELECT tablename FROM pg_tables WHERE schemaname = $1", (SCHEMA,))}


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    """PostgreSQL writes its parameters as $1, $2 and so on."""
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], statement)
