"""The table `ledger_days`: each tree's first entry on each UTC day. It lets a reader pass over older history.

A chain marks those entries as it is extended, and `Sql.append_entries` adds their rows. This fills the table for
entries that were written before it existed.
"""

from contextlib import suppress

import orjson

from actors.budget.stored_ledger import DAY_MS, PAGE_ENTRIES
from orchestrator.record.sql import MARK_DAY, Sql, as_bytes

_PAGE = f"SELECT tree, seq, body FROM ledger WHERE (tree, seq) > (?, ?) ORDER BY tree, seq LIMIT {PAGE_ENTRIES}"


def mark_all(sql: Sql) -> None:
    """A damaged entry is passed over here, and found by whoever verifies its tree."""
    after, marked = ("", 0), None
    while True:
        for tree, seq, body in (rows := sql.query(_PAGE, after)):
            with suppress(ValueError, LookupError, TypeError):
                day = orjson.loads(as_bytes(body))["at_ms"] // DAY_MS
                if (tree, day) != marked and abs(day) < 2**63:
                    sql.defer(MARK_DAY, (tree, day, seq))
                    marked = (tree, day)
        if len(rows) < PAGE_ENTRIES:
            return
        after = (rows[-1][0], rows[-1][1])
