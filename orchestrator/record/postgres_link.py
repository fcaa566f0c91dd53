"""Reaching a PostgreSQL server: its address, each connection's settings, and errors that never show the password."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, timeout_from_conninfo

from actors.errors import RecordError, UsageError
from orchestrator.forking import open_privately
from orchestrator.record.postgres_pooling import Db, is_in_session_mode, server_of, wrong_mode

SCHEMA = "orchestrator"
SILENCE_SECONDS = 30
BUSY_SECONDS = 60
NEEDS_TO_WRITE = (
    "This needs to write, so point ORCHESTRATOR_RECORD at the primary, as a role that may write. "
    "Commands that only read, and Orchestrator(read_only=True), work as it is."
)

# The URL may override these. They let this process notice a dead server.
_CLIENT_DEFAULTS = {
    "application_name": "orchestrator",
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": SILENCE_SECONDS * 1000,
}

# Most of these let the server notice a dead or frozen process, and so free its locks.
_TRANSACTION_SETTINGS = (
    f"SELECT set_config('search_path', '{SCHEMA}', {{is_local}}), set_config('jit', 'off', {{is_local}}), "
    f"set_config('idle_in_transaction_session_timeout', '{SILENCE_SECONDS}s', {{is_local}}), "
    f"set_config('lock_timeout', '{BUSY_SECONDS}s', {{is_local}})"
)
LOCAL_SETTINGS = _TRANSACTION_SETTINGS.format(is_local="true")
SESSION_SETTINGS = f"""{_TRANSACTION_SETTINGS.format(is_local="false")};
SET tcp_keepalives_idle = 15;
SET tcp_keepalives_interval = 5;
SET tcp_keepalives_count = 3;
SET tcp_user_timeout = '{SILENCE_SECONDS}s';
SET idle_session_timeout = 0;
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply';
"""


class PostgresServer:
    """A server's address and options, from which connections are made."""

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        given = _parse(url)
        self._read_only = read_only
        self._options: dict[str, Any] = _CLIENT_DEFAULTS | given | {"client_encoding": "UTF8"}
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        self.location = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"

    def connect(self) -> tuple[Db, bool]:
        """A connection on which nothing has been set, and whether it is to a pooler."""
        db = self._connect("any" if self._read_only else "read-write")
        if self._read_only and is_standby(db) and "," in self._options.get("host", ""):
            with suppress(psycopg.Error):  # Of several hosts, the primary knows most.
                db, standby = self._connect("primary"), db
                standby.close()
        try:
            return db, self.ping(db) != db.info.backend_pid
        except BaseException:
            db.close()
            raise

    def ping(self, db: Db) -> int:
        with self.in_time(db):
            return server_of(db)

    def check_pooler(self, db: Db, other: Db) -> None:
        """Raise unless the pooler behind these two idle connections is in session mode."""
        with self.in_time(db, other):
            if not is_in_session_mode(db, other):
                raise wrong_mode(self.location)

    def _connect(self, wanted: str) -> Db:
        options: dict[str, Any] = {"target_session_attrs": wanted} | self._options
        return open_privately(lambda: psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **options))

    @contextmanager
    def in_time(self, *connections: Db) -> Iterator[None]:
        """Limit the block's time. A pooler lets a client log in, then keeps its first statement waiting while the pool
        is full."""
        seconds, is_late = timeout_from_conninfo(self._options), threading.Event()

        def cut() -> None:
            is_late.set()
            for db in connections:
                with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(db.fileno())) as copy:
                    copy.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        except psycopg.OperationalError:
            if not is_late.is_set():
                raise
            raise RecordError(
                f"The record at {self.location} let this process log in, and then gave no answer for {seconds} "
                "seconds. A connection pooler, such as pgbouncer, does that when its pool is full. It needs "
                "pool_mode=session, and a pool_size of two for each orchestrator. To wait longer, put connect_timeout "
                "in the URL."
            ) from None
        finally:
            timer.cancel()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a driver's error into ours. Its own is left out, as it may quote a row and holds the connection's
        password."""
        try:
            yield
        except psycopg.Error as error:
            cause = (error.diag.message_primary or str(error)).partition("\n")[0].rstrip(".")
            message = f"The record at {self.location} can't be used: {cause}. {_advice(error, self._read_only)}"
            raise RecordError(message) from None


def is_standby(db: Db) -> bool:
    return db.info.parameter_status("in_hot_standby") == "on"


def _parse(url: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(url)
        # An unescaped password spills into these fields, which messages show.
        if not any("@" in str(given.get(name)) for name in ("host", "port", "dbname")):
            return given
    except (psycopg.Error, UnicodeError):
        pass
    raise UsageError(
        "The record's URL can't be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode the password (@ is %40, / is %2F, % is %25), or give that in PGPASSWORD."
    )


def _advice(error: psycopg.Error, read_only: bool) -> str:
    if isinstance(error, errors.InsufficientPrivilege) and read_only:
        return f"The role needs USAGE on the schema {SCHEMA}, and SELECT on all its tables."
    if isinstance(error, errors.SerializationFailure):
        return "The standby had to catch up. Try again, turn its hot_standby_feedback on, or read from the primary."
    if isinstance(error, errors.ReadOnlySqlTransaction) or "session is read-only" in str(error):
        return NEEDS_TO_WRITE
    if isinstance(error, errors.LockNotAvailable):
        return f"Another program has kept it locked for {BUSY_SECONDS} seconds; close that, then resume."
    if isinstance(error, errors.InsufficientPrivilege):
        return f"The role needs to own a schema named {SCHEMA}, or the right to create it."
    if isinstance(error, psycopg.OperationalError):
        return "Check that the server is up and has room, and that the URL is right, then resume."
    return "Nothing was written."
