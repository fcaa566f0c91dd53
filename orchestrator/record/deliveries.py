"""Deliveries as the record keeps them: the text of one that no call has taken yet, and a mark that shows a repeat.

A key is kept only as its digest, and the text moves to the call that takes it. So what stays here says nothing.
Whatever writes here has the record to itself, since a key belongs to no tree.
"""

from dataclasses import dataclass
from hashlib import sha256

import orjson

from actors.budget.stored_ledger import DAY_MS
from actors.messages import Tier
from actors.ports import Trust
from orchestrator.record.allowances import BELOW
from orchestrator.record.sql import Sql, as_bytes

ANYONE = "*"
KEEP_DAYS = 7
KEEP_MS = KEEP_DAYS * DAY_MS

_FORGOTTEN_AT_ONCE = 1_000


@dataclass(frozen=True, slots=True)
class Sent:
    """One delivery. `allowance_id` is that of the calls that it is for: empty if they have none. It may be `ANYONE`."""

    id: str
    key: str
    allowance_id: str
    at_us: int
    text: str
    tier: Tier


def mark_of(trust: Trust, key: str, text: str, delivery_id: str | None) -> str:
    """A mark that a delivery and its repeats share. It is keyed, so a short text can't be guessed from it."""
    return trust.seal(orjson.dumps(("delivery mark", key, delivery_id, None if delivery_id else text)))


def is_repeat(sql: Sql, sent: Sent, mark: str) -> bool:
    """Whether the same delivery has come before, for any of the same calls."""
    statement = "SELECT allowance FROM deliveries WHERE address = ? AND at_us >= ? AND mark = ?"
    found = sql.query(statement, (_address(sent.key), sent.at_us - KEEP_MS * 1_000, mark))
    return any(sent.allowance_id == ANYONE or each in (sent.allowance_id, ANYONE) for (each,) in found)


def add(sql: Sql, trust: Trust, sent: Sent, mark: str, *, is_taken: bool) -> None:
    kept = (None, None, None) if is_taken else (sent.text.encode(), sent.tier, trust.seal(_content(sent)))
    row = (sent.id, _address(sent.key), sent.allowance_id, sent.at_us, mark, *kept)
    sql.execute("INSERT INTO deliveries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def oldest_kept(sql: Sql, trust: Trust, key: str, allowance_id: str, now_ms: int) -> Sent | None:
    """The oldest delivery that is kept for a call under that allowance. One with a bad seal is ignored."""
    for (sent_id,) in sql.query(
        "SELECT id FROM deliveries WHERE address = ? AND at_us >= ? AND allowance IN (?, ?) AND body IS NOT NULL "
        "ORDER BY at_us",
        (_address(key), (now_ms - KEEP_MS) * 1_000, allowance_id, ANYONE),
    ):
        for whose, at_us, body, tier, seal in sql.query(
            "SELECT allowance, at_us, body, tier, seal FROM deliveries WHERE id = ?", (sent_id,)
        ):
            sent = Sent(str(sent_id), key, str(whose), at_us, as_bytes(body).decode(errors="replace"), tier)
            if isinstance(at_us, int) and isinstance(tier, str) and trust.verify(_content(sent), str(seal)):
                return sent
    return None


def take(sql: Sql, sent: Sent, allowance_id: str) -> None:
    """Mark a delivery as taken by this allowance, so that the same text for another tenant isn't seen as a repeat."""
    statement = "UPDATE deliveries SET body = NULL, tier = NULL, seal = NULL, allowance = ? WHERE id = ?"
    sql.execute(statement, (allowance_id, sent.id))


def forget_before(sql: Sql, at_ms: int) -> int:
    """Delete some of the oldest deliveries before that time, so that no writer waits long. Returns their number."""
    oldest = "SELECT id FROM deliveries WHERE at_us < ? ORDER BY at_us LIMIT ?"
    return sql.execute(f"DELETE FROM deliveries WHERE id IN ({oldest})", (at_ms * 1_000, _FORGOTTEN_AT_ONCE))


def erase_under(sql: Sql, allowance_id: str) -> None:
    sql.execute(f"DELETE FROM deliveries WHERE allowance IN ({BELOW} SELECT name FROM below)", (allowance_id,))


def erase_key(sql: Sql, key: str, allowance_id: str, before_ms: int) -> None:
    sql.defer(
        "UPDATE deliveries SET body = NULL, tier = NULL, seal = NULL WHERE address = ? AND allowance = ? AND at_us < ?",
        (_address(key), allowance_id, before_ms * 1_000),
    )


def _address(key: str) -> str:
    return sha256(key.encode()).hexdigest()


def _content(sent: Sent) -> bytes:
    return orjson.dumps(("delivery", sent.id, sent.key, sent.allowance_id, sent.at_us, sent.text, sent.tier))
