"""The gateway's API keys, as the record keeps them: a digest in place of each key, and a seal over the whole row."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

import orjson

from actors.codec import Decoder
from actors.ports import Trust
from orchestrator.record.sql import Row, Sql, as_bytes

_SELECT = "SELECT digest, name, body, seal FROM api_keys"
_DIGESTS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class StoredKey:
    """What an API key may do. It spends under `account`, which is below the allowance with the key `allowance`.

    With no `models` it may use any. `until_ms` is its last millisecond.
    """

    name: str
    allowance: str
    tree: str
    account: str
    models: tuple[str, ...]
    created_at_ms: int
    until_ms: int | None
    revoked_at_ms: int | None

    def state(self, at_ms: int) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at_ms is not None:
            return "revoked"
        return "active" if self.until_ms is None or at_ms <= self.until_ms else "expired"


@dataclass(frozen=True, slots=True)
class KeyRow:
    """One row. `key` is None if it doesn't match its seal, and then `name` is only what the row claims."""

    digest: str
    name: str
    key: StoredKey | None

    @property
    def is_revoked(self) -> bool:
        return self.key is not None and self.key.revoked_at_ms is not None


_decode: Decoder[StoredKey] = Decoder(StoredKey, "an API key")


def digest_of(api_key: str) -> str:
    """Hash an API key. A key is 256 random bits, so a slow or salted hash would add nothing."""
    return sha256(api_key.encode()).hexdigest()


def save(sql: Sql, trust: Trust, digest: str, key: StoredKey) -> None:
    name, body = key.name.casefold(), orjson.dumps(key)
    sql.execute(
        "INSERT INTO api_keys VALUES (?, ?, ?, ?) "
        "ON CONFLICT (digest) DO UPDATE SET name = excluded.name, body = excluded.body, seal = excluded.seal",
        (digest, name, body, trust.seal(_content(digest, name, body))),
    )


def delete(sql: Sql, digest: str) -> None:
    sql.execute("DELETE FROM api_keys WHERE digest = ?", (digest,))


def every(sql: Sql, trust: Trust) -> list[KeyRow]:
    return [_row(trust, row) for row in sql.query(_SELECT)]


def named(sql: Sql, trust: Trust, name: str) -> list[KeyRow]:
    """The keys with this name, in any letter case. Revoked keys may share a name."""
    return [_row(trust, row) for row in sql.query(f"{_SELECT} WHERE name = ?", (name.casefold(),))]


def with_digests(sql: Sql, trust: Trust, digests: Sequence[str]) -> list[KeyRow]:
    found = []
    for start in range(0, len(digests), _DIGESTS_AT_ONCE):
        some = digests[start : start + _DIGESTS_AT_ONCE]
        found += [_row(trust, row) for row in sql.query(f"{_SELECT} WHERE digest IN ({_marks(some)})", some)]
    return found


def _marks(values: Sequence[str]) -> str:
    return ", ".join("?" * len(values))


def _content(digest: str, name: str, body: bytes) -> bytes:
    return orjson.dumps(("api_key", digest, name, sha256(body).hexdigest()))


def _row(trust: Trust, row: Row) -> KeyRow:
    digest, name, body = str(row[0]), str(row[1]), as_bytes(row[2])
    return KeyRow(digest, name, _decode(body) if trust.verify(_content(digest, name, body), str(row[3])) else None)
