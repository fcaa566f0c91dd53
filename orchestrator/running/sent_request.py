"""A request as hooks see it after it has ended."""

import time
from dataclasses import dataclass

from actors.budget.admission import Quote
from actors.budget.messages import Ended
from actors.cost import Cost, KnownCost, UnknownCost
from actors.dispatch.actor import Permit
from actors.dispatch.endings import Lost, Metered, Rejected
from orchestrator.hooks import SentRequest
from orchestrator.settings import ModelSettings


@dataclass(frozen=True, slots=True)
class Sent:
    """The facts of a request's leaving, for hooks. `at_seconds` is by `time.monotonic`."""

    permit: Permit
    at_seconds: float
    waited_seconds: float


def sent_request(quote: Quote, settings: ModelSettings, sent: Sent, ended: Ended | None) -> SentRequest:
    """Describe a request that was sent. `ended` is None if the run left before the reply came."""
    ending = ended.ending if ended else None
    return SentRequest(
        id=sent.permit.request_id,
        route=quote.route,
        settings=settings,
        max_output_tokens=sent.permit.max_output_tokens,
        waited_seconds=sent.waited_seconds,
        seconds=time.monotonic() - sent.at_seconds,
        cost=_cost(quote, sent, ended),
        usage=ending.usage if isinstance(ending, Metered) else None,
        reply=ending.reply if isinstance(ending, Metered | Lost) else None,
        served_model=ending.served_model or None if isinstance(ending, Metered) else None,
        failure=ending.failure.kind if ending and ending.failure else None,
        status=ending.status if isinstance(ending, Rejected) else None,
        was_left=ended is None,
    )


def _cost(quote: Quote, sent: Sent, ended: Ended | None) -> Cost:
    if ended and ended.microusd is not None:
        return KnownCost(ended.microusd)
    if quote.terms is None:
        return UnknownCost("no_verified_rate_card")
    if ended and isinstance(ended.ending, Metered):
        return UnknownCost("unpriced_usage")
    return UnknownCost("billing_evidence_missing" if ended else "usage_pending", 0, sent.permit.bound_microusd)
