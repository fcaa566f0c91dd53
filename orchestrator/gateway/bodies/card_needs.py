"""What a request needs of its rate card. Unpriced usage would close the ceiling, after the money was spent."""

import re
import shlex
from collections.abc import Callable
from dataclasses import replace

from actors.errors import NoVerifiedCard
from actors.metering.projection import Terms
from actors.ports import Route
from orchestrator.gateway.bodies.refusals import malformed, quoted, unpriced
from orchestrator.pricing.refusals import sign_command
from orchestrator.providers.price_options import price_option

_WORD = re.compile(r"[a-z0-9_-]{1,40}")


class CardNeeds:
    """The prices that one request can meet, beyond those of plain input and output."""

    __slots__ = ("_modifiers", "_options", "writes_cache", "writes_long_cache")

    def __init__(self) -> None:
        self.writes_cache = self.writes_long_cache = False
        self._options: list[str] = []
        self._modifiers: dict[str, str] = {}

    def add_option(self, name: str, value: str) -> None:
        """A setting that may change every rate, and then has a card of its own."""
        if value and (option := price_option(name, _word(name, value))):
            self._options.append(option)

    def add_audio(self) -> None:
        self._modifiers["audio_tokens"] = "audio, or a file that may hold some"

    def add_cache_life(self, ttl: str) -> None:
        """Note a cache lifetime that usage doesn't report apart. The card's rate for cache writes must cover it."""
        self._modifiers[f"cache_write_ttl={_word('ttl', ttl)}"] = f"a cache mark that lasts {ttl}"

    def card(self, route: Route, terms_of: Callable[[Route], Terms]) -> tuple[Route, Terms]:
        """The card's route, and its terms at the dearest rates that the request can meet."""
        route, terms = self._find(route, terms_of) if self._options else (route, terms_of(route))
        if terms.is_free:
            return route, terms
        if self.writes_cache and not terms.prices_cache:
            flags = "--cache-write USD" + " --cache-write-1h USD" * self.writes_long_cache
            raise unpriced("a cache mark", _with_rates(route, terms, flags))
        if self.writes_long_cache and not terms.prices_long_cache:
            raise unpriced("a one-hour cache mark", _with_rates(route, terms, "--cache-write-1h USD"))
        for modifier, what in self._modifiers.items():
            if modifier not in terms.covers:
                rates = "--input USD --output USD" + " --cache-write USD" * modifier.startswith("cache")
                covers = " ".join(f"--covers {shlex.quote(name)}" for name in sorted({*terms.covers, modifier}))
                raise unpriced(what, f"{_with_rates(route, terms, rates)} {covers}")
        return route, terms.with_long_cache() if self.writes_long_cache else terms

    def _find(self, route: Route, terms_of: Callable[[Route], Terms]) -> tuple[Route, Terms]:
        """The card for the request's options, or else the plain one if that was signed to cover them."""
        exact = replace(route, options=tuple(sorted(self._options)))
        try:
            return exact, terms_of(exact)
        except NoVerifiedCard as missing:
            try:
                terms = terms_of(route)
            except NoVerifiedCard:
                raise missing from None
            if not (terms.is_free or terms.covers.issuperset(self._options)):
                raise
            return route, terms


def _with_rates(route: Route, terms: Terms, flags: str) -> str:
    """The command that signs the card again with other rates. Only a file gives those of long-context tiers."""
    return f"{sign_command(route)} --renew {flags if len(terms.rates) == 1 else '--from FILE'}"


def _word(name: str, value: str) -> str:
    if not _WORD.fullmatch(value.lower()):
        raise malformed(f"{name} must be one of the provider's words for it. Got {quoted(value)}.")
    return value.lower()
