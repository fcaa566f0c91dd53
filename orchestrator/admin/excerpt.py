"""Reading one session out of an allowance's ledger, at a cost that doesn't grow with the allowance.

What is verified:
- the checkpoint's head, each part that is read, and every entry after the checkpoint, as when a tree is opened;
- every entry in the stretches of the branch, which is the topmost session over this one and all that is below it;
- that the branch's entries add up to its sealed accounts, so that none is missing.

Other entries are not read. Nor can this tell if the branch's parts were replaced by older copies. `replay` does both.
"""

from collections.abc import Callable, Iterable

from actors.budget.accounts import UNVERIFIED, Account, CeilingState
from actors.budget.entries import CeilingSet, Demanded, Entry, Held, Opened, decode_entry
from actors.budget.ledger import Ledger
from actors.budget.stored_ledger import PAGE_ENTRIES, Chain, StoredLedger
from actors.errors import UnverifiedRecord
from actors.ports import Trust
from actors.usage import NO_USAGE
from orchestrator.admin.replay import MISMATCH, OnEntry, Replay, replay
from orchestrator.ids import ALLOWANCE_PREFIX, topped_up
from orchestrator.record import trees
from orchestrator.record.reading import unrecorded_losses
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine


def is_excerpted(tree: str, account: str) -> bool:
    """Whether the account is a session under an allowance. Any other is read by replaying its whole tree."""
    return tree.startswith(ALLOWANCE_PREFIX) and not account.startswith(ALLOWANCE_PREFIX)


async def replay_least(engine: Engine, tree: str, account: str) -> Replay:
    """The account's cost, from an excerpt where that will do."""
    if is_excerpted(tree, account):
        return await Branch(engine, tree, account).replay()
    return await replay(engine, tree, account, engine.adapters.trust)


class Excerpt:
    """A tree as it stands, and a position in the entries of some of its accounts. Each step is one short read."""

    def __init__(self, tree: str, trust: Trust) -> None:
        self.book = StoredLedger(tree, trust)
        self._trust = trust
        self._seq = 0

    def open(self, sql: Sql) -> Ledger:
        """Open the tree's ledger, which is usable until this read ends."""
        self.book.end(())  # What the last step read ahead may be out of date.
        self.book.begin(sql, trees.last_seq(sql, self.book.tree))
        return self.book.ledger

    def step(self, sql: Sql, accounts: Iterable[Account], take: Callable[[Entry], object]) -> bool:
        """Hand over the next page of their stretches, which have others' entries too. True once all is read."""
        tree, room = self.book.tree, PAGE_ENTRIES
        # The root is in every checkpoint, so its stretches end where the checkpoint does.
        checkpoint_seq = max((last_seq for _, last_seq in self.book.ledger.account(tree).stretches), default=0)
        stretches = {each for account in accounts for each in account.stretches}
        for after_seq, last_seq in [*sorted(stretches), (checkpoint_seq, self.book.chain.seq)]:
            after_seq = max(after_seq, self._seq)
            if (count := min(last_seq - after_seq, room)) <= 0:
                continue
            for entry in map(decode_entry, self._verified(sql, after_seq, count)):
                if not isinstance(entry, Demanded):
                    take(entry)
            self._seq = after_seq + count
            if not (room := room - count):
                return False
        return True

    def _verified(self, sql: Sql, after_seq: int, count: int) -> list[bytes]:
        """Read and verify some entries. The seal before them needs no check, since the first one's seal covers it."""
        before = min(after_seq, 1)
        rows = trees.entries(sql, self.book.tree, after_seq - before, before + count)
        if before and not (rows and rows[0][0] == after_seq):
            raise UnverifiedRecord(f"ledger entry {after_seq} is missing")
        chain = Chain(self.book.tree, self._trust, after_seq, rows[0][2] if before else "")
        bodies = list(chain.follow(rows[before:]))
        if len(bodies) < count:
            raise UnverifiedRecord(f"ledger entry {chain.seq + 1} is missing")
        return bodies


class Branch:
    """A fold of the entries of one session's branch. Afterwards, `ceilings` has those over the session as they stand.

    The ledger that `on_entry` sees has the allowances above too, but with none of their other sessions' amounts.
    """

    def __init__(self, engine: Engine, tree: str, account: str, on_entry: OnEntry = lambda *_: None) -> None:
        self.ceilings: tuple[CeilingState, ...] = ()
        self._engine = engine
        self._account = account
        self._on_entry = on_entry
        self._excerpt = Excerpt(tree, engine.adapters.trust)
        self._ledger = Ledger()
        self._tops: list[Account] = []
        self._accounts: set[str] = set()
        self._requests: set[str] = set()

    async def replay(self) -> Replay:
        engine, book = self._engine, self._excerpt.book
        await engine.budget.statement(book.tree, self._account)  # Records the holds of dead processes as lost.
        try:
            while not await engine.record.read(self._step):
                pass
        except UnverifiedRecord as error:
            return Replay(self._account, book.chain.seq, UNVERIFIED.cost, NO_USAGE, str(error))
        totals = self._ledger.whole(self._account).totals
        return Replay(self._account, book.chain.seq, totals.cost, totals.usage, None)

    def _step(self, sql: Sql) -> bool:
        kept = self._excerpt.open(sql)
        path = kept.path(self._account)
        own = [each for each in path if not each.id.startswith(ALLOWANCE_PREFIX)]
        if not self._tops:
            for each in reversed(path[len(own) :]):
                self._ledger.apply(Opened(0, each.id, each.parent, each.max_microusd, each.period, each.on_loss))
        self._tops = kept.with_top_ups(topped_up(own[-1].id))
        if not self._excerpt.step(sql, self._tops, self._take):
            return False
        if any(each != self._ledger.find_account(each.id) for each in (*own, *self._tops)):
            raise UnverifiedRecord(MISMATCH)
        for entry in unrecorded_losses(sql, kept):
            kept.apply(entry)
            self._take(entry)
        self.ceilings = kept.statement(self._account, self._engine.clock.now_ms()).ceilings
        return True

    def _take(self, entry: Entry) -> None:
        if isinstance(entry, Opened):
            if is_ours := entry.parent in self._accounts or any(entry.account == top.id for top in self._tops):
                self._accounts.add(entry.account)
        elif isinstance(entry, CeilingSet):
            is_ours = entry.account in self._accounts
        elif isinstance(entry, Held):
            if is_ours := entry.account in self._accounts:
                self._requests.add(entry.request)
        else:
            is_ours = entry.request in self._requests
        if is_ours:
            self._ledger.apply(entry)
            self._on_entry(entry, self._ledger)
