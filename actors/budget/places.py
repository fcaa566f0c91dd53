"""Room kept for runs that are between two requests.

A hold ends before a tool call. If new runs took the room each time, a tight ceiling would be spent on starting work
that can't finish. A place is no hold: it is not recorded, lasts a moment, and delays only a run's first request, or
one that has had to wait.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass

PLACE_MS = 1_000


@dataclass(frozen=True, slots=True)
class _Place:
    until_ms: int
    microusd: int
    ceilings: tuple[str, ...]


class Places:
    def __init__(self) -> None:
        self._places: OrderedDict[str, _Place] = OrderedDict()
        self._kept: Counter[str] = Counter()

    def kept_microusd(self, ceiling: str) -> int:
        return self._kept[ceiling]

    def keep(self, account: str, ceilings: tuple[str, ...], microusd: int, now_ms: int) -> None:
        self.give_up(account)
        self._places[account] = _Place(now_ms + PLACE_MS, microusd, ceilings)
        for ceiling in ceilings:
            self._kept[ceiling] += microusd

    def give_up(self, account: str) -> None:
        if place := self._places.pop(account, None):
            for ceiling in place.ceilings:
                self._kept[ceiling] -= place.microusd
                if not self._kept[ceiling]:
                    del self._kept[ceiling]

    def expire(self, now_ms: int) -> None:
        while self._places:
            account, place = next(iter(self._places.items()))
            if place.until_ms > now_ms:
                return
            self.give_up(account)
