"""Money that is reserved for runs under way, and how reserves expire. `policy.py` says who must respect them.

A run in a tool call or a backoff keeps money reserved for its next request. A tool may take hours, or wait for the very
run that its reserve delays, so reserves expire, oldest first. None expires before it is a second old. In each tree, one
expires in the first second, two in the next, then four, and so on. Each time that a slow run does come back, that
number is halved. So stuck tools soon stop blocking other runs, while slow tools or a stalled machine lose few reserves.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

RESERVE_MS = 1_000
FIRST_REPLY_MS = 10_000

# The runs of fan-outs and jobs, and all others. Each kind has its own queue and reserves at a ceiling.
Lane = Literal["grouped", "single"]
LANES: tuple[Lane, ...] = ("grouped", "single")


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class RunId:
    """The identity of one run. Two runs under one account have different ones."""

    tree: str
    account: str


class Amounts:
    """An amount for each run, and their sum in each lane under each ceiling."""

    def __init__(self) -> None:
        self._by_run: dict[RunId, tuple[tuple[str, ...], Lane, int]] = {}
        self._sums: dict[tuple[str, Lane], tuple[int, int]] = {}

    def under(self, ceiling: str, lane: Lane) -> int:
        return self._sums.get((ceiling, lane), (0, 0))[0]

    def runs_under(self, ceiling: str, lane: Lane) -> int:
        return self._sums.get((ceiling, lane), (0, 0))[1]

    def mean_under(self, ceiling: str, lane: Lane) -> int:
        microusd, runs = self._sums.get((ceiling, lane), (0, 1))
        return microusd // runs

    def set(self, run: RunId, ceilings: tuple[str, ...], lane: Lane, microusd: int) -> None:
        self.drop(run)
        self._by_run[run] = (ceilings, lane, microusd)
        self._add(ceilings, lane, microusd, 1)

    def drop(self, run: RunId) -> None:
        if run in self._by_run:
            self._add(*self._by_run.pop(run), -1)

    def _add(self, ceilings: tuple[str, ...], lane: Lane, microusd: int, sign: int) -> None:
        for ceiling in ceilings:
            total, runs = self._sums.pop((ceiling, lane), (0, 0))
            if runs + sign:
                self._sums[ceiling, lane] = (total + sign * microusd, runs + sign)


@dataclass(slots=True)
class _Expiry:
    """One tree's reserves, oldest first, with the time from which each may expire."""

    due_ms: OrderedDict[RunId, int] = field(default_factory=OrderedDict)
    last_ms: int = -RESERVE_MS
    next_count: int = 1


class Reserves:
    """What the runs of one process have reserved: for each one's next request, and for its later ones.

    `first_requests` has what may follow each first request in flight. It ends with that request, or after ten seconds.
    """

    def __init__(self) -> None:
        self.next_requests = Amounts()
        self.later_requests = Amounts()
        self.first_requests = Amounts()
        self._first_due_ms: OrderedDict[RunId, int] = OrderedDict()
        self._trees: dict[str, _Expiry] = {}
        self._last_ms = self._set_back_ms = 0

    def keep(self, run: RunId, ceilings: tuple[str, ...], lane: Lane, microusd: int, now_ms: int) -> None:
        now_ms = self._steady(now_ms)
        if run.tree not in self._trees:
            self._trees[run.tree] = _Expiry()
        self._trees[run.tree].due_ms[run] = now_ms + RESERVE_MS
        self.next_requests.set(run, ceilings, lane, microusd)

    def begin_first(self, run: RunId, ceilings: tuple[str, ...], lane: Lane, microusd: int, loop_ms: int) -> None:
        self.first_requests.set(run, ceilings, lane, microusd)
        self._first_due_ms[run] = loop_ms + FIRST_REPLY_MS

    def end_first(self, run: RunId) -> None:
        if self._first_due_ms.pop(run, None) is not None:
            self.first_requests.drop(run)

    def expire_first(self, loop_ms: int) -> None:
        while (oldest := next(iter(self._first_due_ms), None)) and self._first_due_ms[oldest] <= loop_ms:
            self.end_first(oldest)

    def give_up(self, run: RunId) -> None:
        self.later_requests.drop(run)
        if (expiry := self._trees.get(run.tree)) and run in expiry.due_ms:
            if expiry.due_ms[run] <= expiry.last_ms:  # It was slow, and worth waiting for.
                expiry.next_count = max(1, expiry.next_count // 2)
            self._remove(run)

    def expire(self, tree: str, now_ms: int) -> None:
        expiry, now_ms = self._trees.get(tree), self._steady(now_ms)
        if not expiry or now_ms < expiry.last_ms + RESERVE_MS:
            return
        oldest = islice(expiry.due_ms.items(), expiry.next_count)
        if overdue := [run for run, due_ms in oldest if due_ms <= now_ms]:
            expiry.last_ms, expiry.next_count = now_ms, 2 * len(overdue)
        for run in overdue:
            self._remove(run)

    def _steady(self, now_ms: int) -> int:
        """The time, with every step back of the clock left out."""
        self._set_back_ms += max(0, self._last_ms - now_ms)
        self._last_ms = now_ms
        return now_ms + self._set_back_ms

    def _remove(self, run: RunId) -> None:
        self.next_requests.drop(run)
        self.later_requests.drop(run)
        del self._trees[run.tree].due_ms[run]
        if not self._trees[run.tree].due_ms:
            del self._trees[run.tree]
