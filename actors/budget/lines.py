"""One tree's waiting requests in one process: a queue for each lane at each ceiling, and whose turn it is."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from actors.budget.entries import Demand
from actors.budget.ledger import Ledger
from actors.budget.messages import Admit
from actors.budget.policy import FREE_STARTS
from actors.budget.reserves import LANES, Lane, Reserves
from actors.budget.throttle import Throttle
from actors.budget.turns import NO_TURN, room_for_others

# A ceiling and a lane, which together name one queue.
Place = tuple[str, Lane]
# Each change rewrites all of a process's demands, so a process writes at most this many: those that waited longest.
_MAX_DEMANDS = 32
# While nobody waits, a lane publishes its expected spend only if that is over an eighth of what the ceiling has left.
_NOTED_SHARE = 8


@dataclass(slots=True)
class TreeView:
    """A tree as one `process` finds it in one cycle: its ledger, the demands of the other processes, and its length.

    `ceilings_in_use` are those that this process has lately spent under or spoken of, and may share with others.
    """

    ledger: Ledger
    process: str
    others: Sequence[Demand] = ()
    seq: int = 0
    ceilings_in_use: list[str] = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return bool(self.others) or self.ledger.is_held_by_others(self.process)


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in a queue. One that is `gone` stays there, and is skipped when it comes to the head.

    `wanted_microusd` is what it asked of the ceiling at which it waits. A lower ceiling may have cut its cap.
    `place` is where it last waited for money, and `turn` what it has brought along from there.
    """

    ask: Admit
    throttle: Throttle
    order: tuple[bool, int, int, int]
    wanted_microusd: int = 0
    place: Place | None = None
    turn: int = NO_TURN
    has_waited: bool = False
    is_being_counted: bool = False
    has_stepped_aside: bool = False
    gone: bool = False

    def __lt__(self, other: "Waiter") -> bool:
        return self.order < other.order

    @property
    def worst_case_microusd(self) -> int:
        quote = self.ask.quote
        return (
            quote.terms.worst_case_microusd(quote.input_bound_tokens or 0, quote.max_output_tokens)
            if quote.terms
            else 0
        )


def head_of(queue: list[Waiter]) -> Waiter | None:
    while queue and queue[0].gone:
        heapq.heappop(queue)
    return queue[0] if queue else None


