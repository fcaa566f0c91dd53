"""What all protocols' bodies share: from what a request asks for, to its card, its bound and its output cap."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

from actors.budget.admission import MIN_OUTPUT_TOKENS, Quote
from actors.context.assembly import FRESH_MARGIN_TOKENS, most_bytes
from actors.context.estimate import guess_text
from actors.errors import NoVerifiedCard
from actors.metering.projection import Terms
from actors.ports import Route
from orchestrator.gateway.bodies.editing import edited
from orchestrator.gateway.bodies.fields import Fields, is_set, text, whole_number
from orchestrator.gateway.bodies.parsing import parse
from orchestrator.gateway.bodies.refusals import malformed, quoted, unbounded, unpriced
from orchestrator.gateway.calls import Call
from orchestrator.pricing.refusals import sign_command
from orchestrator.providers import models
from orchestrator.providers.encoders.tiers import standard_tier, tier_option
from orchestrator.providers.unbounded import unbounded_route
from orchestrator.providers.wire_json import Json

MAX_CHOICES = 128
MAX_MODEL_CHARACTERS = 512
_OPTION_VALUE = re.compile(r"[a-z0-9_-]{1,40}")


class Body(ABC):
    """One request's body, read for all that affects its cost.

    `model` is as a card names it. `choices` is the number of replies, each of which may use the whole cap.
    `hides_usage` marks a stream whose client didn't ask for the chunk with the usage.
    """

    _names: ClassVar[Fields]
    _tier_field: ClassVar[str] = "service_tier"
    _least_cap: ClassVar[int] = 1

    def __init__(self, call: Call, data: bytes) -> None:
        document, compact = parse(data)
        self.choices = 1
        self.hides_usage = False
        self._data = data
        self._fields = self._names.of(document, "The body")
        self.model = call.model or _model(self._fields)
        self._text_bytes = max(len(data), most_bytes(compact))
        self._compact = compact
        self._cap: int | None = None  # The client's own.
        self._images = 0
        self._hidden_tokens = FRESH_MARGIN_TOKENS  # What the provider adds to the input.
        self._may_fill_window = False  # Its bytes don't bound its input.
        self._names_no_tier = False
        self._options: list[str] = []  # What changes every rate, and so has a card of its own.
        self._modifiers: dict[str, str] = {}  # What the card must cover, and what in the request leads to that.
        self._cache_writes: set[str] = set()  # By the names of their rates.
        self._read(self._fields)

    def quote(self, route: Route, terms_of: Callable[[Route], Terms], default_cap: int) -> Quote:
        """`route` is the model's, with no options. Raises `Refusal`, and lets `NoVerifiedCard` pass."""
        if part := unbounded_route(route):
            raise unbounded(part, "Use another model.")
        route, terms = self._card(route, terms_of)
        if not terms.is_free:
            self._check_priced(route, terms)
        input_tokens = self._text_bytes + self._hidden_tokens + self._images * (terms.image_tokens or 0)
        if self._may_fill_window or (self._images and terms.image_tokens is None):
            input_tokens = max(input_tokens, terms.window_tokens)
        cap = self._default_cap(terms, default_cap) if self._cap is None else self._cap
        return Quote(route, self._held_at(route, terms), input_tokens, cap)

    def to_send(self, quote: Quote, cap: int) -> bytes | None:
        """The body with the cap that was admitted. None if the request isn't valid with so low a cap."""
        if (cap < self._least_cap and cap != self._cap) or (changes := self._changes(quote.route, cap)) is None:
            return None
        is_auto = self._fields.get(self._tier_field) == "auto"
        if self._names_no_tier and (tier := standard_tier(quote.route, is_auto=is_auto)):
            changes[self._tier_field] = tier
        return edited(self._data, self._fields, changes, self._names.name_of)

    def to_count(self, quote: Quote) -> Json | None:
        """The body, where the provider's own count of it would be a sound and tighter bound."""
        return None

    @abstractmethod
    def _read(self, fields: Json) -> None:
        """Note all that affects the cost. Raises `Refusal`."""

    @abstractmethod
    def _changes(self, route: Route, cap: int) -> Json | None:
        """The fields that give the request this cap, and have its usage reported."""

    def _card(self, route: Route, terms_of: Callable[[Route], Terms]) -> tuple[Route, Terms]:
        """The card for the request's options, or else the plain one if that was signed to cover them."""
        if not self._options:
            return route, terms_of(route)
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

    def _check_priced(self, route: Route, terms: Terms) -> None:
        """Usage that its card doesn't price would close the ceiling, after the money was spent."""
        for modifier, what in self._modifiers.items():
            if modifier not in terms.covers:
                flags = f"--input USD --output USD --covers {shlex.quote(modifier)}"
                raise unpriced(what, f"{sign_command(route)} {flags}")
        if "cache_write_1h" in self._cache_writes and not terms.prices_long_cache:
            raise unpriced("a one-hour cache mark", f"{sign_command(route)} --cache-write USD --cache-write-1h USD")
        if self._cache_writes and not terms.prices_cache and self._bills_cache_writes(route):
            raise unpriced("a cache mark", f"{sign_command(route)} --cache-write USD")

    def _bills_cache_writes(self, route: Route) -> bool:
        return True

    def _held_at(self, route: Route, terms: Terms) -> Terms:
        """The terms with the dearest rates that this request can meet."""
        if "cache_write_1h" in self._cache_writes:
            terms = terms.with_long_cache()
        return terms if self.choices == 1 else terms.for_replies(self.choices)

    def _default_cap(self, terms: Terms, default_cap: int) -> int:
        """Providers refuse a cap above the model's limit, and some one that passes the window with the input."""
        cap = min(default_cap, terms.output_limit_tokens)
        if terms.output_limit_tokens == terms.window_tokens:  # The card was drafted with no limit known.
            cap = min(cap, models.known_output_limit(self.model) or cap)
        images_tokens = self._images * (terms.image_tokens or 0)
        if self._text_bytes + images_tokens + cap > terms.window_tokens:
            sample = self._compact[:65_536]
            guess = guess_text(sample.decode(errors="ignore")) * self._text_bytes // len(sample)
            cap = min(cap, max(MIN_OUTPUT_TOKENS, terms.window_tokens - guess * 11 // 10))
        return max(cap, self._least_cap)

    def _refuse_any(self, fields: Json, parts: Mapping[str, str]) -> None:
        """`parts` says what each field asks for."""
        for name in parts.keys() & fields.keys():
            if is_set(fields[name]):
                raise unbounded(f"{parts[name]} ({name})")

    def _read_choices(self, fields: Json, *names: str) -> None:
        self.choices = max(whole_number(fields, name, 1) or 1 for name in names)
        if self.choices > MAX_CHOICES:
            raise malformed(f"The request asks for {self.choices:,} replies. Ask for at most {MAX_CHOICES}.")

    def _read_tier(self, fields: Json) -> None:
        tier = text(fields, self._tier_field)
        self._names_no_tier = tier in ("", "auto")
        if option := tier_option(self._option_value(tier, self._tier_field)):
            self._options.append(option)

    def _option_value(self, value: str, name: str) -> str:
        if value and not _OPTION_VALUE.fullmatch(value.lower()):
            raise malformed(f"{name} must be one of the provider's names for it. Got {quoted(value)}.")
        return value.lower()

    def _add_image(self, inline: object) -> None:
        """`inline` is its base64, alone or as a data URL. That is no text, so it leaves the count of bytes."""
        self._images += 1
        if isinstance(inline, str) and inline.isascii():
            self._text_bytes -= len(inline)


def _model(fields: Json) -> str:
    model = text(fields, "model")
    if not (0 < len(model) <= MAX_MODEL_CHARACTERS and model.isprintable() and model == model.strip()):
        raise malformed(f"model must be a model's name, with no space around it. Got {quoted(fields.get('model'))}.")
    return model
