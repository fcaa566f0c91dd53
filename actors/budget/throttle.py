"""How many requests each route can take now: connection slots, Retry-After, and rests after repeated losses."""

import math
from dataclasses import dataclass, field
from typing import Literal

from actors.backoff import backoff
from actors.dispatch.endings import Ending, Lost, Metered, Rejected
from actors.ports import Route

LOSSES_BEFORE_REST = 5
FIRST_REST_MS = 1_000
LONGEST_REST_MS = 15 * 60_000
LONGEST_RETRY_AFTER_MS = 24 * 3_600_000
_TAKEN_PER_SLOT_LEFT = 16
_FEW_THROTTLES = 1_024


@dataclass(slots=True)
class Slots:
    """A count of the connections that may still be opened, and of those that are in use."""

    free: int
    taken: int = 0


@dataclass(slots=True, eq=False)
class Throttle:
    """The limit on one route: its free slots, and any pause that it is in.

    `slots` are shared by the models of one provider's endpoint, and `all_slots` by every provider.
    """

    slots: Slots
    all_slots: Slots
    in_flight: int = 0
    rests_until_ms: int = 0
    rest_reason: Literal["rate_limited", "repeated_losses"] = "rate_limited"
    losses_in_a_row: int = 0
    rests_in_a_row: int = 0
    least_patience_ms: float = math.inf  # Among the requests that queue for it.
    stalled_trees: set[str] = field(default_factory=set)

    def room(self, loop_ms: int) -> int:
        if loop_ms < self.rests_until_ms:
            return 0
        # A route that stalls must not take every slot, so each busy route and provider leaves some for the others.
        left_for_others = (self.in_flight + self.slots.taken) // _TAKEN_PER_SLOT_LEFT
        free = max(0, min(self.slots.free, self.all_slots.free - left_for_others))
        if self.losses_in_a_row >= LOSSES_BEFORE_REST:
            return min(free, 0 if self.in_flight else 1)
        return free

    def take(self) -> None:
        self.in_flight += 1
        self.slots.taken += 1
        self.slots.free -= 1
        self.all_slots.free -= 1

    def give_back(self) -> None:
        self.in_flight -= 1
        self.slots.taken -= 1
        self.slots.free += 1
        self.all_slots.free += 1

    def learn(self, ending: Ending, is_charged: bool, loop_ms: int) -> None:
        """Update the route's pause from an ending. Losses charged at their bound close no ceiling, so after several,
        only one request at a time tries the route."""
        if isinstance(ending, Metered):
            self.losses_in_a_row = self.rests_in_a_row = 0
        if not isinstance(ending, Rejected | Lost):
            return
        if ending.failure.transient and (seconds := ending.failure.retry_after_seconds):
            self._rest("rate_limited", loop_ms + int(min(seconds * 1000, LONGEST_RETRY_AFTER_MS)))
        if is_charged and ending.failure.kind != "cancelled":
            self.losses_in_a_row += 1
            if self.losses_in_a_row >= LOSSES_BEFORE_REST and loop_ms >= self.rests_until_ms:
                self.rests_in_a_row += 1
                rest_ms = backoff(FIRST_REST_MS, LONGEST_REST_MS, self.rests_in_a_row)
                self._rest("repeated_losses", loop_ms + int(rest_ms))

    def _rest(self, reason: Literal["rate_limited", "repeated_losses"], until_ms: int) -> None:
        if until_ms > self.rests_until_ms:
            self.rests_until_ms, self.rest_reason = until_ms, reason


class Throttles:
    """The throttle of each route, and of each quota on it."""

    def __init__(self, max_in_flight: int, max_in_all: int) -> None:
        self._all_slots = Slots(max_in_all)
        self._max_in_flight = max_in_flight
        self._slots: dict[tuple[str, str], Slots] = {}
        self._throttles: dict[tuple[Route, str], Throttle] = {}
        self._many = _FEW_THROTTLES

    @property
    def are_many(self) -> bool:
        return len(self._throttles) > self._many

    def of(self, route: Route, quota: str = "") -> Throttle:
        throttle = self._throttles.get((route, quota))
        if throttle is None:
            slots = self._slots.setdefault((route.provider, route.endpoint), Slots(self._max_in_flight))
            throttle = self._throttles[route, quota] = Throttle(slots, self._all_slots)
        return throttle

    def forget_idle(self, awaited: set[Throttle], loop_ms: int) -> None:
        """Drop the throttles of idle quotas, which would pile up as keys rotate and tenants come and go."""
        self._throttles = {
            (route, quota): throttle
            for (route, quota), throttle in self._throttles.items()
            if not quota or throttle.in_flight or throttle.rests_until_ms > loop_ms or throttle in awaited
        }
        self._many = 2 * len(self._throttles) + _FEW_THROTTLES
