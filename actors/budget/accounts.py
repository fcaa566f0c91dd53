"""The accounts and totals that a ledger's entries add up to, and the statements that are read from them."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Literal

from actors.budget.entries import Held, OnLoss, Period, Tags
from actors.budget.stretches import Stretches
from actors.cost import Cost, KnownCost, UnknownCost, UnknownReason
from actors.errors import UnverifiedRecord
from actors.usage import NO_USAGE, Usage

ClosedReason = UnknownReason | Literal["bound_exceeded"]


def period_name(period: Period | None, at_ms: int) -> str:
    try:
        return time.strftime("%Y-%m" if period == "month" else "%Y-%m-%d", time.gmtime(at_ms // 1000))
    except (OverflowError, OSError):
        raise UnverifiedRecord("a ledger entry's time is no date") from None


@dataclass(slots=True)
class Totals:
    """The sums over an account and all below it. A field with no unit counts requests."""

    spent_microusd: int = 0
    held_microusd: int = 0
    lost_microusd: int = 0  # The bounds of lost requests, written off or not.
    written_off_microusd: int = 0
    usage: Usage = NO_USAGE
    holds: int = 0
    unbounded_holds: int = 0
    lost: int = 0
    unpriced: int = 0
    uncarded: int = 0
    unbounded_losses: int = 0
    open_lost: int = 0  # Open: not written off.
    open_unpriced: int = 0
    open_excesses: int = 0  # Counted only by an account that had a ceiling then.

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def charged_microusd(self, on_loss: OnLoss) -> int:
        """The amount that counts against a ceiling permanently, unlike a hold."""
        return self.spent_microusd + (self.lost_microusd if on_loss == "count" else self.written_off_microusd)

    def closed(self, on_loss: OnLoss) -> ClosedReason | None:
        """Why a ceiling over these totals is closed to new requests, or None if it is open."""
        if self.open_lost and (on_loss == "close" or self.unbounded_losses):
            return "billing_evidence_missing"
        if self.open_unpriced:
            return "unpriced_usage"
        if self.uncarded:
            return "no_verified_rate_card"
        return "bound_exceeded" if self.open_excesses else None

    @property
    def cost(self) -> Cost:
        reason: UnknownReason
        if self.lost:
            reason = "billing_evidence_missing"
        elif self.unpriced:
            reason = "unpriced_usage"
        elif self.uncarded:
            reason = "no_verified_rate_card"
        elif self.holds:
            reason = "usage_pending"
        else:
            return KnownCost(self.spent_microusd)
        bounded = not (self.unpriced or self.uncarded or self.unbounded_holds or self.unbounded_losses)
        bound = self.spent_microusd + self.held_microusd + self.lost_microusd
        return UnknownCost(reason, self.spent_microusd, bound if bounded else None)


@dataclass(slots=True)
class Account:
    """One node of a tree: its ceiling, if it has one, and its totals.

    With a `period`, the ceiling applies to each UTC month or day apart. `periods` may lack older ones, which a
    checkpoint keeps as parts of their own, and `recall` gives by their key. Once its ceiling is `replaced_by` a
    top-up's, it admits nothing. Up to the checkpoint, every entry at or below it lies in its `stretches`.
    """

    id: str
    parent: str | None
    max_microusd: int | None
    period: Period | None = None
    totals: Totals = field(default_factory=Totals)
    periods: dict[str, Totals] = field(default_factory=dict)
    on_loss: OnLoss = "close"
    tags: Tags = ()
    replaced_by: str | None = None
    follows: str | None = None
    stretches: Stretches = field(default=(), compare=False)
    recall: Callable[[str], "Part | None"] | None = field(default=None, compare=False, repr=False)

    def period_name(self, at_ms: int) -> str:
        return period_name(self.period, at_ms)

    def under_ceiling(self, at_ms: int) -> Totals:
        """The totals that count against the ceiling at that time."""
        if self.period is None:
            return self.totals
        return self.find_period(self.period_name(at_ms)) or Totals()

    def find_period(self, name: str) -> Totals | None:
        is_past = name not in self.periods and name < max(self.periods, default="")
        if is_past and self.recall and isinstance(past := self.recall(self.period_key(name)), PastPeriod):
            self.periods[name] = past.totals
        return self.periods.get(name)

    def period_key(self, name: str) -> str:
        return f"period:{name}:{self.id}"

    def closed(self, at_ms: int) -> ClosedReason | None:
        return self.under_ceiling(at_ms).closed(self.on_loss)

    def charged_microusd(self, at_ms: int) -> int:
        return self.under_ceiling(at_ms).charged_microusd(self.on_loss)


def committed_microusd(accounts: Iterable[Account]) -> int:
    """The most that the requests which these accounts have admitted can cost."""
    return sum(each.totals.spent_microusd + each.totals.held_microusd + each.totals.lost_microusd for each in accounts)


@dataclass(frozen=True, slots=True)
class Loss:
    """A request whose cost is unknown: no usage came or, if `unpriced`, its card had no rate for it."""

    hold: Held
    why: str
    provider_request_id: str
    unpriced: bool
    state: Literal["open", "written_off", "replaced"]


@dataclass(frozen=True, slots=True)
class Excess:
    """A request that cost `microusd`, more than its hold. It closes `ceilings` until the operator accepts it."""

    hold: Held
    microusd: int
    ceilings: tuple[str, ...]
    is_accepted: bool = False


@dataclass(frozen=True, slots=True)
class PastPeriod:
    """The totals of one of an allowance's older periods."""

    totals: Totals


Part = Account | Loss | Excess | PastPeriod


@dataclass(frozen=True, slots=True)
class CeilingState:
    """One ceiling at one moment, in micro-USD. With a `period`, the amounts are those of that month or day."""

    account: str
    max_microusd: int
    charged_microusd: int
    held_microusd: int
    closed: ClosedReason | None
    on_loss: OnLoss = "close"
    period: Period | None = None

    @property
    def room_microusd(self) -> int:
        """The money left, ignoring holds, which are temporary. It is negative if the ceiling is below the spend."""
        return self.max_microusd - self.charged_microusd

    @property
    def left_microusd(self) -> int:
        return max(0, self.room_microusd - self.held_microusd)


@dataclass(frozen=True, slots=True)
class Statement:
    """An account at one moment. `ceilings` are those over it, its own first.

    Its figures include its `top_ups`, which come oldest first. `replaced_holds` counts the requests that are still in
    flight under the ceilings that those replaced. The figures leave out the account that it `follows`.
    `replaced` is the ceiling over it that a top-up has replaced, if there is one.
    """

    cost: Cost
    usage: Usage = NO_USAGE
    ceilings: tuple[CeilingState, ...] = ()
    top_ups: tuple[str, ...] = ()
    replaced_holds: int = 0
    follows: str | None = None
    replaced: str | None = None


UNVERIFIED = Statement(UnknownCost("unverified_record"))
