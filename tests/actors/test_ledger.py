"""The ledger and admission against an independent model, one transaction at a time and with no event loop."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from actors.budget import stored_ledger
from actors.budget.admission import NotAdmitted, Quote
from actors.budget.cycle import Cycle, CycleRunner
from actors.budget.entries import Booked, Held, Opened, Released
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
from tests.actors.model import Model, Request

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
picks = st.integers(0, 11)
# Most steps are committed at once; the rest share a transaction with the steps after them.
commits = st.sampled_from([True, True, False])


def priced(microusd):
    return Projection("card", 0, USAGE, microusd, microusd, "", "")


class Process:
    def __init__(self, owner, now_ms):
        self.owner = owner
        self.queue = RequestQueue(1_000)
        self.cycles = CycleRunner(self.queue, KEYS, now_ms)
        self.waiters, self.flights, self.endings, self.changes = [], [], [], []


class Books(RuleBasedStateMachine):
    """Two processes share one tree. `self.process` is the one whose turn it is."""

    @initialize(
        limit=limits | st.none(), period=st.sampled_from([None, "day", "month"]), children=st.lists(limits, max_size=2)
    )
    def begin(self, limit, period, children):
        self.now_ms = JANUARY_30_MS
        self.disk = Disk()
        self.process, self.other = Process("a", lambda: self.now_ms), Process("b", lambda: self.now_ms)
        self.disk.processes |= {"a", "b"}
        self.model = Model(None if limit is None else period)
        self.change("root", Open(None, None) if limit is None else SetAllowance(limit, period), True)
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
    def set_limit(self, pick, limit, commit):
        account = self.account(pick)
        is_allowance = account == "root" and self.model.period
        self.change(account, SetAllowance(limit, self.model.period) if is_allowance else Tighten(limit), commit)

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
        self.process.queue.remove("root", self.process.waiters.pop(pick % len(self.process.waiters)).id)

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
        self.end(Settlement(flight, ending), (effect,), commit)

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
        else:
            self.now_ms += 86_400_000
        self.commit()

    @precondition(lambda self: self.process.flights)
    @rule()
    def lose_lock(self):
        """Its requests are taken for lost, and their endings come late."""
        self.disk.processes.remove(self.process.owner)
        self.process.owner += "+"
        self.disk.processes.add(self.process.owner)
        self.process.queue.remove_all()
        self.process.waiters.clear()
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
        self.check_admission(cycle, answers)

        reopened = stored_ledger.StoredLedger("root", KEYS)
        reopened.begin(Change(self.disk, ""), len(self.disk.ledgers["root"]))
        for account in model.parents:
            self.check(account, reopened.ledger.statement(account, self.now_ms))

    def follow(self, account, change):
        """Make the change in the model, and say whether it is allowed."""
        model = self.model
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
        elif account not in model.parents or isinstance(change, SetAllowance):
            model.parents[account], model.limits[account] = getattr(change, "parent", None), change.max_microusd
        else:
            limits = {model.limits[account], change.max_microusd} - {None}
            model.limits[account] = min(limits, default=None)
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

    def check_admission(self, cycle, answers):
        process, model = self.process, self.model
        admitted = {flight.admit.request_id: flight for flight in cycle.admitted}
        blocked = set()
        for request in sorted(process.waiters, key=lambda each: (each.starts_run, each.rank)):
            verdict, detail = model.verdict(request, self.now_ms, blocked)
            flight, refusal = admitted.get(request.id), answers.get(request.id)
            assert bool(flight) == (verdict == "admitted"), (request, verdict, detail)
            if flight:
                assert (flight.fits.max_output_tokens, flight.fits.bound_microusd) == detail
                assert bool(flight.fits.lowered_by) == (detail[0] < request.cap)
                request.state, request.at_ms, request.bound = "held", self.now_ms, detail[1]
                process.flights.append(flight)
            elif refusal:
                assert isinstance(refusal, NotAdmitted) and verdict in ("refused", "spent") and refusal.reason in detail
            elif verdict == "waits":
                blocked.add(detail)
                continue
            else:
                # One that stands behind an older request hears that its money is gone when its turn comes.
                assert verdict == "spent" and blocked.intersection(model.ceilings(request.account))
                continue
            process.waiters.remove(request)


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
    books.begin(limit, None, [])
    books.ask(asks, True)
    return books


def test_a_ceiling_set_over_a_request_with_no_bound_waits_for_its_end():
    books = books_with(None, [UNBOUNDED])
    books.set_limit(0, 5_000, True)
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
