"""The range that a whole job would cost, worked out from its sample. It is arithmetic only, and is never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from math import ceil, floor
from typing import Literal

from actors.usage import Usage

# Student's t for 95%, by degrees of freedom. One between two rows takes the wider.
_T = {1: "12.71", 2: "4.31", 3: "3.19", 4: "2.78", 5: "2.58", 7: "2.37", 10: "2.23", 20: "2.09", 60: "2.01"}
# A small sample of skewed costs usually lacks the dear items, and its own spread doesn't show that.
_UNSEEN_TIMES_DEAREST = 2
# What a token usually costs beside one of plain input. These only widen the range.
_READ, _WRITE, _OUTPUT = Decimal("0.1"), Decimal("1.25"), 4
_LEAST_CACHED_TOKENS = 1_024


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """A guess, from a sample, at what a whole job will cost: what it has spent, plus a range for the rest.

    It rests on `measured` of the `sampled` items, and is for the `remaining` ones. `estimated_high_usd` is None when
    what has been spent has no upper bound. `fits_ceiling` is None for a job with no ceiling or allowance.
    """

    kind: Literal["estimate"] = "estimate"
    estimated_low_usd: Decimal
    estimated_high_usd: Decimal | None
    fits_ceiling: Literal["yes", "maybe", "no"] | None
    sampled: int
    measured: int
    remaining: int
    caveats: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Measured:
    """What one item of the sample cost. The two amounts differ when it lost a request."""

    least_microusd: int
    most_microusd: int
    usage: Usage


def range_microusd(
    sample: Sequence[Measured], remaining: int, *, at_once: int, each_microusd: int | None
) -> tuple[int, int]:
    """Estimate the lowest and highest cost of `remaining` more items, of which `at_once` start together and none may
    cost more than `each_microusd`."""
    shared = min(each.usage.all_input_tokens for each in sample)
    lows = [each.least_microusd * (1 - _saved_if_warm(each.usage, shared)) for each in sample]
    highs = [Decimal(each.most_microusd) for each in sample]
    low_mean, low_margin = _mean_and_margin([*lows, Decimal(0)], remaining)
    high_mean, high_margin = _mean_and_margin([*highs, _UNSEEN_TIMES_DEAREST * max(highs)], remaining)
    if_cold = max(each.most_microusd * _added_if_cold(each.usage, shared) for each in sample)
    low = floor(max(Decimal(0), low_mean - low_margin) * remaining)
    high = ceil((high_mean + high_margin) * remaining + if_cold * min(remaining, at_once))
    most = high if each_microusd is None else each_microusd * remaining
    return min(low, most), min(high, most)


def _mean_and_margin(costs: Sequence[Decimal], remaining: int) -> tuple[Decimal, Decimal]:
    """A prediction interval for the mean of `remaining` more: they vary too, which counts when they are few."""
    count = len(costs)
    mean = sum(costs, Decimal(0)) / count
    variance = sum(((cost - mean) ** 2 for cost in costs), Decimal(0)) / (count - 1)
    t = Decimal(_T[max(degrees for degrees in _T if degrees < count)])
    return mean, t * (variance / count + variance / remaining).sqrt()


def _saved_if_warm(usage: Usage, shared: int) -> Decimal:
    """The share of its cost that an item would save, if the `shared` tokens that may begin every prompt were cached."""
    if shared < _LEAST_CACHED_TOKENS:
        return Decimal(0)
    missed = max(0, shared - usage.cache_read_tokens)
    written = min(missed, usage.cache_write_tokens)
    return (written * (_WRITE - _READ) + (missed - written) * (1 - _READ)) / _weight(usage)


def _added_if_cold(usage: Usage, shared: int) -> Decimal:
    read = min(shared, usage.cache_read_tokens)
    return read * (_WRITE - _READ) / _weight(usage) if read else Decimal(0)


def _weight(usage: Usage) -> Decimal:
    cached = usage.cache_read_tokens * _READ + usage.cache_write_tokens * _WRITE
    return usage.input_tokens + cached + usage.output_tokens * _OUTPUT
