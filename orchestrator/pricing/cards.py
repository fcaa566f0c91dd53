"""The `Pricing` port: finds a route's verified card, and seals what each sample costs under it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from actors.budget.stored_ledger import DAY_MS
from actors.errors import NoVerifiedCard, UnpricedUsage, UsageError
from actors.metering.projection import Projection, Sample, Terms, content_digest
from actors.ports import Route, Trust
from orchestrator import log
from orchestrator.pricing.card import Card, format_moment
from orchestrator.pricing.expiry import NOTICE_MS, covered_until_ms, renewal
from orchestrator.pricing.files import UnreadableNow, Watched
from orchestrator.pricing.rates_file import RatesSource, SignedCard, find_rates, governing
from orchestrator.pricing.refusals import explain_absence, explain_refusal

_WARN_EVERY_MS = DAY_MS


class _Reading:
    """One reading of the rates file.

    `chosen` holds each route's terms, and the times between which they stand. `ends_ms` is when its cards run out.
    """

    def __init__(self, source: RatesSource) -> None:
        self.fault = ""
        self.by_route: dict[Route, list[SignedCard]] = {}
        self.by_digest: dict[str, SignedCard] = {}
        self.chosen: dict[Route, tuple[int, int, Terms]] = {}
        self.ends_ms: dict[Route, int] = {}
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
        self._warned_at_ms: dict[str, int] = {}
        self._used: set[Route] = set()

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
        ends_ms = reading.ends_ms[route] = covered_until_ms(cards, self._trust.verify_operator, at_ms)
        # The choice lapses when the next warning is due, so no request has to check for one.
        reading.chosen[route] = (from_ms, min(until_ms, self._warn_if_due(card, ends_ms, at_ms)), card.terms)
        self._used.add(route)
        return card.terms

    def _warn_if_due(self, card: Card, ends_ms: int, at_ms: int) -> int:
        """Warn if the card ends soon, and return the time of the next warning."""
        if at_ms < ends_ms - NOTICE_MS:
            return ends_ms - NOTICE_MS
        if at_ms >= self._warned_at_ms.get(card.digest, -_WARN_EVERY_MS) + _WARN_EVERY_MS:
            self._warned_at_ms[card.digest] = at_ms
            fix = renewal(card.route, self._source)
            log.warn("rate_card_ending", model=card.route.name, ends=format_moment(ends_ms), fix=fix)
        return self._warned_at_ms[card.digest] + _WARN_EVERY_MS

    def first_end_ms(self, routes: Iterable[Route], at_ms: int) -> int | None:
        """When the first of these routes, or of those used so far, is left with no card. `at_ms` if one has none."""
        ends_ms = []
        for route in self._used.union(routes):
            try:
                self.terms(route, at_ms)
            except NoVerifiedCard:
                return at_ms
            ends_ms.append(self._readings.recent().ends_ms.get(route))
        return min(filter(None, ends_ms), default=None)

    def project(self, sample: Sample) -> Projection:
        card = self._verified.get(sample.card_digest) or self._find(sample.card_digest)
        microusd, uncached_microusd = card.price(sample)
        digest = content_digest(sample.request_id, card.digest, sample.at_ms, sample.usage, microusd, uncached_microusd)
        seal = self._trust.seal(digest.encode())
        searched = sample.usage.web_searches > 0
        return Projection(card.digest, sample.at_ms, sample.usage, microusd, uncached_microusd, digest, seal, searched)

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
