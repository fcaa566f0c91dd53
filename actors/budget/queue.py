"""The requests that wait, kept in the order that `policy.py` gives.

A request waits in one place. That is the queue of the lowest ceiling that it doesn't fit or, if it fits them all, the
queue of its route. Only the head of a queue is judged, so a release costs the same however many wait. When a ceiling
is set or closes, all of its tree's requests are judged anew.
"""

import heapq
import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from actors.budget.admission import CardExpired, Fits, MustWait, Refused, RouteRests, Verdict, judge
from actors.budget.ledger import Ledger
from actors.budget.messages import Admit
from actors.budget.reserves import Reserves
from actors.budget.throttle import Throttle, Throttles
from actors.errors import UnverifiedRecord


@dataclass(slots=True, eq=False)
class _Waiter:
    """A request in a queue. One that is `gone` stays there, and is skipped when it comes to the head."""

    ask: Admit
    throttle: Throttle
    order: tuple[bool, int, int, int]
    has_waited: bool = False
    gone: bool = False

    def __lt__(self, other: "_Waiter") -> bool:
        return self.order < other.order


_Queue = list[_Waiter]


@dataclass(slots=True)
class _TreeQueues:
    """One tree's waiting requests, and the `revision` of its ledger at which they were last judged."""

    waiters: dict[str, _Waiter] = field(default_factory=dict)
    by_ceiling: dict[str, _Queue] = field(default_factory=dict)
    revision: int | None = None


def _head(queue: _Queue) -> _Waiter | None:
    while queue and queue[0].gone:
        heapq.heappop(queue)
    return queue[0] if queue else None


