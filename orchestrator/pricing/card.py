"""A rate card: what it says, its digests, and what it makes a usage sample cost."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

import orjson

from actors.errors import UnpricedUsage, UsageError
from actors.metering.projection import DearestRates, Sample, Terms
from actors.money import round_up
from actors.ports import Route
from orchestrator.clock import moment
from orchestrator.pricing.model_names import is_dearer_release, same_model
from orchestrator.providers.models import known_input_limit
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.price_options import STANDARD_OPTIONS
from orchestrator.providers.routes import is_clouds_own, is_loopback

UNBILLED_STATUSES = (400, 401, 402, 403, 404, 413, 422, 429, 503, 529)
RATE_CLASSES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")

_BILL_NO_FAILURE = ("anthropic", "gemini", "openrouter")  # By their docs. OpenAI makes no such promise.
_MAX_TOKENS = 1_000_000_000
_MAX_RATE = 10**12
# Listed prices run from $0.0017 to $600 per million tokens, so this is below all of them and above each per token.
_LEAST_REAL_RATE = 1_000
_LEAST_REAL_FEE = 100_000  # Likewise: fees run from $1 to $35 per 1,000 searches.
# An operator who signed for these said that the rates allow for searches.
_SEARCH_MODIFIERS = frozenset({"server_tool=web_search", "server_tool=grounding"})
_MAX_MS = 253_402_300_799_000  # The end of the year 9999.


@dataclass(frozen=True, slots=True)
class Rates:
    """A card's prices in micro-USD per million tokens, for requests whose input passes `above_input_tokens`."""

    above_input_tokens: int
    input: int
    output: int
    cache_read: int | None
    cache_write: int | None
    cache_write_1h: int | None

    def __post_init__(self) -> None:
        _check_whole("A tier's start", self.above_input_tokens, 0, _MAX_TOKENS)
        for name in RATE_CLASSES:
            if (rate := getattr(self, name)) is not None or name in ("input", "output"):
                _check_whole(f"The {name} rate, in millionths of a dollar,", rate, 0, _MAX_RATE)


def per_million(rates: Rates) -> Rates:
    """Refuses prices copied from a list that gives them per token, which would loosen a ceiling a million times."""
    if any(0 < rate < _LEAST_REAL_RATE for rate in (rates.input, rates.output)):
        raise UsageError(
            "Rates are dollars per million tokens, and one of these is under $0.001, like a price for one token. "
            "Multiply it by a million, or give 0 for a model that costs nothing."
        )
    return rates


def with_cache_read(rates: Rates) -> Rates:
    """Default the cache read rate to the input rate. Providers cache unasked, and none charges more for a read."""
    return replace(rates, cache_read=rates.input) if rates.cache_read is None else rates


def usual_unbilled_statuses(route: Route) -> tuple[int, ...]:
    """The error statuses that the route usually doesn't bill. A provider's promise about 500s covers only its own
    hosts, and loopback, as for prices."""
    if route.provider == "azure" and route.protocol != "anthropic":  # It bills some 400s.
        return tuple(status for status in UNBILLED_STATUSES if status != 400)
    if route.provider == "vertex" and (is_clouds_own(route) or is_loopback(route.endpoint)):  # It bills only a 200.
        return tuple(sorted((*UNBILLED_STATUSES, 409, 500, 504)))
    host = f".{urlsplit(route.endpoint).hostname}"
    is_own = any(host.endswith(f".{urlsplit(PRESETS[name].default_url).hostname}") for name in _BILL_NO_FAILURE)
    if is_own or (route.provider in _BILL_NO_FAILURE and is_loopback(route.endpoint)):
        return tuple(sorted((*UNBILLED_STATUSES, 500)))
    return UNBILLED_STATUSES


