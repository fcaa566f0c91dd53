"""Whether one request may leave now: a pure function of the ceilings above it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from actors.budget.accounts import Account, ClosedReason
from actors.metering.projection import Terms
from actors.ports import Route

MIN_OUTPUT_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Quote:
    """What a request could cost at worst, as its caller states it before it is sent.

    `terms` are those of the route's card, and None if it has none. `input_bound_tokens` is None if nothing bounds the
    input. `patience_ms` is how long the request will wait for a route that is resting.
    """

    route: Route
    terms: Terms | None
    input_bound_tokens: int | None
    max_output_tokens: int
    patience_ms: int = 0


@dataclass(frozen=True, slots=True)
class Fits:
    """The verdict that a request may leave with this cap and hold. `lowered_by` is the ceiling that cut the cap."""

    max_output_tokens: int
    bound_microusd: int | None
    lowered_by: str | None = None


@dataclass(frozen=True, slots=True)
class MustWait:
    """The verdict that other requests have the room that this one needs under `ceiling`."""

    ceiling: str


@dataclass(frozen=True, slots=True)
class Refused:
    """The verdict that a request can't be sent, which ends its run.

    `cause` is a sentence on what went wrong, where more is known.
    """

    reason: ClosedReason | Literal["max_usd", "shutting_down"]
    stopped_by: str | None = None
    cause: str = ""


@dataclass(frozen=True, slots=True)
class Unbounded:
    """The verdict on a request that has no worst case, so that `ceiling` can't be enforced."""

    reason: Literal["unpriced_usage", "no_verified_rate_card"]
    ceiling: str


@dataclass(frozen=True, slots=True)
class CardExpired:
    """The verdict on a request whose card expired while it waited. A newer card may admit it."""


@dataclass(frozen=True, slots=True)
class RouteRests:
    """The verdict on a request whose route is paused for longer than the request would wait."""

    reason: Literal["rate_limited", "repeated_losses"]
    seconds: int


NotAdmitted = Refused | Unbounded | CardExpired | RouteRests
Verdict = Fits | MustWait | NotAdmitted


def refusal(ceilings: Sequence[Account], at_ms: int) -> Refused | None:
    """What stops every request under these ceilings, however small."""
    for account in ceilings:
        if account.max_microusd == 0:
            return Refused("max_usd", account.id)
    # The highest first: opening a lower one alone would not help.
    for account in reversed(ceilings):
        if closed := account.closed(at_ms):
            return Refused(closed, account.id)
    return None


def judge(
    ceilings: Sequence[Account],
    quote: Quote,
    at_ms: int,
    has_older_waiter: Callable[[str], bool],
    reserved_microusd: Callable[[str], int],
) -> Verdict:
    """`ceilings` come lowest first. `reserved_microusd` is the room that this request must leave for others."""
    if refused := refusal(ceilings, at_ms):
        return refused
    terms, input_bound_tokens, max_output_tokens = quote.terms, quote.input_bound_tokens, quote.max_output_tokens
    if terms is None or input_bound_tokens is None:
        if not ceilings:
            return Fits(max_output_tokens, None)
        return Unbounded("unpriced_usage" if terms else "no_verified_rate_card", ceilings[0].id)

    fits = Fits(max_output_tokens, bound := terms.worst_case_microusd(input_bound_tokens, max_output_tokens))
    for account in ceilings:
        assert account.max_microusd is not None
        totals = account.under_ceiling(at_ms)
        left = account.max_microusd - totals.charged_microusd(account.on_loss)
        reserved = reserved_microusd(account.id)
        if has_older_waiter(account.id) or totals.unbounded_holds:
            return MustWait(account.id)
        if totals.held_microusd + reserved + bound <= left:
            continue
        if totals.holds or reserved:
            return MustWait(account.id)
        cap = terms.affordable_output_tokens(input_bound_tokens, fits.max_output_tokens, left)
        if cap < MIN_OUTPUT_TOKENS:
            return Refused("max_usd", account.id)
        fits = Fits(cap, bound := terms.worst_case_microusd(input_bound_tokens, cap), account.id)
    return fits
