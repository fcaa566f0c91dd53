"""Nobody starves: processes and lanes take turns, and no request waits behind another's trouble."""

import threading
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import anyio
import pytest

from actors.budget import demands, reserves
from actors.budget.admission import MustWait, Quote, Refused
from actors.budget.messages import Ended
from actors.dispatch.endings import Metered
from benchmarks.waiting.work import count_finished
from orchestrator import Agent, ModelSettings, Orchestrator, RecordError, Usage, sign_card
from orchestrator.running import engine, fan_out
from orchestrator.testing import Call, Prices, Say, offline
from tests.test_budget_client import REQUEST_MICROUSD, ROUTE, bill_the_most, quote
from tests.test_ceiling import MODEL, OUTPUT_ONLY, outcomes, prompts, step
from tests.test_waiting import PRICES, StillClock

pytestmark = pytest.mark.anyio

HOLDS = 4


@pytest.fixture
def process(tmp_path, record):
    """Each orchestrator has its own lock and queue, as a process does."""
    sign_card(tmp_path, ROUTE, input=1, output=10, cache_read=1, cache_write=1, context_window=100_000)
    return lambda **options: Orchestrator(home=tmp_path, record=record.location, **options)


async def bill_little(permit):
    permit.sending()
    return Metered(Usage(input_tokens=1))


class Provider:
    """Answers the oldest request when the test says so, and bills next to nothing."""

    def __init__(self):
        self.open = []
        self._arrived = anyio.Event()

    async def send(self, permit):
        permit.sending()
        self.open.append(answered := anyio.Event())
        self._arrived.set()
        await answered.wait()
        return Metered(Usage(input_tokens=1))

    async def until_open(self, count):
        while len(self.open) < count:
            self._arrived = anyio.Event()
            await self._arrived.wait()

    def answer(self):
        self.open.pop(0).set()


@asynccontextmanager
async def kept_full(budget, *, turns, group=None):
    """Four times as many runs as fit ask without end, so whatever comes free is wanted at once."""
    provider, is_over = Provider(), False

    async def send(permit):
        return await (bill_little if is_over else provider.send)(permit)

    async def keep_asking():
        while not is_over:
            async with budget.run("root", "root", group) as run:
                for _ in range(turns):
                    if not is_over:
                        await run.spend(quote(budget), send)

    await budget.open_account("root", "root", max_microusd=HOLDS * REQUEST_MICROUSD + 1_000)
    async with anyio.create_task_group() as callers:
        for _ in range(4 * HOLDS):
            callers.start_soon(keep_asking)
        await provider.until_open(HOLDS)
        try:
            yield provider
        finally:
            is_over = True
            while provider.open:
                provider.answer()


async def replies_until_admitted(provider, busy, newcomer, wanted, expected):
    """The newcomer waits, `expected` replies make room for it, and then it must go, with no further reply."""
    waiting, sent = anyio.Event(), []

    async def send(permit):
        sent.append(len(provider.open))
        permit.sending()
        return Metered(Usage(input_tokens=1))

    async with newcomer.run("root", "root") as run, anyio.create_task_group() as tasks:
        spending = tasks.start_soon(lambda: run.spend(wanted, send, on_notice=lambda notice: waiting.set()))
        await waiting.wait()
        for _ in range(expected):
            provider.answer()
            await busy.report("root", "root")
        with anyio.fail_after(30):
            await spending.wait()
    return len(sent)


@pytest.mark.parametrize("turns", [1, 1_000])
@pytest.mark.parametrize("holds_wanted", [1, 2])
async def test_a_process_that_keeps_a_ceiling_full_lets_another_in(process, turns, holds_wanted):
    async with process() as busy, process() as other, kept_full(busy.budget, turns=turns) as provider:
        wanted = Quote(ROUTE, other.budget.terms(ROUTE), 1_000 * holds_wanted, 1_000 * holds_wanted)
        # The busy one had waited first, so it is served once more.
        assert await replies_until_admitted(provider, busy.budget, other.budget, wanted, holds_wanted + 1) == 1


