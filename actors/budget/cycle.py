"""One cycle's decisions, made inside one transaction: book the endings, do the callers' work, then admit.

This runs in the record's thread while the supervisor waits for it, so the two never touch their state at once.
Nothing here answers anyone: answers are collected in the `Cycle`, and go out once it is durable.

Callers' writes share the transaction, and one of them may be at fault. A savepoint for each would slow every commit, so
a cycle is first tried with none. If a write raises, the transaction is rolled back before anything is admitted, and the
supervisor's next cycle has `isolates` set. Then each write has a savepoint, and fails only its own caller.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from actors.budget.accounts import Loss
from actors.budget.admission import Fits, LockLost, MustWait, Refused, refusal
from actors.budget.changes import entry_for
from actors.budget.demands import Demands
from actors.budget.entries import CeilingSet, Entry, Held, Opened, WentMissing
from actors.budget.lines import TreeView
from actors.budget.messages import AccountReport, Admit, Consult, Ended, Open, TopUp, Work, Write
from actors.budget.policy import rest_microusd
from actors.budget.queue import RequestQueue
from actors.budget.reserves import RunId
from actors.budget.settlement import Flight, Settlement
from actors.budget.stored_ledger import StoredLedger
from actors.budget.watching import Written, write_watched
from actors.errors import CallerFault, OrchestratorError, RecordError, UnverifiedRecord
from actors.ports import Transaction, Trust
from actors.runtime import Answer

IDLE_TREES_IN_MEMORY = 256


class NeedsIsolation(Exception):
    """The signal that rolls a cycle back, because some caller's write was at fault."""


@dataclass(slots=True)
class Cycle:
    """One transaction's inputs and, from `answers` on, its results.

    `trees` are those whose ledgers it opens. `unsent` are the flights with no byte out yet, and `withdrawn` those of
    them that must now not leave. `ceilings_set` and `closing_on_loss` name the accounts whose limits it changed, since
    the flights under them were admitted with the old ones in mind.
    """

    trees: set[str]
    settlements: list[Settlement]
    asks: list[Consult | Write]
    unsent: list[Flight]
    flights: Collection[Flight]
    loop_ms: int
    isolates: bool = False
    is_watched: bool = False

    answers: list[tuple[Answer[Any], object]] = field(default_factory=list)
    admitted: list[Flight] = field(default_factory=list)
    waiting: list[tuple[Admit, MustWait]] = field(default_factory=list)
    withdrawn: list[Flight] = field(default_factory=list)
    ceilings_set: set[str] = field(default_factory=set)
    closing_on_loss: set[str] = field(default_factory=set)
    losses: list[Loss] = field(default_factory=list)
    written: list[Written] = field(default_factory=list)


class CycleRunner:
    """The runner of cycles. Between them it keeps the ledgers in memory, and the runs whose writes have failed."""

    def __init__(self, queue: RequestQueue, trust: Trust, now_ms: Callable[[], int]) -> None:
        self.ledgers: dict[str, StoredLedger] = {}
        self._queue = queue
        self._trust = trust
        self._now_ms = now_ms
        self._demands = Demands()
        self._process = ""
        self._running: dict[str, dict[str, None]] = {}  # Dicts, not sets: the GC skips a dict of strings.
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._faults: WeakKeyDictionary[RunId, str] = WeakKeyDictionary()

    def run_started(self, run: RunId) -> None:
        self._running.setdefault(run.tree, {})[run.account] = None
        self._idle.pop(run.tree, None)

    def run_ended(self, run: RunId) -> None:
        accounts = self._running.get(run.tree, {})
        accounts.pop(run.account, None)
        if not accounts:
            self._running.pop(run.tree, None)
            self._set_idle(run.tree)

    def forget(self) -> None:
        """Drop the ledgers in memory, which may be ahead of the record after a failed commit."""
        self.ledgers.clear()

    def work(self, cycle: Cycle, tx: Transaction) -> None:
        if tx.process != self._process:  # After a lost lock, the record may be another server's copy.
            self._process = tx.process
            self.forget()
            for flight in cycle.flights:  # Their runs will send nothing more, so nobody need leave them room.
                self._queue.reserves.give_up(flight.admit.run)
        written = [ask.trees for ask in cycle.asks if isinstance(ask, Write)]
        work = _CycleWork(cycle, tx, self._queue, self._demands, self._trust, self._faults)
        last_seqs = tx.lock_trees(sorted(cycle.trees.union(*written)), work.write_first)
        taken = [self._take_ledger(tree) for tree in sorted(cycle.trees)]
        if behind := [each for each in taken if each.chain.seq < last_seqs[each.tree]]:
            tx.read_ahead({each.tree: range(each.chain.seq + 1, last_seqs[each.tree] + 1) for each in behind})
        for stored in taken:
            work.open_ledger(stored, last_seqs[stored.tree])
        work.run(self._now_ms())
        for tree, stored in work.ledgers.items():
            stored.end(self._running.get(tree, ()))
        work.finish()
        for tree, stored in work.ledgers.items():
            self.ledgers[tree] = stored
            if tree not in self._running:
                self._set_idle(tree)

    def _take_ledger(self, tree: str) -> StoredLedger:
        """Take a ledger out of the cache, so that it is read from the record again if its transaction rolls back."""
        return self.ledgers.pop(tree) if tree in self.ledgers else StoredLedger(tree, self._trust)

    def _set_idle(self, tree: str) -> None:
        self._idle[tree] = None
        self._idle.move_to_end(tree)
        if len(self._idle) > IDLE_TREES_IN_MEMORY:
            self.ledgers.pop(self._idle.popitem(last=False)[0], None)


