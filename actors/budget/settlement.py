"""What a request's ending means for the ledger."""

from actors.budget.entries import Booked, Entry, Released, Unpriced, WentMissing
from actors.budget.ledger import Ledger
from actors.dispatch.actor import Flight
from actors.dispatch.endings import Ending, Lost, Metered, NeverSent, Rejected
from actors.messages import Reply
from actors.metering.actor import NoPrice, checked_against
from actors.metering.projection import Projection
from actors.money import format_usd

NO_CARD = NoPrice("The request had no card.")


class Settlement:
    """A request's ending, and its price if it has one that the provider's own figure doesn't contradict."""

    __slots__ = ("ending", "flight", "price")

    def __init__(self, flight: Flight, ending: Ending, price: Projection | NoPrice = NO_CARD) -> None:
        self.flight = flight
        self.ending = ending
        self.price = checked_against(ending.reported_microusd, price) if isinstance(ending, Metered) else price

    @property
    def is_free(self) -> bool:
        terms = self.flight.admit.terms
        if isinstance(self.ending, Rejected):
            return terms is not None and self.ending.status in terms.unbilled_statuses
        return isinstance(self.ending, NeverSent)

    @property
    def is_lost(self) -> bool:
        return not isinstance(self.ending, Metered) and not self.is_free

    @property
    def is_written_off(self) -> bool:
        terms = self.flight.admit.terms
        return self.is_lost and bool(terms and terms.write_off_lost) and self.flight.fits.bound_microusd is not None

    @property
    def microusd(self) -> int | None:
        if isinstance(self.price, Projection):
            return self.price.microusd
        return 0 if self.is_free else None

    @property
    def may_close(self) -> bool:
        if (microusd := self.microusd) is None:
            return not self.is_written_off
        return self.flight.fits.bound_microusd is not None and microusd > self.flight.fits.bound_microusd

    @property
    def why_closed(self) -> str:
        if not isinstance(self.ending, Metered):
            return self.ending.failure.message
        if isinstance(self.price, NoPrice):
            return self.price.why
        hold = format_usd(self.flight.fits.bound_microusd or 0)
        return f"A request cost {format_usd(self.price.microusd)}, more than its worst case of {hold}."

    @property
    def whole_reply(self) -> Reply | None:
        if isinstance(self.ending, Metered):
            return None if self.ending.failure else self.ending.reply
        return self.ending.reply if isinstance(self.ending, Lost) else None

    @property
    def keeps_reserve(self) -> bool:
        """Whether a run under way is likely to ask again, after its tools or after a backoff."""
        admit, reply = self.flight.admit, self.whole_reply
        return not admit.answer.abandoned and (bool(reply.calls) if reply else not admit.starts_run)

    def entry(self, ledger: Ledger, at_ms: int) -> Entry | None:
        """None if the ledger already knows as much: a commit was repeated, or another process took us for dead."""
        request, ending = self.flight.admit.request_id, self.ending
        if request not in ledger.holds:
            loss = ledger.loss(request)
            if loss is None or loss.unpriced or self.is_lost:
                return None
        if isinstance(ending, Metered):
            if isinstance(self.price, Projection):
                return Booked(at_ms, request, self.price)
            why = self.price.why
            return Unpriced(at_ms, request, ending.usage, why, ending.provider_request_id, ending.reported_microusd)
        if isinstance(ending, NeverSent):
            return Released(at_ms, request)
        if isinstance(ending, Rejected):
            if self.is_free:
                return Released(at_ms, request, ending.status)
            return WentMissing(at_ms, request, f"http_{ending.status}", ending.provider_request_id)
        return WentMissing(at_ms, request, ending.failure.kind, ending.provider_request_id)
