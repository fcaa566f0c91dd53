"""The budget supervisor: the only actor that starts a request, and the only one that writes a ledger.

Each cycle it takes its asks and all endings, has the endings metered, commits its decisions in one transaction, takes
endings once more, and only then starts dispatch.

It shares the event loop with its host's other work. So when thousands of runs ask or end together, it starts, meters
and wakes them a few hundred at a time.
"""

import math
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from actors.budget.accounts import Loss
from actors.budget.admission import Refused
from actors.budget.cycle import Cycle, CycleRunner, NeedsIsolation
from actors.budget.messages import Abandon, Admit, Ask, Consult, Drain, RunEnded, Stop, Write
from actors.budget.queue import RequestQueue
from actors.budget.settlement import Closings, Flight, Settlement
from actors.budget.watching import Watcher
from actors.dispatch.actor import CANCELLED, Dispatch, Silences, is_final_usage
from actors.dispatch.endings import Ending, Lost, Metered, NeverSent
from actors.dispatch.errand import Errand
from actors.errors import RecordError
from actors.metering.actor import MeteringActor
from actors.metering.projection import Sample
from actors.ports import Record, Transaction, Trust
from actors.runtime import Answer, Mailbox, shutting_down

POLL_SECONDS = 0.1
RETRY_COMMIT_SECONDS = 1.0
# The most requests that one round of the event loop meters or answers, and the most asks that one cycle takes.
BATCH = 256