@dataclass(frozen=True)
class Card:
    """A rate card: one route's prices and limits, for a stated time.

    `covers` lists price modifiers that the provider may report, beyond the route's options, at these same rates.
    `prices_of` names the model whose list prices were drafted, and is empty for the operator's own rates. `input_limit`
    is the operator's word on the most input that one request may have. `search_fee` is in micro-USD per 1,000 web
    searches, and `search_tokens` is the operator's word on the most that one of them adds to the input.
    """

    route: Route
    version: int
    valid_from_ms: int
    valid_until_ms: int
    rates: tuple[Rates, ...]
    context_window: int
    output_limit: int
    image_tokens: int | None
    aliases: tuple[str, ...]
    covers: tuple[str, ...]
    unbilled_statuses: tuple[int, ...]
    write_off_lost: bool
    prices_of: str = ""
    input_limit: int | None = None
    search_fee: int | None = None
    search_tokens: int | None = None

    def __post_init__(self) -> None:
        _check_whole("The card's version", self.version, 1, _MAX_TOKENS)
        _check_whole("The context window", self.context_window, 1, _MAX_TOKENS)
        _check_whole("The output limit", self.output_limit, 1, self.context_window)
        if self.input_limit is not None:
            _check_whole("The input limit", self.input_limit, 1, self.context_window)
        if self.image_tokens is not None:
            _check_whole("The bound on an image's tokens", self.image_tokens, 1, _MAX_TOKENS)
        self._check_search()
        for status in self.unbilled_statuses:
            _check_whole("An unbilled HTTP status", status, 400, 599)
        for at_ms in (self.valid_from_ms, self.valid_until_ms):
            _check_whole("A card's date, in milliseconds since 1970,", at_ms, 0, _MAX_MS)
        if self.valid_until_ms <= self.valid_from_ms:
            raise UsageError("The card would end before it begins. Give a later end.")
        starts = [rates.above_input_tokens for rates in self.rates]
        if starts[:1] != [0] or starts != sorted(set(starts)):
            raise UsageError("Each tier must start at its own number of input tokens, above 0.")
        route = self.route
        names = (route.provider, route.protocol, route.endpoint, route.model, *route.options, *self.aliases)
        if not all(isinstance(name, str) and name.isprintable() for name in (*names, *self.covers, self.prices_of)):
            raise UsageError("A card's model, aliases and options must be printable text.")
        if not isinstance(self.write_off_lost, bool):
            raise UsageError("write_off_lost must be true or false.")

    def _check_search(self) -> None:
        if self.search_fee is not None:
            _check_whole("The search fee, in millionths of a dollar,", self.search_fee, 0, _MAX_RATE)
            if 0 < self.search_fee < _LEAST_REAL_FEE:
                raise UsageError(
                    "The search fee is dollars per 1,000 searches, and this one is under $0.10, like a price for one "
                    "search. Multiply it by 1,000, or give 0 if searches cost nothing."
                )
        if self.search_tokens is not None:
            _check_whole("The bound on a search's tokens", self.search_tokens, 1, _MAX_TOKENS)
            if self.search_fee is None:
                raise UsageError("A bound on a search's tokens needs the fee too. Add --search-fee USD (search_fee).")

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The card, and the two catalog entries to which its digests bind it."""
        route = self.route
        endpoint = {"protocol": route.protocol, "endpoint": route.endpoint, "model": route.model}
        capabilities = {
            "context_window": self.context_window,
            "output_limit": self.output_limit,
            "image_tokens": self.image_tokens,
            "options": list(route.options),
        }
        capabilities |= self._those_set("input_limit", "search_tokens")
        card = {
            "provider": route.provider,
            "model": route.model,
            "version": self.version,
            "valid_from_ms": self.valid_from_ms,
            "valid_until_ms": self.valid_until_ms,
            "catalog_digest": _digest(endpoint),
            "capability_digest": _digest(capabilities),
            "rates": [{field.name: getattr(rates, field.name) for field in fields(rates)} for rates in self.rates],
            "aliases": list(self.aliases),
            "covers": list(self.covers),
            "unbilled_statuses": list(self.unbilled_statuses),
            "write_off_lost": self.write_off_lost,
            "prices_of": self.prices_of,
            **self._those_set("search_fee"),
        }
        return {"digest": _digest(card), "card": card, "catalog": endpoint, "capabilities": capabilities}

    def _those_set(self, *names: str) -> dict[str, Any]:
        """The named fields that are set. Unset ones are left out, so that a card keeps the digests it had in format
        1."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @classmethod
    def from_stored(cls, stored: Any) -> "Card":
        """Build a card from its stored form, checking no digest. Raises KeyError, TypeError or ValueError on a bad
        shape."""
        card, catalog, capabilities = stored["card"], stored["catalog"], stored["capabilities"]
        options = tuple(capabilities["options"])
        return cls(
            route=Route(card["provider"], catalog["protocol"], catalog["endpoint"], card["model"], options),
            version=card["version"],
            valid_from_ms=card["valid_from_ms"],
            valid_until_ms=card["valid_until_ms"],
            rates=tuple(Rates(**rates) for rates in card["rates"]),
            context_window=capabilities["context_window"],
            output_limit=capabilities["output_limit"],
            image_tokens=capabilities["image_tokens"],
            aliases=tuple(card["aliases"]),
            covers=tuple(card["covers"]),
            unbilled_statuses=tuple(card["unbilled_statuses"]),
            write_off_lost=card["write_off_lost"],
            prices_of=card["prices_of"],
            input_limit=capabilities.get("input_limit"),
            search_fee=card.get("search_fee"),
            search_tokens=capabilities.get("search_tokens"),
        )

    @cached_property
    def digest(self) -> str:
        return str(self.stored["digest"])

    @cached_property
    def is_free(self) -> bool:
        return not (self.search_fee or any(getattr(rates, name) for rates in self.rates for name in RATE_CLASSES))

    @property
    def max_input_tokens(self) -> int:
        """The most input that the model takes. If the card names no limit, a known one is used, as it changes no
        price."""
        known = known_input_limit(self.prices_of or self.route.model, self.context_window)
        return self.input_limit or known or self.context_window

    @cached_property
    def terms(self) -> Terms:
        return Terms(
            card_digest=self.digest,
            valid_until_ms=self.valid_until_ms,
            window_tokens=self.context_window,
            output_limit_tokens=self.output_limit,
            image_tokens=self.image_tokens,
            rates=tuple(
                DearestRates(
                    rates.above_input_tokens,
                    max(rates.input, rates.cache_read or 0, rates.cache_write or 0),
                    rates.output,
                    rates.cache_write_1h,
                )
                for rates in self.rates
            ),
            prices_cache=all(rates.cache_read is not None and rates.cache_write is not None for rates in self.rates),
            discounts_cache_reads=any(
                rates.cache_read is not None and rates.cache_read < rates.input for rates in self.rates
            ),
            unbilled_statuses=frozenset(self.unbilled_statuses),
            write_off_lost=self.write_off_lost,
            input_limit_tokens=self.max_input_tokens,
            covers=frozenset(self.covers),
            is_free=self.is_free,
            search_fee=self.search_fee,
            search_tokens=self.search_tokens,
        )

    def price(self, sample: Sample) -> tuple[int, int]:
        """The sample's micro-USD, and what it would have been with no cache. Raises `UnpricedUsage`."""
        if self.is_free:
            return 0, 0
        self._check_covers(sample)
        usage = sample.usage
        rates = self.rates[0]
        # After a search this is a sum over several calls, whose own sizes aren't reported. It gives the dearer tier.
        for tier in self.rates[1:]:
            if usage.all_input_tokens > tier.above_input_tokens:
                rates = tier
        if usage.web_searches and self.search_fee is None and _SEARCH_MODIFIERS.isdisjoint(self.covers):
            raise self._unpriced("a web search", "--search-fee USD")
        beside_input = usage.output_tokens * rates.output + usage.web_searches * (self.search_fee or 0) * 1_000
        picousd = usage.input_tokens * rates.input + beside_input
        for flag, tokens, rate in (
            ("--cache-read", usage.cache_read_tokens, rates.cache_read),
            ("--cache-write", usage.cache_write_tokens - usage.cache_write_1h_tokens, rates.cache_write),
            ("--cache-write-1h", usage.cache_write_1h_tokens, rates.cache_write_1h),
        ):
            if tokens and rate is None:
                raise self._unpriced(f"{tokens:,} {flag[2:]} tokens", f"{flag} USD")
            picousd += tokens * (rate or 0)
        return round_up(picousd), round_up(usage.all_input_tokens * rates.input + beside_input)

    def _check_covers(self, sample: Sample) -> None:
        for modifier in sample.modifiers:
            if modifier not in self.route.options and modifier not in self.covers:
                raise self._unpriced(repr(modifier[:200]), "rates that allow for it, and name it with --covers")
        served = sample.served_model.strip()
        # A provider may serve at its standard prices instead. Attested usage names no model, and no option either.
        for name in (option.partition("=")[0] for option in self.route.options) if served else ():
            standard = f"{name}={STANDARD_OPTIONS.get(name)}"
            if standard not in self.covers and not any(each.startswith(f"{name}=") for each in sample.modifiers):
                what = f"its standard {name.rpartition('_')[2]}"
                raise self._unpriced(what, f"--covers {standard}, if these rates allow for it")
        if not served or served == self.route.model or served.lower().endswith(".gguf"):
            return
        names = [name for name in (self.route.model, *self.aliases) if same_model(name, served)]
        if not names:
            raise self._unpriced(f"another model, {served[:200]!r}", "--alias and that name, if the rates are the same")
        if all(is_dearer_release(served, name) for name in names):
            remedy = "that release's rates, and --alias with its name"
            raise self._unpriced(f"{served[:200]!r}, a release that is listed at a higher price", remedy)

    def _unpriced(self, what: str, remedy: str) -> UnpricedUsage:
        return UnpricedUsage(
            f"The provider reported {what}, which the rate card for {self.route.name} doesn't price. "
            f"For later requests, sign the card again with {remedy}."
        )


def format_moment(at_ms: int) -> str:
    return f"{moment(at_ms):%Y-%m-%d %H:%M} UTC"


def _digest(value: object) -> str:
    return sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()


def _check_whole(what: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise UsageError(f"{what} must be a whole number from {least:,} to {most:,}. Got {str(value)[:64]}.")