@pytest.mark.parametrize("turns", [1, 1_000])
async def test_a_fan_out_that_keeps_a_ceiling_full_lets_a_single_run_in(process, turns):
    async with process() as orch, kept_full(orch.budget, turns=turns, group=orch.budget.group()) as provider:
        assert await replies_until_admitted(provider, orch.budget, orch.budget, quote(orch.budget), 2) == 1


async def test_another_process_starts_no_run_with_the_money_that_one_under_way_needs(process):
    clock, provider, waiting = StillClock(), Provider(), anyio.Event()
    async with process(clock=clock) as first, process(clock=clock) as second:
        await first.budget.open_account("root", "root", max_microusd=REQUEST_MICROUSD + 100)
        async with anyio.create_task_group() as tasks, second.budget.run("root", "root") as new:
            async with first.budget.run("root", "root") as under_way:
                turn = tasks.start_soon(under_way.spend, quote(first.budget), provider.send)
                await provider.until_open(1)
                start = tasks.start_soon(
                    lambda: new.spend(quote(second.budget), bill_the_most, on_notice=lambda notice: waiting.set())
                )
                await waiting.wait()
                provider.answer()
                await turn.wait()
                await second.budget.report("root", "root")  # It looks while the first run is in its tools.
                last = await under_way.spend(quote(first.budget), bill_the_most)
            await start.wait()
    assert (last.microusd, last.shortfall) == (REQUEST_MICROUSD, None)
    assert start.return_value.reason == "max_usd"


@pytest.mark.parametrize("fate", ["stopped", "dead", "gone away"])
async def test_a_process_that_no_longer_takes_its_turn_blocks_nobody(process, record, monkeypatch, fate):
    monkeypatch.setattr(demands, "LAPSE_MS", 300 if fate == "stopped" else 10**9)
    provider, waiting = Provider(), anyio.Event()
    async with process() as first, process() as second, anyio.create_task_group() as tasks:
        await first.budget.open_account("root", "root", max_microusd=REQUEST_MICROUSD + 100)

        async def wait_for_ever():
            async with second.budget.run("root", "root") as run:
                await run.spend(quote(second.budget), bill_the_most, on_notice=lambda notice: waiting.set())

        async with first.budget.run("root", "root") as run:
            turn = tasks.start_soon(run.spend, quote(first.budget), provider.send)
            await provider.until_open(1)
            waiter = tasks.start_soon(wait_for_ever)
            await waiting.wait()
            may_go_on, is_stopped, transact = anyio.Event(), anyio.Event(), second.engine.record.transact

            async def stand_still(work):
                is_stopped.set()
                await may_go_on.wait()
                return await transact(work)

            if fate != "gone away":
                monkeypatch.setattr(second.engine.record, "transact", stand_still)
                await is_stopped.wait()
            waiter.cancel()
            provider.answer()
            await turn.wait()
        if fate == "dead":
            record.break_locks()
            with suppress(RecordError):  # The first finds its own lock gone too, and takes a new one.
                await first.budget.report("root", "root")
        try:
            with anyio.fail_after(30):
                async with first.budget.run("root", "root") as run:
                    assert (await run.spend(quote(first.budget), bill_little)).shortfall is None
                monkeypatch.setattr(demands, "LAPSE_MS", 10**9)  # A process that comes later needn't wait it out again.
                async with process() as third, third.budget.run("root", "root") as run:
                    assert (await run.spend(quote(third.budget), bill_the_most)).microusd == REQUEST_MICROUSD
        finally:
            may_go_on.set()


async def test_one_process_alone_writes_nothing_about_its_waiting(process, record):
    async with process() as orch, kept_full(orch.budget, turns=1) as provider:
        provider.answer()
        await provider.until_open(HOLDS)
    assert not [body for (body,) in record.sql("SELECT body FROM ledger") if b"demanded" in bytes(body)]


