"""Tokens and searches that a provider counted. A local estimate is never one of these."""

from dataclasses import dataclass
from typing import NotRequired

from typing_extensions import TypedDict


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens that a provider counted, by class. Input, cache reads, cache writes and output are disjoint.

    One-hour writes are a subset of the writes, and reasoning of the output. `web_searches` are those that the provider
    ran and bills a fee for. The tokens of a request with searches are sums over the calls that it made to the model.
    """

    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = 0

    @property
    def all_input_tokens(self) -> int:
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens

    @property
    def total_tokens(self) -> int:
        return self.all_input_tokens + self.output_tokens

    @property
    def is_evidence(self) -> bool:
        """Whether the counts can be billed from. All-zero or impossible counts can't."""
        return (
            type(self.total_tokens + self.cache_write_1h_tokens + self.reasoning_tokens + self.web_searches) is int
            and 0 < self.total_tokens < 2**40
            and min(self.input_tokens, self.cache_read_tokens) >= 0
            and 0 <= self.cache_write_1h_tokens <= self.cache_write_tokens
            and 0 <= self.reasoning_tokens <= self.output_tokens
            and 0 <= self.web_searches < 2**20
        )

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
            self.output_tokens + other.output_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.web_searches + other.web_searches,
        )


NO_USAGE = Usage()


class StoredUsage(TypedDict):
    """A stored or signed `Usage`. With no searches, it is byte for byte what format 1 signed."""

    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cache_write_1h_tokens: int
    output_tokens: int
    reasoning_tokens: int
    web_searches: NotRequired[int]


def stored_usage(usage: Usage) -> StoredUsage:
    stored: StoredUsage = {
        "input_tokens": usage.input_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "cache_write_1h_tokens": usage.cache_write_1h_tokens,
        "output_tokens": usage.output_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
    }
    if usage.web_searches:
        stored["web_searches"] = usage.web_searches
    return stored
