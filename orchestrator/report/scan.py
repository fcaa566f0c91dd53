"""Verifying and adding up the whole record, in steps that are each one short read.

- Small trees are read many to a statement. A large one is read a page at a time.
- A tree counts only once all that was read of it has verified.
- Given a span of time, only the trees that have entries then are read, and of a large tree only that stretch. Its
  older accounts, and the fate of its losses, come from the sealed checkpoint, as when the tree is opened.
"""

import math
from collections.abc import Iterator

import orjson

from actors.budget.accounts import Account, Loss
from actors.budget.ledger import Ledger
from actors.budget.stored_ledger import DAY_MS, PAGE_ENTRIES, Chain, StoredLedger
from actors.errors import UnverifiedRecord
from actors.ports import Trust
from orchestrator.admin.selection import Selection
from orchestrator.record import trees
from orchestrator.record.sql import Sql
from orchestrator.record.trees import Extent
from orchestrator.report.grouping import Grouping
from orchestrator.report.tally import Key, Sum, Tally

MAX_PROBLEMS = 100
_FAR_DAY = 10**9
MIN_SKIPPED_ENTRIES = 200  # Fewer are read sooner than the checkpoint is.


class Scan:
    """One pass over the record, or over `only` one tree. `problems` names the first of the `unverified` trees."""

    _sql: Sql

    def __init__(self, trust: Trust, grouping: Grouping, when: Selection, only: str | None) -> None:
        self.sums: dict[Key, Sum] = {}
        self.problems: dict[str, str] = {}
        self.unverified = 0
        self._trust = trust
        self._grouping = grouping
        self._only = only
        since_ms, until_ms = when.since_ms, when.until_ms
        self._span_ms = (-math.inf if since_ms is None else since_ms, math.inf if until_ms is None else until_ms)
        first_day = -_FAR_DAY if since_ms is None else since_ms // DAY_MS
        self._days = range(first_day, _FAR_DAY if until_ms is None else until_ms // DAY_MS + 1)
        self._is_limited = bool(when)
        self._tree = ""
        self._opened: StoredLedger | None = None
        self._opened_in: Sql | None = None
        self._steps = self._all_trees()

    def step(self, sql: Sql) -> bool:
        """Read the next part of the record. Returns True once all is read."""
        self._sql = sql
        return next(self._steps, True) is True

    def _all_trees(self) -> Iterator[None]:
        after: str | None = ""
        while after is not None:
            page, after = trees.extents(self._sql, after, self._days if self._is_limited else None, self._only)
            small: list[Extent] = []
            entries = 0
            for extent in page:
                if extent.end_seq > PAGE_ENTRIES or extent.first_seq > MIN_SKIPPED_ENTRIES:
                    yield from self._large_tree(extent)
                    continue
                small.append(extent)
                if (entries := entries + extent.end_seq) >= PAGE_ENTRIES:
                    yield from self._small_trees(small)
                    small, entries = [], 0
            if small:
                yield from self._small_trees(small)
            yield

    def _small_trees(self, extents: list[Extent]) -> Iterator[None]:
        yield
        rows = trees.all_entries(self._sql, [extent.tree for extent in extents])
        for extent in extents:
            chain, tally = Chain(extent.tree, self._trust), self._begin(extent.tree)
            try:
                tally.take(chain.follow(rows[extent.tree]))
                _check_end(chain, extent)
                self._count(tally)
            except UnverifiedRecord as error:
                self._set_aside(error)

    def _large_tree(self, extent: Extent) -> Iterator[None]:
        tally, asks_at_seq = self._begin(extent.tree), extent.last_opening_seq
        try:
            chain = self._start(extent)
            while True:
                yield
                rows = trees.entries(self._sql, extent.tree, chain.seq, PAGE_ENTRIES)
                tally.take(chain.follow(rows))
                if len(rows) < PAGE_ENTRIES:
                    _check_end(chain, extent)
                    break
                if chain.seq >= asks_at_seq and _day_of(rows[-1][1]) >= self._days.stop:
                    if tally.is_settled(self._loss):
                        break
                    asks_at_seq = chain.seq + (chain.seq - extent.first_seq) // 4  # Each loss is a read, so seldom.
            self._count(tally)
        except UnverifiedRecord as error:
            self._set_aside(error)

    def _start(self, extent: Extent) -> Chain:
        """The position to read a tree from. Day marks have no seal, so one is used only if the entry before it verifies
        and is of an earlier day."""
        if extent.first_seq > MIN_SKIPPED_ENTRIES:
            match trees.entries(self._sql, extent.tree, extent.first_seq - 3, 2):
                case [(int(seq), _, seal), before]:
                    chain = Chain(extent.tree, self._trust, seq, seal)
                    if _day_of(next(chain.follow([before]))) < self._days.start:
                        return chain
        return Chain(extent.tree, self._trust)

    def _begin(self, tree: str) -> Tally:
        self._tree, self._opened, self._opened_in = tree, None, None
        return Tally(self._grouping, self._span_ms, self._account)

    def _count(self, tally: Tally) -> None:
        for key, total in tally.finish(self._sql.is_alive).items():
            if (kept := self.sums.setdefault(key, total)) is not total:
                kept.add(total)

    def _set_aside(self, error: UnverifiedRecord) -> None:
        self.unverified += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems[self._tree] = str(error)

    def _account(self, name: str) -> Account:
        return self._ledger().account(name)

    def _loss(self, request: str) -> Loss | None:
        return self._ledger().loss(request)

    def _ledger(self) -> Ledger:
        """The tree as it stands now. It keeps only what its checkpoint lacks."""
        opened = self._opened = self._opened or StoredLedger(self._tree, self._trust)
        if self._opened_in is not self._sql:
            opened.begin(self._sql, trees.last_seq(self._sql, self._tree))
            opened.ledger.parts = {key: opened.ledger.parts[key] for key in opened.ledger.changed}
            self._opened_in = self._sql
        return opened.ledger


def _check_end(chain: Chain, extent: Extent) -> None:
    if chain.seq < extent.end_seq:
        raise UnverifiedRecord(f"ledger entry {chain.seq + 1} is missing")


def _day_of(body: bytes) -> int:
    return int(orjson.loads(body)["at_ms"]) // DAY_MS
