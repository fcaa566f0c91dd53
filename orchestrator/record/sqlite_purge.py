"""Clearing erased text out of a SQLite file, while other processes go on writing.

Deleted rows and freed pages are zeroed. But a row that moved between pages leaves a copy in the unused part of a page,
which only freeing that page is sure to clear. `VACUUM` does so, and locks the file from start to end. So in a large
file each table that holds text is replaced instead, a few rows to a transaction:

1. Its rows are copied to the table `purge_new`. Triggers repeat there each change to a row that has been copied.
2. The copy takes the table's name, and the original becomes `purge_old`.
3. `purge_old` is emptied and dropped.

The row of the table `purge` says how far this has come, so any process can take the next step, as after a crash.
`asked` counts erasures, and `begun` and `done` are its values when the present pass and the last whole pass began.
"""

import re
import shutil
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from orchestrator.record import pacing
from orchestrator.record.erasing import TABLES_WITH_TEXT
from orchestrator.record.sql import Sql

# Runs a function on the writing connection, outside any transaction.
Directly = Callable[[Callable[[sqlite3.Connection], bool]], Awaitable[bool]]

MAX_VACUUM_BYTES = 8 * 2**20
_LOG_ATTEMPTS = 20
_LOG_WAIT_MS = 100
_SPARE_BYTES = 64 * 2**20
# An index can't be renamed, so those of a copy have this ending if the original's don't.
_OTHER_NAME = "_copy"


async def purge(path: Path, transact: pacing.Transact[Any], directly: Directly) -> bool:
    """Purge the files of all that was erased before this call. False if there is no room, or a reader holds the log."""
    asked, done, is_under_way, size_bytes, free_bytes = await transact(_progress)
    if done < asked and not is_under_way and size_bytes <= MAX_VACUUM_BYTES:
        if not await directly(_vacuum):
            return False
        await transact(lambda sql: sql.execute("UPDATE purge SET done = max(done, ?)", (asked,)))
    elif done < asked:
        # A copy that filled the disk would stop every writer.
        if not is_under_way and shutil.disk_usage(path).free + free_bytes < size_bytes - free_bytes + _SPARE_BYTES:
            return False
        while not await pacing.step(transact, partial(_advance, wanted=asked)):
            pass
    for _ in range(_LOG_ATTEMPTS):
        if await directly(_empty_log):
            return True
        await anyio.sleep(2 * _LOG_WAIT_MS / 1_000)
    return False


def _progress(sql: Sql) -> tuple[int, int, bool, int, int]:
    asked, done, table = next(iter(sql.query("SELECT asked, done, at_table FROM purge")), (0, 0, None))
    page, pages, free = (sql.query(f"PRAGMA {name}")[0][0] for name in ("page_size", "page_count", "freelist_count"))
    return asked, done, table is not None, pages * page, free * page


def _vacuum(db: sqlite3.Connection) -> bool:
    with suppress(sqlite3.OperationalError):
        db.execute("VACUUM")
        return True
    return False


def _empty_log(db: sqlite3.Connection) -> bool:
    """Try to empty the write-ahead log. Writers are locked out while this waits for readers, so it waits only
    briefly."""
    [(usual_ms,)] = db.execute("PRAGMA busy_timeout")
    db.execute(f"PRAGMA busy_timeout = {_LOG_WAIT_MS}")
    try:
        with suppress(sqlite3.OperationalError), closing(db.execute("PRAGMA wal_checkpoint(TRUNCATE)")) as result:
            return not result.fetchone()[0]
        return False
    finally:
        db.execute(f"PRAGMA busy_timeout = {usual_ms}")


