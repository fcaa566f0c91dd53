"""A tree's ledger as the record keeps it: a sealed chain of entries, and a sealed checkpoint in parts.

The checkpoint's head has the open holds. Each account, loss, excess and past period is a part of its own, read when
first needed, so opening a tree costs the same whatever its size.
"""

from collections.abc import Collection, Iterable, Iterator

import orjson

from actors.budget.accounts import Account, Part
from actors.budget.checkpoint import Head, decode_head, decode_part, encode_part
from actors.budget.entries import Demanded, Entry, decode_entry, encode_entry
from actors.budget.ledger import Ledger
from actors.budget.stretches import with_stretch
from actors.codec import encode
from actors.errors import UnverifiedRecord
from actors.ports import Sealed, Transaction, Trust

CHECKPOINT_EVERY_ENTRIES = 64
PAGE_ENTRIES = 2_000
PAGE_PARTS = 256
DAY_MS = 86_400_000
_HEAD = ""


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

    _tx: Transaction

    def __init__(self, tree: str, trust: Trust) -> None:
        self.tree = tree
        self.chain = Chain(tree, trust)
        self.ledger = Ledger(self._recall)
        self._trust = trust
        self._checkpoint_seq = 0
        self._unwritten: list[Sealed] = []
        self._read_ahead: dict[str, Sealed | None] = {}  # Not yet verified, and good for one transaction.
        self._sweep_at_parts = 256

    def begin(self, tx: Transaction, last_seq: int) -> None:
        """Take in what other processes have written. Raises `UnverifiedRecord`."""
        self._tx = tx
        if last_seq == self.chain.seq:
            return
        stored = tx.checkpoint_part(self.tree, _HEAD)
        if stored and stored.seq > self.chain.seq:
            head = decode_head(self._verified(_HEAD, stored))
            self.chain = Chain(self.tree, self._trust, stored.seq, head.last_seal)
            self.chain.demands = {each.process: each for each in head.demands}
            self.ledger = Ledger(self._recall, head.holds, head.revision)
            self._checkpoint_seq = stored.seq
        while (before := self.chain.seq) != last_seq:
            for entry in self.chain.read_page(tx):
                self.ledger.apply(entry)
            if self.chain.seq == before:
                raise UnverifiedRecord(f"the ledger ends at entry {last_seq}, but it once had {before}")

    def read_ahead(self, accounts: Iterable[str]) -> None:
        """Fetch together those that are not in memory. Each is verified when it is used, so damage stays its own."""
        keys = [key for key in accounts if key not in self.ledger.parts] if self._checkpoint_seq else []
        for start in range(0, len(keys), PAGE_PARTS):
            page = keys[start : start + PAGE_PARTS]
            self._read_ahead |= dict.fromkeys(page) | dict(self._tx.checkpoint_parts(self.tree, page))

    def write(self, entry: Entry | Demanded) -> None:
        if isinstance(entry, Demanded):
            self.chain.note(entry)
        else:
            self.ledger.apply(entry)
        self._unwritten.append(self.chain.extend(entry, self._trust))

    def forget_demands(self, process: str) -> None:
        """Those of a dead process need no entry: each reader finds it dead, and the next checkpoint leaves them out."""
        del self.chain.demands[process]

    def end(self, in_use: Collection[str]) -> None:
        """Hand over the new entries. Accounts that are not `in_use` may then leave memory."""
        self._read_ahead.clear()
        if not self._unwritten:
            return
        self._tx.append_entries(self.tree, self._unwritten)
        self._unwritten = []
        ledger = self.ledger
        # A checkpoint lists every hold and rewrites every busy account, so with many of either it comes less often.
        busy = max(len(ledger.holds), len(in_use))
        if self.chain.seq - self._checkpoint_seq < max(CHECKPOINT_EVERY_ENTRIES, 8 * busy):
            return
        try:
            ledger.changed.update(root.id for root in ledger.with_top_ups(self.tree))
        except UnverifiedRecord:  # Whoever reads that account is told. It must not fail other trees' commit.
            return
        parts = {}
        for key, part in ledger.take_changed_parts().items():
            if isinstance(part, Account):
                part.stretches = with_stretch(part.stretches, self._checkpoint_seq, self.chain.seq)
            parts[key] = self._seal(key, encode_part(part))
        head = Head(
            self.chain.last_seal, ledger.revision, tuple(ledger.holds.values()), tuple(self.chain.demands.values())
        )
        parts[_HEAD] = self._seal(_HEAD, encode(head))
        self._tx.save_checkpoint(self.tree, parts)
        self._checkpoint_seq = self.chain.seq
        if len(ledger.parts) > self._sweep_at_parts:
            ledger.parts = {key: part for key, part in ledger.parts.items() if key in in_use}
            self._sweep_at_parts = 256 + 2 * len(ledger.parts)

    def _recall(self, key: str) -> Part | None:
        if not self._checkpoint_seq:
            return None
        stored = self._read_ahead[key] if key in self._read_ahead else self._tx.checkpoint_part(self.tree, key)
        part = decode_part(self._verified(key, stored)) if stored else None
        # The root and its top-ups are in every checkpoint, so none can be reset by removing or restoring its part.
        is_root = key == self.tree or (isinstance(part, Account) and part.parent is None)
        if is_root and (stored is None or stored.seq != self._checkpoint_seq):
            raise UnverifiedRecord("the checkpoint's part for the tree's root is missing, or of another age")
        if stored and stored.seq > self._checkpoint_seq:
            raise UnverifiedRecord("the checkpoint's parts are of different ages")
        if isinstance(part, Account) and not part.stretches:  # A root, or one of format 1.
            part.stretches = ((0, self._checkpoint_seq),)
        return part

    def _seal(self, key: str, body: bytes) -> Sealed:
        return Sealed(self.chain.seq, body, self._trust.seal(self._part_content(key, self.chain.seq, body)))

    def _verified(self, key: str, stored: Sealed) -> bytes:
        if not self._trust.verify(self._part_content(key, stored.seq, stored.body), stored.seal):
            raise UnverifiedRecord("the checkpoint doesn't match its seal")
        return stored.body

    def _part_content(self, key: str, seq: int, body: bytes) -> bytes:
        return orjson.dumps(("checkpoint", self.tree, key, seq)) + body
