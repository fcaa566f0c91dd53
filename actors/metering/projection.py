"""What crosses the pricing port: a card's terms before a request, and a signed projection after it."""

from dataclasses import dataclass, replace
from hashlib import sha256

import orjson

from actors.money import round_up
from actors.usage import Usage, stored_usage

# The most that a provider writes into the input to describe its search tool. Recordings show up to 4,500.
SEARCH_PROMPT_TOKENS = 8_192


@dataclass(frozen=True, slots=True)
class DearestRates:
    """The most that a token can cost, in micro-USD per million, once input passes `above_input_tokens`.

    `long_cache_rate` is that of a one-hour cache write, which only a request that asks for one can meet.
    """

    above_input_tokens: int
    input_rate: int
    output_rate: int
    long_cache_rate: int | None = None


@dataclass(frozen=True, slots=True)
class Terms:
    """What admission needs from a verified card. The first of `rates` is the base, above 0 tokens."""

    card_digest: str
    valid_until_ms: int
    window_tokens: int
    output_limit_tokens: int
    image_tokens: int | None
    rates: tuple[DearestRates, ...]
    prices_cache: bool
    unbilled_statuses: frozenset[int]
    write_off_lost: bool
    input_limit_tokens: int | None = None  # Where input may not fill the window.
    discounts_cache_reads: bool = True
    covers: frozenset[str] = frozenset()  # What a provider may report, beyond the route's options, at these rates.
    is_free: bool = False
    fee_microusd: int = 0  # What one request may cost beyond its input and its output cap.
    search_fee: int | None = None  # Micro-USD per 1,000 web searches. None if the card doesn't price them.
    search_tokens: int | None = None  # The operator's word on the most that one search adds to the input.
    max_searches: int = 0  # How many searches one request may make.

    @property
    def prices_long_cache(self) -> bool:
        return all(rates.long_cache_rate is not None for rates in self.rates)

    def with_long_cache(self) -> "Terms":
        """These terms, adjusted for a request that may write its input to the one-hour cache."""
        dearer = (replace(rates, input_rate=max(rates.input_rate, rates.long_cache_rate or 0)) for rates in self.rates)
        return replace(self, rates=tuple(dearer))

    def for_replies(self, replies: int) -> "Terms":
        """These terms, adjusted for a request with several replies, each of which may use the whole output cap."""
        dearer = (replace(rates, output_rate=rates.output_rate * replies) for rates in self.rates)
        return replace(self, rates=tuple(dearer))

    def with_fee(self, microusd: int) -> "Terms":
        return replace(self, fee_microusd=self.fee_microusd + microusd)

    def for_searches(self, uses: int) -> "Terms":
        """These terms, adjusted for up to `uses` web searches. After each, the provider calls the model again."""
        fees = round_up(uses * (self.search_fee or 0) * 1_000)
        return replace(self.for_replies(uses + 1).with_fee(fees), max_searches=uses)

    def worst_case_microusd(self, input_tokens: int, output_tokens: int) -> int:
        if self.max_searches:
            input_tokens = self._input_with_searches(input_tokens)
        return self.fee_microusd + round_up(
            max(
                input_tokens * rates.input_rate + output_tokens * rates.output_rate
                for rates in self._reachable(input_tokens)
            )
        )

    def affordable_output_tokens(self, input_tokens: int, output_tokens: int, microusd: int) -> int:
        """The largest cap, up to `output_tokens`, whose worst case fits `microusd`. Negative if none does."""
        if self.max_searches:
            input_tokens = self._input_with_searches(input_tokens)
        for rates in self._reachable(input_tokens):
            left_picousd = (microusd - self.fee_microusd) * 1_000_000 - input_tokens * rates.input_rate
            if left_picousd < 0:
                return -1
            if rates.output_rate:
                output_tokens = min(output_tokens, left_picousd // rates.output_rate)
        return output_tokens

    def _input_with_searches(self, input_tokens: int) -> int:
        """The most input over all of a request's model calls. Each rereads the request and the results so far, up to
        the window."""
        calls, window = self.max_searches + 1, self.window_tokens
        if self.search_tokens is None:
            return calls * window
        first = min(window, input_tokens + SEARCH_PROMPT_TOKENS)
        growing = min(calls, (window - first) // self.search_tokens + 1)  # The calls after these fill the window.
        return growing * first + self.search_tokens * growing * (growing - 1) // 2 + (calls - growing) * window

    def _reachable(self, input_tokens: int) -> list[DearestRates]:
        return [self.rates[0], *(rates for rates in self.rates[1:] if input_tokens > rates.above_input_tokens)]


@dataclass(frozen=True, slots=True)
class Sample:
    """One request's final usage, to be priced under the card that admitted it."""

    request_id: str
    card_digest: str
    at_ms: int
    usage: Usage
    served_model: str = ""
    modifiers: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Projection:
    """A priced sample. `uncached_microusd` is what the same tokens would have cost with no cache.

    `prices_searches` is the strategy's word that `microusd` allows for the usage's web searches, if it has any.
    """

    card_digest: str
    at_ms: int
    usage: Usage
    microusd: int
    uncached_microusd: int
    content_digest: str
    hmac: str
    prices_searches: bool = False


def content_digest(
    request_id: str, card_digest: str, at_ms: int, usage: Usage, microusd: int, uncached_microusd: int
) -> str:
    """What a projection's HMAC covers: it is `Trust.seal` of this digest's bytes."""
    content = ("projection", request_id, card_digest, at_ms, stored_usage(usage), microusd, uncached_microusd)
    return sha256(orjson.dumps(content)).hexdigest()
