import random
import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import anyio
import pytest

from orchestrator import Agent, Retry, UsageError, Waiting
from orchestrator.testing import Cut, Quirks, Say, offline

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=1000, retry=Retry(first_delay_seconds=0.001))
# A reply costs 1.5 cents and a little more, and holds about 1.9. So 2 cents are enough for one, and no more.
REPLY = Say("Fine.", output_tokens=1000)
ONE_REPLY = "0.02"
TICK = timedelta(milliseconds=1)


class Clock:
    """Begins at the last millisecond of next month, in UTC. Cards signed today are still valid then."""

    def __init__(self):
        month = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        self.now = (month + timedelta(days=63)).replace(day=1) - TICK

    def __call__(self):
        return self.now.timestamp()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The machine's own zone is far from UTC, so a period by local time would show."""
    with monkeypatch.context() as zone:
        zone.setenv("TZ", "FAR-14")
        time.tzset()
        yield Clock()
    time.tzset()


@pytest.fixture
def opened(record, tmp_path, clock):
    return partial(offline, record=record.location, home=tmp_path, clock=clock)


async def chat(orch, allowance, **options):
    return await (await orch.start(AGENT, allowance=allowance, **options)).run("Hi.")


@pytest.mark.parametrize(
    ("period", "outcomes"),
    [("day", ["completed"] * 2), ("month", ["completed", "budget_exhausted"]), (None, ["budget_exhausted"] * 2)],
)
async def test_an_allowance_starts_afresh_at_its_utc_boundary_alone(opened, clock, period, outcomes):
    async with opened(REPLY, quirks=Quirks(counts="absent")) as orch:  # With a count, a short reply would still fit.
        allowance = await orch.allowance("acme", max_usd=ONE_REPLY, period=period)
        assert [(await chat(orch, allowance)).outcome for _ in range(2)] == ["completed", "budget_exhausted"]
        for step, outcome in zip((TICK, timedelta(days=1)), outcomes, strict=True):
            clock.now += step
            assert (await chat(orch, allowance)).outcome == outcome
        assert (await allowance.cost()).microusd == orch.provider.requests[-1].microusd


async def test_a_request_is_charged_to_the_period_that_admitted_it(opened, clock):
    gate = threading.Event()
    async with opened([Say("Slow.", output_tokens=900, gate=gate), REPLY]) as orch:
        allowance = await orch.allowance("acme", max_usd=ONE_REPLY)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat, orch, allowance)
            await orch.provider.await_requests(1)
            clock.now += TICK
            assert (await chat(orch, allowance)).outcome == "completed"
            gate.set()
        slow, quick = orch.provider.requests
        assert (await allowance.cost()).microusd == quick.microusd
        clock.now -= TICK
        assert (await allowance.cost()).microusd == slow.microusd


async def test_stopped_by_tells_a_full_chat_from_a_used_up_allowance(opened):
    async with opened(REPLY) as orch:
        allowance = await orch.allowance("acme", max_usd="0.036")
        session = await orch.start(AGENT, allowance=allowance, max_usd=ONE_REPLY)
        await session.run("Hi.")
        full = await session.run("More.")
        assert (full.reason, full.stopped_by) == ("max_usd", session.id)
        assert (await chat(orch, allowance, max_usd=ONE_REPLY)).outcome == "completed"
        used_up = await chat(orch, allowance, max_usd=ONE_REPLY)
        assert (used_up.reason, used_up.stopped_by) == ("max_usd", allowance.id)
        assert "Raise the allowance" in used_up.message
        assert (await chat(orch, await orch.allowance("other", max_usd=1))).outcome == "completed"


async def test_a_changed_limit_is_recorded_applies_at_once_and_widens_no_session(opened):
    async with opened(REPLY) as orch:
        allowance = await orch.allowance("acme", max_usd=0)
        session = await orch.start(AGENT, allowance=allowance, max_usd=ONE_REPLY)
        assert (await session.run("Hi.")).stopped_by == allowance.id
        await orch.allowance("acme", max_usd=5)
        assert (await session.run()).outcome == "completed"
        assert (await session.run("More.")).stopped_by == session.id
        await orch.allowance("acme", max_usd="0.01")
        with pytest.raises(UsageError, match="period='month', which can't change"):
            await orch.allowance("acme", max_usd=9, period="day")
        invoice = orch.provider.invoice_usd
    async with opened([]) as orch:
        session = await orch.resume(session.id, AGENT)
        _, ceiling = await session.ceilings()
        assert (ceiling.max_usd, ceiling.spent_usd, ceiling.left_usd) == (Decimal("0.01"), invoice, 0)


async def test_raising_the_limit_elsewhere_admits_a_request_that_waits(opened):
    gate, waiting = threading.Event(), anyio.Event()
    async with opened([Say("Slow.", gate=gate), REPLY]) as orch, opened([]) as admin:
        allowance = await orch.allowance("acme", max_usd=ONE_REPLY)
        second = await orch.start(AGENT, allowance=allowance)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat, orch, allowance)
            await orch.provider.await_requests(1)
            tasks.start_soon(
                partial(second.run, "Hi.", on_event=lambda event: type(event) is Waiting and waiting.set())
            )
            await waiting.wait()
            await admin.allowance("acme", max_usd=1)
            await orch.provider.await_requests(2)
            gate.set()
        assert (await allowance.cost()).usd == orch.provider.invoice_usd


