"""The table `ledger_days`: where each UTC day lies in each tree, so that a reader can pass over other days.

The processes that share a tree have clocks of their own, so a day may come in several stretches. `first_seq` begins
the first, and `last_opening_seq` is in the last. A chain marks the entries that may begin a stretch, and
`Sql.append_entries` writes their rows. This fills the table for entries that were written before it existed.
"""

from contextlib import suppress

import orjson

from actors.budget.stored_ledger import DAY_MS, PAGE_ENTRIES
from orchestrator.record.sql import MARK_DAY, Sql, as_bytes

_PAGE = "SELECT tree, seq, body FROM ledger WHERE (tree, seq) > (?, ?) ORDER BY tree, seq LIMIT ?"


def mark_all(sql: Sql) -> None:
    """Mark where each day begins in every ledger. A damaged entry is skipped, and found when its tree is verified."""
    after, marked = ("", 0), None
    while True:
        for tree, seq, body in (rows := sql.query(_PAGE, (*after, PAGE_ENTRIES))):
            with suppress(ValueError, LookupError, TypeError):
                day = orjson.loads(as_bytes(body))["at_ms"] // DAY_MS
                if (tree, day) != marked and abs(day) < 2**63:
                    sql.defer(MARK_DAY, (tree, day, seq, seq))
                    marked = (tree, day)
        if len(rows) < PAGE_ENTRIES:
            return
        after = (rows[-1][0], rows[-1][1])
