"""The rates file: every card ever signed, oldest first, with its catalog entries. It holds no secret."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import orjson

from actors.errors import UsageError
from orchestrator.pricing.card import Card
from orchestrator.pricing.files import read_text

RATES_FILE = "rates.json"
RATES_VARIABLE = "ORCHESTRATOR_RATES"

_VERSION = 2
_STATEMENT_VERSION = 1
_MAX_BYTES = 32 * 2**20

Status = Literal["active", "superseded", "revoked"]
Verify = Callable[[bytes, str], bool]


@dataclass(frozen=True, slots=True)
class SignedCard:
    """A card with its status and its signatures.

    A signature covers the status too, so no edit brings a revoked card back. `stored` is kept as it was read.
    """

    card: Card
    status: Status
    signatures: tuple[str, ...]
    stored: Mapping[str, Any]

    @property
    def statement(self) -> bytes:
        return orjson.dumps(("card", _STATEMENT_VERSION, self.card.digest, self.status))

    @property
    def is_intact(self) -> bool:
        return self.stored == self.card.stored

    def verifies(self, verify: Verify) -> bool:
        return self.is_intact and any(verify(self.statement, signature) for signature in self.signatures)


@dataclass(frozen=True, slots=True)
class RatesSource:
    """A file, or the JSON itself from the environment."""

    path: Path | None
    text: str = ""
    from_environment: bool = False

    def __str__(self) -> str:
        return str(self.path or RATES_VARIABLE)

    def read(self) -> list[SignedCard]:
        text = read_text(self.path, _MAX_BYTES) if self.path else self.text
        if text is None and self.from_environment:
            raise UsageError(
                f"{RATES_VARIABLE} names {str(self.path)[:300]}, which doesn't exist. "
                "Set it to a file written by: orchestrator rates export"
            )
        if text is None:
            return []
        try:
            document = orjson.loads(text)
            if (version := document["version"]) in range(1, _VERSION + 1):  # Format 2 only adds a field.
                orjson.dumps(document)  # It reads deeper nesting than it could write back.
                return [_decode(stored) for stored in document["cards"]]
            if version < _VERSION:
                raise ValueError(version)
        except (KeyError, TypeError, ValueError):
            remedy = (
                "Write it again with: orchestrator rates export"
                if self.from_environment
                else "Restore it from a copy, or move it aside and sign the cards again."
            )
            raise UsageError(f"{self} is damaged: it is not a rates file as we write them. {remedy}") from None
        raise UsageError(f"{self} was written by a newer orchestrator (format {version}). Upgrade to read it.")


def find_rates(home: Path, environ: Mapping[str, str]) -> RatesSource:
    given = environ.get(RATES_VARIABLE, "").strip().removeprefix("\ufeff")
    if given.startswith("{"):
        return RatesSource(None, given, from_environment=True)
    if given:
        return RatesSource(Path(os.path.expanduser(given)).absolute(), from_environment=True)
    return RatesSource(home / RATES_FILE)


def _decode(stored: Any) -> SignedCard:
    status, signatures = stored["status"], tuple(stored["signatures"])
    if status not in ("active", "superseded", "revoked") or not all(isinstance(item, str) for item in signatures):
        raise ValueError(status)
    content = {key: value for key, value in stored.items() if key not in ("status", "signatures")}
    return SignedCard(Card.from_stored(stored), status, signatures, content)


def encode_rates(cards: Iterable[SignedCard], *, indent: bool = True) -> bytes:
    stored = [{**signed.stored, "status": signed.status, "signatures": signed.signatures} for signed in cards]
    document = {"version": _VERSION, "cards": stored}
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE if indent else None)


def governing(cards: Sequence[SignedCard], at_ms: int) -> SignedCard:
    """The card that applies to a route: its newest that has begun. If that has ended, no older one takes its place."""
    standing = [signed for signed in cards if signed.status != "superseded"] or cards
    begun = [signed for signed in standing if signed.card.valid_from_ms <= at_ms]
    return begun[-1] if begun else min(reversed(standing), key=lambda signed: signed.card.valid_from_ms)
