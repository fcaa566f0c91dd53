"""Money that is reserved for runs under way, and how reserves expire. `policy.py` says who must respect them.

A run in a tool call or a backoff keeps money reserved for its next request. A tool may take hours, or wait for the very
run that its reserve delays, so reserves expire, oldest first. None expires before it is a second old. In each tree, one
expires in the first second, two in the next, then four, and so on. Each time that a slow run does come back, that
number is halved. So stuck tools soon stop blocking other runs, while slow tools or a stalled machine lose few reserves.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import islice

RESERVE_MS = 1_000


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class RunId:
    """The identity of one run. Two runs under one account have different ones."""

    tree: str
    account: str


class Amounts:
    """An amount for each run, and their sum under each ceiling."""

    def __init__(self) -> None:
        self._by_run: dict[RunId, tuple[tuple[str, ...], int]] = {}
        self._sums: Counter[str] = Counter()

    def under(self, ceiling: str) -> int:
        return self._sums[ceiling]

    def set(self, run: RunId, ceilings: tuple[str, ...], microusd: int) -> None:
        self.drop(run)
        self._by_run[run] = (ceilings, microusd)
        for ceiling in ceilings:
            self._sums[ceiling] += microusd

    def drop(self, run: RunId) -> None:
        ceilings, microusd = self._by_run.pop(run, ((), 0))
        for ceiling in ceilings:
            self._sums[ceiling] -= microusd
            if not self._sums[ceiling]:
                del self._sums[ceiling]


@dataclass(slots=True)
class _Expiry:
    """One tree's reserves, oldest first, with the time from which each may expire."""

    due_ms: OrderedDict[RunId, int] = field(default_factory=OrderedDict)
    last_ms: int = -RESERVE_MS
    next_count: int = 1


class Reserves:
    """What the runs of one process have reserved: for each one's next request, and for its later ones."""

    def __init__(self) -> None:
        self.next_requests = Amounts()
        self.later_requests = Amounts()
        self._trees: dict[str, _Expiry] = {}

    def keep(self, run: RunId, ceilings: tuple[str, ...], microusd: int, now_ms: int) -> None:
        if run.tree not in self._trees:
            self._trees[run.tree] = _Expiry()
        self._trees[run.tree].due_ms[run] = now_ms + RESERVE_MS
        self.next_requests.set(run, ceilings, microusd)

    def give_up(self, run: RunId) -> None:
        self.later_requests.drop(run)
        if (expiry := self._trees.get(run.tree)) and run in expiry.due_ms:
            if expiry.due_ms[run] <= expiry.last_ms:  # It was slow, and worth waiting for.
                expiry.next_count = max(1, expiry.next_count // 2)
            self._remove(run)

    def expire(self, tree: str, now_ms: int) -> None:
        expiry = self._trees.get(tree)
        if not expiry or now_ms < expiry.last_ms + RESERVE_MS:
            return
        oldest = islice(expiry.due_ms.items(), expiry.next_count)
        if overdue := [run for run, due_ms in oldest if due_ms <= now_ms]:
            expiry.last_ms, expiry.next_count = now_ms, 2 * len(overdue)
        for run in overdue:
            self._remove(run)

    def _remove(self, run: RunId) -> None:
        self.next_requests.drop(run)
        self.later_requests.drop(run)
        del self._trees[run.tree].due_ms[run]
        if not self._trees[run.tree].due_ms:
            del self._trees[run.tree]
