"""Long work on the record, done in short transactions between which other writers get their turn."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

import anyio

from orchestrator.record.sql import Row, Sql

T = TypeVar("T")
Transact = Callable[[Callable[[Sql], T]], Awaitable[T]]

_IDS_AT_ONCE = 200
STEP_ROWS = 2_000
STEP_BYTES = 4 * 2**20
# A writer that waits for a SQLite file sleeps for less than it has waited so far, and at most a tenth of a second.
_MAX_REST_SECONDS = 0.12


async def step(transact: Transact[T], work: Callable[[Sql], T]) -> T:
    """One transaction, and then a rest that is long enough for a waiting writer to find the record free."""
    began = time.monotonic()
    result = await transact(work)
    await anyio.sleep(min(time.monotonic() - began, _MAX_REST_SECONDS))
    return result


def within_step(sql: Sql, select: str, values: Row = ()) -> tuple[list[Row], bool]:
    """Select as many rows as one step may change, and say if those are all. A row's last column is its size in
    bytes."""
    rows, size_bytes = sql.query(f"{select} LIMIT {STEP_ROWS}", values), 0
    for count, row in enumerate(rows, 1):
        if (size_bytes := size_bytes + (row[-1] or 0)) >= STEP_BYTES:
            return list(rows[:count]), False
    return list(rows), len(rows) < STEP_ROWS


def query_in(sql: Sql, statement: str, ids: Row, values: Row = ()) -> list[Row]:
    """Run a query that has `IN ({})` over any number of ids. `values` are for the parameters after the ids."""
    return [row for each, some in _filled(statement, ids) for row in sql.query(each, (*some, *values))]


def execute_in(sql: Sql, statement: str, ids: Sequence[str]) -> None:
    for each, some in _filled(statement, ids):
        sql.execute(each, some)


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def _filled(statement: str, ids: Row) -> Iterator[tuple[str, Row]]:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        some = ids[start : start + _IDS_AT_ONCE]
        yield statement.format(marks(some)), some
