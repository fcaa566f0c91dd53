"""An admitted request, and what its ending means for the ledger."""

from collections.abc import Iterable, Sequence

from actors.budget.accounts import Account
from actors.budget.admission import Fits
from actors.budget.entries import Booked, Entry, Released, Unpriced, WentMissing
from actors.budget.ledger import Ledger
from actors.budget.messages import Admit
from actors.dispatch.actor import Dispatch
from actors.dispatch.endings import Ending, Lost, Metered, NeverSent, Rejected
from actors.messages import clean_text
from actors.metering.actor import NoPrice, checked_against
from actors.metering.projection import Projection
from actors.money import format_usd

NO_CARD = NoPrice("The request had no card.")


class Flight:
    """An admitted request, as the supervisor tracks it until its ending is booked.

    `lineage` is its account and those above it. `ceilings` are those of them that are known to have a ceiling, and
    `counting` those that stay open if it is lost. `dispatch` is its actor, once that has been started.
    """

    __slots__ = ("admit", "ceilings", "counting", "dispatch", "fits", "lineage")
    dispatch: Dispatch

    def __init__(self, admit: Admit, fits: Fits, path: Sequence[Account]) -> None:
        self.admit = admit
        self.fits = fits
        self.lineage = tuple(each.id for each in path)
        self.ceilings = tuple(each.id for each in path if each.max_microusd is not None)
        self.counting = tuple(each.id for each in path if each.on_loss == "count")


class Settlement:
    """A request's ending, and its price if it has one that the provider's own figure doesn't contradict.

    One that `is_late` has usage that was looked up after the request was lost, and its caller had been answered.
    """

    __slots__ = ("ending", "flight", "is_late", "price")

    def __init__(
        self, flight: Flight, ending: Ending, price: Projection | NoPrice = NO_CARD, *, is_late: bool = False
    ) -> None:
        self.is_late = is_late
        self.flight = flight
        self.ending = ending
        self.price = checked_against(ending.reported_microusd, price) if isinstance(ending, Metered) else price

    @property
    def is_free(self) -> bool:
        terms = self.flight.admit.quote.terms
        if isinstance(self.ending, Rejected):
            return terms is not None and self.ending.status in terms.unbilled_statuses
        return isinstance(self.ending, NeverSent)

    @property
    def is_lost(self) -> bool:
        return not isinstance(self.ending, Metered) and not self.is_free

    @property
    def is_written_off(self) -> bool:
        terms = self.flight.admit.quote.terms
        return self.is_lost and bool(terms and terms.write_off_lost) and self.flight.fits.bound_microusd is not None

    @property
    def is_charged_at_bound(self) -> bool:
        """Whether it is a loss that a ceiling pays for and stays open."""
        return self.is_written_off or (bool(self.flight.counting) and self.is_lost)

    @property
    def microusd(self) -> int | None:
        if isinstance(self.price, Projection):
            return self.price.microusd
        return 0 if self.is_free else None

    @property
    def adds_nothing(self) -> bool:
        """Whether this is late usage that leaves its loss as it is: it has no price, and shows no cost over the
        bound."""
        if not (self.is_late and isinstance(self.ending, Metered) and isinstance(self.price, NoPrice)):
            return False
        bound = self.flight.fits.bound_microusd
        return bound is None or (self.ending.reported_microusd or 0) <= bound

    @property
    def may_close(self) -> bool:
        if (microusd := self.microusd) is None:
            return not (self.is_written_off or self.adds_nothing)
        return self.flight.fits.bound_microusd is not None and microusd > self.flight.fits.bound_microusd

    @property
    def can_be_counted(self) -> bool:
        """Whether it is a loss with a bound, which leaves open an allowance that counts losses."""
        return self.is_lost and self.flight.fits.bound_microusd is not None

    @property
    def why_closed(self) -> str:
        if isinstance(self.ending, Lost) and self.ending.look_up:
            return (
                f"{self.ending.failure.message} The provider is asked for its usage, which may yet reopen the ceiling."
            )
        if not isinstance(self.ending, Metered):
            return self.ending.failure.message
        if isinstance(self.price, NoPrice):
            return self.price.why
        hold = format_usd(self.flight.fits.bound_microusd or 0)
        cause = f"A request cost {format_usd(self.price.microusd)}, more than its worst case of {hold}."
        terms = self.flight.admit.quote.terms
        if terms and terms.max_searches and terms.search_tokens:
            cause += (
                f" Its card allows {terms.search_tokens:,} tokens for each web search; "
                "if they bring in more, sign it again with a higher --search-tokens."
            )
        return cause

    @property
    def keeps_reserve(self) -> bool:
        """Whether the request's run is under way, and so may ask again after its tools or a backoff."""
        admit = self.flight.admit
        has_paid = isinstance(self.ending, Metered | Lost) or not admit.priority.starts_run
        return has_paid and not (admit.answer.abandoned or self.is_late)

    def entry(self, ledger: Ledger, at_ms: int) -> Entry | None:
        """The ledger entry for this ending. None if the ledger already knows as much, as after a repeated commit or
        when another process took us for dead."""
        request, ending = self.flight.admit.request_id, self.ending
        if request not in ledger.holds:
            loss = ledger.loss(request)
            if loss is None or loss.unpriced or self.is_lost:
                return None
        if self.adds_nothing:
            return None
        if isinstance(ending, NeverSent):
            return Released(at_ms, request)
        provider_request_id = clean_text(str(ending.provider_request_id))
        if isinstance(self.price, Projection):
            return Booked(at_ms, request, self.price, provider_request_id=provider_request_id)
        if isinstance(ending, Metered):
            return Unpriced(at_ms, request, ending.usage, self.price.why, provider_request_id, ending.reported_microusd)
        if isinstance(ending, Lost):
            return WentMissing(at_ms, request, ending.failure.kind, provider_request_id)
        if self.is_free:
            return Released(at_ms, request, ending.status)
        return WentMissing(at_ms, request, f"http_{ending.status}", provider_request_id)


class Closings:
    """The ceilings, old or new, that will close when some endings are booked."""

    __slots__ = ("_always", "_unless_counting")

    def __init__(self, settlements: Iterable[Settlement]) -> None:
        self._always: set[str] = set()
        self._unless_counting: set[str] = set()
        for each in settlements:
            if each.may_close:
                (self._unless_counting if each.can_be_counted else self._always).update(each.flight.lineage)

    def __bool__(self) -> bool:
        return bool(self._always or self._unless_counting)

    def shut_out(self, flight: Flight) -> bool:
        """Whether one of the flight's ceilings will close. It uses this flight's `counting`, since `on_loss` may have
        changed since the lost request was admitted."""
        return any(
            ceiling in self._always or (ceiling in self._unless_counting and ceiling not in flight.counting)
            for ceiling in flight.ceilings
        )
