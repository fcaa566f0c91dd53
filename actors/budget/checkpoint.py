"""A checkpoint's parts as they are stored. These types are the format; those in `accounts.py` may change freely."""

from dataclasses import dataclass
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from actors.budget.accounts import Account, Excess, Loss, Part, PastPeriod, Totals
from actors.budget.entries import Demanded, Held, OnLoss, Period, Tags
from actors.budget.stretches import Stretches
from actors.codec import Decoder, encode
from actors.usage import StoredUsage, Usage, stored_usage


@dataclass(frozen=True, slots=True)
class Head:
    """The part of a checkpoint that is read first: the last entry's seal, and the open holds and demands."""

    last_seal: str
    revision: int
    holds: tuple[Held, ...]
    demands: tuple[Demanded, ...] = ()


class StoredTotals(TypedDict):
    """A stored `Totals`. `bound_exceeded` counts the open excesses, and in format 1 is true or false."""

    spent_microusd: int
    held_microusd: int
    lost_microusd: int
    written_off_microusd: int
    usage: StoredUsage
    holds: int
    unbounded_holds: int
    lost: int
    unpriced: int
    uncarded: int
    unbounded_losses: int
    open_lost: int
    open_unpriced: int
    bound_exceeded: int | bool


class StoredAccount(TypedDict):
    """A stored `Account`. Format 1 has no `tags` and no `on_loss`, and always closes."""

    kind: Literal["account"]
    id: str
    parent: str | None
    max_microusd: int | None
    period: Period | None
    totals: StoredTotals
    periods: dict[str, StoredTotals]
    on_loss: NotRequired[OnLoss]
    tags: NotRequired[Tags]
    replaced_by: NotRequired[str]
    follows: NotRequired[str]
    stretches: NotRequired[Stretches]


class StoredLoss(TypedDict):
    """A stored `Loss`."""

    kind: Literal["loss"]
    hold: Held
    why: str
    provider_request_id: str
    unpriced: bool
    state: Literal["open", "written_off", "replaced"]


class StoredExcess(TypedDict):
    """A stored `Excess`."""

    kind: Literal["excess"]
    hold: Held
    microusd: int
    ceilings: tuple[str, ...]
    is_accepted: bool


class StoredPeriod(TypedDict):
    """A stored `PastPeriod`."""

    kind: Literal["period"]
    totals: StoredTotals


StoredPart = StoredAccount | StoredLoss | StoredExcess | StoredPeriod

decode_head: Decoder[Head] = Decoder(Head, "the checkpoint")
_decode: Decoder[StoredPart] = Decoder(StoredPart, "the checkpoint")


def encode_part(it: Part) -> bytes:
    stored: StoredPart
    if isinstance(it, Account):
        stored = StoredAccount(
            kind="account",
            id=it.id,
            parent=it.parent,
            max_microusd=it.max_microusd,
            period=it.period,
            totals=_stored_totals(it.totals),
            periods={name: _stored_totals(totals) for name, totals in it.periods.items()},
            on_loss=it.on_loss,
            tags=it.tags,
        )
        if it.replaced_by:
            stored["replaced_by"] = it.replaced_by
        if it.follows:
            stored["follows"] = it.follows
        if it.parent is not None:
            stored["stretches"] = it.stretches
    elif isinstance(it, Loss):
        stored = StoredLoss(
            kind="loss",
            hold=it.hold,
            why=it.why,
            provider_request_id=it.provider_request_id,
            unpriced=it.unpriced,
            state=it.state,
        )
    elif isinstance(it, PastPeriod):
        stored = StoredPeriod(kind="period", totals=_stored_totals(it.totals))
    else:
        stored = StoredExcess(
            kind="excess", hold=it.hold, microusd=it.microusd, ceilings=it.ceilings, is_accepted=it.is_accepted
        )
    return encode(stored)


def decode_part(body: bytes) -> Part:
    """Decode one stored part of a checkpoint. Raises `UnverifiedRecord`."""
    it = _decode(body)
    match it["kind"]:
        case "account":
            periods = {name: _totals(totals) for name, totals in it["periods"].items()}
            totals, on_loss, tags = _totals(it["totals"]), it.get("on_loss", "close"), it.get("tags", ())
            account = Account(it["id"], it["parent"], it["max_microusd"], it["period"], totals, periods, on_loss, tags)
            account.replaced_by, account.follows = it.get("replaced_by"), it.get("follows")
            account.stretches = it.get("stretches", ())
            return account
        case "loss":
            return Loss(it["hold"], it["why"], it["provider_request_id"], it["unpriced"], it["state"])
        case "period":
            return PastPeriod(_totals(it["totals"]))
        case "excess":
            return Excess(it["hold"], it["microusd"], it["ceilings"], it["is_accepted"])


def _stored_totals(it: Totals) -> StoredTotals:
    return {
        "spent_microusd": it.spent_microusd,
        "held_microusd": it.held_microusd,
        "lost_microusd": it.lost_microusd,
        "written_off_microusd": it.written_off_microusd,
        "usage": stored_usage(it.usage),
        "holds": it.holds,
        "unbounded_holds": it.unbounded_holds,
        "lost": it.lost,
        "unpriced": it.unpriced,
        "uncarded": it.uncarded,
        "unbounded_losses": it.unbounded_losses,
        "open_lost": it.open_lost,
        "open_unpriced": it.open_unpriced,
        "bound_exceeded": it.open_excesses,
    }


def _totals(it: StoredTotals) -> Totals:
    return Totals(
        spent_microusd=it["spent_microusd"],
        held_microusd=it["held_microusd"],
        lost_microusd=it["lost_microusd"],
        written_off_microusd=it["written_off_microusd"],
        usage=Usage(**it["usage"]),
        holds=it["holds"],
        unbounded_holds=it["unbounded_holds"],
        lost=it["lost"],
        unpriced=it["unpriced"],
        uncarded=it["uncarded"],
        unbounded_losses=it["unbounded_losses"],
        open_lost=it["open_lost"],
        open_unpriced=it["open_unpriced"],
        open_excesses=int(it["bound_exceeded"]),
    )
