"""The ledger and admission against an independent model, one transaction at a time and with no event loop."""

import os
from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from actors.budget import stored_ledger
from actors.budget.admission import NotAdmitted, Quote
from actors.budget.cycle import Cycle, CycleRunner
from actors.budget.entries import Booked, Demanded, Held, Opened, Released, decode_entry
from actors.budget.ledger import Ledger
from actors.budget.messages import Admit, Consult, Open, Reconcile, SetAllowance, Tighten
from actors.budget.policy import Priority
from actors.budget.queue import RequestQueue
from actors.budget.reserves import RunId
from actors.budget.settlement import Settlement
from actors.dispatch.endings import Failure, Lost, Metered, NeverSent, Rejected
from actors.errors import UnverifiedRecord, UsageError
from actors.messages import Reply
from actors.metering.actor import NoPrice
from actors.metering.projection import DearestRates, Projection, Terms
from actors.metering.reconciliation import Reconciliation
from actors.money import to_usd
from actors.ports import Route
from actors.usage import Usage
from simulation.cards import Keys
from simulation.record import Change, Disk
from tests.actors.model import Line, Model, Request

EXAMPLES = int(os.environ.get("LEDGER_EXAMPLES", "100"))
KEYS = Keys()
RATES = (DearestRates(0, 1_000_000, 1_500_000), DearestRates(100, 2_000_000, 3_000_000))
TERMS = Terms("card", 2**60, 200_000, 8_192, None, RATES, True, frozenset({429}), write_off_lost=False)
CARDS = {"ordinary": TERMS, "write_off": replace(TERMS, write_off_lost=True), "unbounded": TERMS, "none": None}
ROUTE = Route("test", "test", "test", "test")
USAGE = Usage(input_tokens=1, output_tokens=1)
FAILURE = Failure("stream_cut", "Cut.")
JANUARY_30_MS = 1_801_267_200_000

# A request of 100 input tokens and a cap of 600 holds 1,000; one with a cap of 256 holds 484.
limits = st.sampled_from([2_000, 3_000, 1_000, 5_000, 1_484, 999, 484, 483, 10_000, 0])
on_losses = st.sampled_from([None, "count", "close"])
picks = st.integers(0, 11)
# Most steps are committed at once; the rest share a transaction with the steps after them.
commits = st.sampled_from([True, True, False])


def priced(microusd):
    return Projection("card", 0, USAGE, microusd, microusd, "", "")


class Process:
    def __init__(self, owner, model, now_ms):
        self.line = Line(model, owner)
        self.queue = RequestQueue(1_000)
        self.cycles = CycleRunner(self.queue, KEYS, now_ms)
        self.flights, self.cut, self.endings, self.changes = [], [], [], []

    @property
    def owner(self):
        return self.line.owner

    @property
    def waiters(self):
        return self.line.waiters


