"""One transaction on PostgreSQL. `postgres.py` explains the order of its locks."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import psycopg

from actors.budget.stored_ledger import CHECKPOINT_EVERY_ENTRIES, PAGE_ENTRIES
from orchestrator.record.postgres_channels import LOCK_CLASS, PROCESS_LOCKS
from orchestrator.record.postgres_pipeline import Cursor, Pipeline
from orchestrator.record.sql import CHECKPOINT_PART, ENTRIES, Row, Sql

RECORD_LOCK = f"{LOCK_CLASS}, 0"
# On a conflict the row is locked even though the update's condition fails.
_LOCK_TREES = (
    "INSERT INTO tree_locks SELECT unnest(CAST($1 AS TEXT[])) ORDER BY 1 "
    "ON CONFLICT (tree) DO UPDATE SET tree = excluded.tree WHERE false"
)
_LAST_SEQS = (
    "SELECT name, coalesce((SELECT seq FROM ledger WHERE tree = name ORDER BY seq DESC LIMIT 1), 0) "
    "FROM unnest(CAST($1 AS TEXT[])) AS name"
)
# Slower than trying the lock, but right even on the connection that holds it.
_IS_LISTED = f"SELECT count(*) > 0 FROM {PROCESS_LOCKS} WHERE process = $1"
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
        self._asked_ahead: dict[tuple[object, ...], Cursor] = {}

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
        cursor = self._asked_ahead.pop((statement, *parameters), None)
        cursor = cursor or self.pipeline.add(_numbered(statement), parameters)
        self.pipeline.send()
        return cursor.fetchall()

    def ask_ahead(self, statement: str, parameters: Row) -> None:
        """Send a query of locked trees early, with the next statement. Its answer is kept until the next write."""
        self._asked_ahead[statement, *parameters] = self.pipeline.add(_numbered(statement), parameters)

    def execute(self, statement: str, parameters: Row) -> int:
        self._lock_record()
        self._asked_ahead.clear()
        return self.pipeline.ask(_numbered(statement), parameters).rowcount

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._lock_record()
        self._asked_ahead.clear()
        self.pipeline.add_many(_numbered(statement), rows)

    def _lock_record(self, function: str = "pg_advisory_xact_lock") -> None:
        if self._needs_lock:
            self._needs_lock = False
            self.pipeline.add(f"SELECT {function}({RECORD_LOCK})")


class PipelinedSql(Sql):
    """A transaction whose first writes go out with its locks, and whose last go out with its commit."""

    _connection: PostgresTransaction

    def lock_trees(self, trees: Sequence[str], first: Callable[[], object] | None = None) -> Mapping[str, int]:
        if not (trees and first):
            return super().lock_trees(trees, first)
        cursor = self._connection.begin_locking(trees)
        first()
        self.flush()
        return dict(cursor.fetchall())

    def read_ahead(self, unread: Mapping[str, range]) -> None:
        for tree, seqs in unread.items():
            self._connection.ask_ahead(CHECKPOINT_PART, (tree, ""))
            if len(seqs) <= CHECKPOINT_EVERY_ENTRIES:  # Or a checkpoint will cover most of them.
                self._connection.ask_ahead(ENTRIES, (tree, seqs.start - 1, PAGE_ENTRIES))

    def flush(self) -> None:
        super().flush()
        self._send(self._connection.pipeline.send)

    def finish(self) -> None:
        super().finish()
        pipeline = self._connection.pipeline
        if not pipeline.has_begun:  # Apart from the commit, since its caller may give up while it waits for a lock.
            self._send(pipeline.send)
        self._send(pipeline.commit)


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    """Rewrite a statement's `?` parameters as PostgreSQL's $1, $2 and so on."""
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], statement)
