"""One transaction's statements on their way to PostgreSQL, in as few round trips as their answers allow."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psycopg

from orchestrator.record.postgres_pooling import Db
from orchestrator.record.sql import Row

Cursor = psycopg.Cursor[Any]


class Pipeline:
    """A queue of statements, which wait until an answer is needed and then go out together.

    The `opening` statements go first, and are never prepared. If one fails, the server skips all that went with it.
    """

    def __init__(self, db: Db, opening: Sequence[str] = ()) -> None:
        self.db = db
        self.failed_to_begin = False
        self._is_committed = False
        self._mode: psycopg.Pipeline | None = None
        self._leaving = ExitStack()
        self._waiting: list[tuple[Cursor, str, Sequence[Row], bool | None]] = []
        self.opening = [self.add(statement, prepare=False) for statement in opening]

    @property
    def has_begun(self) -> bool:
        """Whether the server has answered the opening statements."""
        return all(cursor.pgresult is not None for cursor in self.opening)

    def add(self, statement: str, parameters: Row = (), *, prepare: bool | None = None) -> Cursor:
        """Queue a statement. The cursor has the answer after the next `send`."""
        self._waiting.append((cursor := self.db.cursor(), statement, (parameters,), prepare))
        return cursor

    def add_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._waiting.append((self.db.cursor(), statement, rows, None))

    def ask(self, statement: str, parameters: Row = ()) -> Cursor:
        cursor = self.add(statement, parameters)
        self.send()
        return cursor

    def send(self) -> None:
        """One round trip, if anything waits. It raises the first error."""
        if self._waiting:
            self._send(is_last=False)

    def commit(self) -> None:
        """Send COMMIT with the last writes. It never goes with the opening, so a transaction that failed to begin did
        nothing."""
        if self._is_committed or not self.has_begun:
            return
        cursor = self.add("COMMIT")
        self._send(is_last=True)
        if cursor.statusmessage != "COMMIT":
            raise psycopg.errors.InFailedSqlTransaction("it refused a statement")
        self._is_committed = True

    def close(self) -> None:
        """Leave the connection ready for plain statements. After an error, this takes in those that follow from it."""
        with suppress(psycopg.Error):
            self._leave_mode()

    def _send(self, *, is_last: bool) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            self._mode = self._mode or self._leaving.enter_context(self.db.pipeline())
            for cursor, statement, rows, prepare in waiting:
                if len(rows) == 1:
                    cursor.execute(statement, rows[0], prepare=prepare)
                else:
                    cursor.executemany(statement, rows)
            # Leaving syncs too, but then sends a Flush, which stops the server's timer for an idle transaction.
            if is_last:
                self._leave_mode()
            else:
                self._mode.sync()
        except Exception:
            self.close()
            self.failed_to_begin = not self.has_begun
            raise

    def _leave_mode(self) -> None:
        self._mode = None
        self._leaving.close()