class TreeLines:
    """One tree's waiting requests, and the `revision` of its ledger at which they were last judged."""

    __slots__ = ("_reserves", "_routes", "_served", "_turns", "queues", "revision", "waiters")

    def __init__(self, reserves: Reserves) -> None:
        self.waiters: dict[str, Waiter] = {}
        self.queues: dict[Place, list[Waiter]] = {}
        self.revision: int | None = None
        self._reserves = reserves
        self._routes: dict[Throttle, int] = {}
        self._turns: dict[Place, int] = {}
        self._served: dict[Place, tuple[int, int]] = {}  # In this cycle: the turn that a lane had, and what it got.

    @property
    def has_several_routes(self) -> bool:
        return len(self._routes) > 1

    def add(self, waiter: Waiter) -> None:
        self.waiters[waiter.ask.request_id] = waiter
        self._routes[waiter.throttle] = self._routes.get(waiter.throttle, 0) + 1

    def remove(self, request_id: str) -> Waiter | None:
        if waiter := self.waiters.pop(request_id, None):
            waiter.gone = True
            self._routes[waiter.throttle] -= 1
            if not self._routes[waiter.throttle]:
                del self._routes[waiter.throttle]
        return waiter

    def renew(self, request_id: str, counted: Admit | None = None) -> Waiter:
        """Take a request out of whatever queue it is in, to be judged anew with the same order."""
        old = self.waiters[request_id]
        new = self.waiters[request_id] = replace(old, ask=counted, is_being_counted=False) if counted else replace(old)
        old.gone = True
        return new

    def start_over(self) -> list[Waiter]:
        self.queues.clear()
        return [self.renew(request_id) for request_id in self.waiters]

    def head(self, place: Place) -> Waiter | None:
        return head_of(self.queues[place]) if place in self.queues else None

    def heads(self, places: Sequence[Place] | None = None) -> list[tuple[Waiter, Place]]:
        heads = []
        for place in places or list(self.queues):
            if head := self.head(place):
                heads.append((head, place))
            else:
                self.queues.pop(place, None)
        return heads

    def join(self, waiter: Waiter, ceiling: str) -> None:
        heapq.heappush(self.queues.setdefault((ceiling, waiter.ask.priority.lane), []), waiter)

    def leave(self, place: Place) -> list[tuple[Waiter, Place]]:
        """Take the head off a queue, and give each lane's head at that ceiling, since it may now be their turn."""
        heapq.heappop(self.queues[place])
        return self.heads([(place[0], lane) for lane in LANES])

    def take_turn(self, waiter: Waiter, place: Place, view: TreeView) -> None:
        """Give the lane the turn that the request brings or, if it has none, the one behind all others in the tree."""
        if waiter.place != place:
            self.carry_turn(waiter)
        if place not in self._turns:
            turns = [each.turn for each in self._others_at(place, view) if each.turn != NO_TURN]
            self._turns[place] = max([view.seq, *turns]) + 1
        self._turns[place] = min(self._turns[place], waiter.turn)
        waiter.place, waiter.turn = place, NO_TURN

    def carry_turn(self, waiter: Waiter) -> None:
        """Move a lane's turn to its first request when that must wait for something else, or it might never go."""
        if place := self._led_by(waiter):
            waiter.turn = self._turns.pop(place, NO_TURN)
        waiter.place = None

    def pass_turn(self, place: Place | None) -> None:
        if place:
            self._turns.pop(place, None)

    def served(self, ask: Admit, view: TreeView, microusd: int) -> None:
        for account in view.ledger.ceilings(ask.run.account) if self._turns or self._served else ():
            place = (account.id, ask.priority.lane)
            turn, given = self._served.get(place, (NO_TURN, 0))
            self._served[place] = (min(turn, self._turns.get(place, NO_TURN)), given + microusd)
            self.pass_turn(place)

    def end_turns(self) -> None:
        """End the cycle's turns for lanes with empty queues. Within a cycle, a queue may empty and keep its turn."""
        self._served.clear()
        if self._turns:
            self._turns = {place: turn for place, turn in self._turns.items() if self.head(place)}

    def room_to_leave(
        self, waiter: Waiter, view: TreeView, ceiling: str, left_microusd: int, microusd: int
    ) -> int | None:
        """What a request for `microusd` must leave for others under the ceiling. None if one of its lane goes first."""
        priority, waiter.wanted_microusd = waiter.ask.priority, microusd
        place = (ceiling, priority.lane)
        if (head := self.head(place)) and head < waiter:
            return None
        room = priority.room_to_leave(self._reserves, ceiling, has_waited=waiter.has_waited)
        if priority.starts_run and self._has_started_many(waiter, place):
            room += self._reserves.first_requests.under(*place)
        if others := self._others_at(place, view):
            own = self._demand(place, view, waiter)
            # Its turn holds at every ceiling over it. Otherwise it could move between two of them without end.
            turn = self._turns.get(led, NO_TURN) if (led := self._led_by(waiter)) else waiter.turn
            last_turn, given = self._served.get(place, (NO_TURN, 0))
            # Small requests share the turn that their lane had in this cycle, up to what another lane wants.
            if given + microusd < max(each.wanted_microusd for each in others):
                turn = min(turn, last_turn)
            own = replace(own, turn=turn) if turn < own.turn else own
            is_under_way = self._reserves.later_requests.under(*place) > 0
            room += room_for_others(own, others, left_microusd, is_under_way=is_under_way)
        return room

    def demands(self, view: TreeView, now_ms: int) -> tuple[Demand, ...]:
        """This process's demands, at each ceiling where anybody waits or where a lane expects to need a large share."""
        waited_at = dict.fromkeys(ceiling for ceiling, _ in sorted(self._turns, key=self._turns.__getitem__))
        waited_at |= dict.fromkeys(each.ceiling for each in view.others if each.wanted_microusd)

        def is_of_note(demand: Demand) -> bool:
            account = view.ledger.find_account(demand.ceiling)
            left = (account.max_microusd or 0) - account.charged_microusd(now_ms) if account else 0
            return demand.ceiling in waited_at or demand.expected_microusd * _NOTED_SHARE > left

        ceilings = waited_at | dict.fromkeys(view.ceilings_in_use)
        demands = (self._standing((ceiling, lane), view) for ceiling in ceilings for lane in LANES)
        return tuple(islice(filter(is_of_note, filter(None, demands)), _MAX_DEMANDS))

    def _has_started_many(self, waiter: Waiter, place: Place) -> bool:
        """Whether the lane has used up its free starts. Never with several routes, since stalled first requests on one
        would block another."""
        in_flight = min(self._reserves.first_requests.runs_under(*place), waiter.throttle.in_flight)
        return waiter.ask.quote.may_go_on and in_flight >= FREE_STARTS and not self.has_several_routes

    def _led_by(self, waiter: Waiter) -> Place | None:
        """The queue in which the request last waited, or None if another request goes first there."""
        head = waiter.place and self.head(waiter.place)
        return None if head and head < waiter else waiter.place

    def _others_at(self, place: Place, view: TreeView) -> list[Demand]:
        ceiling, lane = place
        others = [each for each in view.others if each.ceiling == ceiling] if view.others else []
        if other_lane := self._standing((ceiling, "grouped" if lane == "single" else "single"), view):
            others.append(other_lane)
        return others

    def _standing(self, place: Place, view: TreeView) -> Demand | None:
        if place in self._turns and (head := self.head(place)):
            return self._demand(place, view, head)
        if self._reserves.next_requests.under(*place) or self._reserves.later_requests.under(*place):
            return self._demand(place, view, None)
        return None

    def _demand(self, place: Place, view: TreeView, head: Waiter | None) -> Demand:
        """Build a lane's demand. It expects to need one hold, plus the forecast of its runs under way or else of its
        first waiter."""
        one_hold, later = self._reserves.next_requests.mean_under(*place), self._reserves.later_requests.under(*place)
        if head is None:
            return Demand(view.process, place[0], NO_TURN, 0, False, min(one_hold + later, NO_TURN))
        wanted, priority = head.wanted_microusd, head.ask.priority
        if not priority.starts_run:
            one_hold, later = max(one_hold, wanted), later or max(0, priority.expects_microusd - wanted)
        turn = self._turns.get(place, NO_TURN)
        return Demand(view.process, place[0], turn, wanted, priority.starts_run, min(one_hold + later, NO_TURN))
