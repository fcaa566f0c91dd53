"""A tree's checkpoint as the record keeps it: a head and parts, each sealed to its tree, its key and its age.

The head has the open holds. Each account, loss, excess and past period is a part of its own, read when first needed, so
opening a tree costs the same whatever its size. `checkpoint.py` has their shapes.
"""

from collections.abc import Mapping, Sequence

import orjson

from actors.budget.accounts import Account, Part
from actors.budget.checkpoint import Head, decode_head, decode_part, encode_part
from actors.budget.stretches import with_stretch
from actors.codec import encode
from actors.errors import UnverifiedRecord
from actors.ports import Sealed, Transaction, Trust

PAGE_PARTS = 256
_HEAD = ""


class StoredCheckpoint:
    """The checkpoint that a ledger in memory rests on. It is as of entry `seq`, which is 0 if there is none yet.

    It reads and writes in `tx`, the transaction that has the tree locked.
    """

    __slots__ = ("_read_ahead", "_tree", "_trust", "seq", "tx")
    tx: Transaction

    def __init__(self, tree: str, trust: Trust) -> None:
        self.seq = 0
        self._tree = tree
        self._trust = trust
        self._read_ahead: dict[str, Sealed | None] = {}

    def head_after(self, seq: int) -> Head | None:
        """Move to the record's checkpoint and give its head, if that is newer than entry `seq`."""
        stored = self.tx.checkpoint_part(self._tree, _HEAD)
        if stored is None or stored.seq <= seq:
            return None
        head = decode_head(self._verified(_HEAD, stored))
        self.seq = stored.seq
        return head

    def read_ahead(self, keys: Sequence[str]) -> None:
        """Fetch these parts together. Each is verified only when used, so a damaged one doesn't fail the others."""
        for start in range(0, len(keys) if self.seq else 0, PAGE_PARTS):
            page = keys[start : start + PAGE_PARTS]
            self._read_ahead |= dict.fromkeys(page) | dict(self.tx.checkpoint_parts(self._tree, page))

    def forget_read_ahead(self) -> None:
        """Drop the parts read ahead, which may be stale once the tree is unlocked or a checkpoint is saved."""
        self._read_ahead.clear()

    def recall(self, key: str) -> Part | None:
        if not self.seq:
            return None
        stored = self._read_ahead[key] if key in self._read_ahead else self.tx.checkpoint_part(self._tree, key)
        part = decode_part(self._verified(key, stored)) if stored else None
        # The root and its top-ups are in every checkpoint, so none can be reset by removing or restoring its part.
        is_root = key == self._tree or (isinstance(part, Account) and part.parent is None)
        if is_root and (stored is None or stored.seq != self.seq):
            raise UnverifiedRecord("the checkpoint's part for the tree's root is missing, or of another age")
        if stored and stored.seq > self.seq:
            raise UnverifiedRecord("the checkpoint's parts are of different ages")
        if isinstance(part, Account) and not part.stretches:  # A root, or one of format 1.
            part.stretches = ((0, self.seq),)
        return part

    def save(self, seq: int, head: Head, changed: Mapping[str, Part]) -> None:
        """Save a checkpoint. The transaction must also add an entry, or other processes won't look for it."""
        parts = {}
        for key, part in changed.items():
            if isinstance(part, Account):
                part.stretches = with_stretch(part.stretches, self.seq, seq)
            parts[key] = self._sealed(key, seq, encode_part(part))
        parts[_HEAD] = self._sealed(_HEAD, seq, encode(head))
        self.tx.save_checkpoint(self._tree, parts)
        self.seq = seq

    def _sealed(self, key: str, seq: int, body: bytes) -> Sealed:
        return Sealed(seq, body, self._trust.seal(self._content(key, seq, body)))

    def _verified(self, key: str, stored: Sealed) -> bytes:
        if not self._trust.verify(self._content(key, stored.seq, stored.body), stored.seal):
            raise UnverifiedRecord("the checkpoint doesn't match its seal")
        return stored.body

    def _content(self, key: str, seq: int, body: bytes) -> bytes:
        return orjson.dumps(("checkpoint", self._tree, key, seq)) + body
