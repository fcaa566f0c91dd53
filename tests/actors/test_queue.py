"""The order of waiting, with no event loop."""

import pytest

from actors.budget.admission import Fits, MustWait, Quote, Refused, RouteRests
from actors.budget.entries import Booked, Demand, Held, Opened, WentMissing
from actors.budget.ledger import Ledger
from actors.budget.lines import TreeView
from actors.budget.messages import Admit
from actors.budget.policy import Priority
from actors.budget.queue import RequestQueue
from actors.budget.reserves import RunId
from actors.dispatch.endings import Failure, Rejected
from tests.actors.test_ledger import ROUTE, TERMS, priced


class Desk:
    """Every request has a worst case of 1,000."""

    def __init__(self, *accounts, slots=100):
        self.ledger, self.queue = Ledger(), RequestQueue(slots)
        self.throttle = self.queue.throttles.of(ROUTE)
        self._runs = {}
        for account, parent, limit in accounts:
            self.ledger.apply(Opened(0, account, parent, limit))

    def run(self, account):
        return self._runs.setdefault(account, RunId("root", account))

    def ask(self, request, account="root", rank=0, patience_ms=0, above=()):
        priority, quote = (
            Priority(True, rank, above=tuple(map(self.run, above))),
            Quote(ROUTE, TERMS, 100, 600, patience_ms),
        )
        self.queue.add(Admit(request, self.run(account), "a", priority, quote, None, None, None))

    def book(self, request, microusd):
        self.ledger.apply(Booked(0, request, priced(microusd)))
        self.throttle.give_back()

    def decide(self, now_ms=0, others=(), seq=0):
        verdicts, view = {}, TreeView(self.ledger, "a", others, seq)
        self.queue.due_trees(now_ms, polling=True)
        for ask, verdict in self.queue.decide({"root": view}, now_ms, now_ms):
            verdicts[ask.request_id] = verdict
            if isinstance(verdict, Fits):
                self.ledger.apply(Held(0, ask.request_id, ask.run.account, "a", "", "card", verdict.bound_microusd))
        self.demands = self.queue.demands("root", view, now_ms)
        return verdicts


@pytest.mark.parametrize(("other_wants", "served"), [(1_000, 1), (2_000, 1), (5_500, 5)])
def test_one_turn_serves_as_many_small_requests_as_the_other_process_wants_for_its_one(other_wants, served):
    desk = Desk(("root", None, 6_000))
    desk.ledger.apply(Held(0, "large", "root", "b", "", "card", 6_000))
    for number in range(6):
        desk.ask(f"small {number}")
    desk.decide()
    desk.book("large", 0)
    desk.ledger.apply(Held(0, "rest", "root", "b", "", "card", 0 if served > 1 else 4_001))
    other = Demand("b", "root", desk.demands[0].turn + 1, other_wants, True, 0)
    assert list(desk.decide(others=[other])) == [f"small {number}" for number in range(served)]
    assert desk.demands[0].turn > other.turn
    assert desk.decide(others=[other]) == {}


def test_a_process_that_waits_at_more_ceilings_than_it_can_state_states_its_longest_waits():
    tenants = [f"tenant {number}" for number in range(100)]
    desk = Desk(("root", None, None), *((tenant, "root", 1_000) for tenant in tenants))
    theirs = [Demand("b", tenant, 1_000, 1_000, True, 0) for tenant in tenants[-32:]]
    for seq, tenant in enumerate(tenants):
        desk.ledger.apply(Held(0, tenant, tenant, "b", "", "card", 1_000))
        desk.ask(f"for {tenant}", tenant)
        desk.decide(others=theirs, seq=seq)
    assert [each.ceiling for each in desk.demands] == tenants[:32]


def test_an_older_run_that_joins_a_queue_keeps_its_turn_when_the_one_behind_it_moves():
    desk = Desk(("root", None, 4_000), ("child", "root", 2_000))
    for request, account in [("first", "child"), ("second", "root"), ("third", "root"), ("fourth", "root")]:
        desk.ask(request, account)
    desk.ask("young", "child", rank=2)
    assert desk.decide()["young"] == MustWait("root")

    desk.queue.reserves.keep(
        desk.run("other"), ("child",), "single", 1_000, now_ms=0
    )  # The young one no longer fits its own ceiling.
    desk.ask("old", rank=1)
    assert desk.decide() == {"old": MustWait("root")}
    desk.book("second", 0)
    assert desk.decide() == {"old": Fits(600, 1_000)}


