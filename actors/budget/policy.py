"""Who goes next when money is short. The aim is to finish work, and not to start runs that can't finish.

These rules order the requests of one lane. `turns.py` says how lanes, and so processes, take turns.

1. A run that has paid for a request goes before one that has not. Within each kind, the oldest goes first.
2. Work that a running run hands down is in its lane, is as old as that run, and counts as having paid.
3. A group's runs start in order. Once they have paid they are equally old, and the one that has spent most goes first.
4. Between two requests, a run keeps a reserve the size of its last hold. A request must leave that room if it starts
   a run or has had to wait. Other requests may use it, since they are work under way too.
5. A run also reserves what it expects to spend after that, and every other request leaves this room.
6. A run that waits for work that it handed down gives its reserves to that work.
7. Nothing is known of a run before its first reply. Once 32 such runs are in flight, another starts only if there is
   room for eight holds for each, or for what a finished run like them cost. Runs that can't go on are exempt.

A reserve is no hold: it is never charged or shown, and it can only make a request wait. `reserves.py` keeps the
amounts and lets them expire, and `queue.py` keeps the waiting requests in this order.
"""

from dataclasses import dataclass

from actors.budget.reserves import Lane, Reserves, RunId

# A run is taken to be a fifth of the way through, and to make at least this many requests, unless finished runs like
# it say otherwise. Too low a guess spreads the money over runs that can't finish; too high a one only slows them.
_REST_PER_SPENT = 4
_LEAST_REQUESTS = 20
# Past `FREE_STARTS` runs, first requests may hold only an eighth of the money, since some of it may be wasted.
FREE_STARTS = 32
_REST_PER_FIRST_HOLD = 7


def rest_microusd(spent_microusd: int, last_microusd: int, requests: int, dearest_microusd: int) -> int:
    """What a run that has spent this much on this many requests is expected to spend from now on."""
    to_dearest = dearest_microusd - spent_microusd
    if not requests or (dearest_microusd and to_dearest <= 0):
        return _REST_PER_SPENT * spent_microusd
    each = max(spent_microusd // requests, last_microusd)  # Requests mostly grow dearer, with their history.
    guess = max(_REST_PER_SPENT * spent_microusd, each * (_LEAST_REQUESTS - requests))
    return min(guess, to_dearest) if to_dearest > 0 else guess


class RunGroup:
    """A set of runs that do like work, such as a fan-out's children or a job's items, and their forecast.

    It also sums how long their requests waited for money and took to be answered, and notes the sizes of their replies.
    """

    __slots__ = (
        "answered_seconds",
        "dearest_microusd",
        "longest_reply_tokens",
        "max_output_tokens",
        "rank",
        "single_runs",
        "waited_seconds",
    )

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.single_runs = 0  # How many are open, if it is the group of a tree's single runs.
        self.waited_seconds = self.answered_seconds = 0.0
        self.longest_reply_tokens = self.max_output_tokens = 0
        self.dearest_microusd = 0

    def note_reply(self, waited_seconds: float, answered_seconds: float, tokens: int, max_output_tokens: int) -> None:
        self.waited_seconds += waited_seconds
        self.answered_seconds += answered_seconds
        self.longest_reply_tokens = max(self.longest_reply_tokens, tokens)
        self.max_output_tokens = max(self.max_output_tokens, max_output_tokens)

    def learn(self, whole_run_microusd: int) -> None:
        self.dearest_microusd = max(self.dearest_microusd, whole_run_microusd)


@dataclass(frozen=True, slots=True)
class Priority:
    """One request's claim to go next. `expects_microusd` is its run's forecast, and `above` the runs that wait.

    `dearest_microusd` is the most that a finished run like it has cost, and 0 if none has finished.
    """

    starts_run: bool
    rank: int
    progress_microusd: int = 0
    expects_microusd: int = 0
    above: tuple[RunId, ...] = ()
    lane: Lane = "single"
    dearest_microusd: int = 0

    @property
    def order(self) -> tuple[bool, int, int]:
        """The request's sort key. The lowest goes first."""
        return self.starts_run, self.rank, -self.progress_microusd

    def rest_after_first(self, bound_microusd: int) -> int:
        """What a run may need after a first request that holds this much."""
        guess = _REST_PER_FIRST_HOLD * bound_microusd
        return min(guess, self.dearest_microusd or guess)

    def room_to_leave(self, reserves: Reserves, ceiling: str, *, has_waited: bool) -> int:
        """How much of what the other runs of its lane have reserved under the ceiling this request must not use."""
        later = reserves.later_requests.under(ceiling, self.lane)
        if later or self.starts_run or has_waited:
            return later + reserves.next_requests.under(ceiling, self.lane)
        return 0


class Seniority:
    """One run's age and spend so far, from which each of its requests gets its `Priority`.

    `peers` are the runs from which it learns what a whole run costs: its `group`, or else its tree's single runs.
    """

    __slots__ = (
        "_above",
        "_has_paid",
        "_inherited_microusd",
        "_lane",
        "_last_microusd",
        "_rank",
        "_requests",
        "_spent_microusd",
        "group",
        "is_asking",
        "peers",
    )
    peers: RunGroup

    def __init__(self, rank: int, group: RunGroup | None) -> None:
        self.group = group
        self.is_asking = False
        self._rank = rank
        self._lane: Lane = "grouped" if group else "single"
        self._has_paid = False
        self._spent_microusd = self._last_microusd = self._requests = 0
        self._inherited_microusd = 0
        self._above: tuple[RunId, ...] = ()

    def follow(self, parent_id: RunId, parent: "Seniority") -> None:
        """Make this run a subtask of `parent`, with its age, progress and lane."""
        priority = parent.priority()
        self._rank, self._inherited_microusd, self._has_paid = priority.rank, priority.progress_microusd, True
        self._above, self._lane = (parent_id, *priority.above), priority.lane

    def paid(self, microusd: int) -> None:
        self._has_paid = True
        self._spent_microusd += microusd
        self._last_microusd = microusd
        self._requests += 1
        if self.group:
            self._rank = min(self._rank, self.group.rank)

    def completed(self) -> None:
        self.peers.learn(self._spent_microusd)

    def priority(self) -> Priority:
        progress, dearest = self._inherited_microusd + self._spent_microusd, self.peers.dearest_microusd
        expects = rest_microusd(self._spent_microusd, self._last_microusd, self._requests, dearest)
        return Priority(not self._has_paid, self._rank, progress, expects, self._above, self._lane, dearest)
