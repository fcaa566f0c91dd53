"""Telling whether a pooler, such as pgbouncer, leaves each client its own connection to the server.

A process's lock belongs to a server's connection. If the pooler lends that to others between transactions, they take
the process for dead and its requests for lost. A pooler doesn't tell its clients its mode, so this looks for proof:

- Of sharing: a client's server changes, or two clients meet the same one. An idle pool shows that at once, and a busy
  one soon, but no number of tries that don't show it proves anything.
- Of session mode: a notification reaches a client that is in no transaction. In any other mode such a client has no
  server from which it could come.
"""

import secrets
import selectors
from typing import Any

import psycopg

from actors.errors import RecordError

Db = psycopg.Connection[Any]

_WAIT_SECONDS = 0.05


def server_of(db: Db) -> int:
    """The id of the server's process that answers. A pooler gives its clients an id of its own at login."""
    return int(db.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])


def is_in_session_mode(db: Db, other: Db) -> bool:
    """Whether two idle clients' pool is in session mode. It tries until it has proof, so the caller must limit the
    time."""
    own = server_of(db)

    def is_shared() -> bool:
        return server_of(db) != own or server_of(other) == own or server_of(db) != own

    if is_shared():  # First, since this leaves nothing on the pool's connections.
        return False
    if db.execute("SELECT pg_is_in_recovery()", prepare=False).fetchall()[0][0]:
        return True  # A standby has no notifications. Only a reader gets this far, and it needs no session.
    channel = f"orchestrator_{secrets.token_hex(8)}"
    db.execute(f"LISTEN {channel}", prepare=False)
    try:
        while True:
            other.execute(f"NOTIFY {channel}", prepare=False)
            if _is_notified(db, channel):
                return True
            if is_shared():
                return False
    finally:
        if not db.closed:
            db.execute(f"UNLISTEN {channel}", prepare=False)


def _is_notified(db: Db, channel: str) -> bool:
    """Whether a notification comes while idle. Any that came with a statement's answer prove nothing, and psycopg has
    taken them already."""
    with selectors.DefaultSelector() as selector:
        selector.register(db, selectors.EVENT_READ)
        selector.select(_WAIT_SECONDS)
    db.pgconn.consume_input()
    return any(each.relname == channel.encode() for each in iter(db.pgconn.notifies, None))


def wrong_mode(location: str) -> RecordError:
    return RecordError(
        f"The record at {location} is behind a connection pooler, such as pgbouncer, in transaction mode or "
        "statement mode. That lends the connection which holds a process's lock to other clients, so requests in "
        "flight would count as lost, and close ceilings and allowances. Connect to PostgreSQL directly, or set "
        "pool_mode=session for this database or user."
    )
