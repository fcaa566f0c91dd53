"""What all protocols' bodies share: from what a request asks for, to its quote and the bytes that are sent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from actors.budget.admission import MIN_OUTPUT_TOKENS, Quote
from actors.metering.projection import Terms
from actors.ports import Route
from orchestrator.gateway.bodies.card_needs import CardNeeds
from orchestrator.gateway.bodies.editing import edited
from orchestrator.gateway.bodies.fields import Fields, is_set, text, whole_number
from orchestrator.gateway.bodies.parsing import parse
from orchestrator.gateway.bodies.refusals import ambiguous, malformed, quoted, unbounded
from orchestrator.gateway.bodies.tally import Tally
from orchestrator.gateway.calls import Call
from orchestrator.gateway.refusal import Refusal
from orchestrator.pricing.searching import searching_quote, why_no_search
from orchestrator.providers import models
from orchestrator.providers.encoders.anthropic import MIN_THINKING_TOKENS, lowered_thinking_budget
from orchestrator.providers.encoders.tiers import standard_tier
from orchestrator.providers.routes import MAX_MODEL_CHARACTERS, is_makers_own, is_openrouter
from orchestrator.providers.unbounded import unbounded_route
from orchestrator.providers.wire_json import Json
from orchestrator.web_search import MAX_USES

MAX_CHOICES = 128
# The most that a provider writes into the input for a tool that it knows by name, and that the client runs.
BUILT_IN_TOOL_TOKENS = 4_096
_STOP_AT_THE_WINDOW = ("openai-responses", "gemini")  # Their makers accept a cap that overruns the window.


class Body(ABC):
    """One request's body, read for all that affects its cost.

    `model` is as a card names it. `choices` is the number of replies, each of which may use the whole cap.
    `hides_usage` marks a stream whose client didn't ask for the chunk with the usage.
    """

    _names: ClassVar[Fields]
    _tier_field: ClassVar[str] = "service_tier"
    _least_cap = 1

    def __init__(self, call: Call, data: bytes) -> None:
        document, compact = parse(data)
        self._data = data
        self._fields = self._names.of(document, "The body")
        self.model = _checked_model(call.model or text(self._fields, "model"))
        self.choices = 1
        self.hides_usage = False
        self._cap: int | None = None  # The client's own.
        self._thinking_tokens = self._max_searches = 0
        self._input = Tally(data, compact)
        self._needs = CardNeeds()
        self._names_no_tier = False
        self._read(self._fields)

    def quote(self, route: Route, terms_of: Callable[[Route], Terms], default_cap: int) -> Quote:
        """Quote the request's worst case. `route` has no options. Raises `Refusal`, and lets `NoVerifiedCard` pass.

        The quote's cap is that of one reply, and its terms allow for all of them.
        """
        if part := unbounded_route(route):
            raise unbounded(part, "Use another model.")
        if self._max_searches and is_openrouter(route):
            raise unbounded("web_search at OpenRouter, whose engines may ignore its limit", "Turn it off.")
        route, terms = self._needs.card(route, terms_of)
        cap = self._default_cap(route, terms, default_cap) if self._cap is None else self._cap
        quote = Quote(route, self._held_at(route, terms), self._input.bound_tokens(terms), cap)
        if self._max_searches and terms.search_fee is None:
            raise Refusal(400, "unpriced_usage", why_no_search(route))
        return searching_quote(quote, self._max_searches) if self._max_searches else quote

    def to_send(self, quote: Quote, cap: int) -> bytes | None:
        """The body with the cap that was admitted. None if the request isn't valid with so low a cap."""
        if cap < self._least_cap and cap != self._cap:
            return None
        changes = self._changes(quote.route, cap)
        is_auto = self._fields.get(self._tier_field) == "auto"
        if self._names_no_tier and (tier := standard_tier(quote.route, is_auto=is_auto)):
            changes[self._tier_field] = tier
        return edited(self._data, self._fields, changes, self._names.name_of)

    def to_count(self, quote: Quote) -> Json | None:
        """The body, where the provider's own count of it would be a sound bound."""
        return self._fields if self._input.is_countable else None

    @abstractmethod
    def _read(self, fields: Json) -> None:
        """Note all that affects the cost. Raises `Refusal`."""

    @abstractmethod
    def _changes(self, route: Route, cap: int) -> Json:
        """The fields that give the request this cap, and have its usage reported."""

    def _held_at(self, route: Route, terms: Terms) -> Terms:
        return terms if self.choices == 1 else terms.for_replies(self.choices)

    def _default_cap(self, route: Route, terms: Terms, default_cap: int) -> int:
        """Choose an output cap. Providers refuse one above the model's limit, and some one that overflows the
        window."""
        cap = min(default_cap, terms.output_limit_tokens)
        if terms.output_limit_tokens == terms.window_tokens:  # The card names no limit.
            cap = min(cap, models.known_output_limit(self.model) or cap)
        if not (route.protocol in _STOP_AT_THE_WINDOW and is_makers_own(route)):
            # The room is a guess. Too low a cap would cut the reply unseen, and too high a one gets a clear error.
            least = max(MIN_OUTPUT_TOKENS, terms.window_tokens // 32)
            cap = min(cap, max(least, self._input.room_tokens(self._fields, terms, cap)))
        return max(cap, self._least_cap)

    def _add_server_tool(self, kind: str, tool: Any) -> None:
        """A tool that the provider runs, or one of a kind that is not known, which it might."""
        raise unbounded(f"the provider-side tool {quoted(kind)}", "Turn it off, or use a tool that your program runs.")

    def _search_limit(self, kind: str, holder: Json, name: str, others: int = 0) -> int:
        """The most searches that the field `name` allows, with `others`. The gateway sets no limit of its own."""
        if (uses := whole_number(holder, name, 1)) is None:
            raise unbounded(f"the provider-side tool {quoted(kind)} with no {name}", "Set that, or turn search off.")
        if others + uses > MAX_USES:
            raise malformed(f"The request allows {others + uses:,} searches. Set {name} to at most {MAX_USES:,}.")
        return others + uses

    def _refuse_any(self, fields: Json, parts: Mapping[str, str]) -> None:
        """Refuse the request as unbounded if any of these fields is set. `parts` says what each field asks for."""
        for name in sorted(parts.keys() & fields.keys()):
            if is_set(fields[name]):
                raise unbounded(f"{parts[name]} ({name})")

    def _refuse_media_output(self, name: str, modalities: object) -> None:
        for modality in modalities if isinstance(modalities, list) else [modalities]:
            if modality is not None and not (isinstance(modality, str) and modality.lower() == "text"):
                raise unbounded(f"output other than text ({name} has {quoted(modality)})", "Ask for text alone.")
        if models.is_of(models.MAKES_MEDIA, self.model):
            raise unbounded(f"the images or speech that {self.model} makes", "Use a model that writes text.")

    def _refuse_other_model(self, fields: Json) -> None:
        """Refuse a body that names a different model from the one in the call's path."""
        if (named := text(fields, "model")).removeprefix("models/") not in ("", self.model):
            raise ambiguous(f"the model {quoted(named)}, and the path has another", "Name the same one in both.")

    def _set_choices(self, choices: int | None) -> None:
        self.choices = max(self.choices, choices or 1)
        if self.choices > MAX_CHOICES:
            raise malformed(f"The request asks for {self.choices:,} replies. Ask for at most {MAX_CHOICES}.")

    def _set_thinking(self, budget_tokens: int | None) -> None:
        """Note the thinking budget. Claude takes only a cap above that budget, which has a minimum."""
        self._thinking_tokens = budget_tokens or 0
        self._least_cap = max(self._least_cap, min(self._thinking_tokens, MIN_THINKING_TOKENS) + 1)

    def _lowered_thinking(self, cap: int) -> int | None:
        """The budget that must go with a cap of the gateway's, if the client's own can't."""
        if cap == self._cap or self._thinking_tokens < cap:
            return None
        return lowered_thinking_budget(self._thinking_tokens, cap)

    def _read_tier(self, fields: Json) -> None:
        """Read the service tier. With "auto", as with no tier, the account's default could be a dearer one."""
        tier = text(fields, self._tier_field)
        self._names_no_tier = tier in ("", "auto")
        self._needs.add_option("service_tier", tier)


def _checked_model(model: str) -> str:
    if not (0 < len(model) <= MAX_MODEL_CHARACTERS and model.isprintable() and model == model.strip()):
        raise malformed(f"model must be a model's name, with no space around it. Got {quoted(model)}.")
    return model
