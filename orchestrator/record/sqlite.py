"""The record in one SQLite file, which the processes of one machine may share."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import orjson

from actors.errors import RecordError
from actors.ports import Trust
from orchestrator.record import migrations, schema, sqlite_forks
from orchestrator.record.process_locks import ProcessLocks
from orchestrator.record.sql import Row, Sql
from orchestrator.record.threads import Call, RecordThreads

T = TypeVar("T")

BUSY_SECONDS = 60
_MAX_LOG_BYTES = 4 * 2**20
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = ON",
    "legacy_alter_table = ON",  # So that someone's own view doesn't follow a table that the purge renames and drops.
    "wal_autocheckpoint = 0",  # See _checkpoint.
    f"journal_size_limit = {_MAX_LOG_BYTES}",  # So that the size of the log's file shows when one is due.
)


class SqliteConnection:
    """A `Connection` on SQLite. `options` are the parameters of SQLite's URI."""

    def __init__(self, path: Path, locks: ProcessLocks, options: str = "") -> None:
        self._path = path
        self._locks = locks
        self.db = sqlite3.connect(
            f"{path.as_uri()}?{options}", uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self.db.text_factory = lambda text: text.decode(errors="replace")
        self.process = ""

    def close(self) -> None:
        self.db.close()

    def tables(self) -> set[str]:
        return {name for (name,) in self.query("SELECT name FROM sqlite_master", ())}

    def is_alive(self, process: str) -> bool:
        return self._locks.is_alive(process)

    def is_own_failure(self, error: BaseException) -> bool:
        """Whether an error is the record's. Plain SQLITE_ERROR is a statement's mistake, though Python calls it
        operational. A bare error is damage."""
        is_operational = type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError, sqlite3.InternalError)
        return is_operational and getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_ERROR

    def lock_trees(self, trees: Sequence[str]) -> Mapping[str, int]:
        """Read each tree's last sequence number. No lock is taken, as a writing transaction has the whole file."""
        statement = "SELECT value, (SELECT max(seq) FROM ledger WHERE tree = value) FROM json_each(?)"
        rows = self.query(statement, (orjson.dumps(trees).decode(),))
        return {tree: seq if isinstance(seq, int) else -(seq is not None) for tree, seq in rows}

    def query(self, statement: str, parameters: Row) -> Sequence[Row]:
        return self.db.execute(statement, parameters).fetchall()

    def execute(self, statement: str, parameters: Row) -> int:
        return self.db.execute(statement, parameters).rowcount

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        self.db.executemany(statement, rows)

    @contextmanager
    def transaction(self, mode: str) -> Iterator[None]:
        with explained(self._path):
            self.db.execute(f"BEGIN {mode}")
            try:
                yield
                self.db.execute("COMMIT")
            finally:
                self.db.rollback()


