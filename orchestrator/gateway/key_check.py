"""Finding who pays for a request, from its API key.

What was read of a key is trusted for under a second, so a revocation needs no message to reach every process, and a
record that can't be read lets nobody in. All the keys that wait are read in one go. Nothing is kept of a wrong one.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import anyio

from actors.errors import RecordError
from actors.ports import Trust
from actors.runtime import Doorbell
from orchestrator import log
from orchestrator.clock import moment
from orchestrator.gateway import stops
from orchestrator.gateway.model_limits import matcher
from orchestrator.gateway.payer import Payer
from orchestrator.gateway.refusal import Refusal
from orchestrator.record import api_keys
from orchestrator.record.api_keys import KeyRow, StoredKey
from orchestrator.record.sql import Database
from orchestrator.redaction import GATEWAY_KEY

FRESH_SECONDS = 0.75
READ_SECONDS = 5.0
# After a read that met a wrong key or failed, so that a flood of those takes little of the record's time.
_REST_SECONDS = 0.02
_NO_KEY = ""  # Stands for a digest, in a read that only shows that the record answers.
_ASK = "Ask the gateway's operator for one, which this makes: orchestrator api-keys create NAME --allowance KEY"


@dataclass(slots=True)
class _Known:
    """A key that the record had in a read which began at `read_at`. It has neither part if its seal is wrong."""

    key: StoredKey | None
    payer: Payer | None
    read_at: float = -math.inf


@dataclass(slots=True)
class _Batch:
    """The digests for one read, and how many requests wait for each."""

    digests: Counter[str] = field(default_factory=Counter)
    done: anyio.Event = field(default_factory=anyio.Event)
    succeeded: bool = False


class KeyCheck:
    """The `authenticate` of a gateway whose keys are in the record. It works while some task is in `run`."""

    def __init__(self, record: Database, trust: Trust, now_ms: Callable[[], int]) -> None:
        self._record = record
        self._trust = trust
        self._now_ms = now_ms
        self._known: dict[str, _Known] = {}
        self._next = _Batch()
        self._doorbell = Doorbell()
        self._answered_at = -math.inf
        self._is_failing = False

    async def authenticate(self, api_key: str) -> Payer:
        if not GATEWAY_KEY.fullmatch(api_key):
            problem = "That is no API key of this gateway" if api_key else "The request has no API key"
            raise Refusal(401, "bad_api_key", f"{problem}. {_ASK}")
        digest = api_keys.digest_of(api_key)
        known = self._known.get(digest)
        if known is None or anyio.current_time() > known.read_at + FRESH_SECONDS:
            await self._read(digest)
            if (known := self._known.get(digest)) is None:
                raise Refusal(401, "bad_api_key", f"This gateway doesn't know that API key. {_ASK}")
        if known.key is None or known.payer is None:
            message = "The gateway can't verify its record of that API key. Its operator should check the HMAC key."
            raise Refusal(401, "unverified_api_key", message)
        if (state := known.key.state(self._now_ms())) == "revoked":
            raise stops.revoked()
        if state == "expired":
            ended = f"That API key expired on {moment(known.key.until_ms or 0):%Y-%m-%d at %H:%M} UTC."
            raise Refusal(401, "expired_api_key", f"{ended} Ask the gateway's operator for a new one.")
        return known.payer

    async def check_record(self) -> None:
        """Raises `Refusal` unless keys can be checked now."""
        if anyio.current_time() > self._answered_at + FRESH_SECONDS:
            await self._read(_NO_KEY)

    async def run(self) -> None:
        while True:
            if not self._next.digests:
                await self._doorbell.wait()
                continue
            batch, self._next = self._next, _Batch()
            digests, began_at = list(batch.digests), anyio.current_time()
            rows = await self._fetch(digests)
            if rows is not None:
                self._learn(digests, rows, began_at)
                batch.succeeded = True
            batch.done.set()
            if rows is None or len(rows) < len(digests):
                await anyio.sleep(_REST_SECONDS)

    async def _read(self, digest: str) -> None:
        """Returns after a read that began after this call, so a key works as soon as it has been made."""
        batch = self._next
        batch.digests[digest] += 1
        self._doorbell.ring()
        try:
            with anyio.move_on_after(READ_SECONDS):
                await batch.done.wait()
        finally:  # Or the batch would grow for as long as the record is stalled.
            batch.digests[digest] -= 1
            if not batch.digests[digest]:
                del batch.digests[digest]
        if not batch.succeeded:
            raise stops.record_failed()

    async def _fetch(self, digests: list[str]) -> list[KeyRow] | None:
        try:
            rows = await self._record.read(partial(api_keys.with_digests, trust=self._trust, digests=digests))
        except RecordError as error:
            if not self._is_failing:
                log.warn("record_failed", error=str(error), effect="requests are refused until it answers")
            self._is_failing = True
            return None
        self._is_failing = False
        return rows

    def _learn(self, digests: list[str], rows: list[KeyRow], began_at: float) -> None:
        self._answered_at = began_at
        before = {digest: self._known.pop(digest, None) for digest in digests}
        for row in rows:
            known = before.get(row.digest)
            if known is None or known.key != row.key:  # Otherwise the payer stays, as the proxy keeps its run.
                known = _Known(row.key, _payer(row.key) if row.key else None)
            known.read_at = began_at
            self._known[row.digest] = known


def _payer(key: StoredKey) -> Payer:
    return Payer(key.tree, key.account, matcher(key.models) if key.models else None)
