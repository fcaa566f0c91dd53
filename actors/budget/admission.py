"""Decides whether one request may be sent now, as a pure function of the ceilings above it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from actors.budget.accounts import Account, ClosedReason
from actors.budget.entries import Tags
from actors.metering.projection import Terms
from actors.ports import Route

MIN_OUTPUT_TOKENS = 256
# A waiting request's tokens are counted only if its input is at least 1/N of its worst-case cost.
_WORTH_A_COUNT = 10


@dataclass(frozen=True, slots=True)
class Quote:
    """What a request could cost at worst, as its caller states it before it is sent.

    `terms` are those of the route's card, and None if it has none. `input_bound_tokens` is None if nothing bounds the
    input. `patience_ms` is how long the request will wait for a route that is resting. `may_go_on` says that its
    reply can lead to further requests, as one that calls a tool does. `advice` says how to make the worst case smaller,
    for whoever is told that it doesn't fit. Requests with different `quota`s, as of tenants with their own keys, have
    rate limits of their own on one route.
    """

    route: Route
    terms: Terms | None
    input_bound_tokens: int | None
    max_output_tokens: int
    patience_ms: int = 0
    may_go_on: bool = False
    tags: Tags = ()
    advice: str = ""
    quota: str = ""


@dataclass(frozen=True, slots=True)
class Shortfall:
    """The amounts that show a request to be too large for what `ceiling` has left, even with nothing held.

    It needs `needed_microusd` with its whole output cap, and `least_microusd` with the lowest that it can be given.
    `advice` is its quote's.
    """

    ceiling: str
    needed_microusd: int
    least_microusd: int
    left_microusd: int
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Fits:
    """The verdict that a request may leave with this cap and hold. With a `shortfall`, the cap has been lowered."""

    max_output_tokens: int
    bound_microusd: int | None
    shortfall: Shortfall | None = None

    @property
    def lowered_by(self) -> str | None:
        return self.shortfall.ceiling if self.shortfall else None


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
    shortfall: Shortfall | None = None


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

    def message(self, model: str) -> str:
        cause = "asked for a pause" if self.reason == "rate_limited" else "lost several requests in a row"
        return f"{model} {cause}, so nothing goes to it for {self.seconds} seconds."


@dataclass(frozen=True, slots=True)
class LockLost:
    """The verdict on a request whose run began under a lock that its process has since lost."""


NotAdmitted = Refused | Unbounded | CardExpired | RouteRests
Verdict = Fits | MustWait | LockLost | NotAdmitted


def refusal(ceilings: Sequence[Account], at_ms: int) -> Refused | None:
    """The refusal that every request under these ceilings gets, however small, or None if there is none."""
    for account in ceilings:
        if account.max_microusd == 0 or account.replaced_by is not None:
            return Refused("max_usd", account.id)
    # The highest first: opening a lower one alone would not help.
    for account in reversed(ceilings):
        if closed := account.closed(at_ms):
            return Refused(closed, account.id)
    return None


def judge(
    ceilings: Sequence[Account], quote: Quote, at_ms: int, room_to_leave: Callable[[str, int, int], int | None]
) -> Verdict:
    """Decide whether a request fits, must wait or is refused under `ceilings`, which come lowest first.

    `room_to_leave` takes a ceiling, what it has left and the request's worst case. It gives the room that the request
    must leave there for others, or None if it stands behind another.
    """
    if refused := refusal(ceilings, at_ms):
        return refused
    terms, input_bound_tokens, max_output_tokens = quote.terms, quote.input_bound_tokens, quote.max_output_tokens
    if terms is None or input_bound_tokens is None:
        if not ceilings:
            return Fits(max_output_tokens, None)
        return Unbounded("unpriced_usage" if terms else "no_verified_rate_card", ceilings[0].id)

    needed = terms.worst_case_microusd(input_bound_tokens, max_output_tokens)
    lefts = [(account, (account.max_microusd or 0) - account.charged_microusd(at_ms)) for account in ceilings]
    least = needed
    for account, left in lefts:  # Before any waiting, so that nobody waits behind a request that can never fit.
        if needed > left:
            least = terms.worst_case_microusd(input_bound_tokens, min(max_output_tokens, MIN_OUTPUT_TOKENS))
            if least > left:
                shortfall = Shortfall(account.id, needed, least, max(0, left), quote.advice)
                return Refused("max_usd", account.id, shortfall=shortfall)

    fits = Fits(max_output_tokens, bound := needed)
    for account, left in lefts:
        totals, reserved = account.under_ceiling(at_ms), room_to_leave(account.id, left, bound)
        if reserved is None or totals.unbounded_holds:
            return MustWait(account.id)
        if totals.held_microusd + reserved + bound <= left:
            continue
        if totals.holds or reserved:
            return MustWait(account.id)
        # Nothing is held or reserved here, so waiting would bring no more room. The cap is lowered to what is left.
        cap = terms.affordable_output_tokens(input_bound_tokens, fits.max_output_tokens, left)
        bound = terms.worst_case_microusd(input_bound_tokens, cap)
        fits = Fits(cap, bound, Shortfall(account.id, needed, least, left, quote.advice))
    return fits


def could_gain_by_count(quote: Quote, verdict: Verdict) -> bool:
    """Whether a tighter bound on the input could spare the request a wait, a lower cap or a refusal."""
    terms, input_tokens = quote.terms, quote.input_bound_tokens
    if terms is None or input_tokens is None:
        return False
    if isinstance(verdict, MustWait):
        whole = terms.worst_case_microusd(input_tokens, quote.max_output_tokens)
        return _WORTH_A_COUNT * (whole - terms.worst_case_microusd(0, quote.max_output_tokens)) >= whole
    if not (isinstance(verdict, Fits | Refused) and verdict.shortfall):
        return False
    output_alone = terms.worst_case_microusd(0, min(quote.max_output_tokens, MIN_OUTPUT_TOKENS))
    return output_alone < min(verdict.shortfall.left_microusd, verdict.shortfall.least_microusd)