class RequestQueue:
    """All the requests that wait in one process, with the reserves and throttles that they wait for."""

    def __init__(self, max_in_flight: int, max_in_all: int = sys.maxsize) -> None:
        self.reserves = Reserves()
        self.throttles = Throttles(max_in_flight, max_in_all)
        self._trees: dict[str, _TreeQueues] = {}
        self._throttle_queues: dict[Throttle, _Queue] = {}
        self._unjudged: list[_Waiter] = []
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._trees)

    def __contains__(self, tree: str) -> bool:
        return tree in self._trees

    def add(self, ask: Admit) -> None:
        for run in (ask.run, *ask.priority.above):
            self.reserves.give_up(run)
        waiter = _Waiter(ask, self.throttles.of(ask.quote.route), (*ask.priority.order, next(self._arrivals)))
        self._trees.setdefault(ask.run.tree, _TreeQueues()).waiters[ask.request_id] = waiter
        self._unjudged.append(waiter)

    def remove(self, tree: str, request_id: str) -> None:
        queues = self._trees.get(tree)
        if queues and (waiter := queues.waiters.pop(request_id, None)):
            waiter.gone = True
            if not queues.waiters:
                del self._trees[tree]

    def remove_all(self, tree: str | None = None) -> list[Admit]:
        trees = [self._trees.get(tree, _TreeQueues())] if tree else self._trees.values()
        asks = [waiter.ask for queues in trees for waiter in queues.waiters.values()]
        for ask in asks:
            self.remove(ask.run.tree, ask.request_id)
        return asks

    def due_trees(self, loop_ms: int, *, polling: bool) -> set[str]:
        """The trees with a request that could now be judged otherwise. Polling adds all that wait at a ceiling."""
        due = {tree for tree, queues in self._trees.items() if queues.by_ceiling} if polling else set()
        for throttle, queue in list(self._throttle_queues.items()):
            room = throttle.room(loop_ms)
            if throttle.rests_until_ms - loop_ms > throttle.least_patience_ms:
                room, throttle.least_patience_ms = len(queue), math.inf  # Those that won't wait so long are refused.
            if room:
                due |= throttle.stalled_trees
                throttle.stalled_trees.clear()
                while room and _head(queue):
                    self._unjudged.append(heapq.heappop(queue))
                    room -= 1
            if not _head(queue) and not throttle.stalled_trees:
                del self._throttle_queues[throttle]
        self._unjudged = [waiter for waiter in self._unjudged if not waiter.gone]
        return due | {waiter.ask.run.tree for waiter in self._unjudged}

    def has_room_to_fill(self, loop_ms: int) -> bool:
        return any(throttle.room(loop_ms) for throttle in self._throttle_queues)

    def decide(self, ledgers: Mapping[str, Ledger], now_ms: int, loop_ms: int) -> Iterator[tuple[Admit, Verdict]]:
        """Judge all that may have become possible. The caller holds each `Fits` before it takes the next verdict.

        `MustWait` is given once for a request. `loop_ms` is the event loop's time, by which routes rest.
        """
        candidates: list[tuple[_Waiter, str]] = []
        for tree, ledger in ledgers.items():
            if queues := self._trees.get(tree):
                self.reserves.expire(tree, now_ms)
                if queues.revision not in (None, ledger.revision):
                    self._start_over(queues)
                queues.revision = ledger.revision
                for ceiling in list(queues.by_ceiling):
                    self._offer_head(queues, ceiling, candidates)
        candidates.extend((waiter, "") for waiter in self._unjudged)
        self._unjudged = []
        heapq.heapify(candidates)

        while candidates:
            waiter, waits_at = heapq.heappop(candidates)
            if waiter.gone:
                continue
            ask = waiter.ask
            queues = self._trees[ask.run.tree]
            if waits_at and _head(queues.by_ceiling.get(waits_at, [])) is not waiter:
                continue  # An older run has come in front of it.
            try:
                verdict = self._judge(waiter, queues, ledgers[ask.run.tree], now_ms)
            except UnverifiedRecord as error:
                verdict = Refused("unverified_record", ask.run.tree, str(error))
            if isinstance(verdict, Fits) and not waiter.throttle.room(loop_ms):
                rest_ms = waiter.throttle.rests_until_ms - loop_ms
                if rest_ms > ask.quote.patience_ms:
                    verdict = RouteRests(waiter.throttle.rest_reason, -(-rest_ms // 1000))
                elif waits_at and rest_ms <= 0:
                    # A slot is about to come free. If the head moved, the whole queue would follow it.
                    waiter.throttle.stalled_trees.add(ask.run.tree)
                    self._throttle_queues.setdefault(waiter.throttle, [])
                    continue
                else:
                    self._leave(queues, waits_at, candidates)
                    heapq.heappush(self._throttle_queues.setdefault(waiter.throttle, []), waiter)
                    waiter.throttle.least_patience_ms = min(waiter.throttle.least_patience_ms, ask.quote.patience_ms)
                    continue
            if isinstance(verdict, MustWait):
                if verdict.ceiling != waits_at:
                    self._leave(queues, waits_at, candidates)
                    heapq.heappush(queues.by_ceiling.setdefault(verdict.ceiling, []), waiter)
                if waiter.has_waited:
                    continue
                waiter.has_waited = True
            else:
                self._leave(queues, waits_at, candidates)
                self.remove(ask.run.tree, ask.request_id)
                if isinstance(verdict, Fits):
                    waiter.throttle.take()
            yield ask, verdict

    def _judge(self, waiter: _Waiter, queues: _TreeQueues, ledger: Ledger, now_ms: int) -> Verdict:
        ask = waiter.ask
        if (terms := ask.quote.terms) and terms.valid_until_ms <= now_ms:
            return CardExpired()

        def has_older_waiter(ceiling: str) -> bool:
            head = _head(queues.by_ceiling.get(ceiling, []))
            return head is not None and head < waiter

        reserved = partial(ask.priority.room_to_leave, self.reserves, has_waited=waiter.has_waited)
        return judge(ledger.ceilings(ask.run.account), ask.quote, now_ms, has_older_waiter, reserved)

    def _leave(self, queues: _TreeQueues, ceiling: str, candidates: list[tuple[_Waiter, str]]) -> None:
        """Take the head off a ceiling's queue, and let the next one be judged."""
        if ceiling:
            heapq.heappop(queues.by_ceiling[ceiling])
            self._offer_head(queues, ceiling, candidates)

    def _offer_head(self, queues: _TreeQueues, ceiling: str, candidates: list[tuple[_Waiter, str]]) -> None:
        if head := _head(queues.by_ceiling[ceiling]):
            heapq.heappush(candidates, (head, ceiling))
        else:
            del queues.by_ceiling[ceiling]

    def _start_over(self, queues: _TreeQueues) -> None:
        """A ceiling was set or closed, so every waiter leaves its queue to be judged anew."""
        queues.by_ceiling.clear()
        for request_id, waiter in queues.waiters.items():
            waiter.gone = True
            queues.waiters[request_id] = _Waiter(waiter.ask, waiter.throttle, waiter.order, waiter.has_waited)
            self._unjudged.append(queues.waiters[request_id])
