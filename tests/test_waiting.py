"""Who goes first when money is short."""

import threading
import time
from collections import Counter

import anyio
import pytest

from orchestrator import Agent, Retry, Section, Waiting, tool
from orchestrator.testing import Call, Prices, Reject, Say, offline
from tests.test_ceiling import MODEL, OUTPUT_ONLY, outcomes, prompts, step

pytestmark = pytest.mark.anyio

PRICES = Prices(input=0, output=15)  # A turn of 1,400 tokens costs $0.021, and its hold is $0.123.


class StillClock:
    """It moves only when a test moves it, so the machine's speed lets no reserve expire."""

    def __init__(self):
        self.seconds = time.time()

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return StillClock()


def five_turns(request, gate=None):
    return Say(calls=[Call("step")] if request.turn < 4 else (), text="ok", output_tokens=1_400, gate=gate)


@pytest.mark.slow
@pytest.mark.parametrize("stall_seconds", [0, 30])
async def test_money_finishes_work_instead_of_starting_it(stall_seconds, clock):
    steps = 0

    @tool
    async def step() -> str:
        """Take a step. After every 100, the machine has stood still."""
        nonlocal steps
        steps += 1
        if steps % 100 == 0:
            clock.seconds += stall_seconds
        return "ok"

    async with offline(five_turns, prices=PRICES, clock=clock) as orch:
        root = await orch.start(Agent(MODEL, tools=[step]), max_usd=50)
        results = await root.fan_out(prompts(1_000))
        assert orch.provider.invoice_usd <= 50
    assert outcomes(results)["completed", None] >= 470  # $50 pays for 476 at the very most.


@pytest.mark.slow
async def test_older_runs_that_are_slow_to_begin_take_no_money_from_runs_under_way(clock):
    loading, waiting, results = [], set(), []
    all_loading, may_load, all_waiting = anyio.Event(), anyio.Event(), threading.Event()

    class SlowSource:
        name, max_bytes, max_entries = "slow", 1_000, 1

        async def load(self, query):
            loading.append(query.prompt)
            if len(loading) == 60:
                all_loading.set()
            await may_load.wait()
            return Section(self.name, "", ())

    def hear(event):
        if isinstance(event, Waiting):
            waiting.add(event.session_id)
        if len(waiting) == 60:
            all_waiting.set()

    async def run(prompt, sources):
        session = await root.spawn(agent=Agent(MODEL, tools=[step], sources=sources))
        results.append(await session.run(prompt, on_event=hear))

    async with offline(lambda request: five_turns(request, all_waiting), prices=PRICES, clock=clock) as orch:
        root = await orch.start(Agent(MODEL), max_usd=5)  # Money for 47 runs.
        async with anyio.create_task_group() as runs:
            for prompt in prompts(60):
                runs.start_soon(run, prompt, [SlowSource()])
            await all_loading.wait()
            for prompt in prompts(32):
                runs.start_soon(run, prompt, [])
            await orch.provider.await_requests(32)
            may_load.set()
    assert outcomes(results)["completed", None] == 47


@pytest.mark.slow
@pytest.mark.parametrize("turn", [0, 1, 4])
async def test_an_overloaded_provider_costs_no_finished_work(turn, clock):
    attempts = Counter()

    def script(request):
        attempts[request.prompt] += request.turn == turn
        return Reject(529) if request.turn == turn and attempts[request.prompt] < 3 else five_turns(request)

    async with offline(script, prices=PRICES, clock=clock) as orch:
        root = await orch.start(Agent(MODEL, tools=[step], retry=Retry(first_delay_seconds=0.05)), max_usd=5)
        results = await root.fan_out(prompts(100))
    assert outcomes(results)["completed", None] == 47


@pytest.mark.slow
@pytest.mark.parametrize(("turns", "max_usd", "finished"), [(5, 5, 38), (20, 20, 40), (5, "10.60", 100)])
async def test_a_fan_out_finishes_runs_that_cost_many_times_their_hold(turns, max_usd, finished, clock):
    def script(request):
        return Say(calls=[Call("step")] if request.turn < turns - 1 else (), text="ok", output_tokens=1_400)

    async with offline(script, prices=PRICES, clock=clock) as orch:
        root = await orch.start(Agent(MODEL, tools=[step], max_output_tokens=1_500), max_usd=max_usd)
        results = await root.fan_out(prompts(100))
    # A turn costs $0.021. So the money pays for 47, 47 and 100 at the very most.
    assert outcomes(results)["completed", None] >= finished