class Books(RuleBasedStateMachine):
    """Two processes share one tree. `self.process` is the one whose turn it is."""

    @initialize(
        limit=limits | st.none(),
        period=st.sampled_from([None, "day", "month"]),
        children=st.lists(limits, max_size=2),
        on_loss=on_losses,
    )
    def begin(self, limit, period, children, on_loss):
        self.now_ms = JANUARY_30_MS
        self.disk = Disk()
        self.disk.processes |= {"a", "b"}
        self.model = Model(None if limit is None else period)
        self.process, self.other = (Process(owner, self.model, lambda: self.now_ms) for owner in "ab")
        self.change("root", Open(None, None) if limit is None else SetAllowance(limit, period, on_loss), True)
        for child in children:
            self.fork(0, child, True)

    def account(self, pick):
        return list(self.model.parents)[-1 - pick % len(self.model.parents)]

    def change(self, account, change, commit):
        self.process.changes.append((account, change))
        if commit:
            self.commit()

    @rule(pick=picks, limit=st.none() | limits, commit=commits)
    def fork(self, pick, limit, commit):
        self.change(f"account{len(self.model.parents)}", Open(self.account(pick), limit), commit)

    @rule(pick=picks, limit=limits, commit=commits)
    def tighten(self, pick, limit, commit):
        self.change(self.account(pick), Tighten(limit), commit)

    @rule(limit=st.none() | limits, on_loss=on_losses, commit=commits)
    def set_allowance(self, limit, on_loss, commit):
        limit = (self.model.limits["root"] or 5_000) if limit is None else limit
        self.change("root", SetAllowance(limit, self.model.period, on_loss), commit)

    @rule(
        asks=st.lists(
            st.tuples(
                picks,
                st.booleans(),
                st.integers(0, 3),
                st.sampled_from(["ordinary"] * 4 + ["write_off"] * 4 + ["unbounded", "none"]),
                st.sampled_from([100, 100, 101]),
                st.sampled_from([600, 256, 100, 1_201]),
            ),
            min_size=1,
            max_size=4,
        ),
        commit=commits,
    )
    def ask(self, asks, commit):
        for pick, starts_run, rank, card, input_tokens, cap in asks:
            request_id, account = f"r{len(self.model.requests)}", self.account(pick)
            request = Request(request_id, account, self.process.owner, starts_run, rank, card, input_tokens, cap)
            self.model.requests[request.id] = request
            self.process.waiters.append(request)
            bound = None if card in ("none", "unbounded") else input_tokens
            answer = SimpleNamespace(request=request.id, abandoned=True)
            quote, priority = Quote(ROUTE, CARDS[card], bound, cap), Priority(starts_run, rank)
            run = RunId("root", request.account)
            self.process.queue.add(Admit(request.id, run, request.owner, priority, quote, None, None, answer))
        if commit:
            self.commit()

    @precondition(lambda self: self.process.waiters)
    @rule(pick=picks)
    def abandon(self, pick):
        self.process.line.leave(request := self.process.waiters[pick % len(self.process.waiters)])
        self.process.queue.remove("root", request.id)

    @precondition(lambda self: self.process.flights)
    @rule(pick=picks, share=st.sampled_from([100, 100, 50, 1, 101]), commit=commits)
    def meter(self, pick, share, commit):
        flight = self.process.flights.pop(pick % len(self.process.flights))
        amount = (flight.fits.bound_microusd or 700) * share // 100
        price = priced(amount) if flight.admit.quote.terms else NoPrice("")
        self.end(Settlement(flight, Metered(USAGE, Reply("")), price), ("booked", amount), commit)

    @precondition(lambda self: self.process.flights)
    @rule(pick=picks, how=st.sampled_from(["cut", "never sent", 429, 500, "unpriced"]), commit=commits)
    def fail(self, pick, how, commit):
        flight = self.process.flights.pop(pick % len(self.process.flights))
        ending, effect = {
            "cut": (Lost(FAILURE), "lost"),
            "never sent": (NeverSent(FAILURE), "free"),
            429: (Rejected(429, FAILURE), "free" if flight.admit.quote.terms else "lost"),
            500: (Rejected(500, FAILURE), "lost"),
            "unpriced": (Metered(USAGE, Reply("")), "unpriced"),
        }[how]
        if how == "cut" and flight.admit.quote.terms:
            self.process.cut.append(flight)
        self.end(Settlement(flight, ending), (effect,), commit)

    @precondition(lambda self: self.process.cut)
    @rule(pick=picks, amount=st.sampled_from([5, 5_000, None]), commit=commits)
    def find_usage(self, pick, amount, commit):
        """Usage with no price leaves the loss as it is."""
        flight = self.process.cut.pop(pick % len(self.process.cut))
        settlement = Settlement(flight, Metered(USAGE), priced(amount) if amount else NoPrice(""), is_late=True)
        self.end(settlement, ("booked", amount) if amount else ("lost",), commit)

    def end(self, settlement, effect, commit):
        self.process.endings.append((settlement, effect))
        if commit:
            self.commit()

    def losses(self):
        return [each for each in self.model.requests.values() if each.state in ("lost", "written_off")]

    @precondition(lambda self: self.losses())
    @rule(pick=picks, amount=st.sampled_from([None, 5, None, 5_000]), forged=st.sampled_from([False] * 4 + [True]))
    def reconcile(self, pick, amount, forged):
        request = self.losses()[pick % len(self.losses())]
        word = Reconciliation("root", request.id, amount and USAGE)
        word = replace(word, signature="forged" if forged else KEYS.sign_as_operator(word.statement()))
        self.change(request.account, Reconcile(word, amount and priced(amount)), True)

    @rule(event=st.sampled_from(["other process", "other process", "reopen", "next day"]))
    def meanwhile(self, event):
        if event == "other process":
            self.process, self.other = self.other, self.process
        elif event == "reopen":
            self.process.cycles.forget()
            self.process.line.first_seen.clear()
        else:
            self.now_ms += 86_400_000
        self.commit()

    @precondition(lambda self: self.process.flights)
    @rule()
    def lose_lock(self):
        """Its requests are taken for lost, and their endings come late."""
        self.disk.processes.remove(self.process.owner)
        self.model.demands.pop(self.process.owner, None)
        self.process.line = Line(self.model, self.process.owner + "+")
        self.disk.processes.add(self.process.owner)
        self.process.queue.remove_all()
        self.process, self.other = self.other, self.process
        self.commit()

    def commit(self):
        process, model = self.process, self.model
        changes = [
            Consult("root", account, ("change", index), change)
            for index, (account, change) in enumerate(process.changes)
        ]
        looks = [Consult("root", account, ("look", account)) for account in model.parents]
        # Each ending is given twice, as after a commit that landed and was reported failed.
        cycle = Cycle(
            {"root"}, [settlement for settlement, _ in process.endings] * 2, changes + looks, [], [], self.now_ms
        )
        process.queue.due_trees(self.now_ms, polling=True)
        transaction = Change(self.disk, process.owner)
        process.cycles.work(cycle, transaction)
        transaction.land()
        answers = {getattr(answer, "request", answer): value for answer, value in cycle.answers}

        for settlement, effect in process.endings:
            model.end(model.requests[settlement.flight.admit.request_id], *effect)
        for request in model.requests.values():
            if request.state == "held" and request.owner not in self.disk.processes:
                model.end(request, "lost")
        for ask in changes:
            assert self.follow(ask.account, ask.change) != isinstance(answers[ask.answer], UsageError)
        process.endings, process.changes = [], []
        for ask in looks:
            self.check(ask.account, answers[ask.answer].statement)
        written = [decode_entry(each.body) for each in transaction.appended.get("root", ())]
        entries = len(self.disk.ledgers["root"]) - sum(isinstance(each, Held | Demanded) for each in written)
        self.check_admission(cycle, answers, entries)

        reopened = stored_ledger.StoredLedger("root", KEYS)
        reopened.begin(Change(self.disk, ""), len(self.disk.ledgers["root"]))
        for account in model.parents:
            self.check(account, reopened.ledger.statement(account, self.now_ms))
        assert {
            owner: {each.ceiling: (each.turn, each.wanted_microusd, each.starts_run) for each in entry.demands}
            for owner, entry in reopened.chain.demands.items()
            if owner in self.disk.processes
        } == {owner: demands for owner, (_, demands) in model.demands.items()}

    def follow(self, account, change):
        """Make the change in the model, and say whether it is allowed."""
        model, is_new = self.model, account not in self.model.parents
        before = (model.limits.get(account), model.counts_losses)
        if isinstance(change, Reconcile):
            request = model.requests[change.reconciliation.request_id]
            if change.reconciliation.signature == "forged" or request not in self.losses():
                return False
            if change.projection:
                model.end(request, "booked", change.projection.microusd)
            elif request.bound is None:
                return False
            else:
                request.state = "written_off"
        elif is_new or isinstance(change, SetAllowance):
            if isinstance(change, SetAllowance) and (is_new or change.on_loss):
                model.counts_losses = change.on_loss != "close"
            model.parents[account], model.limits[account] = getattr(change, "parent", None), change.max_microusd
        else:
            limits = {model.limits[account], change.max_microusd} - {None}
            model.limits[account] = min(limits, default=None)
        model.revision += not is_new and before != (model.limits[account], model.counts_losses)
        return True

    def check(self, account, statement):
        model, now_ms, cost = self.model, self.now_ms, statement.cost
        reason, known, upper = model.cost(account, now_ms)
        assert (cost.reason, cost.known_usd) == (reason, to_usd(known))
        assert cost.upper_bound_usd == (None if upper is None else to_usd(upper))
        assert [
            (each.account, each.max_microusd, each.charged_microusd, each.held_microusd, each.closed)
            for each in statement.ceilings
        ] == [
            (
                each,
                model.limits[each],
                model.charged(each, now_ms),
                model.held(each, now_ms),
                model.closed(each, now_ms),
            )
            for each in model.ceilings(account)
        ]

    def check_admission(self, cycle, answers, entries):
        waiters = self.process.waiters.copy()
        verdicts = self.process.line.decide(self.now_ms, entries)
        admitted = {flight.admit.request_id: flight.fits for flight in cycle.admitted}
        self.process.flights += cycle.admitted
        for request in waiters:
            verdict, detail = verdicts.get(request.id, ("waits", None))
            fits, refusal = admitted.get(request.id), answers.get(request.id)
            assert (bool(fits), bool(refusal)) == (verdict == "admitted", verdict in ("refused", "spent")), request
            if fits:
                assert astuple(fits) == detail
            elif verdict == "spent":
                assert (refusal.reason, astuple(refusal.shortfall)) == ("max_usd", detail)
            elif refusal:
                assert isinstance(refusal, NotAdmitted) and refusal.reason in detail