def test_a_request_that_queues_for_a_slot_does_not_sit_out_a_pause_longer_than_its_patience():
    desk = Desk(("root", None, None), slots=1)
    desk.ask("first")
    desk.ask("hurried", patience_ms=1_000)
    desk.ask("patient", patience_ms=100_000)
    assert list(desk.decide()) == ["first"]

    desk.book("first", 0)
    desk.throttle.learn(Rejected(429, Failure("rate_limited", "", True, retry_after_seconds=60)), False, loop_ms=0)
    assert desk.decide() == {"hurried": RouteRests("rate_limited", 60)}
    assert desk.decide(now_ms=59_999) == {}
    assert desk.decide(now_ms=60_000) == {"patient": Fits(600, 1_000)}


def test_a_loss_refuses_those_who_queue_for_a_slot_without_waiting_for_one():
    desk = Desk(("root", None, 9_000), slots=1)
    desk.ask("first")
    desk.ask("second")
    assert list(desk.decide()) == ["first"]
    desk.ledger.apply(WentMissing(0, "first", "process_died"))
    assert desk.decide() == {"second": Refused("billing_evidence_missing", "root")}


def full_of_reserves(count):
    """All the room is kept for runs that are in their tools, and as many new runs wait."""
    desk = Desk(("root", None, count * 1_000))
    for number in range(count):
        desk.queue.reserves.keep(desk.run(f"in a tool {number}"), ("root",), "single", 1_000, now_ms=0)
        desk.ask(f"new {number}", rank=number)
    assert set(desk.decide().values()) == {MustWait("root")}
    return desk


def test_reserves_expire_ever_faster_while_no_run_comes_back():
    desk = full_of_reserves(20)
    started = [len(desk.decide(now_ms)) for now_ms in (999, 1_000, 1_999, 2_000, 3_000, 4_000, 5_000)]
    assert started == [0, 1, 0, 2, 4, 8, 5]


def test_a_stalled_machine_loses_one_reserve_however_long_the_stall():
    assert list(full_of_reserves(20).decide(now_ms=3_600_000)) == ["new 0"]


def test_a_clock_that_steps_back_keeps_no_reserve_for_longer():
    desk = full_of_reserves(20)
    assert [len(desk.decide(now_ms)) for now_ms in (3_600_000, 0, 1_000)] == [1, 0, 2]


def come_back_and_leave(desk, account, now_ms):
    desk.queue.reserves.give_up(desk.run(account))
    desk.queue.reserves.keep(desk.run(account), ("root",), "single", 1_000, now_ms)


def test_reserves_expire_one_at_a_time_while_slow_runs_come_back():
    desk = full_of_reserves(20)
    for second in range(1, 6):
        assert len(desk.decide(second * 1_000)) == 1
        come_back_and_leave(desk, f"in a tool {10 + second}", second * 1_000)


def test_a_run_with_quick_tools_does_not_slow_the_expiry_of_the_others():
    desk, started = full_of_reserves(20), []
    for now_ms in range(500, 4_001, 500):
        started.append(len(desk.decide(now_ms)))
        come_back_and_leave(desk, "in a tool 19", now_ms)
    assert started == [0, 1, 0, 2, 0, 4, 0, 8]


def test_a_parents_reserve_never_delays_its_sub_agents():
    desk = Desk(("root", None, 2_000), ("parent", "root", None), ("child", "parent", None))
    desk.queue.reserves.keep(desk.run("parent"), ("root",), "single", 1_000, now_ms=0)
    desk.ledger.apply(Held(0, "other", "root", "a", "", "card", 2_000))
    desk.ask("sub", "child", above=["parent"])
    assert desk.decide() == {"sub": MustWait("root")}
    desk.book("other", 500)
    assert desk.decide() == {"sub": Fits(600, 1_000)}
