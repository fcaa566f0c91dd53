"""Reaching a PostgreSQL server: its address, each connection's settings, and errors that never show the password."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from actors.errors import RecordError, UsageError
from orchestrator.forking import open_privately

SCHEMA = "orchestrator"
SILENCE_SECONDS = 30
BUSY_SECONDS = 60

# The URL may override these. They let this process notice a dead server.
_CLIENT_DEFAULTS = {
    "application_name": "orchestrator",
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": SILENCE_SECONDS * 1000,
    "target_session_attrs": "read-write",
}

# These let the server notice a dead or frozen process, and so free its locks.
_SERVER_SETTINGS = f"""
SET search_path = {SCHEMA};
SET tcp_keepalives_idle = 15;
SET tcp_keepalives_interval = 5;
SET tcp_keepalives_count = 3;
SET tcp_user_timeout = '{SILENCE_SECONDS}s';
SET idle_in_transaction_session_timeout = '{SILENCE_SECONDS}s';
SET idle_session_timeout = 0;
SET lock_timeout = '{BUSY_SECONDS}s';
SET jit = off;
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply';
"""


class PostgresServer:
    """A server's address and options, from which connections are made."""

    def __init__(self, url: str) -> None:
        given = _parse(url)
        self._options: dict[str, Any] = _CLIENT_DEFAULTS | given | {"client_encoding": "UTF8"}
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        self.location = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"

    def connect(self) -> psycopg.Connection[Any]:
        db = open_privately(lambda: psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **self._options))
        try:
            db.execute(_SERVER_SETTINGS)
        except BaseException:
            db.close()
            raise
        return db

    @contextmanager
    def explained(self) -> Iterator[None]:
        """The driver's own error is left out: its details may quote a row, and it holds the connection's password."""
        try:
            yield
        except psycopg.Error as error:
            cause = (error.diag.message_primary or str(error)).partition("\n")[0].rstrip(".")
            message = f"The record at {self.location} can't be used: {cause}. {_advice(error)}"
            raise RecordError(message) from None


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


def _advice(error: psycopg.Error) -> str:
    if isinstance(error, errors.LockNotAvailable):
        return f"Another program has kept it locked for {BUSY_SECONDS} seconds; close that, then resume."
    if isinstance(error, errors.InsufficientPrivilege):
        return f"The role needs to own a schema named {SCHEMA}, or the right to create it."
    if isinstance(error, psycopg.OperationalError):
        return "Check that the server is up and has room, and that the URL is right, then resume."
    return "Nothing was written."
