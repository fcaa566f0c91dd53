"""A cost is known or unknown. An unknown one has no amount that could be taken for a fact."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, get_args

from actors.money import format_usd, to_usd

UnknownReason = Literal[
    "unverified_record", "billing_evidence_missing", "unpriced_usage", "no_verified_rate_card", "usage_pending"
]
_STRONGEST_FIRST = get_args(UnknownReason)


@dataclass(frozen=True, slots=True)
class KnownCost:
    """A cost for which every request has signed evidence."""

    microusd: int

    @property
    def status(self) -> Literal["known"]:
        return "known"

    @property
    def reason(self) -> None:
        return None

    @property
    def usd(self) -> Decimal:
        return to_usd(self.microusd)

    @property
    def known_usd(self) -> Decimal:
        return self.usd

    @property
    def upper_bound_usd(self) -> Decimal:
        return self.usd

    def __str__(self) -> str:
        return format_usd(self.microusd)


@dataclass(frozen=True, slots=True)
class UnknownCost:
    """A cost that lacks evidence: why, the part that is known, and an upper bound if there is one."""

    reason: UnknownReason
    known_microusd: int = 0
    upper_bound_microusd: int | None = None

    @property
    def status(self) -> Literal["unknown"]:
        return "unknown"

    @property
    def usd(self) -> None:
        return None

    @property
    def known_usd(self) -> Decimal:
        return to_usd(self.known_microusd)

    @property
    def upper_bound_usd(self) -> Decimal | None:
        return None if self.upper_bound_microusd is None else to_usd(self.upper_bound_microusd)

    def __str__(self) -> str:
        bound = "no upper bound" if self.upper_bound_usd is None else f"at most ${self.upper_bound_usd}"
        return f"unknown ({self.reason}): ${self.known_usd} known, {bound}"


Cost = KnownCost | UnknownCost


def known_microusd(cost: Cost) -> int:
    return cost.microusd if isinstance(cost, KnownCost) else cost.known_microusd


def bound_microusd(cost: Cost) -> int | None:
    return cost.microusd if isinstance(cost, KnownCost) else cost.upper_bound_microusd


def most_microusd(cost: Cost) -> int:
    """The cost's upper bound, or its known part if it has no bound."""
    return bound_microusd(cost) or known_microusd(cost)


def add_costs(first: Cost, second: Cost) -> Cost:
    if isinstance(first, KnownCost) and isinstance(second, KnownCost):
        return KnownCost(first.microusd + second.microusd)
    reason = min((cost.reason for cost in (first, second) if cost.reason), key=_STRONGEST_FIRST.index)
    one, other = bound_microusd(first), bound_microusd(second)
    bound = None if one is None or other is None else one + other
    return UnknownCost(reason, known_microusd(first) + known_microusd(second), bound)