@pytest.mark.slow
def test_the_ledger_and_admission_agree_with_the_model(monkeypatch):
    monkeypatch.setattr(stored_ledger, "CHECKPOINT_EVERY_ENTRIES", 3)
    quick = settings(
        max_examples=EXAMPLES,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Books, settings=quick)


# Paths that a quick random run seldom takes. The model judges each step, as above.
ORDINARY, UNBOUNDED = (0, True, 0, "ordinary", 100, 600), (0, True, 0, "unbounded", 100, 600)


def books_with(limit, asks):
    books = Books()
    books.begin(limit, None, [], "close")
    books.ask(asks, True)
    return books


def test_a_ceiling_set_over_a_request_with_no_bound_waits_for_its_end():
    books = books_with(None, [UNBOUNDED])
    books.tighten(0, 5_000, True)
    books.ask([ORDINARY], True)
    assert len(books.process.waiters) == 1
    books.meter(0, 100, True)
    assert not books.process.waiters


def test_a_late_cut_does_not_undo_a_write_off():
    books = books_with(2_000, [ORDINARY])
    books.lose_lock()
    books.reconcile(0, None, False)
    books.meanwhile("other process")
    books.fail(0, "cut", True)
    books.ask([ORDINARY], True)
    assert len(books.process.flights) == 1


