"""Anthropic's prompt cache, by its documented rules.

An entry is a prefix of the tools, the system prompt and the messages, in that order. It is written only at a
breakpoint, only from 1,024 tokens up, and can be read only once the response that wrote it has begun. Each
breakpoint looks for an entry at 20 positions, its own included; a run of tool calls, or of results, is one position.
Using an entry renews its life.
"""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import orjson

MINIMUM_TOKENS = 1_024
LOOKBACK_POSITIONS = 20
MAX_BREAKPOINTS = 4
LIFE_SECONDS = {"5m": 300, "1h": 3_600}


@dataclass(frozen=True, slots=True)
class Block:
    """One block of a prompt. `identity` is all that must be equal for a hit; `ttl` marks a breakpoint."""

    identity: object
    tokens: int
    ttl: str | None = None
    continues_run: bool = False


@dataclass(frozen=True, slots=True)
class CacheUse:
    """What one request reads from the cache and writes to it."""

    read_tokens: int = 0
    write_tokens: int = 0
    write_1h_tokens: int = 0
    entries: Sequence[tuple[bytes, int]] = ()  # key and life in seconds


class PromptCache:
    """The simulated provider's prompt cache."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[float, int]] = {}  # expiry and life, least recently used first

    def look_up(self, model: str, blocks: Sequence[Block]) -> CacheUse:
        ends = list(accumulate(block.tokens for block in blocks))
        lives = {
            index: LIFE_SECONDS[block.ttl]
            for index, block in enumerate(blocks)
            if block.ttl and ends[index] >= MINIMUM_TOKENS
        }
        if not lives:
            return CacheUse()
        keys = _prefix_keys(model, blocks)
        positions = list(accumulate(int(not block.continues_run) for block in blocks))
        now = time.monotonic()
        hits = [
            index
            for index, key in enumerate(keys[: max(lives) + 1])
            if key in self._entries
            and self._entries[key][0] > now
            and any(index <= mark and positions[mark] - positions[index] < LOOKBACK_POSITIONS for mark in lives)
        ]
        entries = [(keys[index], life) for index, life in lives.items()]
        read = 0
        if hits:
            read = ends[max(hits)]
            entries.append((keys[max(hits)], self._entries[keys[max(hits)]][1]))
        long_lived = max((ends[index] for index, life in lives.items() if life == LIFE_SECONDS["1h"]), default=0)
        return CacheUse(read, ends[max(lives)] - read, max(long_lived - read, 0), entries)

    def store(self, use: CacheUse) -> None:
        now = time.monotonic()
        for key, life in use.entries:
            self._entries.pop(key, None)
            self._entries[key] = (now + life, life)
        while self._entries and self._entries[oldest := next(iter(self._entries))][0] <= now:
            del self._entries[oldest]


def _prefix_keys(model: str, blocks: Sequence[Block]) -> list[bytes]:
    prefix = hashlib.sha256(model.encode())
    keys = []
    for block in blocks:
        prefix.update(orjson.dumps(block.identity))
        keys.append(prefix.digest())
    return keys