def _advance(sql: Sql, wanted: int) -> bool:
    """Takes one step, unless the purge of the first `wanted` erasures is done."""
    [(done, table, at_row)] = sql.query("SELECT done, at_table, at_row FROM purge")
    if done >= wanted and table is None:
        return True
    if table is None:
        sql.execute("UPDATE purge SET begun = asked")
        _begin_copy(sql, TABLES_WITH_TEXT[0])
    elif sql.query("SELECT 1 FROM sqlite_master WHERE name = 'purge_new'"):
        _copy_some(sql, table, at_row)
    elif not _drop_some(sql):
        pass
    elif later := TABLES_WITH_TEXT[TABLES_WITH_TEXT.index(table) + 1 :]:
        _begin_copy(sql, later[0])
    else:
        sql.execute("UPDATE purge SET done = max(done, begun), at_table = NULL")
    return bool(done >= wanted)


def _begin_copy(sql: Sql, table: str) -> None:
    made = "SELECT name, sql FROM sqlite_master WHERE tbl_name = ? AND type = ? AND sql IS NOT NULL"
    [(_, create)] = sql.query(made, (table, "table"))
    sql.execute(f"CREATE TABLE purge_new {create[create.index('(') :]}")
    for name, create in sql.query(made, (table, "index")):
        other = name.removesuffix(_OTHER_NAME) if name.endswith(_OTHER_NAME) else name + _OTHER_NAME
        sql.execute(re.sub(r"INDEX [^(]+", f'INDEX "{other}" ON purge_new ', create, count=1))
    key = [name for (name,) in sql.query("SELECT name FROM pragma_table_info(?) WHERE pk", (table,))]
    remove = f"DELETE FROM purge_new WHERE {' AND '.join(f'{name} = old.{name}' for name in key)};"
    is_passed = "rowid <= (SELECT at_row FROM purge)"
    add = f"INSERT INTO purge_new SELECT * FROM {table} WHERE rowid = new.rowid AND {is_passed};"
    for change, body in (("insert", add), ("update", remove + add), ("delete", remove)):
        sql.execute(f"CREATE TRIGGER purge_{change} AFTER {change} ON {table} BEGIN {body} END")
    sql.execute("UPDATE purge SET at_table = ?, at_row = 0", (table,))


def _copy_some(sql: Sql, table: str, after_row: int) -> None:
    last_row, is_last = _next_rows(sql, table, after_row)
    copy = f"INSERT OR IGNORE INTO purge_new SELECT * FROM {table} WHERE rowid > ? AND rowid <= ?"
    sql.execute(copy, (after_row, last_row))
    if not is_last:
        sql.execute("UPDATE purge SET at_row = ?", (last_row,))
    elif sql.query(f"SELECT count(*) FROM {table}") != sql.query("SELECT count(*) FROM purge_new"):
        sql.execute("UPDATE purge SET at_row = 0")  # Rows were renumbered since, as by a dump and a restore.
    else:
        for change in ("insert", "update", "delete"):
            sql.execute(f"DROP TRIGGER purge_{change}")
        sql.execute(f"ALTER TABLE {table} RENAME TO purge_old")
        sql.execute(f"ALTER TABLE purge_new RENAME TO {table}")


def _drop_some(sql: Sql) -> bool:
    """Delete one step's rows from the original table. Returns True once all of it is gone."""
    last_row, is_last = _next_rows(sql, "purge_old", 0)
    sql.execute("DROP TABLE purge_old" if is_last else f"DELETE FROM purge_old WHERE rowid <= {last_row}")
    return is_last


def _next_rows(sql: Sql, table: str, after_row: int) -> tuple[int, bool]:
    """The last row of the next step, and whether no other follows it."""
    blobs = sql.query("SELECT name FROM pragma_table_info(?) WHERE type = 'BLOB'", (table,))
    size = " + ".join(f'ifnull(length("{name}"), 0)' for (name,) in blobs) or "0"
    select = f"SELECT rowid, {size} FROM {table} WHERE rowid > ? ORDER BY rowid"
    rows, is_last = pacing.within_step(sql, select, (after_row,))
    return rows[-1][0] if rows else after_row, is_last
