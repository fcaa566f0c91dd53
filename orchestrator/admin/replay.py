"""Folding a tree's whole ledger again, from its first entry, with the amounts that were stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from actors.budget.accounts import UNVERIFIED
from actors.budget.entries import Entry
from actors.budget.ledger import Ledger
from actors.budget.stored_ledger import Chain, StoredLedger
from actors.cost import Cost
from actors.errors import UnverifiedRecord
from actors.ports import Trust
from actors.usage import NO_USAGE, Usage
from orchestrator.record.reading import unrecorded_losses
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine

MISMATCH = "the checkpoint doesn't match the entries"

OnEntry = Callable[[Entry, Ledger], object]


@dataclass(frozen=True, slots=True)
class Replay:
    """The result of folding a ledger again.

    `entries` counts those of the whole tree. `problem` says why the cost is `unverified_record`, if it is. An
    allowance's cost and usage cover all its periods. `by_period` has each one's cost, oldest first.
    """

    session_id: str
    entries: int
    cost: Cost
    usage: Usage
    problem: str | None
    by_period: tuple[tuple[str, Cost], ...] = ()


async def replay(
    engine: Engine, tree: str, account: str, trust: Trust | None, on_entry: OnEntry | None = None
) -> Replay:
    """Verify a tree's entries and rebuild its ledger. `on_entry` sees each after the ledger, in the record's thread."""
    if trust:
        await engine.budget.statement(tree, account)  # Records the holds of dead processes as lost.
    chain, ledger = Chain(tree, trust), Ledger()
    try:
        while not await engine.record.read(partial(_fold_page, chain, ledger, account, trust, on_entry)):
            pass
        folded = ledger.whole(account)
    except UnverifiedRecord as error:
        return Replay(account, chain.seq, UNVERIFIED.cost, NO_USAGE, str(error))
    if trust is None:
        return Replay(account, chain.seq, UNVERIFIED.cost, folded.totals.usage, "the seals were not checked")
    by_period = tuple((name, folded.periods[name].cost) for name in sorted(folded.periods))
    return Replay(account, chain.seq, folded.totals.cost, folded.totals.usage, None, by_period)


def _fold_page(
    chain: Chain, ledger: Ledger, account: str, trust: Trust | None, on_entry: OnEntry | None, sql: Sql
) -> bool:
    """Apply one page of entries. Returns True at the end, after checking the checkpoint in the same snapshot."""
    for entry in chain.read_page(sql):
        ledger.apply(entry)
        if on_entry:
            on_entry(entry, ledger)
    if sql.entries(chain.tree, chain.seq, 1):
        return False
    if trust:
        book = StoredLedger(chain.tree, trust)
        book.begin(sql, chain.seq)
        kept, folded = ([*each.path(account), *each.with_top_ups(account)[1:]] for each in (book.ledger, ledger))
        for each, whole in zip(kept, folded, strict=False):
            for name in whole.periods:
                each.find_period(name)
        if kept != folded:
            raise UnverifiedRecord(MISMATCH)
        for entry in unrecorded_losses(sql, ledger):
            ledger.apply(entry)
            if on_entry:
                on_entry(entry, ledger)
    return True