class SqliteRecord:
    """The `Database` in a SQLite file."""

    _writer: SqliteConnection
    _reader: SqliteConnection
    _checkpointer: SqliteConnection
    secrets: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._log_path = f"{self._path}-wal"
        self._locks = ProcessLocks(self._path)
        self._connections: list[SqliteConnection] = []
        self.threads = RecordThreads(self.location)

    @property
    def location(self) -> str:
        return str(self._path)

    async def open(self, trust: Trust) -> None:
        await self.threads.write(partial(self._open, trust))

    async def transact(self, work: Callable[[Sql], T]) -> T:
        return await self.threads.write(partial(self._transact, work))

    async def read(self, work: Callable[[Sql], T]) -> T:
        return await self.threads.read(partial(self._read, work))

    async def purge(self) -> bool:
        from orchestrator.record.sqlite_purge import purge

        with suppress(RecordError):
            return await purge(self._path, self.transact, self._directly)
        return False

    async def aclose(self) -> None:
        await self.threads.close(self._close, BUSY_SECONDS)
        if not self.threads.is_inherited:
            self._locks.release()  # Even if a thread is stalled, so that others see the open holds as lost.

    def _open(self, trust: Trust, call: Call) -> None:
        with explained(self._path):
            sqlite_forks.close_inherited(self._path)
            sqlite_forks.OPEN[self] = sqlite_forks.Opened(self._path, self._locks, self.threads)
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing a descriptor drops the process's SQLite locks on that file, so an existing one is not opened.
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            elif not is_writable(self._path):  # SQLite would open it, and leave a log beside it that can't be written.
                raise PermissionError("it or its folder is read-only")
            self._writer, self._reader, self._checkpointer = self._connect(), self._connect(), self._connect()
            with self._locks.opening(BUSY_SECONDS):
                self._prepare(self._writer, trust)
            self._writer.process = self._locks.current()
            self._reader.db.execute("PRAGMA query_only = ON")

    def _connect(self) -> SqliteConnection:
        self._connections.append(SqliteConnection(self._path, self._locks))
        sqlite_forks.OPEN[self].connections.append(self._connections[-1].db)
        return self._connections[-1]

    def _prepare(self, writer: SqliteConnection, trust: Trust) -> None:
        tables = writer.tables()
        if "record_format" in tables:
            version = migrations.version_of(Sql(writer), self.location)
        elif tables:
            raise other_database(self._path)
        for connection in (writer, self._checkpointer):
            for pragma in _PRAGMAS:
                connection.query(f"PRAGMA {pragma}", ())
        if not tables:
            with writer.transaction("IMMEDIATE"):
                for statement in schema.statements(migrations.SQLITE.bytes_type):
                    writer.db.execute(statement)
        elif version < schema.FORMAT_VERSION:
            with writer.transaction("IMMEDIATE"):
                migrations.migrate(Sql(writer), migrations.SQLITE, trust, self.location, self._locks.describe_living)

    def _transact(self, work: Callable[[Sql], T], call: Call) -> T:
        if self._log_is_full():
            self._checkpoint()
        with self._writer.transaction("IMMEDIATE"):
            call.answered()  # An abandoned call must not take a new lock.
            if (process := self._locks.current()) != self._writer.process:
                migrations.version_of(
                    Sql(self._writer), self.location
                )  # Unseen, we held up no later release's migration.
                self._writer.process = process
            return Sql(self._writer, call).perform(work)

    def _log_is_full(self) -> bool:
        try:
            return os.stat(self._log_path).st_size > _MAX_LOG_BYTES
        except OSError:
            return False

    def _checkpoint(self) -> None:
        """Copies the log into the file while no process can write.

        SQLite's automatic checkpoint lets others write meanwhile, and before 3.51.3 a write that restarts the log just
        then can be lost (the "WAL-reset bug"). Purging and closing lock writers out by themselves.
        """
        with self._writer.transaction("IMMEDIATE"):
            self._checkpointer.query("PRAGMA wal_checkpoint(PASSIVE)", ())

    async def _directly(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self.threads.write(lambda _: work(self._writer.db))

    def _read(self, work: Callable[[Sql], T], call: Call) -> T:
        with self._reader.transaction("DEFERRED"):
            self._reader.process = self._writer.process
            return Sql(self._reader, call).perform(work)

    def _close(self) -> None:
        sqlite_forks.OPEN.pop(self, None)
        for connection in self._connections:
            connection.close()
        self._locks.release()


def is_writable(path: Path) -> bool:
    """Whether the record can be written. SQLite keeps files beside it, so its folder counts too."""
    return all(os.access(each, os.W_OK, effective_ids=True) for each in (path, path.parent))


def other_database(path: Path) -> RecordError:
    return RecordError(f"{path} is some other database. Point ORCHESTRATOR_RECORD at a new file.")


@contextmanager
def explained(path: Path, *, is_reading: bool = False) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            advice = "Restore it from a copy, or point ORCHESTRATOR_RECORD at a new file."
        elif name.startswith("SQLITE_BUSY"):
            advice = f"Another program has kept it locked for {BUSY_SECONDS} seconds; close that, then resume."
        elif is_reading:
            advice = (
                "Check that it is the record's file, and that this user may read it and any -wal and -shm beside it."
            )
        elif name.startswith("SQLITE_READONLY") or (isinstance(error, PermissionError) and os.path.exists(path)):
            advice = (
                "This needs to write to it and its folder. Allow that, or point ORCHESTRATOR_RECORD at a copy in a "
                "folder that can be written. Commands that only read, and Orchestrator(read_only=True), work as it is."
            )
        elif isinstance(error, OSError) and not os.path.exists(path):
            advice = "Point ORCHESTRATOR_RECORD at a file in a folder that has room and can be written."
        else:
            advice = "Check that its disk has room and its folder can be written, then resume."
        raise RecordError(f"The record at {path} can't be used: {error}. {advice}") from error
