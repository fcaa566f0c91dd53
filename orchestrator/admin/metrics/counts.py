"""Counting one orchestrator's requests as their endings become durable. A series is named as it is on the page."""

from collections import Counter

from actors.budget.entries import Booked, Released, Unpriced, WentMissing
from actors.budget.watching import Written
from actors.usage import Usage
from orchestrator.admin.metrics.tally import Tally
from orchestrator.pricing.cards import CardPricing
from orchestrator.running.engine import Engine

MAX_MODELS = 200
_MAX_MODEL_CHARACTERS = 128
_OTHER_MODEL = "other"

RESTARTS, CARD_END = ("worker_restarts",), ("card_end_timestamp_seconds",)
_WAITING, _IN_FLIGHT = ("requests_waiting",), ("requests_in_flight",)
_ENDINGS = ("metered", "unpriced", "lost", "rejected", "never_sent")


class Counts:
    """What an orchestrator has done, kept in a tally."""

    def __init__(self, engine: Engine, tally: Tally) -> None:
        self._engine = engine
        self._tally = tally
        self._models = {series[1] for series, _ in tally.items() if series[0] == "requests"}
        self._budget_refusals = Counter(engine.budget.refusals)
        engine.watchers.append(self._count)

    def refused(self, reason: str) -> None:
        """Count a refusal. `reason` is a word from our own code."""
        self._tally.add(("refusals", reason))

    def update(self) -> None:
        """Copy into the tally what the budget and the cards keep themselves."""
        refusals = Counter(self._engine.budget.refusals)
        for reason, count in (refusals - self._budget_refusals).items():
            self._tally.add(("budget_refusals", reason), count)
        self._budget_refusals = refusals
        self._tally.set(_WAITING, self._engine.requests_waiting)
        self._tally.set(_IN_FLIGHT, self._engine.requests_in_flight)
        if isinstance(pricing := self._engine.adapters.pricing, CardPricing):
            self._tally.set(CARD_END, (pricing.first_end_ms((), self._engine.clock.now_ms()) or 0) // 1000)

    def _count(self, written: Written) -> None:
        entry, hold, add = written.entry, written.hold, self._tally.add
        if hold is None or not isinstance(entry, Booked | Unpriced | WentMissing | Released):
            return
        model = hold.model if hold.model in self._models else self._new_model(hold.model)
        if isinstance(entry, Booked):
            add(("known_spend_usd", model), entry.projection.microusd)
            if not entry.attestation:  # That is the operator's word, and the provider's may have been counted already.
                self._count_usage(model, entry.projection.usage)
        elif isinstance(entry, Unpriced):
            self._count_usage(model, entry.usage)
        if written.follows_ending:
            add(("late_endings", model))
            return
        add(("requests", model, _ending(entry)))
        # As in a cost, nothing bounds usage that a card doesn't price.
        if isinstance(entry, WentMissing) and hold.bound_microusd is not None:
            add(("unknown_spend_bound_usd", model), hold.bound_microusd)
        elif isinstance(entry, WentMissing | Unpriced):
            add(("unbounded_requests", model))

    def _count_usage(self, model: str, usage: Usage) -> None:
        add = self._tally.add
        add(("tokens", model, "input"), usage.input_tokens)
        add(("tokens", model, "cache_read"), usage.cache_read_tokens)
        add(("tokens", model, "cache_write"), usage.cache_write_tokens)
        add(("tokens", model, "output"), usage.output_tokens)
        add(("web_searches", model), usage.web_searches)

    def _new_model(self, model: str) -> str:
        """Start a model's series at zero, since Prometheus sees no increase in one that appears with its first loss."""
        if len(self._models) >= MAX_MODELS or len(model) > _MAX_MODEL_CHARACTERS:
            model = _OTHER_MODEL
        if model not in self._models:
            self._models.add(model)
            for ending in _ENDINGS:
                self._tally.add(("requests", model, ending), 0)
            for name in ("known_spend_usd", "unknown_spend_bound_usd", "unbounded_requests", "late_endings"):
                self._tally.add((name, model), 0)
        return model


def clear_gauges(tally: Tally) -> None:
    """Zero the gauges of a process that has ended. Its counters stay, so that the sums never fall."""
    for series in (_WAITING, _IN_FLIGHT, CARD_END):
        tally.set(series, 0)


def _ending(entry: Booked | Unpriced | WentMissing | Released) -> str:
    if isinstance(entry, Released):
        return "never_sent" if entry.status is None else "rejected"
    return "metered" if isinstance(entry, Booked) else entry.kind
