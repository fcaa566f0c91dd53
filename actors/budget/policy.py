"""Who goes next when money is short. The aim is to finish work, and not to start runs that can't finish.

1. A run that has paid for a request goes before one that has not. Within each kind, the oldest goes first.
2. Work that a running run hands down is as old as that run, and counts as having paid.
3. A group's runs start in order. Once they have paid they are equally old, and the one that has spent most goes first.
4. Between two requests, a run keeps a reserve the size of its last hold. A request must leave that room if it starts
   a run or has had to wait. Other requests may use it, since they are work under way too.
5. A group's run also reserves what it expects to spend after that. Only the runs of groups leave this room.
6. A run that waits for work that it handed down gives its reserves to that work.

A reserve is no hold: it is never recorded or shown, and it can only make a request wait. `reserves.py` keeps the
amounts and lets them expire, and `queue.py` keeps the waiting requests in this order.
"""

from dataclasses import dataclass

from actors.budget.reserves import Reserves, RunId

# A run is taken to be a fifth of the way through, unless the finished runs of its group say that it is further.
_REST_PER_SPENT = 4


class RunGroup:
    """A set of runs that do like work, such as a fan-out's children or a job's items, and their forecast."""

    __slots__ = ("_dearest_microusd", "rank")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._dearest_microusd = 0

    def learn(self, whole_run_microusd: int) -> None:
        self._dearest_microusd = max(self._dearest_microusd, whole_run_microusd)

    def rest_microusd(self, spent_microusd: int) -> int:
        """What a run that has spent this much is expected to spend from now on."""
        guess, to_dearest = _REST_PER_SPENT * spent_microusd, self._dearest_microusd - spent_microusd
        return min(guess, to_dearest) if to_dearest > 0 else guess


@dataclass(frozen=True, slots=True)
class Priority:
    """One request's claim to go next. `expects_microusd` is its group's forecast, and `above` the runs that wait."""

    starts_run: bool
    rank: int
    progress_microusd: int = 0
    expects_microusd: int | None = None
    above: tuple[RunId, ...] = ()

    @property
    def order(self) -> tuple[bool, int, int]:
        """The lowest goes first."""
        return self.starts_run, self.rank, -self.progress_microusd

    def room_to_leave(self, reserves: Reserves, ceiling: str, *, has_waited: bool) -> int:
        """How much of what other runs have reserved under the ceiling this request must not use."""
        later = 0 if self.expects_microusd is None else reserves.later_requests.under(ceiling)
        return later + reserves.next_requests.under(ceiling) if later or self.starts_run or has_waited else 0


class Seniority:
    """How far one run has come, from which each of its requests gets its `Priority`."""

    __slots__ = ("_above", "_group", "_has_paid", "_inherited_microusd", "_rank", "_spent_microusd")

    def __init__(self, rank: int, group: RunGroup | None) -> None:
        self._rank = rank
        self._group = group
        self._has_paid = False
        self._spent_microusd = 0
        self._inherited_microusd = 0
        self._above: tuple[RunId, ...] = ()

    def follow(self, parent_id: RunId, parent: "Seniority") -> None:
        """Make this the work that `parent` handed down."""
        priority = parent.priority()
        self._rank, self._inherited_microusd, self._has_paid = priority.rank, priority.progress_microusd, True
        self._above = (parent_id, *priority.above)

    def paid(self, microusd: int) -> None:
        self._has_paid = True
        self._spent_microusd += microusd
        if self._group:
            self._rank = min(self._rank, self._group.rank)

    def completed(self) -> None:
        if self._group:
            self._group.learn(self._spent_microusd)

    def priority(self) -> Priority:
        spent = self._spent_microusd
        expects = self._group.rest_microusd(spent) if self._group else None
        return Priority(not self._has_paid, self._rank, self._inherited_microusd + spent, expects, self._above)
