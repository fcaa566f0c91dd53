"""The requests that wait, and the order in which they are judged: runs under way, then new ones, each oldest first.

A request waits at the lowest ceiling that it doesn't fit or, if it fits them all, for its route. Only the head of a
queue is judged, so a release costs the same however many wait.
"""

import heapq
import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from actors.budget.admission import CardExpired, Fits, MustWait, Refused, RouteRests, Verdict, judge
from actors.budget.ledger import Ledger
from actors.budget.messages import Admit
from actors.budget.reserves import Reserves
from actors.budget.throttle import Throttle, Throttles
from actors.errors import UnverifiedRecord


@dataclass(slots=True, eq=False)
class _Waiter:
    ask: Admit
    throttle: Throttle
    order: tuple[bool, int, int, int]
    announced: bool = False
    gone: bool = False

    def __lt__(self, other: "_Waiter") -> bool:
        return self.order < other.order


_Queue = list[_Waiter]


@dataclass(slots=True)
class _TreeQueues:
    waiters: dict[str, _Waiter] = field(default_factory=dict)
    by_ceiling: dict[str, _Queue] = field(default_factory=dict)
    revision: int | None = None


def _head(queue: _Queue) -> _Waiter | None:
    while queue and queue[0].gone:
        heapq.heappop(queue)
    return queue[0] if queue else None


class RequestQueue:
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
        self.reserves.give_up(ask.tree, ask.account)
        # An older run may be slower to its first request, and must not then take the money of those that have begun.
        order = (ask.starts_run, ask.rank, -ask.progress_microusd, next(self._arrivals))
        waiter = _Waiter(ask, self.throttles.of(ask.provider.route), order)
        self._trees.setdefault(ask.tree, _TreeQueues()).waiters[ask.request_id] = waiter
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
            self.remove(ask.tree, ask.request_id)
        return asks

    def due_trees(self, now_ms: int, *, polling: bool) -> set[str]:
        """The trees with a request that could now be judged otherwise. Polling adds all that wait at a ceiling."""
        due = {tree for tree, queues in self._trees.items() if queues.by_ceiling} if polling else set()
        for throttle, queue in list(self._throttle_queues.items()):
            room = throttle.room(now_ms)
            if throttle.rests_until_ms - now_ms > throttle.least_patience_ms:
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
        return due | {waiter.ask.tree for waiter in self._unjudged}

    def has_room_to_fill(self, now_ms: int) -> bool:
        return any(throttle.room(now_ms) for throttle in self._throttle_queues)

    def decide(self, ledgers: Mapping[str, Ledger], now_ms: int) -> Iterator[tuple[Admit, Verdict]]:
        """Judge all that may have become possible. The caller holds each `Fits` before it takes the next verdict.

        `MustWait` is given once for a request.
        """
        candidates: list[tuple[_Waiter, str]] = []
        for tree, ledger in ledgers.items():
            if queues := self._trees.get(tree):
                self.reserves.lapse(tree, now_ms)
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
            queues = self._trees[ask.tree]
            if waits_at and _head(queues.by_ceiling.get(waits_at, [])) is not waiter:
                continue  # An older run has come in front of it.
            try:
                verdict = self._judge(waiter, queues, ledgers[ask.tree], now_ms)
            except UnverifiedRecord as error:
                verdict = Refused("unverified_record", ask.tree, str(error))
            if isinstance(verdict, Fits) and not waiter.throttle.room(now_ms):
                rest_ms = waiter.throttle.rests_until_ms - now_ms
                if rest_ms > ask.patience_ms:
                    verdict = RouteRests(waiter.throttle.rest_reason, -(-rest_ms // 1000))
                elif waits_at and rest_ms <= 0:
                    # A slot is about to come free. If the head moved, the whole queue would follow it.
                    waiter.throttle.stalled_trees.add(ask.tree)
                    self._throttle_queues.setdefault(waiter.throttle, [])
                    continue
                else:
                    self._leave(queues, waits_at, candidates)
                    heapq.heappush(self._throttle_queues.setdefault(waiter.throttle, []), waiter)
                    waiter.throttle.least_patience_ms = min(waiter.throttle.least_patience_ms, ask.patience_ms)
                    continue
            if isinstance(verdict, MustWait):
                if verdict.ceiling != waits_at:
                    self._leave(queues, waits_at, candidates)
                    heapq.heappush(queues.by_ceiling.setdefault(verdict.ceiling, []), waiter)
                if waiter.announced:
                    continue
                waiter.announced = True
            else:
                self._leave(queues, waits_at, candidates)
                self.remove(ask.tree, ask.request_id)
                if isinstance(verdict, Fits):
                    waiter.throttle.take()
            yield ask, verdict

    def _judge(self, waiter: _Waiter, queues: _TreeQueues, ledger: Ledger, now_ms: int) -> Verdict:
        ask, reserves = waiter.ask, self.reserves
        if ask.terms and ask.terms.valid_until_ms <= now_ms:
            return CardExpired()

        def has_older_waiter(ceiling: str) -> bool:
            head = _head(queues.by_ceiling.get(ceiling, []))
            return head is not None and head < waiter

        def kept_microusd(ceiling: str) -> int:
            later = 0 if ask.expects_microusd is None else reserves.later_requests.under(ceiling)
            return later + reserves.next_requests.under(ceiling) if later or ask.starts_run or waiter.announced else 0

        for above in () if waiter.announced else ledger.path(ask.account)[1:]:
            reserves.give_up(ask.tree, above.id)  # A run that waits for its sub-agents leaves them its room.
        ceilings = ledger.ceilings(ask.account)
        return judge(
            ceilings, ask.terms, ask.input_bound_tokens, ask.max_output_tokens, now_ms, has_older_waiter, kept_microusd
        )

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
            queues.waiters[request_id] = _Waiter(waiter.ask, waiter.throttle, waiter.order, waiter.announced)
            self._unjudged.append(queues.waiters[request_id])
