"""The requests that wait, kept in the order that `policy.py` gives.

A request waits in one place. That is its lane's queue at the lowest ceiling that it doesn't fit, or the queue of its
route, or aside until its provider has counted it. Only the head of a queue is judged, so a release costs the same
however many wait. When a ceiling is set or closes, all of its tree's requests are judged anew.
"""

import heapq
import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from actors.budget.admission import (
    CardExpired,
    Fits,
    LockLost,
    MustWait,
    Refused,
    RouteRests,
    Verdict,
    could_gain_by_count,
    judge,
)
from actors.budget.entries import Demand
from actors.budget.lines import Place, TreeLines, TreeView, Waiter, head_of
from actors.budget.messages import Admit
from actors.budget.reserves import Reserves
from actors.budget.throttle import Throttle, Throttles
from actors.errors import UnverifiedRecord

# A request to be judged, and the ceiling's queue of which it is the head, if any.
_Candidates = list[tuple[Waiter, Place | None]]


class RequestQueue:
    """All the requests that wait in one process, with the reserves and throttles that they wait for.

    `sharing_trees` are those in which it has told other processes of its demands, which must be kept up to date.
    `size` counts the requests, and may be read from any thread.
    """

    def __init__(self, max_in_flight: int, max_in_all: int = sys.maxsize) -> None:
        self.size = 0
        self.reserves = Reserves()
        self.throttles = Throttles(max_in_flight, max_in_all)
        self.sharing_trees: set[str] = set()
        self._trees: dict[str, TreeLines] = {}
        self._throttle_queues: dict[Throttle, list[Waiter]] = {}
        self._unjudged: list[Waiter] = []
        self._counts: list[tuple[Admit, bool]] = []
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._trees or self.sharing_trees)

    def __contains__(self, tree: str) -> bool:
        return tree in self._trees or tree in self.sharing_trees

    def add(self, ask: Admit) -> None:
        # The request now stands for its run's reserve, and for those of the runs that wait for its run.
        for run in (ask.run, *ask.priority.above):
            self.reserves.give_up(run)
        throttle = self.throttles.of(ask.quote.route, ask.quote.quota)
        waiter = Waiter(ask, throttle, (*ask.priority.order, next(self._arrivals)))
        if ask.run.tree not in self._trees:
            self._trees[ask.run.tree] = TreeLines(self.reserves)
        self._trees[ask.run.tree].add(waiter)
        self.size += 1
        self._unjudged.append(waiter)

    def remove(self, tree: str, request_id: str) -> None:
        lines = self._trees.get(tree)
        if lines and (waiter := lines.remove(request_id)):
            self.size -= 1
            if waiter.is_being_counted:
                self._counts.append((waiter.ask, False))
            if not lines.waiters:
                del self._trees[tree]

    def remove_all(self, tree: str | None = None) -> list[Admit]:
        trees = self._trees.values() if tree is None else [self._trees[tree]] if tree in self._trees else []
        asks = [waiter.ask for lines in trees for waiter in lines.waiters.values()]
        for ask in asks:
            self.remove(ask.run.tree, ask.request_id)
        return asks

    def take_counts(self) -> list[tuple[Admit, bool]]:
        """Take the token counts to start (True) or to stop (False), in the order in which they came up."""
        counts, self._counts = self._counts, []
        return counts

    def counted(self, ask: Admit, tokens: int | None) -> None:
        """Judge the request anew in its old place, under the provider's bound if that is tighter."""
        lines, quote = self._trees.get(ask.run.tree), ask.quote
        if lines and ask.request_id in lines.waiters:
            if tokens is not None and tokens < (quote.input_bound_tokens or 0):
                quote = replace(quote, input_bound_tokens=tokens)
            self.reserves.give_up(ask.run)
            self._unjudged.append(lines.renew(ask.request_id, replace(ask, quote=quote, count=None)))

    def due_trees(self, loop_ms: int, *, polling: bool) -> set[str]:
        """The trees with a request whose verdict may have changed. Polling adds all that wait at a ceiling."""
        due = {tree for tree, lines in self._trees.items() if lines.queues} | self.sharing_trees if polling else set()
        if self.throttles.are_many:
            waiters = (waiter for lines in self._trees.values() for waiter in lines.waiters.values())
            self.throttles.forget_idle({waiter.throttle for waiter in waiters}, loop_ms)
        for throttle, queue in list(self._throttle_queues.items()):
            room = throttle.room(loop_ms)
            if throttle.rests_until_ms - loop_ms > throttle.least_patience_ms:
                room, throttle.least_patience_ms = len(queue), math.inf  # Those that won't wait so long are refused.
            if room:
                due |= throttle.stalled_trees
                throttle.stalled_trees.clear()
                while room and head_of(queue):
                    self._unjudged.append(heapq.heappop(queue))
                    room -= 1
            if not head_of(queue) and not throttle.stalled_trees:
                del self._throttle_queues[throttle]
        self._unjudged = [waiter for waiter in self._unjudged if not waiter.gone]
        return due | {waiter.ask.run.tree for waiter in self._unjudged}

    def has_room_to_fill(self, loop_ms: int) -> bool:
        return any(throttle.room(loop_ms) for throttle in self._throttle_queues)

    def decide(self, trees: Mapping[str, TreeView], now_ms: int, loop_ms: int) -> Iterator[tuple[Admit, Verdict]]:
        """Judge all that may have become possible. The caller holds each `Fits` before it takes the next verdict.

        `MustWait` is given once for a request. `loop_ms` is the event loop's time, by which routes rest.
        """
        candidates: _Candidates = []
        self.reserves.expire_first(loop_ms)
        for tree, view in trees.items():
            if tree in self:
                self.reserves.expire(tree, now_ms)
            if lines := self._trees.get(tree):
                if lines.revision not in (None, view.ledger.revision):  # A ceiling has been set, or has closed.
                    self._unjudged += lines.start_over()
                lines.revision = view.ledger.revision
                candidates += lines.heads()
        candidates.extend((waiter, None) for waiter in self._unjudged)
        self._unjudged = []
        heapq.heapify(candidates)
        while candidates:
            waiter, place = heapq.heappop(candidates)
            tree = waiter.ask.run.tree
            # An older run may have come in front of it.
            if waiter.gone or (place and self._trees[tree].head(place) is not waiter):
                continue
            if verdict := self._decide_on(waiter, place, trees[tree], candidates, now_ms, loop_ms):
                yield waiter.ask, verdict

    def demands(self, tree: str, view: TreeView, now_ms: int) -> tuple[Demand, ...]:
        """The demands to publish to the tree's other processes. Call it once `decide` has ended."""
        lines = self._trees.get(tree)
        if lines:
            lines.end_turns()
        demands = (lines or TreeLines(self.reserves)).demands(view, now_ms) if view.is_shared else ()
        (self.sharing_trees.add if demands else self.sharing_trees.discard)(tree)
        return demands

    def _decide_on(
        self, waiter: Waiter, place: Place | None, view: TreeView, candidates: _Candidates, now_ms: int, loop_ms: int
    ) -> Verdict | None:
        """Move the request to where it now belongs, and give the verdict if its caller should hear it."""
        ask, throttle = waiter.ask, waiter.throttle
        lines = self._trees[ask.run.tree]
        verdict = self._judge(waiter, lines, view, now_ms)
        if ask.count and could_gain_by_count(ask.quote, verdict):
            if not waiter.is_being_counted:
                waiter.is_being_counted = True
                self._counts.append((ask, True))
            if not isinstance(verdict, MustWait):
                self._step_aside(waiter, view, now_ms)
                self._leave(lines, place, candidates)
                return None
        # If its route is full or paused, a request waits in the route's queue, so that it blocks nobody at a ceiling.
        if isinstance(verdict, Fits | MustWait) and not throttle.room(loop_ms):
            rest_ms = throttle.rests_until_ms - loop_ms
            if rest_ms > ask.quote.patience_ms:
                verdict = RouteRests(throttle.rest_reason, -(-rest_ms // 1000))
            elif rest_ms > 0 or lines.has_several_routes or (isinstance(verdict, Fits) and not place):
                self._leave(lines, place, candidates)
                lines.carry_turn(waiter)
                heapq.heappush(self._throttle_queues.setdefault(throttle, []), waiter)
                throttle.least_patience_ms = min(throttle.least_patience_ms, ask.quote.patience_ms)
                return None
            elif isinstance(verdict, Fits):
                # All behind it need the same slots. If the head moved, the whole queue would follow it.
                throttle.stalled_trees.add(ask.run.tree)
                self._throttle_queues.setdefault(throttle, [])
                lines.carry_turn(waiter)
                lines.pass_turn(place)
                return None
        if isinstance(verdict, MustWait):
            if place is None or place[0] != verdict.ceiling:
                self._leave(lines, place, candidates)
                lines.join(waiter, verdict.ceiling)
            lines.take_turn(waiter, (verdict.ceiling, ask.priority.lane), view)
            has_waited, waiter.has_waited = waiter.has_waited, True
            return None if has_waited else verdict
        if isinstance(verdict, Fits):
            throttle.take()
            lines.served(ask, view, verdict.bound_microusd or 0)
        self._leave(lines, place, candidates)
        self.remove(ask.run.tree, ask.request_id)
        return verdict

    def _judge(self, waiter: Waiter, lines: TreeLines, view: TreeView, now_ms: int) -> Verdict:
        ask = waiter.ask
        if ask.process != view.process:
            return LockLost()
        if (terms := ask.quote.terms) and terms.valid_until_ms <= now_ms:
            return CardExpired()
        try:
            return judge(
                view.ledger.ceilings(ask.run.account), ask.quote, now_ms, partial(lines.room_to_leave, waiter, view)
            )
        except UnverifiedRecord as error:
            return Refused("unverified_record", ask.run.tree, str(error))

    def _step_aside(self, waiter: Waiter, view: TreeView, now_ms: int) -> None:
        """Set a request aside while its tokens are counted. A run under way keeps a reserve, as in a tool call."""
        ask = waiter.ask
        if not (ask.priority.starts_run or waiter.has_stepped_aside):  # A renewed reserve would never expire.
            waiter.has_stepped_aside = True
            ceilings = tuple(account.id for account in view.ledger.ceilings(ask.run.account))
            self.reserves.keep(ask.run, ceilings, ask.priority.lane, waiter.worst_case_microusd, now_ms)

    def _leave(self, lines: TreeLines, place: Place | None, candidates: _Candidates) -> None:
        """Take the head off a ceiling's queue, and let the next ones there be judged."""
        if place:
            for candidate in lines.leave(place):
                heapq.heappush(candidates, candidate)
