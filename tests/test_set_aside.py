"""A reply whose caller has gone is booked and set aside, so that going on doesn't pay for it again."""

import threading
from contextlib import suppress
from functools import partial

import anyio
import pytest

from orchestrator import Agent, Prompt, RecordError, TextDelta, tool
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Call, Say, offline
from tests.test_cancellation import cancel_in_mid_stream, settled_cost
from tests.test_erase import stored

pytestmark = pytest.mark.anyio

AGENT = Agent(EXAMPLE)


@pytest.fixture
def opened(record, tmp_path):
    return partial(offline, record=record.location, home=tmp_path)


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_going_on_waits_for_the_reply_that_is_still_coming(opened, elsewhere):
    gate = threading.Event()
    async with opened([Say("A long answer.", gate=gate)]) as orch, opened([]) as other:
        session = await orch.start(AGENT, max_usd=1)
        await cancel_in_mid_stream(session)
        assert (await session.cost()).reason == "usage_pending"
        heir = await other.resume(session.id, AGENT) if elsewhere else session
        async with heir.stream() as events:
            assert (await anext(events)).type == "started"
            assert (await heir.cost()).reason == "usage_pending"
            gate.set()
            result = await events.result()
    assert (result.outcome, result.text, result.cost_usd) == ("completed", "A long answer.", orch.provider.invoice_usd)
    assert len(orch.provider.requests) == 1


async def test_its_calls_run_once_after_a_restart(opened):
    gate, paid = threading.Event(), []

    @tool
    def pay() -> str:
        """Pay."""
        paid.append(1)
        return "Paid."

    agent = Agent(EXAMPLE, tools=[pay])
    async with opened([Say("Paying now.", calls=[Call("pay")], gate=gate)]) as orch:
        session = await orch.start(agent, max_usd=1)
        await cancel_in_mid_stream(session)
        gate.set()
    async with opened(["Done."]) as orch:
        session = await orch.resume(session.id, agent)
        assert (await session.run()).text == (await session.run()).text == "Done."
    assert (paid, orch.provider.requests[0].tool_results[0].text) == ([1], "Paid.")


@pytest.mark.parametrize("has_landed", [True, False])
async def test_a_new_prompt_drops_it(opened, has_landed):
    gate = threading.Event()
    async with opened([Say("Old answer.", gate=gate), "New answer."]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await cancel_in_mid_stream(session)
        if has_landed:
            gate.set()
            await settled_cost(session)
        assert (await session.run("Other")).text == "New answer."
        gate.set()
        assert (await settled_cost(session)).usd == orch.provider.invoice_usd
        assert (await session.run()).text == "New answer."
        assert (await session.messages())[:2] == [Prompt("Hi"), Prompt("Other")]


@pytest.mark.parametrize("has_landed", [True, False])
async def test_erasing_removes_it(opened, record, has_landed):
    gate = threading.Event()
    async with opened([Say("It is zebra-7731.", gate=gate)]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await cancel_in_mid_stream(session)
        if has_landed:
            gate.set()
            await settled_cost(session)
        await orch.erase(session.id)
        gate.set()
        await settled_cost(session)
        assert b"zebra" not in stored(record)


async def test_a_cancelled_keyed_fan_out_pays_for_each_reply_once(opened):
    gate, prompts = threading.Event(), [f"Item {number}" for number in range(6)]
    async with opened(lambda request: Say(f"Done {request.prompt}", gate=gate)) as orch:
        session = await orch.start(AGENT, max_usd=5)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(session.fan_out, prompts, key="batch"))
            await orch.provider.await_requests(6)
            tasks.cancel_scope.cancel()
        gate.set()
        results = await session.fan_out(prompts, key="batch")
    assert [result.text for result in results] == [f"Done {prompt}" for prompt in prompts]
    assert len(orch.provider.requests) == 6


@pytest.mark.slow
@pytest.mark.parametrize("max_usd", [5, None])
async def test_a_keyed_fan_out_pays_for_each_reply_once_when_the_database_restarts(postgres, cluster, max_usd):
    first, rest, speaking, all_speak = threading.Event(), threading.Event(), set(), anyio.Event()
    prompts = [f"Item {number}" for number in range(6)]

    def hear(event):
        if isinstance(event, TextDelta):
            speaking.add(event.session_id)
            if len(speaking) == len(prompts):
                all_speak.set()

    async def outage():
        await all_speak.wait()
        await anyio.to_thread.run_sync(cluster.stop)
        try:
            first.set()
            with pytest.raises(RecordError):
                while True:
                    await session.cost()
            await anyio.wait_all_tasks_blocked()
        finally:
            await anyio.to_thread.run_sync(cluster.start)
            rest.set()

    def script(request):
        return Say(f"Done {request.prompt}", gate=first if request.prompt == prompts[0] else rest)

    async with offline(script, record=postgres.location) as orch:
        session = await orch.start(AGENT, max_usd=max_usd)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(outage)
            with suppress(RecordError):
                await session.fan_out(prompts, key="batch", on_event=hear)
        results = await session.fan_out(prompts, key="batch")
        assert [result.text for result in results] == [f"Done {prompt}" for prompt in prompts]
        assert (len(orch.provider.requests), (await session.cost()).usd) == (6, orch.provider.invoice_usd)


@pytest.mark.slow
async def test_a_call_whose_reply_landed_in_an_outage_runs_when_the_session_goes_on(postgres, cluster):
    gate, pay = threading.Event(), tool(lambda: "Paid.", name="pay")
    async with offline([Say("Paying.", calls=[Call("pay")], gate=gate), "Done."], record=postgres.location) as orch:
        session = await orch.start(Agent(EXAMPLE, tools=[pay]), max_usd=1)
        async with session.stream("Pay.") as events:
            await orch.provider.await_requests(1)
            cluster.stop()
            try:
                gate.set()
                with pytest.raises(RecordError):
                    await events.result()
            finally:
                await anyio.to_thread.run_sync(cluster.start)
        assert (await session.run()).text == "Done."
    assert orch.provider.requests[1].tool_results[0].text == "Paid."
