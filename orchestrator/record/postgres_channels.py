"""A record's connections to PostgreSQL, which are made again when they die, and kept safe behind a pooler."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

import psycopg

from actors.errors import RecordError
from orchestrator.record.postgres_link import LOCAL_SETTINGS, SESSION_SETTINGS, PostgresServer
from orchestrator.record.postgres_pipeline import Pipeline
from orchestrator.record.postgres_pooling import Db
from orchestrator.record.threads import Call

T = TypeVar("T")

# A lock with two keys can't collide with a process's, which has one.
LOCK_CLASS = int.from_bytes(b"orch")
# The server's own idle timer doesn't run inside a batch, so a writer that froze there is ended by one that waited.
_END_FROZEN_WRITERS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
    "AND usename = current_user AND wait_event = 'ClientRead' "
    "AND query_start < now() - CAST(current_setting('lock_timeout') AS INTERVAL) / 2 "
    f"AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {LOCK_CLASS} AND objsubid = 2)"
)
# The server shows a lock's one key in two halves. A process's key has 60 bits, of which the highest is set.
PROCESS_LOCKS = (
    "(SELECT pid, to_hex(CAST(classid AS BIGINT) << 32 | CAST(objid AS BIGINT)) AS process FROM pg_locks "
    "WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
    "AND objsubid = 1 AND mode = 'ExclusiveLock' AND CAST(classid AS BIGINT) >> 27 = 1) AS process_locks"
)
# A lock on another connection is freed by ending that, unless it is at work or has gone to another program.
_FREE_LOCK = (
    "SELECT CASE WHEN pid = pg_backend_pid() THEN pg_advisory_unlock_all() IS NULL "
    "WHEN state = 'idle' AND application_name = current_setting('application_name') "
    f"THEN pg_terminate_backend(pid, 1000) END FROM {PROCESS_LOCKS} JOIN pg_stat_activity USING (pid) "
    "WHERE process = $1"
)
_MARK_CONNECTION = (
    f"SELECT set_config('orchestrator.process', process, false) FROM {PROCESS_LOCKS} "
    "WHERE process = $1 AND pid = pg_backend_pid()"
)
# Plain SQL can't raise an error of its own, but the error for text that is no number quotes that text.
_FAIL_UNLESS_MARKED = (
    "SELECT CAST(CASE WHEN current_setting('orchestrator.process', true) = '{}' THEN '1' "
    "ELSE 'the pooler has lent the connection that holds this process''s lock to another client' END AS INTEGER)"
)
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
BEGIN_WRITING = "BEGIN ISOLATION LEVEL READ COMMITTED"


class _Channel:
    """One connection at a time, made when it is needed."""

    def __init__(self, link: PostgresServer) -> None:
        self.is_pooled = False
        self._link = link
        self._db: Db | None = None
        self._closed = False
        self._in_use = threading.Lock()

    def transact(self, work: Callable[[Pipeline], T], call: Call) -> T:
        """A connection that died while idle fails the first round trip, and the work begins again on a new one."""
        with self._in_use, self._link.explained():
            may_be_dead = self._db is not None and not self._db.closed
            while True:
                pipeline = Pipeline(db := self._connected(), self._opening())
                try:
                    result = work(pipeline)
                    pipeline.commit()
                    return result
                except BaseException as error:
                    call.asking()
                    pipeline.close()
                    self._end_failed(db, error)
                    if not pipeline.failed_to_begin:
                        raise
                    db.close()
                    if not may_be_dead:
                        raise
                    may_be_dead = False

    def open(self) -> None:
        with self._in_use, self._link.explained():
            self._closed = False
            self._connected()

    def close(self) -> None:
        self._closed = True
        if self._db:
            self._db.close()
            self._db = None

    def _connected(self) -> Db:
        if self._closed:
            raise RecordError(f"The record at {self._link.location} has been closed.")
        if self._db is None or self._db.closed:
            db, self.is_pooled = self._link.connect()
            try:
                self._set_up(db)
            except BaseException:
                db.close()
                raise
            self._db = db
        return self._db

    def _end_failed(self, db: Db, error: BaseException) -> None:
        try:
            db.rollback()
            if isinstance(error, psycopg.errors.LockNotAvailable):
                self._after_waiting(db)
        except psycopg.Error:
            db.close()

    def _set_up(self, db: Db) -> None:
        raise NotImplementedError

    def _opening(self) -> list[str]:
        raise NotImplementedError

    def _after_waiting(self, db: Db) -> None:
        """Called when a wait for a lock has run out."""


class ReadingChannel(_Channel):
    """The connection that reads. Behind a pooler it keeps nothing in its session, so it is right in any mode.

    `just_before` is a query that opens each transaction, and is answered just before its snapshot is taken.
    """

    def __init__(self, link: PostgresServer, just_before: str = "") -> None:
        super().__init__(link)
        self._just_before = [_BEGIN_READING, just_before, "COMMIT"] if just_before else []

    def rows_from_just_before(self, begun: Pipeline) -> list[tuple[str, ...]]:
        return begun.opening[1].fetchall()

    def check_pooler(self, db: Db) -> None:
        """Lends this connection as the second that the check needs, since a pool may have no room for a third."""
        with self._in_use:
            if self._db:
                try:
                    self._link.ping(self._db)
                except psycopg.Error:
                    self._db.close()
            self._link.check_pooler(db, self._connected())

    def _set_up(self, db: Db) -> None:
        if self.is_pooled:
            db.prepare_threshold = None
        else:
            db.execute(SESSION_SETTINGS)

    def _opening(self) -> list[str]:
        return [*self._just_before, _BEGIN_READING, *([LOCAL_SETTINGS] if self.is_pooled else [])]


class WritingChannel(_Channel):
    """The connection that writes, and holds the process's lock. `become_process` takes that, and gives its name."""

    def __init__(self, link: PostgresServer, reader: ReadingChannel, become_process: Callable[[Db], str]) -> None:
        super().__init__(link)
        self.process = ""
        self._reader = reader
        self._become_process = become_process

    def close(self) -> None:
        if self._db:
            with suppress(psycopg.Error, RecordError):
                self._unlock(self._db)
        super().close()

    def _unlock(self, db: Db) -> None:
        """Free the process lock now. The server frees it a moment after the close, and a pooler that changed mode
        never."""
        if not self.is_pooled:
            db.execute("SELECT pg_advisory_unlock_all()")
            return
        with closing(self._link.connect()[0] if db.closed else db) as usable, self._link.in_time(usable):
            usable.execute(_FREE_LOCK, (self.process,), prepare=False)

    def _set_up(self, db: Db) -> None:
        if self.is_pooled:
            self._reader.check_pooler(db)
            # A pooler may have been told not to clear up after its clients.
            db.execute("DEALLOCATE ALL; SELECT pg_advisory_unlock_all()")
            if self.process:
                db.execute(_FREE_LOCK, (self.process,))
        db.execute(SESSION_SETTINGS)
        self.process = self._become_process(db)
        if self.is_pooled:
            db.execute(_MARK_CONNECTION, (self.process,))

    def _opening(self) -> list[str]:
        """The statements that begin a write. A pooler's mode can change, so they check that the lock is on this
        connection."""
        return [BEGIN_WRITING, _FAIL_UNLESS_MARKED.format(self.process)] if self.is_pooled else [BEGIN_WRITING]

    def _after_waiting(self, db: Db) -> None:
        db.execute(_END_FROZEN_WRITERS)
