"""A tree's ledger as the record keeps it: a sealed chain of entries, and a checkpoint that spares reading them all."""

from collections.abc import Collection, Iterable, Iterator

import orjson

from actors.budget.checkpoint import Head
from actors.budget.entries import Demanded, Entry, decode_entry, encode_entry
from actors.budget.ledger import Ledger
from actors.budget.stored_checkpoint import StoredCheckpoint
from actors.errors import UnverifiedRecord
from actors.ports import Sealed, Transaction, Trust

CHECKPOINT_EVERY_ENTRIES = 64
PAGE_ENTRIES = 2_000
DAY_MS = 86_400_000
_FEW_BUSY = 8
_MAX_BUSY_ACCOUNTS = 256


class Chain:
    """A position in a tree's sealed entries, from which they are read or extended.

    Each seal covers the tree, the place and the seal before it. With no `trust`, seals go unchecked.
    `demands` has the newest of each process that has any.
    """

    def __init__(self, tree: str, trust: Trust | None, seq: int = 0, last_seal: str = "") -> None:
        self.tree = tree
        self.seq = seq
        self.last_seal = last_seal
        self.demands: dict[str, Demanded] = {}
        self._trust = trust
        self._day: int | None = None

    def read_page(self, tx: Transaction) -> Iterator[Entry]:
        page = tx.entries(self.tree, self.seq, PAGE_ENTRIES)
        for body in self.follow((stored.seq, stored.body, stored.seal) for stored in page):
            entry = decode_entry(body)
            self._day = entry.at_ms // DAY_MS
            if isinstance(entry, Demanded):
                self.note(entry)
            else:
                yield entry

    def follow(self, rows: Iterable[tuple[int, bytes, str]]) -> Iterator[bytes]:
        """The bodies of the next entries, each once it is verified. A row is a sequence number, a body and a seal."""
        for seq, body, seal in rows:
            if seq != self.seq + 1:
                raise UnverifiedRecord(f"ledger entry {self.seq + 1} is missing")
            if self._trust and not self._trust.verify(self._next_content(body), seal):
                raise UnverifiedRecord(f"ledger entry {seq} doesn't match its seal")
            self.seq, self.last_seal = seq, seal
            yield body

    def note(self, entry: Demanded) -> None:
        if entry.demands:
            self.demands[entry.process] = entry
        else:
            self.demands.pop(entry.process, None)

    def extend(self, entry: Entry | Demanded, trust: Trust) -> Sealed:
        body = encode_entry(entry)
        self.last_seal = trust.seal(self._next_content(body))
        self.seq += 1
        day_before, self._day = self._day, entry.at_ms // DAY_MS
        return Sealed(self.seq, body, self.last_seal, None if self._day == day_before else self._day)

    def _next_content(self, body: bytes) -> bytes:
        return orjson.dumps(("entry", self.tree, self.seq + 1, self.last_seal)) + body


class StoredLedger:
    """A tree's ledger, kept in step with the record. It is usable from `begin` to `end`, with the tree locked."""

    def __init__(self, tree: str, trust: Trust) -> None:
        self.tree = tree
        self.chain = Chain(tree, trust)
        self._checkpoint = StoredCheckpoint(tree, trust)
        self.ledger = Ledger(self._checkpoint.recall)
        self._trust = trust
        self._unwritten: list[Sealed] = []
        self._sweep_at_parts = 256

    def begin(self, tx: Transaction, last_seq: int) -> None:
        """Take in what other processes have written. Raises `UnverifiedRecord`."""
        checkpoint = self._checkpoint
        checkpoint.tx = tx
        if last_seq == self.chain.seq:
            return
        if head := checkpoint.head_after(self.chain.seq):
            self.chain = Chain(self.tree, self._trust, checkpoint.seq, head.last_seal)
            self.chain.demands = {each.process: each for each in head.demands}
            self.ledger = Ledger(checkpoint.recall, head.holds, head.revision)
        while (before := self.chain.seq) != last_seq:
            for entry in self.chain.read_page(tx):
                self.ledger.apply(entry)
            if self.chain.seq == before:
                raise UnverifiedRecord(f"the ledger ends at entry {last_seq}, but it once had {before}")

    def read_ahead(self, accounts: Iterable[str]) -> None:
        """Fetch, together, the accounts that are not in memory."""
        self._checkpoint.read_ahead([key for key in accounts if key not in self.ledger.parts])

    def write(self, entry: Entry | Demanded) -> None:
        if isinstance(entry, Demanded):
            self.chain.note(entry)
        else:
            self.ledger.apply(entry)
        self._unwritten.append(self.chain.extend(entry, self._trust))

    def forget_demands(self, process: str) -> None:
        """Drop a dead process's demands. No entry is needed: each reader finds it dead, and checkpoints omit them."""
        del self.chain.demands[process]

    def end(self, in_use: Collection[str]) -> None:
        """Hand over the new entries. Accounts that are not `in_use` may then leave memory."""
        checkpoint, ledger = self._checkpoint, self.ledger
        checkpoint.forget_read_ahead()
        if not self._unwritten:
            return
        checkpoint.tx.append_entries(self.tree, self._unwritten)
        self._unwritten = []
        # A checkpoint lists every hold and rewrites every busy account, so with many of either it comes less often.
        # The accounts count only up to a limit, or a crowd that ends at once would leave the next opener a long read.
        busy = max(len(ledger.holds), min(len(in_use), _MAX_BUSY_ACCOUNTS))
        if self.chain.seq - checkpoint.seq < CHECKPOINT_EVERY_ENTRIES * max(1, busy // _FEW_BUSY):
            return
        try:
            ledger.changed.update(root.id for root in ledger.with_top_ups(self.tree))
        except UnverifiedRecord:  # Whoever reads that account is told. It must not fail other trees' commit.
            return
        holds, demands = tuple(ledger.holds.values()), tuple(self.chain.demands.values())
        head = Head(self.chain.last_seal, ledger.revision, holds, demands)
        checkpoint.save(self.chain.seq, head, ledger.take_changed_parts())
        if len(ledger.parts) > self._sweep_at_parts:
            ledger.parts = {key: part for key, part in ledger.parts.items() if key in in_use}
            self._sweep_at_parts = 256 + 2 * len(ledger.parts)
