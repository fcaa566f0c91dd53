"""Room kept for runs that are between two requests.

A hold ends before a tool call. If new runs took the room each time, a tight ceiling would be spent on starting work
that can't finish. A place is no hold: it is not recorded, and delays only a run's first request, or one that has had
to wait.

A tool may take hours, or wait for the very run that its place delays. So each second the oldest place of a tree lapses,
and twice as many each second in which no run comes back. Slow tools, or a machine that stalls, then lose few.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import islice

PLACE_MS = 1_000


@dataclass(frozen=True, slots=True)
class _Place:
    until_ms: int
    microusd: int
    ceilings: tuple[str, ...]


@dataclass(slots=True)
class _TreePlaces:
    by_account: OrderedDict[str, _Place] = field(default_factory=OrderedDict)
    next_lapse_ms: int = 0
    next_lapse_count: int = 1


class Places:
    def __init__(self) -> None:
        self._trees: dict[str, _TreePlaces] = {}
        self._kept: Counter[str] = Counter()

    def kept_microusd(self, ceiling: str) -> int:
        return self._kept[ceiling]

    def keep(self, tree: str, account: str, ceilings: tuple[str, ...], microusd: int, now_ms: int) -> None:
        self.give_up(tree, account)
        if tree not in self._trees:
            self._trees[tree] = _TreePlaces()
        self._trees[tree].by_account[account] = _Place(now_ms + PLACE_MS, microusd, ceilings)
        for ceiling in ceilings:
            self._kept[ceiling] += microusd

    def give_up(self, tree: str, account: str) -> None:
        if (places := self._trees.get(tree)) and account in places.by_account:
            places.next_lapse_count = 1
            self._remove(tree, account)

    def lapse(self, tree: str, now_ms: int) -> None:
        places = self._trees.get(tree)
        if not places or now_ms < places.next_lapse_ms:
            return
        oldest = islice(places.by_account.items(), places.next_lapse_count)
        if overdue := [account for account, place in oldest if place.until_ms <= now_ms]:
            places.next_lapse_ms, places.next_lapse_count = now_ms + PLACE_MS, 2 * len(overdue)
        for account in overdue:
            self._remove(tree, account)

    def _remove(self, tree: str, account: str) -> None:
        by_account = self._trees[tree].by_account
        place = by_account.pop(account)
        if not by_account:
            del self._trees[tree]
        for ceiling in place.ceilings:
            self._kept[ceiling] -= place.microusd
            if not self._kept[ceiling]:
                del self._kept[ceiling]
