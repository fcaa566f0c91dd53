"""What `/health` warns of. Anyone may ask it, so it names no model, endpoint or file."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.agent import Agent
from orchestrator.clock import moment
from orchestrator.pricing.cards import CardPricing
from orchestrator.pricing.expiry import NOTICE_MS
from orchestrator.running.adapters import Adapters
from orchestrator.server.policy import Offer

_FIX = "To see which, run: orchestrator rates list. To renew it: orchestrator rates sign MODEL --renew"


def card_warnings(adapters: Adapters, offers: Iterable[Offer]) -> list[str]:
    """Warn of expiring cards, for the models on offer and any other that this process has used. A host's own `Pricing`
    has no cards."""
    if not isinstance(adapters.pricing, CardPricing):
        return []
    now_ms = adapters.clock.now_ms()
    ends_ms = adapters.pricing.first_end_ms(_routes(adapters, offers), now_ms)
    if ends_ms is None or now_ms < ends_ms - NOTICE_MS:
        return []
    if ends_ms <= now_ms:
        return [f"A model in use has no valid rate card. {_FIX}"]
    return [f"A rate card in use ends on {moment(ends_ms):%Y-%m-%d} (UTC). {_FIX}"]


def _routes(adapters: Adapters, offers: Iterable[Offer]) -> Iterator[Route]:
    for agent in (offer.agent for offer in offers if isinstance(offer.agent, Agent)):
        summariser = agent.compaction.model
        for model in (*agent.models, *([agent.related(summariser)] if summariser else [])):
            with suppress(UsageError):  # Its runs say what is wrong with its name or endpoint.
                yield adapters.providers.route(model.name, model.base_url, model.settings)
