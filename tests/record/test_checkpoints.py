"""Before 3.51.3, SQLite can lose a write that overlaps a checkpoint. Only a checkpoint changes the main file."""

import sqlite3
from contextlib import closing
from itertools import pairwise

import pytest

from orchestrator.record.sqlite import SqliteRecord
from simulation.cards import Keys

pytestmark = pytest.mark.anyio
MEGABYTE = bytes(2**20)


async def opened(path):
    await (record := SqliteRecord(path)).open(Keys())
    return record


async def write(record, name):
    await record.transact(lambda sql: sql.execute("INSERT INTO recipes VALUES (?, ?)", (str(name), MEGABYTE)))


async def test_no_one_can_write_while_the_log_is_copied_into_the_file(tmp_path):
    path = tmp_path / "record.db"
    records = [await opened(path), await opened(path)]
    seen, log_sizes = [], []
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)) as other:

        def look(statement):
            try:
                other.executescript("BEGIN IMMEDIATE; ROLLBACK")
            except sqlite3.OperationalError:
                seen.append((path.stat().st_size, "locked"))
            else:
                seen.append((path.stat().st_size, "free"))

        for record in records:
            for connection in record._connections:  # noqa: SLF001 - only they see each statement
                connection.db.set_trace_callback(look)
        for number in range(20):
            await write(records[number % 2], number)
            log_sizes.append((tmp_path / "record.db-wal").stat().st_size)
        for record in records:
            await record.aclose()
        around_copies = [(before[1], after[1]) for before, after in pairwise(seen) if before[0] != after[0]]
        assert len(around_copies) >= 3 and set(around_copies) == {("locked", "locked")}
        assert max(log_sizes) < 6 * 2**20
        assert other.execute("SELECT count(*) FROM recipes").fetchall() == [(20,)]


async def test_closing_copies_nothing_while_another_has_the_record_open(tmp_path):
    path = tmp_path / "record.db"
    first, last = await opened(path), await opened(path)
    size = path.stat().st_size
    await write(first, "a")
    await first.aclose()
    assert path.stat().st_size == size
    await last.aclose()
    assert path.stat().st_size > len(MEGABYTE)