class Supervisor:
    """The budget's actor. Callers reach it through `Budget`, its client. `unwritten` is why evidence still waits.

    `on_loss` is told of each loss under a ceiling that this process has recorded, such as a dead process's.
    `watchers` are told of each entry that it has made durable, before any caller who waits for that entry.
    """

    _tasks: TaskGroup

    def __init__(
        self,
        record: Record[Transaction],
        trust: Trust,
        metering: MeteringActor,
        now_ms: Callable[[], int],
        max_in_flight: int,
        max_in_all: int = sys.maxsize,
        on_loss: Callable[[Loss], object] = lambda loss: None,
        mailbox: Mailbox[Ask] | None = None,
    ) -> None:
        self.mailbox = mailbox or Mailbox[Ask]()
        self.unwritten: RecordError | None = None
        self.watchers: list[Watcher] = []
        self._endings: Mailbox[tuple[str, Ending]] = Mailbox(self.mailbox.doorbell)
        self._record = record
        self._metering = metering
        self._now_ms = now_ms
        self._on_loss = on_loss
        self._queue = RequestQueue(max_in_flight, max_in_all)
        self.cycles = CycleRunner(self._queue, trust, now_ms)
        self._flights: dict[str, Flight] = {}
        self._unsent: list[Flight] = []  # Those with no byte out when last seen, which can still be withdrawn.
        self._counts: dict[str, Errand] = {}
        self._counted: list[tuple[Admit, int | None]] = []
        self._look_ups: dict[Flight, Errand] = {}
        self._found: list[tuple[Flight, Ending]] = []
        self._silences = Silences()
        self._settlements: list[Settlement] = []
        self._backlog: deque[Ask] = deque()  # Taken from the mailbox, for later cycles.
        self._asks: list[Consult | Write] = []
        self._asks_due_at = math.inf  # -inf once a caller awaits one of the asks.
        self._stirred_trees: set[str] = set()  # Trees where a run or request left, maybe freeing room.
        self._drains: list[Answer[None]] = []
        self._draining = False
        self._is_cut = False
        self._stopping = False
        self._must_isolate = False
        self._next_poll = 0.0
        # Every answer that a caller may still wait for, wherever its ask has got to when something fails.
        self._owed: set[Answer[Any]] = set()

    @property
    def requests_waiting(self) -> int:
        """How many requests wait for money, for their route or for a token count."""
        return self._queue.size

    @property
    def requests_in_flight(self) -> int:
        return len(self._flights)

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as self._tasks:
                while True:
                    self._take_asks(self.mailbox.take_all())
                    if self._stirred_trees and math.isfinite(self._asks_due_at):
                        # A run has ended, and nobody awaits its last write. Yield, so that its caller's next write can
                        # share the commit.
                        await anyio.lowlevel.checkpoint()
                        self._take_asks(self.mailbox.take_all())
                    while self._counted:
                        self._queue.counted(*self._counted.pop())
                    if self._silences.is_limited:
                        self._silences.stop_silent(flight.dispatch for flight in self._flights.values())
                    await self._take_endings()
                    await self._commit()
                    self._run_counts()
                    if self._must_isolate or self._backlog:
                        await anyio.lowlevel.checkpoint()
                        continue
                    # A drain waits until every ending is durable, unless the record has failed and might stay down.
                    if not (self._flights or self._look_ups or self._found) and (
                        self.unwritten or not self._settlements
                    ):
                        while self._drains:
                            self._drains.pop().send(None)
                        if self._stopping:
                            return
                    await self.mailbox.doorbell.wait(self._seconds_until_due())
        finally:
            self._close()

    def _take_asks(self, asks: list[Ask]) -> None:
        """Take a batch of asks, oldest first. A `Drain` or `Stop` must not wait, so then take them all."""
        backlog = self._backlog
        backlog += asks
        takes_all = len(backlog) <= BATCH or self._draining or any(isinstance(ask, Drain | Stop) for ask in asks)
        for _ in range(len(backlog) if takes_all else BATCH):
            self._take(backlog.popleft())

    def _take(self, ask: Ask) -> None:
        match ask:
            case Write() | Consult():
                self._asks.append(ask)
                if ask.answer:
                    self._owed.add(ask.answer)
                    self._asks_due_at = -math.inf
                elif self._asks_due_at == math.inf:
                    # A request follows a tool's result at once, so a write that no one awaits can share its commit.
                    self._asks_due_at = anyio.current_time() + POLL_SECONDS
            case Admit() if self._draining:
                ask.answer.send(Refused("shutting_down"))
            case Admit():
                self._owed.add(ask.answer)
                self.cycles.run_started(ask.run)
                self._queue.add(ask)
            case RunEnded():
                self.cycles.run_ended(ask.run)
                self._queue.reserves.give_up(ask.run)
                self._stirred_trees.add(ask.run.tree)
            case Abandon():
                self._owed.discard(ask.answer)
                self._queue.remove(ask.tree, ask.request_id)
                self._stirred_trees.add(ask.tree)
                flight = self._flights.get(ask.request_id)
                # Under a ceiling or in a drain, a request that has left is read to its end, for its usage.
                if flight and not (flight.dispatch.sent and (flight.ceilings or self._draining)):
                    flight.dispatch.stop()
            case Drain():
                self._drains.append(ask.answer)
                self._admit_no_more()
                self._silences.limit(ask.silence_seconds)
                if ask.cut:
                    self._cut()
            case Stop():
                self._stopping = True
                self._admit_no_more()
                self._cut()

    def _cut(self) -> None:
        self._is_cut = True
        for flight in self._flights.values():
            flight.dispatch.stop()
        for look_up in self._look_ups.values():
            look_up.stop()

    def _admit_no_more(self) -> None:
        self._draining = True
        for admit in self._queue.remove_all():
            self._reply(admit.answer, Refused("shutting_down"))

    async def _take_endings(self) -> None:
        """Take and price every ending, since any one may close a ceiling. Usage that was looked up comes last."""
        if not ((posted := self._endings.take_all()) or self._found):
            return
        endings = [(self._flights[request_id], ending, False) for request_id, ending in posted]
        endings += [(flight, ending, True) for flight, ending in self._found]
        self._found = []
        now_ms, unmetered, samples = self._now_ms(), [], []
        for flight, end, is_late in endings:
            if isinstance(end, Metered) and (terms := flight.admit.quote.terms):
                request_id = flight.admit.request_id
                samples.append(
                    Sample(request_id, terms.card_digest, now_ms, end.usage, end.served_model, end.modifiers)
                )
                unmetered.append((flight, end, is_late))
            else:
                self._settle(Settlement(flight, end, is_late=is_late))
        for start in range(0, len(samples), BATCH):
            self._withdraw_under_closing_ceilings()  # A request could otherwise leave while the rest are metered.
            prices = await self._metering.ask(samples[start : start + BATCH])
            for (flight, end, is_late), price in zip(unmetered[start : start + BATCH], prices, strict=True):
                self._settle(Settlement(flight, end, price, is_late=is_late))

    def _settle(self, settlement: Settlement) -> None:
        flight, ending = settlement.flight, settlement.ending
        self._settlements.append(settlement)
        if settlement.is_late:
            return
        self._flights.pop(flight.admit.request_id, None)
        throttle = self._queue.throttles.of(flight.admit.quote.route, flight.admit.quote.quota)
        throttle.give_back()
        throttle.learn(ending, settlement.is_charged_at_bound, _loop_ms())
        if isinstance(ending, Lost) and ending.look_up and flight.admit.quote.terms and not self._is_cut:
            self._look_ups[flight] = errand = Errand()
            self._tasks.start_soon(errand.run, ending.look_up, partial(self._looked_up, flight))

    def _looked_up(self, flight: Flight, found: object) -> None:
        del self._look_ups[flight]
        if is_final_usage(found):
            self._found.append((flight, found))
        self.mailbox.doorbell.ring()

    def _run_counts(self) -> None:
        """Start the token counts that the queue now wants, and stop those whose requests have left it."""
        for admit, is_wanted in self._queue.take_counts():
            if is_wanted and admit.count:
                self._counts[admit.request_id] = errand = Errand()
                self._tasks.start_soon(errand.run, admit.count, partial(self._has_counted, admit))
            elif admit.request_id in self._counts:
                self._counts[admit.request_id].stop()

    def _has_counted(self, admit: Admit, tokens: object) -> None:
        """Note a finished token count for later, since the record's thread may be using the queue."""
        del self._counts[admit.request_id]
        self._counted.append((admit, tokens if type(tokens) is int and tokens > 0 else None))
        self.mailbox.doorbell.ring()

    def _due_trees(self, now: float, loop_ms: int) -> set[str]:
        """The trees whose ledgers the next cycle must open."""
        if polling := now >= self._next_poll:
            self._next_poll = now + POLL_SECONDS
        trees = self._queue.due_trees(loop_ms, polling=polling)
        for tree in self._stirred_trees:
            if tree in self._queue:
                trees.add(tree)
        for settlement in self._settlements:
            trees.add(settlement.flight.admit.run.tree)
        for ask in self._asks:
            if isinstance(ask, Consult):
                trees.add(ask.tree)
        return trees

    async def _commit(self) -> None:
        if self._unsent:
            self._unsent = [
                each for each in self._unsent if not each.dispatch.sent and each.admit.request_id in self._flights
            ]
        self._withdraw_under_closing_ceilings()
        now, loop_ms = anyio.current_time(), _loop_ms()
        trees = self._due_trees(now, loop_ms)
        is_urgent = now >= self._asks_due_at or self._must_isolate or self._draining or bool(self._stirred_trees)
        self._stirred_trees.clear()
        if not (trees or (self._asks and is_urgent)):
            return
        if self._unsent:  # A tree that is locked for a write may show that a request which hasn't left must not.
            written = {tree for ask in self._asks if isinstance(ask, Write) for tree in ask.trees}
            trees.update(written.intersection(each.admit.run.tree for each in self._unsent))
        cycle = Cycle(trees, self._settlements, self._asks, self._unsent.copy(), self._flights.values(), loop_ms)
        self._settlements, self._asks, self._asks_due_at = [], [], math.inf
        cycle.isolates, self._must_isolate = self._must_isolate, False
        cycle.is_watched = bool(self.watchers)
        try:
            await self._record.transact(partial(self.cycles.work, cycle))
        except NeedsIsolation:  # The next cycle does it again, and heeds what has come meanwhile, such as a drain.
            self._settlements, self._asks, self._must_isolate = cycle.settlements, cycle.asks, True
            self._stirred_trees |= trees
        except RecordError as error:
            self._recover(cycle, error)
        else:
            self.unwritten = None
            self._heed_new_limits(cycle)
            await self._take_endings()  # A request may have been lost during the commit.
            self._start_dispatch(cycle)
            await self._answer(cycle)

    def _closing_ceilings(self) -> Closings:
        """The ceilings that will close when the endings so far are booked.

        It never waits, so no loss can come between this look and the start of a request. Usage has to wait for its
        price, and is put back.
        """
        for request_id, ending in self._endings.take_all():
            if isinstance(ending, Metered):
                self._post_ending(request_id, ending)
            else:
                self._settle(Settlement(self._flights[request_id], ending))
        return Closings(self._settlements)

    def _withdraw_under_closing_ceilings(self) -> Closings:
        closing = self._closing_ceilings()
        if closing:
            for flight in self._unsent:
                if not flight.dispatch.sent and closing.shut_out(flight):
                    flight.dispatch.stop()
        return closing

    def _heed_new_limits(self, cycle: Cycle) -> None:
        # A ceiling that this cycle set is also over the requests in flight, and a loss among them must close it.
        for flight in self._flights.values() if cycle.ceilings_set else ():
            flight.ceilings += tuple(cycle.ceilings_set.intersection(flight.lineage).difference(flight.ceilings))
            flight.counting = tuple(set(flight.counting) - cycle.closing_on_loss)
        for flight in cycle.withdrawn:
            if not flight.dispatch.sent:
                flight.dispatch.stop()

    def _start_dispatch(self, cycle: Cycle) -> None:
        closing, post_ending = self._withdraw_under_closing_ceilings(), self._post_ending
        for flight in cycle.admitted:
            admit, fits = flight.admit, flight.fits
            if admit.answer.abandoned or (closing and closing.shut_out(flight)):
                self._settle(Settlement(flight, NeverSent(CANCELLED)))  # Its hold is durable, and must be released.
                continue
            flight.dispatch = Dispatch(
                admit.request_id, fits.max_output_tokens, fits.bound_microusd, fits.lowered_by, admit.answer
            )
            self._flights[admit.request_id] = flight
            self._unsent.append(flight)
            flight.dispatch.start(self._tasks, admit.send, post_ending)

    def _post_ending(self, request_id: str, ending: Ending) -> None:
        if self._endings.is_open:
            self._endings.post((request_id, ending))

    async def _answer(self, cycle: Cycle) -> None:
        for written in cycle.written:
            for watcher in self.watchers:
                with suppress(Exception):
                    watcher(written)
        for admit, must_wait in cycle.waiting:
            admit.answer.notify(must_wait)
        for loss in cycle.losses:
            with suppress(Exception):  # It may reach an application's log filters.
                self._on_loss(loss)
        for count, (answer, value) in enumerate(cycle.answers, 1):
            self._reply(answer, value)
            if count % BATCH == 0:
                await anyio.lowlevel.checkpoint()
                self._withdraw_under_closing_ceilings()  # That round of the loop may have brought a loss.

    def _reply(self, answer: Answer[Any], value: object) -> None:
        self._owed.discard(answer)
        if isinstance(value, Exception):
            answer.fail(value)
        else:
            answer.send(value)

    def _recover(self, cycle: Cycle, error: RecordError) -> None:
        """Recover from a failed commit: all who wait get the error. Endings and writes are kept, and are stored before
        anything else is admitted."""
        self.cycles.forget()
        for flight in self._unsent:
            if not flight.dispatch.sent:
                flight.dispatch.stop()
        self._settlements[:0] = cycle.settlements
        while self._backlog:
            self._take(self._backlog.popleft())
        self._asks = [ask for ask in (*cycle.asks, *self._asks) if not ask.answer]
        self._asks_due_at = anyio.current_time() + POLL_SECONDS if self._asks else math.inf
        # The commit may have happened though it was reported failed, so these holds may exist.
        for flight in cycle.admitted:
            self._settle(Settlement(flight, NeverSent(CANCELLED)))
        self.unwritten = error if self._settlements or self._asks else None
        self._queue.remove_all()
        self._queue.sharing_trees.clear()  # Their demands lapse, and a record that is down isn't polled for them.
        # Requests in flight go on. Their callers hear once the endings are booked, or that commit has failed too.
        spared = {flight.admit.answer for flight in self._flights.values()}
        for answer in self._owed - spared:
            self._reply(answer, RecordError(*error.args))

    def _seconds_until_due(self) -> float:
        if self.unwritten:
            return RETRY_COMMIT_SECONDS
        if self._settlements or self._queue.has_room_to_fill(_loop_ms()):
            return 0
        return POLL_SECONDS if self._queue or self._asks or self._silences.is_limited else math.inf

    def _close(self) -> None:
        """Answer all who still wait, even after a crash. Open holds become losses once this process's lock goes."""
        self._endings.close()
        self._draining = True
        while self._backlog:
            if isinstance(ask := self._backlog.popleft(), Drain):
                self._drains.append(ask.answer)
            elif isinstance(ask, Admit | Consult | Write) and ask.answer:
                self._owed.add(ask.answer)
        self._take_asks(self.mailbox.close())
        for drain in self._drains:
            drain.send(None)
        for answer in self._owed:
            answer.fail(shutting_down())


def _loop_ms() -> int:
    """The event loop's time in ms. A route's pause uses it, so that it ends even if the date is set back or stops."""
    return int(anyio.current_time() * 1000)