async def test_siblings_that_fell_behind_take_no_money_from_those_further_on(clock):
    slow, further_on, waiting = set(prompts(16)), set(), set()
    others_are_ahead, slow_ones_wait = threading.Event(), threading.Event()

    def script(request):
        if request.turn == 0:
            return five_turns(request, others_are_ahead if request.prompt in slow else None)
        further_on.add(request.prompt)
        if len(further_on) == 6:
            others_are_ahead.set()
        return five_turns(request, slow_ones_wait)

    def hear(event):
        if isinstance(event, Waiting):
            waiting.add(event.session_id)
        if len(waiting) == 80:
            slow_ones_wait.set()

    async with offline(script, prices=PRICES, clock=clock) as orch:
        root = await orch.start(Agent(MODEL, tools=[step], max_output_tokens=1_500), max_usd=5)
        results = await root.fan_out(prompts(100), on_event=hear)
    assert outcomes(results)["completed", None] >= 38  # $5 pays for 47 at the very most.


@pytest.mark.slow
async def test_tools_that_wait_for_runs_not_yet_started_do_not_hold_the_ceiling():
    arrived, everyone = 0, anyio.Event()

    @tool
    async def meet() -> str:
        """Wait for the others."""
        nonlocal arrived
        arrived += 1
        if arrived == 4:
            everyone.set()
        await everyone.wait()
        return "ok"

    def script(request):
        return Say(calls=[] if request.turn else [Call("meet")], text="ok", output_tokens=1)

    async with offline(script, prices=OUTPUT_ONLY) as orch:
        root = await orch.start(Agent(MODEL, tools=[meet]), max_usd="0.20")  # Room for two holds.
        assert outcomes(await root.fan_out(prompts(4))) == {("completed", None): 4}


async def test_a_large_request_does_not_starve_behind_small_ones():
    async with offline(Say("Done.", output_tokens=1, delay_seconds=0.005), prices=OUTPUT_ONLY) as orch:
        root = await orch.start(Agent(MODEL, max_output_tokens=10_000), max_usd=1)

        async def keep_asking():
            while True:
                await (await root.spawn()).run("Small")

        async with anyio.create_task_group() as small:
            for _ in range(15):
                small.start_soon(keep_asking)
            await orch.provider.await_requests(20)
            large = await (await root.spawn(agent=Agent(MODEL, max_output_tokens=60_000))).run("Large")
            small.cancel_scope.cancel()
        [sent] = [request for request in orch.provider.requests if request.prompt == "Large"]
    assert (large.outcome, sent.max_output_tokens) == ("completed", 60_000)


async def test_a_waiter_at_one_childs_ceiling_blocks_no_sibling():
    gate = threading.Event()
    script = lambda request: Say("Done.", output_tokens=1, gate=gate if request.prompt == "Slow" else None)  # noqa: E731
    async with offline(script, prices=OUTPUT_ONLY) as orch:
        root = await orch.start(Agent(MODEL), max_usd=10)
        tight = await root.spawn(max_usd="0.10")
        async with (await tight.spawn()).stream("Slow") as slow:
            await orch.provider.await_requests(1)
            async with (await tight.spawn()).stream("Waits") as waiting:
                async for event in waiting:
                    if isinstance(event, Waiting):
                        assert (await (await root.spawn()).run("Free")).outcome == "completed"
                        gate.set()
            await slow.result()
        assert [request.prompt for request in orch.provider.requests] == ["Slow", "Free", "Waits"]


@pytest.mark.slow
async def test_a_job_finishes_about_as_much_as_a_fan_out_of_the_same_work(clock):
    def script(request):
        return Say(calls=[Call("step")] if request.turn < 19 else (), text="ok", output_tokens=1_400)

    async with offline(script, prices=PRICES, clock=clock) as orch:
        agent = Agent(MODEL, tools=[step], name="stepper")
        job = await orch.jobs.submit(agent, items=prompts(100), max_usd=10, concurrency=100)
        await orch.jobs.work(agents={"stepper": agent}, until_idle=True)
        by_job = (await orch.jobs.get(job.job_id)).counts["completed"]
        by_fan_out = outcomes(await (await orch.start(agent, max_usd=10)).fan_out(prompts(100)))["completed", None]
    assert by_job >= by_fan_out - 2 >= 12  # $10 pays for 23 at the very most.
