"""Ways to make a record stop answering, and go on again."""

import select
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.record.records import Stored


class Locked:
    """A record whose write lock another connection takes."""

    def __init__(self, stored):
        self.location = stored.location
        self._stored = stored

    @contextmanager
    def frozen(self):
        if self._stored.is_postgres:
            with psycopg.connect(self.location) as db:
                db.execute("SELECT pg_advisory_xact_lock(%s, 0)", (int.from_bytes(b"orch"),))
                yield
        else:
            with closing(sqlite3.connect(self.location, isolation_level=None, timeout=60)) as db:
                db.execute("BEGIN IMMEDIATE")
                yield


class Relayed:
    """A PostgreSQL record behind a relay on loopback, which can stop forwarding."""

    def __init__(self, stored, stack):
        self._port = urlsplit(stored.location).port
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.location = stored.location.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.has_held_bytes = threading.Event()
        self._is_frozen = False
        self._ended = threading.Event()
        (thread := threading.Thread(target=self._forward)).start()
        stack.callback(thread.join)
        stack.callback(self._ended.set)

    @contextmanager
    def frozen(self):
        self._is_frozen = True
        try:
            yield
        finally:
            self._is_frozen = False

    def _forward(self):
        peers = {}
        while not self._ended.is_set():
            ready, _, _ = select.select([self._listener, *peers], [], [], 0.02)
            if ready and self._is_frozen:
                self.has_held_bytes.set()
                self._ended.wait(0.02)
            elif self._listener in ready:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                peers |= {client: server, server: client}
            elif ready and not _passed_on(ready[0], peers[ready[0]]):
                for end in (ready[0], peers[ready[0]]):
                    peers.pop(end)
                    end.close()
        for end in peers:
            end.close()


def _passed_on(source, target):
    with suppress(OSError):
        target.sendall(data := source.recv(2**16))
        return bool(data)
    return False


@pytest.fixture(params=["sqlite", "postgres", "relay"])
def freezable(request, tmp_path):
    stored = Stored(tmp_path / "record.db") if request.param == "sqlite" else request.getfixturevalue("postgres")
    with ExitStack() as stack:
        yield Relayed(stored, stack) if request.param == "relay" else Locked(stored)