async def test_a_request_that_can_never_fit_is_refused_at_once_and_blocks_nobody(process):
    provider = Provider()
    async with process() as orch, anyio.create_task_group() as tasks:
        budget, notices = orch.budget, []
        await budget.open_account("root", "root", max_microusd=2 * REQUEST_MICROUSD)
        async with budget.run("root", "root") as slow, budget.run("root", "root") as huge:
            turn = tasks.start_soon(slow.spend, quote(budget), provider.send)
            await provider.until_open(1)
            with anyio.fail_after(30):
                too_large = replace(quote(budget), input_bound_tokens=20_000)
                refused = await huge.spend(too_large, bill_the_most, on_notice=notices.append)
                async with budget.run("root", "root") as small:
                    assert isinstance(await small.spend(quote(budget), bill_the_most), Ended)
            provider.answer()
            await turn.wait()
    assert isinstance(refused, Refused) and not notices
    assert (refused.shortfall.least_microusd, refused.shortfall.left_microusd) == (22_560, 22_000)


async def test_a_request_does_not_wait_behind_one_whose_route_has_no_free_slot(process, tmp_path):
    elsewhere = replace(ROUTE, endpoint="http://127.0.0.1:9/v2")
    sign_card(tmp_path, elsewhere, input=1, output=10, cache_read=1, cache_write=1, context_window=100_000)
    stalled, healthy, notices = Provider(), Provider(), []
    async with process(max_in_flight=1) as orch, anyio.create_task_group() as tasks:
        budget = orch.budget
        other = Quote(elsewhere, budget.terms(elsewhere), 1_000, 1_000)
        await budget.open_account("root", "root", max_microusd=2 * REQUEST_MICROUSD + 100)

        async def ask(wanted, send, waiting=None):
            async with budget.run("root", "root") as run:
                await run.spend(wanted, send, on_notice=lambda notice: (notices.append(notice), waiting.set()))

        tasks.start_soon(ask, quote(budget), stalled.send)
        tasks.start_soon(ask, other, healthy.send)
        await stalled.until_open(1)
        await healthy.until_open(1)
        tasks.start_soon(ask, quote(budget), bill_the_most, waiting := anyio.Event())
        await waiting.wait()
        healthy.answer()  # There is money for the waiter now, and still no slot.
        try:
            with anyio.fail_after(30):
                await ask(other, bill_the_most, anyio.Event())
        finally:
            stalled.answer()
    assert notices[0] == MustWait("root")


async def test_a_stalled_provider_leaves_connections_for_the_others(monkeypatch):
    monkeypatch.setattr(engine, "descriptors_for_requests", lambda: 40)
    gate = threading.Event()
    script = lambda request: Say("Done.", gate=None if request.prompt == "Hi" else gate)  # noqa: E731
    async with offline(script, max_in_flight=None) as orch, anyio.create_task_group() as tasks:
        stalled = await orch.start(Agent(MODEL))
        tasks.start_soon(stalled.fan_out, prompts(60))
        await orch.provider.await_requests(34)
        while len(await orch.sessions(parent=stalled.id)) < 60:
            await anyio.lowlevel.checkpoint()
        try:
            with anyio.fail_after(30):
                assert (await (await orch.start(Agent("openai:gpt-5"))).run("Hi")).outcome == "completed"
        finally:
            gate.set()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fan-out", "own tasks", "job"])