def test_a_process_that_waits_is_served_before_the_other_is_served_again():
    books = books_with(2_000, [ORDINARY, ORDINARY])
    books.meanwhile("other process")
    books.ask([ORDINARY], True)
    books.meanwhile("other process")
    books.ask([ORDINARY], False)
    books.meter(0, 1, False)
    books.meter(0, 1, True)
    assert len(books.process.waiters) == 1
    books.meanwhile("other process")
    assert len(books.process.flights) == 1


def test_a_demand_that_is_not_renewed_lapses():
    books = books_with(1_484, [ORDINARY])
    books.meanwhile("other process")
    books.ask([ORDINARY], True)
    books.meanwhile("other process")
    books.meter(0, 1, False)
    books.ask([ORDINARY], True)
    assert not books.process.flights
    books.meanwhile("next day")
    assert books.process.flights


HOLD = Held(0, "r", "root", "a", "model", "card", 10)


@pytest.mark.parametrize(
    "entries",
    [
        [Opened(0, "child", "nowhere", None)],
        [Opened(0, "root", None, None)],
        [HOLD, HOLD],
        [Released(0, "r")],
        [HOLD, Booked(0, "r", priced(1)), Booked(0, "r", priced(1))],
    ],
)
def test_entries_that_cannot_follow_each_other_are_an_unverified_record(entries):
    ledger = Ledger()
    for entry in [Opened(0, "root", None, 100), *entries[:-1]]:
        ledger.apply(entry)
    with pytest.raises(UnverifiedRecord):
        ledger.apply(entries[-1])


def test_accounts_that_left_memory_come_back_from_the_checkpoint():
    disk, whole, kept = Disk(), Ledger(), stored_ledger.StoredLedger("root", KEYS)
    entries = [Opened(0, "root", None, None), *(Opened(0, f"s{number}", "root", 50) for number in range(600))]
    for number in range(600):
        entries += [replace(HOLD, request=f"r{number}", account=f"s{number}"), Booked(0, f"r{number}", priced(number))]
    for entry in entries:
        kept.begin(transaction := Change(disk, "a"), len(disk.ledgers["root"]))
        kept.write(entry)
        kept.end(in_use=())
        transaction.land()
        whole.apply(entry)
        assert len(kept.ledger.parts) < 400
    assert all(kept.ledger.account(f"s{number}") == whole.account(f"s{number}") for number in range(600))
    assert all(kept.ledger.excess(f"r{number}") == whole.excess(f"r{number}") for number in range(600))
    assert (kept.ledger.account("root"), whole.excess("r599").microusd) == (whole.account("root"), 599)