class _CycleWork:
    """The steps of one transaction. A damaged tree is set aside, and the others go on."""

    _at_ms: int

    def __init__(
        self,
        cycle: Cycle,
        tx: Transaction,
        queue: RequestQueue,
        demands: Demands,
        trust: Trust,
        faults: WeakKeyDictionary[RunId, str],
    ) -> None:
        self.ledgers: dict[str, StoredLedger] = {}
        self._damaged: dict[str, str] = {}
        self._cycle = cycle
        self._tx = tx
        self._demands = demands
        self._queue = queue
        self._trust = trust
        self._faults = faults
        self._asks_done = 0
        # A verdict takes its request out of the queue, so a cycle can be tried again only until its first one.
        self._checks_writes_early = cycle.isolates or any(tree in queue for tree in cycle.trees)

    def write_first(self) -> None:
        """Do the writes that depend on nothing earlier, so that a remote record can send them with the locks."""
        for ask in () if self._cycle.settlements else self._cycle.asks:
            if isinstance(ask, Consult) or ask.answer:
                break
            self._write(ask)
            self._asks_done += 1
        if self._asks_done:
            self._perform(lambda tx: tx.flush())

    def open_ledger(self, stored: StoredLedger, last_seq: int) -> None:
        try:
            stored.begin(self._tx, last_seq)
            self.ledgers[stored.tree] = stored
        except UnverifiedRecord as error:
            self._damaged[stored.tree] = str(error)

    def run(self, at_ms: int) -> None:
        cycle, self._at_ms = self._cycle, at_ms
        if len(cycle.asks) > 1:
            self._read_accounts_ahead()
        for settlement in cycle.settlements:
            cycle.answers.append((settlement.flight.admit.answer, self._settle(settlement)))
        for stored in self.ledgers.values():
            if stored.ledger.is_held_by_others(self._tx.process):
                self._lose_dead_holds(stored)
        for ask in cycle.asks[self._asks_done :]:
            if isinstance(ask, Consult):
                cycle.answers.append((ask.answer, self._consult(ask)))
            elif ask.answer:
                cycle.answers.append((ask.answer, self._write(ask)))
            else:
                self._write(ask)
        if self._checks_writes_early:  # A write that the record put off must not fail after an admission.
            self._perform(lambda tx: tx.flush())
        cycle.withdrawn = [each for each in cycle.unsent if self._is_shut_out(each)]
        self._admit()

    def _read_accounts_ahead(self) -> None:
        """Fetch the consulted accounts in one query per tree. A session list or a fan-out would need one each."""
        accounts: dict[str, list[str]] = {}
        for ask in self._cycle.asks:
            if isinstance(ask, Consult) and ask.tree in self.ledgers:
                accounts.setdefault(ask.tree, []).append(ask.account)
        for tree, named in accounts.items():
            self.ledgers[tree].read_ahead(named)

    def finish(self) -> None:
        """Send the remaining writes with the commit if no request was judged, as the cycle can then be retried."""
        if not self._checks_writes_early:
            self._perform(lambda tx: tx.finish())

    def _admit(self) -> None:
        cycle, tx = self._cycle, self._tx
        for tree, damage in self._damaged.items():
            refused = Refused("unverified_record", tree, damage)
            cycle.answers.extend((ask.answer, refused) for ask in self._queue.remove_all(tree))
            self._queue.sharing_trees.discard(tree)
        trees: dict[str, TreeView] = {}
        for tree, stored in self.ledgers.items():
            # In any other tree, there is nothing to judge and nobody to tell.
            if tree in self._queue or stored.chain.demands or stored.ledger.is_held_by_others(tx.process):
                others = self._demands.of_others(stored, tx, self._at_ms, cycle.loop_ms)
                trees[tree] = TreeView(stored.ledger, tx.process, others, stored.chain.seq)
        if not trees:
            return
        for admit, verdict in self._queue.decide(trees, self._at_ms, cycle.loop_ms):
            match verdict:
                case Fits():
                    self._hold(admit, verdict)
                case MustWait():
                    cycle.waiting.append((admit, verdict))
                case LockLost():
                    message = "This process lost its lock on the record during the run. Run the session again."
                    cycle.answers.append((admit.answer, RecordError(message)))
                case _:
                    cycle.answers.append((admit.answer, verdict))
        self._publish_demands(trees)

    def _publish_demands(self, trees: dict[str, TreeView]) -> None:
        cycle, tx = self._cycle, self._tx
        for flight in cycle.admitted:  # A run's own ceiling is seldom shared, and there may be thousands.
            run = flight.admit.run
            if (view := trees[run.tree]).is_shared:
                view.ceilings_in_use += [each for each in flight.ceilings if each != run.account]
        for tree, view in trees.items():
            stored = self.ledgers[tree]
            if last := stored.chain.demands.get(tx.process):
                view.ceilings_in_use += [each.ceiling for each in last.demands]
            with suppress(UnverifiedRecord):  # Its requests are refused as they are judged.
                own = self._queue.demands(tree, view, self._at_ms)
                self._demands.publish(stored, tx.process, own, self._at_ms, cycle.loop_ms)

    def _stored(self, tree: str) -> StoredLedger:
        if tree in self._damaged:
            raise UnverifiedRecord(self._damaged[tree])
        return self.ledgers[tree]

    def _append(self, stored: StoredLedger, entry: Entry) -> None:
        if self._cycle.is_watched:
            self._cycle.written.append(write_watched(stored, entry))
        else:
            stored.write(entry)

    def _perform(self, work: Work, run: RunId | None = None, *, may_refuse: bool = False) -> Any:
        """Do one caller's work. Raises `CallerFault`, or if the work `may_refuse`, its own `OrchestratorError`."""
        try:
            if not self._cycle.isolates:
                return work(self._tx)
            with self._tx.savepoint():
                return work(self._tx)
        except BaseException as error:
            is_refusal = may_refuse and isinstance(error, OrchestratorError) and not isinstance(error, RecordError)
            if is_refusal or isinstance(error, KeyboardInterrupt) or self._tx.is_own_failure(error):
                raise
            if not self._cycle.isolates:
                raise NeedsIsolation from None
            fault = CallerFault.of("Writing to the record", error)
            if run:
                self._faults[run] = str(fault)  # The error itself would keep the run alive, through its frames.
            raise fault from error

    def _fault_of(self, run: RunId | None) -> CallerFault | None:
        """The fault from the run's failed write, if any. It blocks later writes and requests, which would follow a gap
        in the record."""
        return CallerFault(self._faults[run]) if run and self._faults and run in self._faults else None

    def _settle(self, settlement: Settlement) -> Ended | Refused | CallerFault:
        flight, admit = settlement.flight, settlement.flight.admit
        self._queue.reserves.end_first(admit.run)
        try:
            stored = self._stored(admit.run.tree)
            ceilings = stored.ledger.ceilings(admit.run.account)
            if entry := settlement.entry(stored.ledger, self._at_ms):
                self._append(stored, entry)
            loss = self._note_loss(stored, admit.request_id) if entry and settlement.microusd is None else None
            closed = refusal(ceilings, self._at_ms) if settlement.may_close else None
        except UnverifiedRecord as error:
            return Refused("unverified_record", admit.run.tree, str(error))
        # After the entry, so that the cost is booked even if the reply can't be stored.
        if not settlement.is_late and (keep := admit.keep):
            try:
                self._perform(lambda tx: keep(tx, settlement.ending), admit.run)
            except CallerFault as fault:
                return fault
        if settlement.keeps_reserve and flight.ceilings and (bound := flight.fits.bound_microusd):
            self._keep_reserves(flight, bound, settlement.microusd or 0)
        if closed:
            closed = Refused(closed.reason, closed.stopped_by, settlement.why_closed)
        return Ended(settlement.ending, flight.fits.shortfall, closed, settlement.microusd, loss)

    def _keep_reserves(self, flight: Flight, bound_microusd: int, cost_microusd: int) -> None:
        reserves, run, priority = self._queue.reserves, flight.admit.run, flight.admit.priority
        reserves.keep(run, flight.ceilings, priority.lane, bound_microusd, self._at_ms)
        if priority.starts_run and flight.admit.quote.may_go_on:  # Or new runs take the money before it asks again.
            self._reserve_later(flight, rest_microusd(cost_microusd, cost_microusd, 1, priority.dearest_microusd))

    def _reserve_later(self, flight: Flight, expects_microusd: int) -> None:
        """Reserve the part of a run's forecast that its hold, or a reserve of that size, doesn't cover."""
        admit, later = flight.admit, expects_microusd - (flight.fits.bound_microusd or 0)
        if flight.ceilings and later > 0:
            self._queue.reserves.later_requests.set(admit.run, flight.ceilings, admit.priority.lane, later)

    def _note_loss(self, stored: StoredLedger, request: str) -> Loss | None:
        loss = stored.ledger.loss(request)
        if loss and stored.ledger.ceilings(loss.hold.account):
            self._cycle.losses.append(loss)
        return loss

    def _lose_dead_holds(self, stored: StoredLedger) -> None:
        """Turn dead processes' holds into losses. They are never released, as their requests may have been sent."""
        tx, ledger = self._tx, stored.ledger
        dead = {process for process in ledger.processes if process != tx.process and not tx.is_alive(process)}
        for hold in [hold for hold in ledger.holds.values() if hold.owner in dead] if dead else ():
            with suppress(UnverifiedRecord):  # The hold then stands, and its account says that it is damaged.
                self._append(stored, WentMissing(self._at_ms, hold.request, "process_died"))
                self._note_loss(stored, hold.request)

    def _is_shut_out(self, flight: Flight) -> bool:
        """Whether an admitted request must not leave after all: its lock or its hold is gone, or a ceiling closed."""
        admit = flight.admit
        if admit.process != self._tx.process:
            return True
        if admit.run.tree not in self._cycle.trees:
            return False
        try:
            ledger = self._stored(admit.run.tree).ledger
            hold = ledger.holds.get(admit.request_id)
            return not hold or any(each.closed(hold.at_ms) for each in ledger.ceilings(hold.account))
        except UnverifiedRecord:
            return True

    def _write(self, ask: Write) -> object:
        try:
            return self._fault_of(ask.run) or self._perform(ask.work, ask.run, may_refuse=ask.answer is not None)
        except RecordError:
            raise
        except OrchestratorError as error:
            return error

    def _consult(self, ask: Consult) -> AccountReport | Exception:
        if fault := self._fault_of(ask.run):
            return fault
        try:
            stored = self._stored(ask.tree)
            entry = ask.change and entry_for(ask.change, ask.account, stored.ledger, self._trust, self._at_ms)
            created, worked = isinstance(entry, Opened), None
            if not created:  # A damaged or missing account must be found before the work has written anything.
                stored.ledger.path(ask.account)
            if ask.work and (created or not isinstance(ask.change, Open | TopUp)):
                worked = self._perform(ask.work, may_refuse=True)
            if entry:
                self._append(stored, entry)
            if isinstance(entry, CeilingSet):
                self._cycle.ceilings_set.add(entry.account)
                if entry.on_loss == "close":
                    self._cycle.closing_on_loss.add(entry.account)
            path = stored.ledger.path(ask.account)
            lineage, tags = tuple(each.id for each in path), dict(tag for each in reversed(path) for tag in each.tags)
            in_flight = ask.asks_in_flight and ask.account in self._accounts_in_flight
            statement = stored.ledger.statement(ask.account, self._at_ms)
            return AccountReport(
                statement, lineage, created, worked, self._tx.process, in_flight, tuple(sorted(tags.items()))
            )
        except RecordError:
            raise
        except OrchestratorError as error:
            return error

    @cached_property
    def _accounts_in_flight(self) -> set[str]:
        """The accounts with a request in flight. Ours count even without a hold: after a lost lock they are booked as
        lost, but may still finish."""
        held = {hold.account for stored in self.ledgers.values() for hold in stored.ledger.holds.values()}
        return held | {flight.admit.run.account for flight in self._cycle.flights}

    def _hold(self, admit: Admit, fits: Fits) -> None:
        if error := self._fault_of(admit.run):
            self._queue.throttles.of(admit.quote.route, admit.quote.quota).give_back()
            self._cycle.answers.append((admit.answer, error))
            return
        stored, terms = self.ledgers[admit.run.tree], admit.quote.terms
        self._cycle.admitted.append(flight := Flight(admit, fits, stored.ledger.path(admit.run.account)))
        priority = admit.priority
        self._reserve_later(flight, priority.expects_microusd)
        if flight.ceilings and priority.starts_run and admit.quote.may_go_on:
            rest = priority.rest_after_first(fits.bound_microusd or 0)
            self._queue.reserves.begin_first(admit.run, flight.ceilings, priority.lane, rest, self._cycle.loop_ms)
        self._append(
            stored,
            Held(
                self._at_ms,
                admit.request_id,
                admit.run.account,
                admit.process,
                admit.quote.route.name,
                terms.card_digest if terms else None,
                fits.bound_microusd,
                bool(terms and terms.write_off_lost),
                admit.quote.tags,
            ),
        )
