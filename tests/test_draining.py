"""A drain with no time limit, in which patience is shortened from 30 s."""

import threading

import anyio
import pytest

from orchestrator import Agent, delegate, tool
from orchestrator.testing import Call, Say, offline

pytestmark = pytest.mark.anyio

MODEL = "anthropic:claude-sonnet-4-5"
TEXT = "word " * 100
# Twice as long as the patience, with gaps that are a small part of it.
STEADY = {"chunks": 100, "chunk_seconds": 0.02}


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr("orchestrator.running.engine.PATIENCE_SECONDS", 1)


async def drained(orch, agent, requests=1):
    session = await orch.start(agent, max_usd=5)
    async with session.stream("Go.") as events:
        await orch.provider.await_requests(requests)
        await orch.drain()
        return session, await events.result()


@pytest.mark.slow
async def test_a_reply_is_read_for_as_long_as_its_bytes_come():
    async with offline(Say(TEXT, **STEADY)) as orch:
        _, result = await drained(orch, Agent(MODEL))
        assert (result.outcome, result.text, result.cost_usd) == ("completed", TEXT, orch.provider.invoice_usd)


async def test_a_drain_time_is_a_total():
    async with offline(Say(TEXT, chunks=100, chunk_seconds=0.5), drain_seconds=0.2) as orch:
        session, result = await drained(orch, Agent(MODEL))
        assert (result.reason, (await session.cost()).reason) == ("shutting_down", "billing_evidence_missing")


@pytest.mark.slow
async def test_a_silent_reply_is_cut():
    async with offline(Say(TEXT, gate=(gate := threading.Event()))) as orch:
        _, result = await drained(orch, Agent(MODEL))
        gate.set()
        assert result.cost_reason == "billing_evidence_missing"


@pytest.mark.slow
async def test_one_pause_of_the_process_cuts_no_reply(monkeypatch):
    monkeypatch.setattr("orchestrator.running.engine.PATIENCE_SECONDS", 2)
    async with offline(Say("Whole.", gate=(gate := threading.Event()))) as orch:
        session = await orch.start(Agent(MODEL), max_usd=5)
        async with session.stream("Go.") as events, anyio.create_task_group() as tasks:
            await orch.provider.await_requests(1)
            tasks.start_soon(orch.drain)
            await orch.engine.draining.wait()
            await session.cost()
            gate.wait(2)  # The event loop stands still for the whole patience.
            await session.cost()
            gate.set()
            assert (await events.result()).cost_usd == orch.provider.invoice_usd


@pytest.mark.slow
async def test_a_tool_is_stopped_after_its_time_while_another_run_reads_on():
    is_running = anyio.Event()

    @tool
    async def hang() -> None:
        """Never return."""
        is_running.set()
        await anyio.sleep_forever()

    async with offline([Call("hang"), Say(TEXT, **STEADY)]) as orch:
        session = await orch.start(Agent(MODEL, tools=[hang]))
        async with session.stream("Hang.") as hanging:
            await is_running.wait()
            _, result = await drained(orch, Agent(MODEL), requests=2)
            assert ((await hanging.result()).reason, result.outcome) == ("shutting_down", "completed")


@pytest.mark.slow
@pytest.mark.parametrize("in_sub_agent", [False, True])
async def test_a_late_reply_is_kept_and_its_calls_run_once_on_resuming(tmp_path, in_sub_agent):
    calls = []

    @tool
    async def pay() -> None:
        """Pay."""
        calls.append(1)

    agent = Agent(MODEL, tools=[pay, delegate()])
    steps = [Call("delegate", tasks=[{"prompt": "Pay."}])] * in_sub_agent + [Say(TEXT, calls=[Call("pay")], **STEADY)]
    async with offline(steps, home=tmp_path) as orch:
        session, result = await drained(orch, agent, requests=len(steps))
        assert (result.reason, result.cost_usd, calls) == ("shutting_down", orch.provider.invoice_usd, [])
    async with offline("Paid.", home=tmp_path) as orch:
        assert ((await (await orch.resume(session.id, agent)).run()).text, calls) == ("Paid.", [1])
