"""Which trees may have a loss, an excess or a dead process's hold, found without replaying any.

It reads what opening a tree would: the checkpoint's head and the entries after it, and also its losses. No seal is
checked here, so each tree that it names is then replayed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from actors.budget.accounts import Excess, Loss
from actors.budget.checkpoint import decode_head, decode_part
from actors.budget.entries import Booked, Held, Released, Unpriced, WentMissing, decode_entry
from actors.errors import UnverifiedRecord
from orchestrator.record.sql import Sql, as_bytes
from orchestrator.record.trees import TREES_AFTER

_ENTRIES = (
    f"{TREES_AFTER} SELECT name, body FROM page LEFT JOIN ledger ON tree = name AND seq > "
    "coalesce((SELECT c.seq FROM checkpoints c WHERE c.tree = name AND part = ''), 0) ORDER BY number, seq"
)
_PARTS = (
    "SELECT tree, part, body FROM checkpoints WHERE tree > ? AND tree <= ? "
    "AND (part = '' OR substr(part, 1, 2) = 'r_' OR substr(part, 1, 7) = 'excess:')"
)
# A range of first letters means the same in every collation, and lets the index pass over the sessions' accounts.
_KEYS = (
    "SELECT part FROM checkpoints WHERE tree = ? AND part > 'r' AND part < 's' AND substr(part, 1, 2) = 'r_' UNION ALL "
    "SELECT part FROM checkpoints WHERE tree = ? AND part > 'e' AND part < 'f' AND substr(part, 1, 7) = 'excess:'"
)


def suspects(sql: Sql, after: str, is_wanted: Callable[[Held], bool]) -> tuple[list[str], str | None]:
    """The suspect or damaged trees in the page that follows `after`, and the next page's `after`, or None."""
    entries: dict[str, list[bytes]] = defaultdict(list)
    for tree, body in sql.query(_ENTRIES, (after,)):
        entries[tree] += [] if body is None else [as_bytes(body)]
    if not entries:
        return [], None
    last = next(reversed(entries))
    parts: dict[str, list[tuple[str, bytes]]] = defaultdict(list)
    for tree, key, body in sql.query(_PARTS, (after, last)):
        parts[tree].append((key, as_bytes(body)))

    def is_suspect(tree: str) -> bool:
        try:
            return any(hold.card_digest and is_wanted(hold) for hold in _troubled(sql, parts[tree], entries[tree]))
        except (UnverifiedRecord, KeyError):
            return True

    return [tree for tree in entries if is_suspect(tree)], last


def checkpointed(sql: Sql, tree: str) -> list[str]:
    """The keys of the losses and excesses in one tree's checkpoint. Whoever reads those parts verifies them."""
    return [str(key) for (key,) in sql.query(_KEYS, (tree, tree))]


def _troubled(sql: Sql, parts: Sequence[tuple[str, bytes]], entries: Sequence[bytes]) -> list[Held]:
    """The holds of requests that were lost or cost more than their hold. Raises `KeyError` for a request that ends and
    was never held."""
    held: dict[str, Held] = {}
    lost: dict[str, Held] = {}
    exceeded: list[Held] = []
    for key, body in parts:
        if not key:
            held = {hold.request: hold for hold in decode_head(body).holds}
        elif isinstance(part := decode_part(body), Excess):
            exceeded.append(part.hold)
        elif isinstance(part, Loss) and part.state != "replaced":
            lost[key] = part.hold
    for entry in map(decode_entry, entries):
        if isinstance(entry, Held):
            held[entry.request] = entry
        elif isinstance(entry, Booked | Released | Unpriced | WentMissing):
            hold = held.pop(entry.request, None) or lost.pop(entry.request)
            if isinstance(entry, Unpriced | WentMissing):
                lost[entry.request] = hold
            elif isinstance(entry, Booked) and hold.bound_microusd is not None:
                exceeded += [hold] if entry.projection.microusd > hold.bound_microusd else []
    return [*lost.values(), *exceeded, *(hold for hold in held.values() if not sql.is_alive(hold.owner))]
