"""Creating, listing and revoking the gateway's API keys."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Literal

from actors.errors import UnverifiedRecord, UsageError
from orchestrator.admin.selection import Names, When, select
from orchestrator.clock import moment
from orchestrator.errors import NotFound
from orchestrator.gateway.model_limits import read_patterns
from orchestrator.ids import allowance_key, new_api_key_account
from orchestrator.record import api_keys
from orchestrator.record.api_keys import KeyRow, StoredKey
from orchestrator.record.sql import Sql
from orchestrator.redaction import GATEWAY_KEY, new_gateway_key, without_own_keys
from orchestrator.running.allowance import Allowance, find_row
from orchestrator.running.engine import Engine

MAX_NAME_CHARACTERS = 128

_SPAN = re.compile(r"(?:in |\+)?(\d+ ?(?![ap]m)[a-z]+)")


@dataclass(frozen=True, slots=True)
class ApiKey:
    """One of the gateway's API keys. With no `models` it may use any, and `until` is its last second.

    `api_key`, the secret, is set only in what `create` returns. Of an `unverified` key only the name is known.
    """

    name: str
    state: Literal["active", "expired", "revoked", "unverified"]
    allowance: str | None = None
    models: tuple[str, ...] = ()
    until: datetime | None = None
    created_at: datetime | None = None
    revoked_at: datetime | None = None
    api_key: str | None = field(default=None, repr=False)


class ApiKeys:
    """The API keys in one orchestrator's record."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._trust = engine.adapters.trust

    async def create(
        self, name: str, *, allowance: Allowance | str, models: Names | None = None, until: When | None = None
    ) -> ApiKey:
        """A key that spends from `allowance`. Only its digest is stored, so `api_key` can't be read again.

        `models` may have stars. `until` is a date, which is included, a time, or a span from now such as "30d".
        """
        engine, name = self._engine, _checked_name(name)
        now_ms = engine.clock.now_ms()
        patterns = () if models is None else read_patterns(models)
        until_ms = None if until is None else _last_ms(until, now_ms)
        above = await find_row(engine, allowance)
        account = new_api_key_account(name)
        key = StoredKey(name, allowance_key(above.id), above.tree, account, patterns, now_ms, until_ms, None)
        secret = new_gateway_key()

        def check_name_is_free(sql: Sql) -> None:
            if not all(row.is_revoked for row in api_keys.named(sql, self._trust, name)):
                raise UsageError(f"An API key is named {name!r} already. Choose another name, or revoke it first.")

        def add(sql: Sql) -> None:
            check_name_is_free(sql)
            api_keys.save(sql, self._trust, api_keys.digest_of(secret), key)

        # A name is unique across trees, so the row can't commit with the account. An account with no row is harmless.
        await engine.record.read(check_name_is_free)
        await engine.budget.open_account(above.tree, account, parent=above.id)
        await engine.record.transact(add)
        return replace(self._view(KeyRow("", name, key)), api_key=secret)

    async def revoke(self, name: str) -> ApiKey:
        """Revoke an API key, given its name or the key itself. Requests that have been sent finish, and are booked."""
        row = await self._engine.record.transact(partial(self._revoke, name))
        if row.key is None:
            return ApiKey(row.name, "revoked")
        # In the ledger too: that reaches requests which already wait, and stands if the old row is put back.
        with suppress(UnverifiedRecord):  # Such a tree admits nothing.
            await self._engine.budget.tighten(row.key.tree, row.key.account, 0)
        return self._view(row)

    async def list(self) -> Sequence[ApiKey]:
        """List all API keys, oldest first."""
        rows = await self._engine.record.read(partial(api_keys.every, trust=self._trust))
        return [self._view(row) for row in sorted(rows, key=_age)]

    def _revoke(self, given: str, sql: Sql) -> KeyRow:
        if isinstance(given, str) and GATEWAY_KEY.fullmatch(given.strip()):
            rows = api_keys.with_digests(sql, self._trust, [api_keys.digest_of(given.strip())])
            missing = "That API key is not in this record"
        else:
            rows = api_keys.named(sql, self._trust, name := _checked_name(given))
            missing = f"No API key is named {name!r}"
        if not rows:
            raise NotFound(f"{missing}. List them with: orchestrator api-keys list")
        for row in rows:
            if row.key is None:  # It can't be sealed anew, and may be good under another HMAC key.
                api_keys.delete(sql, row.digest)
        row = max(rows, key=lambda row: (row.key is not None and not row.is_revoked, _age(row)))
        if row.key and not row.is_revoked:
            key = replace(row.key, revoked_at_ms=self._engine.clock.now_ms())
            api_keys.save(sql, self._trust, row.digest, key)
            return replace(row, key=key)
        return row

    def _view(self, row: KeyRow) -> ApiKey:
        if (key := row.key) is None:
            return ApiKey(row.name, "unverified")
        until, revoked_at = (None if at_ms is None else moment(at_ms) for at_ms in (key.until_ms, key.revoked_at_ms))
        state = key.state(self._engine.clock.now_ms())
        return ApiKey(key.name, state, key.allowance, key.models, until, moment(key.created_at_ms), revoked_at)


def _age(row: KeyRow) -> tuple[int, str]:
    return row.key.created_at_ms if row.key else 0, row.name


def _checked_name(name: object) -> str:
    name = name.strip() if isinstance(name, str) else ""
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise UsageError(f"An API key's name is 1 to {MAX_NAME_CHARACTERS} printable characters, such as search-app.")
    if without_own_keys(name) != name:
        raise UsageError("That name has a key in it, and names are shown to others. Use one such as search-app.")
    return name


def _last_ms(until: When, now_ms: int) -> int:
    span = _SPAN.fullmatch(" ".join(str(until).lower().split()))
    try:
        at_ms = select(now_ms, None, span[1] if span else until, None, None).until_ms or 0
    except UsageError:
        raise UsageError(
            "until must be a date written year first (2027-03-31), a time (2027-03-31 14:30), or a span from now "
            f"(12h, 30d). Times are in UTC unless they end with an offset, such as +02:00. Got {str(until)[:64]!r}."
        ) from None
    if span:  # `select` counts a span backwards.
        at_ms = now_ms + (now_ms - at_ms)
    if at_ms <= now_ms:
        raise UsageError(f"until is {moment(at_ms):%Y-%m-%d %H:%M} UTC, which has passed. Give a later time.")
    return at_ms
