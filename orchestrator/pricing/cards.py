"""The `Pricing` port: finds a route's verified card, and seals what each sample costs under it."""

import os
from collections.abc import Mapping
from pathlib import Path

from actors.errors import NoVerifiedCard, UnpricedUsage, UsageError
from actors.metering.projection import Projection, Sample, Terms, content_digest
from actors.ports import Route, Trust
from orchestrator.pricing.card import Card
from orchestrator.pricing.files import UnreadableNow, Watched
from orchestrator.pricing.rates_file import RatesSource, SignedCard, find_rates, governing
from orchestrator.pricing.refusals import explain_absence, explain_refusal


class _Reading:
    """One reading of the rates file. `chosen` holds each route's terms, and the times between which they stand."""

    def __init__(self, source: RatesSource) -> None:
        self.fault = ""
        self.by_route: dict[Route, list[SignedCard]] = {}
        self.by_digest: dict[str, SignedCard] = {}
        self.chosen: dict[Route, tuple[int, int, Terms]] = {}
        try:
            for signed in source.read():
                self.by_route.setdefault(signed.card.route, []).append(signed)
                self.by_digest[signed.card.digest] = signed
        except UnreadableNow:
            raise
        except UsageError as error:
            self.fault = str(error)


class CardPricing:
    """The `Pricing` that reads signed cards from the rates file."""

    def __init__(self, source: RatesSource, trust: Trust) -> None:
        self._source = source
        self._trust = trust
        self._readings = Watched(source.path, lambda: _Reading(source))
        # Outlives every reading, so that a request settles whatever becomes of the file.
        self._verified: dict[str, Card] = {}

    def terms(self, route: Route, at_ms: int) -> Terms:
        chosen = self._readings.recent().chosen.get(route)
        if chosen and chosen[0] <= at_ms < chosen[1]:
            return chosen[2]
        return self._choose(route, at_ms)

    def _choose(self, route: Route, at_ms: int) -> Terms:
        reading = self._readings.latest()
        if reading.fault:
            raise NoVerifiedCard(f"No verified rate card for {route.name}. {reading.fault}")
        if not (cards := reading.by_route.get(route)):
            raise NoVerifiedCard(explain_absence(route, reading.by_route, self._source))
        signed = governing(cards, at_ms)
        if refusal := explain_refusal(signed, self._trust, at_ms, self._source):
            raise NoVerifiedCard(refusal)
        card = self._verified.setdefault(signed.card.digest, signed.card)
        starts = [other.card.valid_from_ms for other in cards]
        from_ms = max(start for start in starts if start <= at_ms)
        until_ms = min([card.valid_until_ms, *(start for start in starts if start > at_ms)])
        reading.chosen[route] = (from_ms, until_ms, card.terms)
        return card.terms

    def project(self, sample: Sample) -> Projection:
        card = self._verified.get(sample.card_digest) or self._find(sample.card_digest)
        microusd, uncached_microusd = card.price(sample)
        digest = content_digest(sample.request_id, card.digest, sample.at_ms, sample.usage, microusd, uncached_microusd)
        seal = self._trust.seal(digest.encode())
        return Projection(card.digest, sample.at_ms, sample.usage, microusd, uncached_microusd, digest, seal)

    def _find(self, digest: str) -> Card:
        reading = self._readings.latest()
        signed = reading.by_digest.get(digest)
        if signed is None or not signed.verifies(self._trust.verify_operator):
            raise UnpricedUsage(
                f"The rate card {digest[:12]}, which admitted this request, is not in {self._source} or doesn't "
                f"verify. {reading.fault or 'Use the rates file and the public key that the request ran under.'}"
            )
        return self._verified.setdefault(digest, signed.card)


def load_pricing(home: Path, trust: Trust, environ: Mapping[str, str] = os.environ) -> CardPricing:
    """The cards in ORCHESTRATOR_RATES, or else the home folder's. Nothing is created."""
    return CardPricing(find_rates(home, environ), trust)
