"""Going through the record's trees and their entries, a page at a time. No seal is checked here."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.record.sql import Sql, as_bytes

# A sequence number, a body and a seal. A `Sealed` for each would add a fifth to the time of reading a whole record.
EntryRow = tuple[int, bytes, str]

PAGE_TREES = 500
WINDOW_DAYS = 2_000
# Steps from one tree to the next in the indexes, so that a large tree costs no more than a small one. A tree that has
# lost all its entries is still among the days.
TREES_AFTER = (
    "WITH RECURSIVE steps (name, number) AS (SELECT CAST(? AS TEXT), 0 UNION ALL SELECT (SELECT min(tree) FROM ("
    "SELECT min(tree) AS tree FROM ledger WHERE tree > name UNION ALL "
    "SELECT min(tree) FROM ledger_days WHERE tree > name) AS either), number + 1 "
    f"FROM steps WHERE name IS NOT NULL AND number < {PAGE_TREES}), "
    "page AS (SELECT name, number FROM steps WHERE name IS NOT NULL AND number > 0)"
)
_EXTENTS = (
    "SELECT name, first_seq, opening_seq, (SELECT seq FROM ledger WHERE tree = name ORDER BY seq DESC LIMIT 1), "
    "(SELECT seq FROM checkpoints WHERE tree = name AND part = '') FROM ({}) AS listed ORDER BY name"
)
_ALL = f"{TREES_AFTER} " + _EXTENTS.format("SELECT name, 1 AS first_seq, 0 AS opening_seq FROM page")
_ONE = _EXTENTS.format("SELECT CAST(? AS TEXT) AS name, 1 AS first_seq, 0 AS opening_seq")
# The trees are bounded at both ends. With only a LIMIT, PostgreSQL may group all the rest of them for each page.
_WINDOW_END = "SELECT max(tree) FROM (SELECT tree FROM ledger_days WHERE tree > ? ORDER BY tree LIMIT ?) AS next"
_ON_DAYS = _EXTENTS.format(
    "SELECT tree AS name, min(first_seq) AS first_seq, max(last_opening_seq) AS opening_seq FROM ledger_days "
    "WHERE tree {} ? AND tree <= ? AND day BETWEEN ? AND ? GROUP BY tree"
)


class Extent(NamedTuple):
    """Where some days lie in one tree, whose entries must reach `end_seq`.

    No entry of those days is before `first_seq`. From `last_opening_seq` on, none follows an entry of another day.
    """

    tree: str
    first_seq: int
    last_opening_seq: int
    end_seq: int


def extents(sql: Sql, after: str, days: range | None, only: str | None) -> tuple[list[Extent], str | None]:
    """Some trees that follow `after`, or the `only` one, and then the next `after`, or None.

    With `days`, just those that have entries then, which may be none of this page's.
    """
    if days is None:
        rows = sql.query(_ONE, (only,)) if only else sql.query(_ALL, (after,))
        end = rows[-1][0] if rows else None
    else:
        end = only or sql.query(_WINDOW_END, (after, WINDOW_DAYS))[0][0]
        statement = _ON_DAYS.format(">=" if only else ">")
        rows = sql.query(statement, (only or after, end, days.start, days.stop - 1)) if end else ()
    found = [
        Extent(str(tree), _number(first), _number(opening), max(_number(last), _number(checkpointed)))
        for tree, first, opening, last, checkpointed in rows
    ]
    # A name that an edit has left as no text can't be gone past.
    return found, None if only or end == after or not isinstance(end, str) else end


def last_seq(sql: Sql, tree: str) -> int:
    return _number(sql.query("SELECT max(seq) FROM ledger WHERE tree = ?", (tree,))[0][0])


def last_seqs(sql: Sql, trees: Sequence[str]) -> dict[str, int]:
    """Each tree's last sequence number: 0 for a tree with no entry, and -1 where an edit has left no number."""
    found = dict.fromkeys(trees, 0)
    for start in range(0, len(trees), PAGE_TREES):
        page = trees[start : start + PAGE_TREES]
        statement = (
            f"WITH page (name) AS (VALUES {', '.join(['(CAST(? AS TEXT))'] * len(page))}) "
            "SELECT name, (SELECT seq FROM ledger WHERE tree = name ORDER BY seq DESC LIMIT 1) FROM page"
        )
        found |= {tree: seq if isinstance(seq, int) else -(seq is not None) for tree, seq in sql.query(statement, page)}
    return found


def entries(sql: Sql, tree: str, after_seq: int, limit: int) -> list[EntryRow]:
    statement = "SELECT seq, body, seal FROM ledger WHERE tree = ? AND seq > ? ORDER BY seq LIMIT ?"
    return [(seq, as_bytes(body), str(seal)) for seq, body, seal in sql.query(statement, (tree, after_seq, limit))]


def all_entries(sql: Sql, trees: Sequence[str]) -> dict[str, list[EntryRow]]:
    """Read every entry of these trees in one statement. The trees must be small."""
    statement = f"SELECT tree, seq, body, seal FROM ledger WHERE tree IN ({', '.join('?' * len(trees))})"
    found: dict[str, list[EntryRow]] = defaultdict(list)
    for tree, seq, body, seal in sql.query(f"{statement} ORDER BY tree, seq", trees):
        found[tree].append((seq, as_bytes(body), str(seal)))
    return found


def _number(seq: object) -> int:
    """A stored sequence number, or 1 if an edit has changed its type. Every tree has a first entry."""
    return seq if isinstance(seq, int) else 1
