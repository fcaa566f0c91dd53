"""One cycle's decisions, made inside one transaction: book the endings, make the changes, then admit.

This runs in the record's thread while the supervisor waits for it, so the two never touch their state at once.
Nothing here answers anyone: answers are collected in the `Cycle`, and go out once it is durable.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from actors.budget.admission import Fits, MustWait, Refused, refusal
from actors.budget.changes import entry_for
from actors.budget.entries import CeilingSet, Held, Opened, WentMissing
from actors.budget.messages import AccountReport, Admit, Consult, Ended, Open, Write
from actors.budget.queue import RequestQueue
from actors.budget.settlement import Settlement
from actors.budget.stored_ledger import StoredLedger
from actors.dispatch.actor import Flight
from actors.errors import OrchestratorError, RecordError, UnverifiedRecord
from actors.ports import Transaction, Trust
from actors.runtime import Answer

IDLE_TREES_IN_MEMORY = 256


@dataclass(slots=True)
class Cycle:
    trees: set[str]
    settlements: list[Settlement]
    asks: list[Consult | Write]
    unsent: list[Flight]
    flights: Collection[Flight]

    answers: list[tuple[Answer[Any], object]] = field(default_factory=list)
    admitted: list[tuple[Admit, Fits, tuple[str, ...], tuple[str, ...]]] = field(default_factory=list)
    waiting: list[tuple[Admit, str]] = field(default_factory=list)
    withdrawn: list[Flight] = field(default_factory=list)
    ceilings_set: set[str] = field(default_factory=set)


class CycleRunner:
    def __init__(self, queue: RequestQueue, trust: Trust, now_ms: Callable[[], int]) -> None:
        self._queue = queue
        self._trust = trust
        self._now_ms = now_ms
        self._owner = ""
        self._books: dict[str, StoredLedger] = {}
        self._running: dict[str, set[str]] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()

    def run_started(self, tree: str, account: str) -> None:
        self._running.setdefault(tree, set()).add(account)
        self._idle.pop(tree, None)

    def run_ended(self, tree: str, account: str) -> None:
        accounts = self._running.get(tree, set())
        accounts.discard(account)
        if not accounts:
            self._running.pop(tree, None)
            self._set_idle(tree)

    def forget(self) -> None:
        """After a failed commit, memory may be ahead of the record."""
        self._books.clear()

    def work(self, cycle: Cycle, tx: Transaction) -> None:
        if tx.owner != self._owner:  # After a lost lock, the record may be another server's copy.
            self._owner = tx.owner
            self.forget()
        last_seqs = tx.lock_trees(sorted(cycle.trees | {ask.tree for ask in cycle.asks}))
        desk = _CycleWork(cycle, tx, self._queue, self._trust, self._now_ms())
        for tree in sorted(cycle.trees):
            book = self._books.pop(tree) if tree in self._books else StoredLedger(tree, self._trust)
            desk.open_book(book, last_seqs[tree])
        desk.work()
        for tree, book in desk.books.items():
            book.end(self._running.get(tree, ()))
            self._books[tree] = book
            if tree not in self._running:
                self._set_idle(tree)

    def _set_idle(self, tree: str) -> None:
        self._idle[tree] = None
        self._idle.move_to_end(tree)
        if len(self._idle) > IDLE_TREES_IN_MEMORY:
            self._books.pop(self._idle.popitem(last=False)[0], None)


class _CycleWork:
    """The books of one transaction. A damaged tree is set aside, and the others go on."""

    def __init__(self, cycle: Cycle, tx: Transaction, queue: RequestQueue, trust: Trust, at_ms: int) -> None:
        self.books: dict[str, StoredLedger] = {}
        self._damaged: dict[str, str] = {}
        self._cycle = cycle
        self._tx = tx
        self._queue = queue
        self._trust = trust
        self._at_ms = at_ms

    def open_book(self, book: StoredLedger, last_seq: int) -> None:
        try:
            book.begin(self._tx, last_seq)
            self.books[book.tree] = book
        except UnverifiedRecord as error:
            self._damaged[book.tree] = str(error)

    def work(self) -> None:
        cycle = self._cycle
        cycle.answers.extend((each.flight.admit.answer, self._settle(each)) for each in cycle.settlements)
        for book in self.books.values():
            self._lose_dead_holds(book)
        for ask in cycle.asks:
            if isinstance(ask, Write):
                ask.work(self._tx)
            else:
                cycle.answers.append((ask.answer, self._consult(ask)))
        cycle.withdrawn = [each for each in cycle.unsent if self._is_shut_out(each)]
        for tree, damage in self._damaged.items():
            refused = Refused("unverified_record", tree, damage)
            cycle.answers.extend((ask.answer, refused) for ask in self._queue.remove_all(tree))
        for admit, verdict in self._queue.decide({tree: book.ledger for tree, book in self.books.items()}, self._at_ms):
            match verdict:
                case Fits():
                    self._hold(admit, verdict)
                case MustWait():
                    cycle.waiting.append((admit, verdict.ceiling))
                case _:
                    cycle.answers.append((admit.answer, verdict))

    def _book(self, tree: str) -> StoredLedger:
        if tree in self._damaged:
            raise UnverifiedRecord(self._damaged[tree])
        return self.books[tree]

    def _settle(self, settlement: Settlement) -> Ended | Refused:
        flight, admit = settlement.flight, settlement.flight.admit
        try:
            book = self._book(admit.tree)
            ceilings = book.ledger.ceilings(admit.account)
            if entry := settlement.entry(book.ledger, self._at_ms):
                book.write(entry)
        except UnverifiedRecord as error:
            return Refused("unverified_record", admit.tree, str(error))
        if reply := settlement.whole_reply:
            admit.keep(self._tx, reply)
        if settlement.keeps_reserve and flight.ceilings and (bound := flight.fits.bound_microusd):
            self._queue.reserves.keep(admit.tree, admit.account, flight.ceilings, bound, self._at_ms)
        closed = refusal(ceilings, self._at_ms) if settlement.may_close else None
        if closed:
            closed = Refused(closed.reason, closed.stopped_by, settlement.why_closed)
        return Ended(settlement.ending, flight.fits.lowered_by, closed, settlement.microusd)

    def _lose_dead_holds(self, book: StoredLedger) -> None:
        dead = {owner for owner in book.ledger.owners if owner != self._tx.owner and not self._tx.is_alive(owner)}
        for hold in [hold for hold in book.ledger.holds.values() if hold.owner in dead] if dead else ():
            with suppress(UnverifiedRecord):  # The hold then stands, and its account says that it is damaged.
                book.write(WentMissing(self._at_ms, hold.request, "process_died"))

    def _is_shut_out(self, flight: Flight) -> bool:
        if flight.admit.owner != self._tx.owner:
            return True
        if flight.admit.tree not in self._cycle.trees:
            return False
        try:
            ledger = self._book(flight.admit.tree).ledger
            hold = ledger.holds.get(flight.admit.request_id)
            return not hold or any(each.under_ceiling(hold.at_ms).closed for each in ledger.ceilings(hold.account))
        except UnverifiedRecord:
            return True

    def _consult(self, ask: Consult) -> AccountReport | Exception:
        try:
            book = self._book(ask.tree)
            entry = ask.change and entry_for(ask.change, ask.account, book.ledger, self._trust, self._at_ms)
            created = isinstance(entry, Opened)
            if not created:
                book.ledger.path(ask.account)
            worked = ask.work(self._tx) if ask.work and (created or not isinstance(ask.change, Open)) else None
            if entry:
                book.write(entry)
            if isinstance(entry, CeilingSet):
                self._cycle.ceilings_set.add(entry.account)
            lineage = tuple(account.id for account in book.ledger.path(ask.account))
            in_flight = ask.asks_in_flight and ask.account in self._accounts_in_flight
            return AccountReport(book.ledger.statement(ask.account, self._at_ms), lineage, created, worked, in_flight)
        except RecordError:
            raise
        except OrchestratorError as error:
            return error

    @cached_property
    def _accounts_in_flight(self) -> set[str]:
        """Our own flights count even without a hold: after a lost lock they are booked as lost, and may still land."""
        held = {hold.account for book in self.books.values() for hold in book.ledger.holds.values()}
        return held | {flight.admit.account for flight in self._cycle.flights}

    def _hold(self, admit: Admit, fits: Fits) -> None:
        if admit.owner != self._tx.owner:
            self._queue.throttles.of(admit.provider.route).give_back()
            lost_lock = RecordError("This process lost its lock on the record during the run. Run the session again.")
            self._cycle.answers.append((admit.answer, lost_lock))
            return
        book, terms = self.books[admit.tree], admit.terms
        path = book.ledger.path(admit.account)
        ceilings = tuple(each.id for each in path if each.max_microusd is not None)
        self._cycle.admitted.append((admit, fits, tuple(each.id for each in path), ceilings))
        if (later_microusd := (admit.expects_microusd or 0) - (fits.bound_microusd or 0)) > 0:
            self._queue.reserves.later_requests.make(admit.account, ceilings, later_microusd)
        book.write(
            Held(
                self._at_ms,
                admit.request_id,
                admit.account,
                admit.owner,
                admit.provider.route.name,
                terms.card_digest if terms else None,
                fits.bound_microusd,
                bool(terms and terms.write_off_lost),
            )
        )