@pytest.mark.parametrize("turns", [5, 20])
async def test_money_for_23_items_finishes_most_of_them_however_they_are_started(way, turns):
    def script(request):
        return Say(calls=[Call("step")] if request.turn < turns - 1 else (), text="ok", output_tokens=28_000 // turns)

    async with offline(script, prices=Prices(input=0, output=15), clock=StillClock()) as orch:
        agent = Agent(MODEL, tools=[step], max_output_tokens=30_000 // turns, name="stepper")
        if way == "job":
            job = await orch.jobs.submit(agent, items=prompts(100), max_usd=10)
            await orch.jobs.work(agents={agent.name: agent}, until_idle=True)
            finished = (await orch.jobs.get(job.job_id)).counts["completed"]
        else:
            finished = await count_finished(await orch.start(agent, max_usd=10), prompts(100), way == "own tasks")
    assert finished >= (21 if turns == 20 else 20)  # After 100 first turns, there would be money for 19, or 4.


@pytest.mark.parametrize(("may_go_on", "holds", "expected"), [(False, 60, 50), (True, 60, 32), (True, 8 * 50, 50)])
async def test_many_runs_start_at_once_only_if_they_cannot_go_on_or_there_is_room(process, may_go_on, holds, expected):
    provider, waiting = Provider(), []
    async with process() as orch, anyio.create_task_group() as tasks:
        await orch.budget.open_account("root", "root", max_microusd=holds * REQUEST_MICROUSD)
        wanted = replace(quote(orch.budget), may_go_on=may_go_on)

        async def start():
            async with orch.budget.run("root", "root") as run:
                await run.spend(wanted, provider.send, on_notice=waiting.append)

        for _ in range(50):
            tasks.start_soon(start)
        while len(provider.open) + len(waiting) < 50:
            await orch.budget.report("root", "root")
        at_once = len(provider.open)
        for _ in range(50):
            await provider.until_open(1)
            provider.answer()
    assert at_once == expected


@pytest.mark.parametrize("is_elsewhere", [True, False], ids=["on another route at once", "on theirs in time"])
async def test_a_run_starts_although_many_first_requests_are_stalled(process, tmp_path, monkeypatch, is_elsewhere):
    monkeypatch.setattr(reserves, "FIRST_REPLY_MS", 10**9 if is_elsewhere else 1_000)
    elsewhere = replace(ROUTE, endpoint="http://127.0.0.1:9/v2")
    sign_card(tmp_path, elsewhere, input=1, output=10, cache_read=1, cache_write=1, context_window=100_000)
    stalled, waiting = Provider(), anyio.Event()
    async with process() as orch, anyio.create_task_group() as tasks:
        await orch.budget.open_account("root", "root", max_microusd=60 * REQUEST_MICROUSD)

        async def start(route, send):
            wanted = Quote(route, orch.budget.terms(route), 1_000, 1_000, may_go_on=True)
            async with orch.budget.run("root", "root") as run:
                return await run.spend(wanted, send, on_notice=lambda notice: waiting.set())

        for _ in range(33):
            tasks.start_soon(start, ROUTE, stalled.send)
        await waiting.wait()
        with anyio.move_on_after(30) as patience:
            assert isinstance(await start(elsewhere if is_elsewhere else ROUTE, bill_little), Ended)
        for _ in range(33):
            await stalled.until_open(1)
            stalled.answer()
    assert not patience.cancelled_caught


@pytest.mark.parametrize(
    ("prices", "cache", "wait_seconds"),
    [(Prices(input=3, output=15, cache_read="0.3"), True, 0.05), (OUTPUT_ONLY, True, 600), (PRICES, False, 600)],
    ids=["a cache to warm", "a cache that saves nothing", "no cache"],
)
async def test_a_first_child_that_stalls_does_not_hold_the_others(monkeypatch, prices, cache, wait_seconds):
    monkeypatch.setattr(fan_out, "_WARM_SECONDS", wait_seconds)
    others_came, seen = threading.Event(), Counter()

    async def script(request):
        seen[request.prompt] += 1
        if len(seen) == 8:
            others_came.set()
        while request.prompt == "Task 0" and not others_came.is_set():
            await anyio.sleep(0.005)
        return "Done."

    async with offline(script, prices=prices) as orch:
        root = await orch.start(Agent(MODEL, instructions="Be brief. " * 1_000, settings=ModelSettings(cache=cache)))
        try:
            with anyio.fail_after(30):
                assert outcomes(await root.fan_out(prompts(8))) == {("completed", None): 8}
        finally:
            others_came.set()


@pytest.mark.parametrize(("max_usd", "times_said"), [("0.30", 1), (50, 0)])
async def test_a_fan_out_that_mostly_waited_says_once_what_cap_its_replies_needed(caplog, max_usd, times_said):
    def script(request):
        return Say("Done.", output_tokens=340 if request.prompt == "Task 3" else 20, delay_seconds=0.02)

    async with offline(script, prices=OUTPUT_ONLY) as orch:
        await (await orch.start(Agent(MODEL), max_usd=max_usd)).fan_out(prompts(24))
    said = [record.getMessage() for record in caplog.records if "group_waited" in record.getMessage()]
    assert len(said) == times_said
    assert all("output cap of 340 tokens" in each and "max_output_tokens=8192" in each for each in said)
