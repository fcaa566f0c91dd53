"""The entries of a tree's ledger. They are stored as JSON, so their fields are part of the record's format."""

from dataclasses import dataclass
from typing import Literal

from actors.codec import Decoder, encode
from actors.metering.projection import Projection
from actors.usage import Usage

Period = Literal["month", "day"]
# What a lost request does to a limit: it counts at its bound, or it closes the limit. A `max_usd` always closes.
OnLoss = Literal["count", "close"]
# Names and values, sorted by name. A request has its own and those of the accounts above it, and the nearest wins.
Tags = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Opened:
    """The entry that opens an account: a session, a fan-out or an allowance. The first is the tree's root.

    A top-up `replaces` the ceiling of an account beside it. A session that takes over another's work `follows` it.
    """

    at_ms: int
    account: str
    parent: str | None
    max_microusd: int | None
    period: Period | None = None
    on_loss: OnLoss = "close"
    tags: Tags = ()
    replaces: str | None = None
    follows: str | None = None
    kind: Literal["opened"] = "opened"


@dataclass(frozen=True, slots=True)
class CeilingSet:
    """The entry for a tightened ceiling, or for an allowance's new limit or `on_loss`."""

    at_ms: int
    account: str
    max_microusd: int
    on_loss: OnLoss = "close"
    kind: Literal["ceiling_set"] = "ceiling_set"


@dataclass(frozen=True, slots=True)
class Held:
    """The entry for an admitted request. With no ceiling above it, it may lack a card, or a bound."""

    at_ms: int
    request: str
    account: str
    owner: str  # The name of the process that holds it.
    model: str
    card_digest: str | None
    bound_microusd: int | None
    write_off_lost: bool = False
    tags: Tags = ()
    kind: Literal["held"] = "held"


@dataclass(frozen=True, slots=True)
class Booked:
    """The entry for a request whose usage was priced.

    `attestation` is the operator's signature, where the usage came from the operator.
    """

    at_ms: int
    request: str
    projection: Projection
    attestation: str = ""
    provider_request_id: str = ""
    kind: Literal["booked"] = "booked"


@dataclass(frozen=True, slots=True)
class Unpriced:
    """The entry for usage that its card doesn't price.

    `reported_microusd` is what the provider itself said that it charged, if it said.
    """

    at_ms: int
    request: str
    usage: Usage
    why: str
    provider_request_id: str = ""
    reported_microusd: int | None = None
    kind: Literal["unpriced"] = "unpriced"


@dataclass(frozen=True, slots=True)
class Released:
    """The entry for a request that was never sent, or was rejected with a `status` that its card lists as unbilled."""

    at_ms: int
    request: str
    status: int | None = None
    kind: Literal["released"] = "released"


@dataclass(frozen=True, slots=True)
class WentMissing:
    """The entry for a request that ended with no usage."""

    at_ms: int
    request: str
    why: str
    provider_request_id: str = ""
    kind: Literal["lost"] = "lost"


@dataclass(frozen=True, slots=True)
class WrittenOff:
    """The entry by which the operator counts a lost request at its bound."""

    at_ms: int
    request: str
    signature: str
    kind: Literal["written_off"] = "written_off"


@dataclass(frozen=True, slots=True)
class ExcessAccepted:
    """The entry by which the operator signs for a request that cost more than its hold."""

    at_ms: int
    request: str
    signature: str
    kind: Literal["excess_accepted"] = "excess_accepted"


@dataclass(frozen=True, slots=True)
class Demand:
    """What one lane of a process asks of the others at one ceiling. `turns.py` has the rules.

    `wanted_microusd` is the worst case of its first waiting request, or 0. The lowest `turn` goes first.
    `expected_microusd` is what its runs under way are expected to need.
    """

    process: str
    ceiling: str
    turn: int
    wanted_microusd: int
    starts_run: bool
    expected_microusd: int


@dataclass(frozen=True, slots=True)
class Demanded:
    """The entry that replaces all of a process's demands. It moves no money, so the ledger's fold never sees it.

    `after_seq` tells a renewal from the entry that it renews.
    """

    at_ms: int
    process: str
    after_seq: int
    demands: tuple[Demand, ...]
    kind: Literal["demanded"] = "demanded"


Entry = Opened | CeilingSet | Held | Booked | Unpriced | Released | WentMissing | WrittenOff | ExcessAccepted

decode_entry: Decoder[Entry | Demanded] = Decoder(Entry | Demanded, "a ledger entry")


def encode_entry(entry: Entry | Demanded) -> bytes:
    """Encode an entry, leaving out rare fields at their defaults. The patterns can't match inside a string, where
    quotes are escaped."""
    body = encode(entry)
    if isinstance(entry, Booked):
        return body.replace(b',"web_searches":0}', b"}").replace(b',"prices_searches":false}', b"}")
    if isinstance(entry, Opened):
        return body.replace(b',"replaces":null', b"").replace(b',"follows":null', b"")
    return body
