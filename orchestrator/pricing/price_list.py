"""List prices from the data that genai-prices ships with. It is read only to draft a card, and never goes online."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, time
from decimal import Decimal
from itertools import pairwise
from typing import Any

from actors.errors import UsageError
from actors.money import MICROUSD_PER_USD
from actors.ports import Route
from orchestrator.pricing.card import RATE_CLASSES, Rates
from orchestrator.pricing.cloud_prices import find_entry
from orchestrator.pricing.model_names import same_model
from orchestrator.providers.clouds.cloud import CLOUDS
from orchestrator.providers.models import EMBEDS, OUTPUT_LIMITS, SERVED_AS, WINDOWS, is_of

_PROVIDER_IDS = {"openai-chat": "openai", "gemini": "google"}
_SEARCH_FEE = "web_searches_kcount"
# Tokens that usage counts as plain input or output, but that may have a price of their own.
_SUBCLASSES = {
    "input_image_mtok": "input_mtok",
    "output_reasoning_mtok": "output_mtok",
    "output_image_mtok": "output_mtok",
    "output_audio_mtok": "output_mtok",
    "output_video_mtok": "output_mtok",
}


@dataclass(frozen=True, slots=True)
class Period:
    """A model's prices over a span of time. If they vary by the hour, `rates` are the day's highest. `search_fee` is
    for 1,000 web searches."""

    from_ms: int
    until_ms: int
    rates: tuple[Rates, ...]
    varies: bool
    search_fee: int | None = None


@dataclass(frozen=True, slots=True)
class Listing:
    """What the price list has for a model.

    `models` are the list's entries: the one that matched, then any that answers in its name.
    """

    name: str
    is_exact: bool
    context_window: int | None
    models: tuple[Any, ...]

    @property
    def model_ids(self) -> tuple[str, ...]:
        return tuple(model.id for model in self.models)

    @property
    def spellings(self) -> tuple[str, ...]:
        """The other names that the list gives these same prices."""
        return tuple(name for name in _spelt_out(self.models[0].match) if ":" not in name)

    @property
    def embeds(self) -> bool:
        return is_of(EMBEDS, self.models[0].id)

    @property
    def output_limit(self) -> int | None:
        return OUTPUT_LIMITS.get(re.sub(r"^(global|regional)\.\w+\.", "", self.models[0].id))

    def periods(self, options: tuple[str, ...], from_ms: int, until_ms: int) -> list[Period]:
        """The span, cut wherever the listed price changes. Raises `UsageError` unless a card can hold the prices."""
        context = dict(option.split("=", 1) for option in options)
        dates = [getattr(constraint, "start_date", None) for constraint in self._constraints()]
        changes = {int(datetime.combine(date, time(), UTC).timestamp()) * 1000 for date in dates if date}
        periods: list[Period] = []
        for start, end in pairwise([from_ms, *sorted(at for at in changes if from_ms < at < until_ms), until_ms]):
            day = datetime.fromtimestamp(start // 1000, UTC)
            prices = [self._prices(model, moment, context) for moment in self._moments(day) for model in self.models]
            rates = _dearest(prices)
            varies = any(_dearest([one]) != rates for one in prices)
            fee = max((_at(one[_SEARCH_FEE], 0) for one in prices if _SEARCH_FEE in one), default=None)
            if periods and (periods[-1].rates, periods[-1].varies, periods[-1].search_fee) == (rates, varies, fee):
                start = periods.pop().from_ms
            periods.append(Period(start, end, rates, varies, fee))
        return periods

    def _constraints(self) -> Iterator[Any]:
        for model in self.models:
            conditional = model.prices if isinstance(model.prices, list) else []
            yield from (item.constraint for item in (*conditional, *(model.price_variants or ())))

    def _moments(self, day: datetime) -> Iterator[datetime]:
        """One moment for each stretch of the day that has a price of its own."""
        yield day
        for constraint in self._constraints():
            for edge in (constraint.start_time, constraint.end_time) if hasattr(constraint, "start_time") else ():
                in_utc = datetime.combine(day.date(), edge, edge.tzinfo or UTC).astimezone(UTC)
                yield datetime.combine(day.date(), in_utc.timetz())

    def _prices(self, model: Any, moment: datetime, context: Mapping[str, str]) -> dict[str, Any]:
        # The library answers with the standard price for an option that it doesn't know.
        if context and not any(
            variant.when == context and (variant.constraint is None or variant.constraint.active(moment))
            for variant in model.price_variants or ()
        ):
            options = ", ".join(f"{name}={value}" for name, value in context.items())
            raise UsageError(f"The price list has no prices for {self.name} with {options}.")
        prices = {key: price for key, price in vars(model.get_prices(moment, context)).items() if price is not None}
        if self.embeds:  # It writes nothing, and the gateway sends it only text.
            prices = {key: price for key, price in prices.items() if key not in _SUBCLASSES} | {"output_mtok": 0}
        if missing := [name for name in ("input", "output") if f"{name}_mtok" not in prices]:
            raise UsageError(f"The price list has no {' or '.join(missing)} price for {self.name}.")
        dearer = [key for key, plain in _SUBCLASSES.items() if _at(prices.get(key, 0), 0) > _at(prices[plain], 0)]
        if dearer or prices.get("requests_kcount"):
            what = dearer[0].removesuffix("_mtok").replace("_", " ") + " tokens" if dearer else "each request"
            raise UsageError(f"{self.name} charges extra for {what}, which a card can't tell apart.")
        # Providers cache unasked. Where the list has no discount for that, it charges a read as plain input.
        return {"cache_read_mtok": prices["input_mtok"], **prices}


def find_listing(route: Route) -> Listing | None:
    from genai_prices.data_snapshot import get_snapshot

    lists = {provider.id: provider for provider in get_snapshot().providers}
    if route.provider in CLOUDS:
        if (found := find_entry(route, lists)) is None:
            return None
        model = found.entry
        is_exact = _is_spelt_out(route.model, model) if found.is_exact is None else found.is_exact
        # The name as it was asked for may tell the region, and is what a renewal looks up.
        name = route.name if is_exact else found.exact_name
        return Listing(name, is_exact, model.context_window or WINDOWS.get(model.id), (model,))
    provider = lists.get(_PROVIDER_IDS.get(route.provider, route.provider))
    if provider is None or (model := provider.find_model(route.model.lower())) is None:
        return None
    behind = filter(None, map(provider.find_model, SERVED_AS.get(model.id, ())))
    window = model.context_window or WINDOWS.get(model.id)
    name = f"{route.provider}:{model.id if model.is_match(model.id) else route.model}"
    return Listing(name, _is_spelt_out(route.model, model), window, (model, *behind))


def _is_spelt_out(asked: str, model: Any) -> bool:
    """The library matches by prefix and by pattern. Exact is a name that it spells out, or a dated release of one."""
    return any(same_model(asked.lower(), name) for name in (model.id, *_spelt_out(model.match)))


def _spelt_out(clause: Any) -> Iterator[str]:
    if hasattr(clause, "equals"):
        yield clause.equals
    for alternative in getattr(clause, "or_", ()):
        yield from _spelt_out(alternative)


def _dearest(prices: list[dict[str, Any]]) -> tuple[Rates, ...]:
    classes = [[one[key] for one in prices if key in one] for key in (f"{name}_mtok" for name in RATE_CLASSES)]
    starts = {tier.start for listed in classes for price in listed for tier in getattr(price, "tiers", ())}
    tiers = []
    for start in sorted({0, *starts}):
        rates: list[Any] = [max((_at(price, start) for price in listed), default=None) for listed in classes]
        tiers.append(Rates(start, *rates))
    return tuple(tiers)


def _at(price: Any, above_input_tokens: int) -> int:
    """Micro-USD per million tokens, rounded up, for a request of more than `above_input_tokens`."""
    dollars = getattr(price, "base", price)
    for tier in getattr(price, "tiers", ()):
        if tier.start <= above_input_tokens:
            dollars = tier.price
    numerator, denominator = Decimal(dollars).as_integer_ratio()
    return -(-numerator * MICROUSD_PER_USD // denominator)
