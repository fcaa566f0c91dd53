"""The record in a PostgreSQL schema, which many machines may share.

Writers can't deadlock, because each takes its locks in one order:

1. The record's lock. A transaction that begins by locking trees shares it, and then writes only those trees' rows.
   Any other has it alone, as on SQLite, so it may read and then write whatever it likes.
2. Its trees, sorted. These are row locks, since the server's table of advisory locks holds only a few thousand.
3. One more such row, if it makes an allowance (`allowances.claim`).
4. Rows that trees have in common, sorted (`Sql.defer_common`).

A process's own lock belongs to its writing connection, so one that has lost it can commit nothing.
"""

import secrets
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from actors.errors import RecordError
from actors.ports import Trust
from orchestrator.record import migrations, schema
from orchestrator.record.postgres_channels import (
    BEGIN_WRITING,
    PROCESS_LOCKS,
    ReadingChannel,
    WritingChannel,
)
from orchestrator.record.postgres_link import NEEDS_TO_WRITE, SCHEMA, PostgresServer
from orchestrator.record.postgres_pipeline import Pipeline
from orchestrator.record.postgres_pooling import Db
from orchestrator.record.postgres_transaction import RECORD_LOCK, PipelinedSql, PostgresTransaction
from orchestrator.record.sql import Sql
from orchestrator.record.threads import STALL_SECONDS, Call, RecordThreads
from orchestrator.redaction import url_secrets

T = TypeVar("T")

_TREE_LOCKS = "CREATE TABLE tree_locks (tree TEXT PRIMARY KEY)"
_LIVING = f"SELECT pid, host(client_addr) FROM {PROCESS_LOCKS} LEFT JOIN pg_stat_activity USING (pid)"
_MAY_WRITE = f"SELECT has_table_privilege('{SCHEMA}.ledger', 'INSERT')"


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
        """Return False: PostgreSQL keeps deleted rows until it vacuums, and its log for as long as its operator
        chooses."""
        return False

    async def aclose(self) -> None:
        await self.threads.close(self._close, STALL_SECONDS)

    def _close(self) -> None:
        self._writer.close()
        self._reader.close()

    def _transact(self, work: Callable[[Sql], T], call: Call) -> T:
        def perform(pipeline: Pipeline) -> T:
            connection = PostgresTransaction(pipeline, self._writer.process, needs_lock=True)
            return PipelinedSql(connection, call).perform(work)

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
        if self._format_of(db) < schema.FORMAT_VERSION:
            self._migrate(db)
        key = 1 << 59 | secrets.randbits(59)
        db.execute("SELECT pg_advisory_lock($1)", (key,))
        self._format_of(db)  # Again, so that a later release's migration has either seen our lock or been seen here.
        return f"{key:x}"

    def _format_of(self, db: Db) -> int:
        with closing(Pipeline(db)) as pipeline:
            return migrations.version_of(Sql(PostgresTransaction(pipeline, "", needs_lock=False)), self.location)

    def _migrate(self, db: Db) -> None:
        # In a pipeline, psycopg drops its prepared statements one statement late after a change to a table.
        threshold, db.prepare_threshold = db.prepare_threshold, None
        with closing(Pipeline(db, [BEGIN_WRITING])) as pipeline:
            sql = PipelinedSql(PostgresTransaction(pipeline, "", needs_lock=True))
            sql.execute("LOCK TABLE record_format")
            migrations.migrate(sql, migrations.POSTGRES, self._trust, self.location, partial(_describe_living, sql))
            sql.finish()
        db.prepare_threshold = threshold

    def _create(self, db: Db) -> None:
        if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise RecordError(f"The database at {self.location} is in {encoding}. Create one with ENCODING 'UTF8'.")
        db.execute(BEGIN_WRITING)
        db.execute(f"SELECT pg_advisory_xact_lock({RECORD_LOCK})")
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


def _describe_living(sql: Sql) -> list[str]:
    return [f"connection {pid}, from {address or 'an unknown address'}" for pid, address in sql.query(_LIVING)]


def tables(db: Db) -> set[str]:
    return {name for (name,) in db.execute("SELECT tablename FROM pg_tables WHERE schemaname = $1", (SCHEMA,))}
