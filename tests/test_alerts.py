"""What an application is told of its limits, and what a bad callback can't harm."""

import sys
import threading
from datetime import timedelta
from functools import partial

import anyio
import pytest

from orchestrator import Orchestrator, UsageError
from orchestrator.running import alerts
from orchestrator.testing import Cut, Say, offline
from tests.test_allowance import AGENT, REPLY, TICK, Clock, chat

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def told():
    return []


@pytest.fixture
def opened(tmp_path, clock, told):
    return partial(offline, home=tmp_path, clock=clock, on_alert=told.append)


async def test_each_share_is_told_once_a_period_at_each_level_by_one_of_two_processes(opened, record, clock, told):
    clock.now -= timedelta(days=1)
    days = [f"{clock.now + timedelta(days=later):%Y-%m-%d}" for later in (0, 1)]
    sharing = partial(opened, REPLY, record=record.location, alert_at=[0.5, 0.25])
    async with sharing() as one, sharing() as other:
        await one.allowance("ann", max_usd="0.20", period="day", parent=await one.allowance("org", max_usd="0.80"))
        for _ in days:
            async with anyio.create_task_group() as tasks:
                for orch in (one, other) * 4:
                    tasks.start_soon(partial(chat, orch, await orch.allowance("ann"), max_usd="0.02"))
            clock.now += timedelta(days=1)
    expected = [("ann", day, share) for day in days for share in (0.25, 0.5)] + [("org", days[0][:7], 0.25)]
    assert sorted((each.key, each.period, each.share) for each in told) == expected
    for each in told:
        assert 0 <= float(each.ceiling.spent_usd) - each.share * float(each.ceiling.max_usd) < 0.016


async def test_a_share_is_exact_and_a_new_limit_can_be_passed_again(opened, told):
    async with opened(REPLY, alert_at=0.8) as orch:
        acme = await orch.allowance("acme", max_usd=1)
        spent = (await chat(orch, acme)).cost_usd + sum([(await chat(orch, acme)).cost_usd for _ in range(3)])
        for limit in (spent * 5 / 4, spent, 1, 0):
            await orch.allowance("acme", max_usd=limit)
        await orch.allowance("unused", max_usd=1)
        await orch.allowance("unused", max_usd=0)
    assert [(each.type, each.ceiling.max_usd) for each in told] == [
        ("share_passed", spent * 5 / 4),
        ("share_passed", 0),
    ]


async def test_a_closing_is_told_once_for_each_ceiling_in_the_period_of_its_request(opened, clock, told):
    gate, month = threading.Event(), f"{clock.now:%Y-%m}"
    async with opened(Cut("Half", gate=gate)) as orch:
        org = await orch.allowance("org", max_usd=10)
        acme = await orch.allowance("acme", max_usd=1, parent=org, on_loss="close")
        session = await orch.start(AGENT, allowance=acme, max_usd=1)
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon((await session.fork()).run, "Hi.")
            await orch.provider.await_requests(2)
            clock.now += TICK
            gate.set()
        lost = {each.request_id for each in await orch.lost(acme.id)}
        clock.now -= TICK
        await orch.allowance("org", on_loss="close")
    assert [(each.ceiling.id, each.key, each.period, each.request_id in lost) for each in told] == [
        (session.id, None, None, True),
        (acme.id, "acme", month, True),
        (org.id, "org", month, False),
    ]
    assert {(each.type, each.reason) for each in told} == {("ceiling_closed", "billing_evidence_missing")}


async def test_a_request_that_leaving_cuts_is_told_too(opened, told):
    gate = threading.Event()
    async with anyio.create_task_group() as tasks, opened(Say("Slow.", gate=gate), drain_seconds=0) as orch:
        tasks.start_soon(partial(chat, orch, None, max_usd=1))
        await orch.provider.await_requests(1)
    gate.set()
    assert [each.type for each in told] == ["ceiling_closed"]


async def test_an_async_callback_finds_the_cause_durable_and_may_use_the_orchestrator(opened):
    async def top_up(alert):
        assert await (await elsewhere.allowance(alert.key)).cost() == await acme.cost()
        await orch.allowance(alert.key, max_usd=alert.ceiling.max_usd * 10)

    async with opened([]) as elsewhere:
        async with opened(REPLY, on_alert=top_up, alert_at=0.1) as orch:
            await chat(orch, acme := await orch.allowance("acme", max_usd="0.10"))
        assert [each.max_usd for each in await elsewhere.allowances()] == [1]


@pytest.mark.parametrize("fail", [lambda: 1 / 0, sys.exit], ids=["raises", "exits"])
async def test_a_callback_that_fails_is_logged_and_is_told_the_next_one(opened, told, caplog, fail):
    async with opened(REPLY, on_alert=lambda alert: (told.append(alert.share), fail()), alert_at=[0.1, 0.2]) as orch:
        acme = await orch.allowance("acme", max_usd="0.10")
        assert [(await chat(orch, acme)).outcome for _ in range(2)] == ["completed"] * 2
    assert (told, caplog.text.count("on_alert_failed")) == ([0.1, 0.2], 2)


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_callback_that_never_returns_holds_up_no_request_and_no_exit(opened, monkeypatch, caplog, kind):
    monkeypatch.setattr(alerts, "LAST_SECONDS", 0.01)
    monkeypatch.setattr(alerts, "MAX_WAITING", 2)
    gate = threading.Event()
    stuck = (lambda alert: gate.wait()) if kind == "sync" else lambda alert: anyio.sleep_forever()
    try:
        async with opened(REPLY, on_alert=stuck, alert_at=[0.1, 0.2, 0.4]) as orch:
            acme = await orch.allowance("acme", max_usd="0.10")
            assert [(await chat(orch, acme)).outcome for _ in range(3)] == ["completed"] * 3
    finally:
        gate.set()
    assert "event=alerts_dropped count=3" in caplog.text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"on_alert": "me@example.com"}, "must be a function"),
        ({"alert_at": 0.5}, "Give that too"),
        *(({"on_alert": print, "alert_at": bad}, "below 1") for bad in (80, [0.5, 1.0], "0.5", [float("nan")], 0.0)),
    ],
)
def test_wrong_settings_are_refused(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        Orchestrator(**options)


async def test_a_watcher_sees_each_durable_entry_with_its_hold_and_its_fault_harms_nothing(opened):
    seen = []
    async with opened([Cut("Half"), REPLY], on_alert=None) as orch:
        engine = orch.engine
        assert not engine.watchers
        engine.watchers += [lambda written: 1 / 0, seen.append]
        result = await chat(orch, acme := await orch.allowance("acme", max_usd=1))
        await orch.reconcile(acme.id, not_billed=True)
        await chat(orch, acme, max_usd=0)
        assert (engine.requests_waiting, engine.requests_in_flight, engine.budget.refusals) == (0, 0, {"max_usd": 1})
    of_requests = [each for each in seen if each.hold]
    assert [(each.entry.kind, each.follows_ending) for each in of_requests] == [
        *[(kind, False) for kind in ("held", "lost", "held", "booked")],
        ("booked", True),
    ]
    assert {(each.hold.model, each.lineage) for each in of_requests} == {(AGENT.model, (result.session_id, acme.id))}