async def test_on_loss_close_closes_only_that_period_and_tenant_until_it_is_reconciled(opened, clock):
    async with opened([Cut("Half"), REPLY, REPLY, REPLY]) as orch:
        allowance = await orch.allowance("acme", max_usd=1, on_loss="close")
        await chat(orch, allowance)
        refused = await chat(orch, allowance)
        assert (refused.outcome, refused.stopped_by) == ("cost_unknown", allowance.id)
        assert (await chat(orch, await orch.allowance("other", max_usd=1))).outcome == "completed"

        clock.now += TICK
        next_month = await chat(orch, allowance)
        (lost,) = await orch.lost(allowance.id)
        clock.now -= TICK
        assert (await allowance.ceiling()).closed == "billing_evidence_missing"

        await orch.reconcile(allowance.id, write_off=True)
        assert (await allowance.ceiling()).spent_usd == lost.bound_usd
        assert (await chat(orch, allowance)).outcome == "completed"
        assert (await allowance.cost()).reason == "billing_evidence_missing"
        clock.now += TICK
        assert (await allowance.cost()).usd == (await allowance.ceiling()).spent_usd == next_month.cost_usd


async def test_a_loss_counts_at_its_bound_until_it_is_attested_and_the_allowance_stays_open(opened):
    async with opened([Cut("Half"), REPLY, REPLY]) as orch:
        allowance = await orch.allowance("acme", max_usd="0.04")
        retried = await chat(orch, allowance)
        (lost,) = await orch.lost(allowance.id)
        ceiling = await allowance.ceiling()
        assert (retried.outcome, retried.cost_usd, lost.state) == ("completed", None, "open")
        assert (ceiling.closed, ceiling.spent_usd) == (None, retried.known_usd + lost.bound_usd)
        assert retried.known_usd <= orch.provider.invoice_usd <= retried.upper_bound_usd

        await orch.reconcile(allowance.id, not_billed=True)
        assert (await allowance.ceiling()).spent_usd == retried.known_usd
        assert (await chat(orch, allowance)).outcome == "completed"


async def test_on_loss_is_kept_when_left_out_and_a_change_applies_to_earlier_losses(opened):
    async with opened([Cut("Half"), REPLY]) as orch:
        await chat(orch, await orch.allowance("acme", max_usd=1, on_loss="close"))
        allowance = await orch.allowance("acme", max_usd=2)
        assert (await chat(orch, allowance)).outcome == "cost_unknown"
        await orch.allowance("acme", max_usd=2, on_loss="count")
        assert (await chat(orch, allowance)).outcome == "completed"


async def test_a_loss_closes_its_own_max_usd_and_the_conversation_goes_on_from_its_history(opened):
    async with opened([Cut("Half"), REPLY]) as orch:
        allowance = await orch.allowance("acme", max_usd=1)
        closed = await chat(orch, allowance, max_usd="0.50")
        assert (closed.outcome, closed.stopped_by) == ("cost_unknown", closed.session_id)
        session = await orch.start(AGENT, allowance=allowance, max_usd="0.50", history=closed.session_id)
        assert ((await session.run()).outcome, orch.provider.requests[-1].prompt) == ("completed", "Hi.")


async def test_going_on_from_a_history_stays_under_its_allowance_unless_another_is_named(opened):
    async with opened(REPLY) as orch:
        allowance, other = await orch.allowance("acme", max_usd=ONE_REPLY), await orch.allowance("other", max_usd=1)
        old = (await chat(orch, allowance)).session_id
        assert (await chat(orch, None, history=old, max_usd=5)).stopped_by == allowance.id
        assert (await chat(orch, other, history=old)).outcome == "completed"
        with pytest.raises(UsageError, match="needs a new one"):
            await orch.start(AGENT, history=old)


async def test_many_conversations_at_once_stay_under_the_allowance_and_survive_a_restart(opened):
    async with opened(REPLY) as orch:
        allowance = await orch.allowance("acme", max_usd="0.50")
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(chat, orch, allowance)
        invoice = orch.provider.invoice_usd
    assert Decimal("0.45") <= invoice <= Decimal("0.50")
    async with opened([]) as orch:
        assert (await (await orch.allowance("acme", max_usd="0.50")).cost()).usd == invoice


async def test_the_longest_key_works_and_a_longer_one_is_refused(opened):
    key = "".join(map(chr, random.Random(1).sample(range(0x20000, 0x2A000), 256)))
    async with opened("Fine.") as orch:
        allowance = await orch.allowance(key, max_usd=5)
        session = await orch.start(AGENT, allowance=allowance, key=key * 2)
        await session.fan_out(["Hi."] * 25)
        assert (await allowance.cost()).usd == orch.provider.invoice_usd
        with pytest.raises(UsageError, match="at most 1,024 bytes"):
            await orch.allowance(key + "x", max_usd=5)
