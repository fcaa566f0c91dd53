"""Room kept for runs under way, so that a tight ceiling is not spent on starting work that can't finish.

A hold ends before a tool call or a backoff, so a run keeps a place for its next request. A fan-out's child also keeps
what it expects to spend after that. Neither is a hold: nothing is recorded, and nothing is refused for it.

A tool may take hours, or wait for the very run that its place delays. So each second the oldest place of a tree lapses,
and ever more of them unless slow runs are coming back. Slow tools, or a machine that stalls, then lose few.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import islice

RESERVE_MS = 1_000


class Amounts:
    """An amount for each account, and their sum under each ceiling."""

    def __init__(self) -> None:
        self._by_account: dict[str, tuple[tuple[str, ...], int]] = {}
        self._sums: Counter[str] = Counter()

    def under(self, ceiling: str) -> int:
        return self._sums[ceiling]

    def make(self, account: str, ceilings: tuple[str, ...], microusd: int) -> None:
        self.drop(account)
        self._by_account[account] = (ceilings, microusd)
        for ceiling in ceilings:
            self._sums[ceiling] += microusd

    def drop(self, account: str) -> None:
        ceilings, microusd = self._by_account.pop(account, ((), 0))
        for ceiling in ceilings:
            self._sums[ceiling] -= microusd
            if not self._sums[ceiling]:
                del self._sums[ceiling]


@dataclass(slots=True)
class _TreeReserves:
    due_ms: OrderedDict[str, int] = field(default_factory=OrderedDict)
    last_lapse_ms: int = -RESERVE_MS
    next_lapse_count: int = 1


class Reserves:
    def __init__(self) -> None:
        self.next_requests = Amounts()
        self.later_requests = Amounts()
        self._trees: dict[str, _TreeReserves] = {}

    def keep(self, tree: str, account: str, ceilings: tuple[str, ...], microusd: int, now_ms: int) -> None:
        if tree not in self._trees:
            self._trees[tree] = _TreeReserves()
        self._trees[tree].due_ms[account] = now_ms + RESERVE_MS
        self.next_requests.make(account, ceilings, microusd)

    def give_up(self, tree: str, account: str) -> None:
        self.later_requests.drop(account)
        if (reserves := self._trees.get(tree)) and account in reserves.due_ms:
            if reserves.due_ms[account] <= reserves.last_lapse_ms:  # It was slow, and worth waiting for.
                reserves.next_lapse_count = max(1, reserves.next_lapse_count // 2)
            self._remove(tree, account)

    def lapse(self, tree: str, now_ms: int) -> None:
        reserves = self._trees.get(tree)
        if not reserves or now_ms < reserves.last_lapse_ms + RESERVE_MS:
            return
        oldest = islice(reserves.due_ms.items(), reserves.next_lapse_count)
        if overdue := [account for account, due_ms in oldest if due_ms <= now_ms]:
            reserves.last_lapse_ms, reserves.next_lapse_count = now_ms, 2 * len(overdue)
        for account in overdue:
            self._remove(tree, account)

    def _remove(self, tree: str, account: str) -> None:
        self.next_requests.drop(account)
        self.later_requests.drop(account)
        del self._trees[tree].due_ms[account]
        if not self._trees[tree].due_ms:
            del self._trees[tree]
