"""Cancelling, slow readers, shutting down, and a record that fails."""

import gc
import resource
import threading
import tracemalloc

import anyio
import pytest

from orchestrator import Agent, Finished, Overloaded, Prompt, RecordError, SessionBusy, ShuttingDown, TextDelta, tool
from orchestrator.testing import Call, RateLimit, Say, offline

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")


async def settled_cost(session):
    while (cost := await session.cost()).reason == "usage_pending":
        pass
    return cost


async def cancel_in_mid_stream(session, prompt="Hi"):
    with anyio.CancelScope() as scope:
        await session.run(prompt, on_event=lambda event: isinstance(event, TextDelta) and scope.cancel())
    assert scope.cancelled_caught


async def test_a_cancelled_caller_returns_at_once_and_the_reply_is_booked_and_set_aside():
    gate = threading.Event()
    async with offline([Say("A long answer.", gate=gate), "Next."]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await cancel_in_mid_stream(session)
        assert (await session.cost()).reason == "usage_pending"
        gate.set()
        assert (await settled_cost(session)).usd == orch.provider.invoice_usd > 0
        assert await session.messages() == [Prompt("Hi")]
        assert (await session.run()).text == "A long answer."


async def test_with_no_ceiling_a_cancelled_request_is_dropped_and_its_cost_is_unknown():
    async with offline(Say("A long answer.", gate=threading.Event())) as orch:
        session = await orch.start(AGENT)
        await cancel_in_mid_stream(session)
        cost = await settled_cost(session)
        assert cost.reason == "billing_evidence_missing" and cost.upper_bound_usd >= orch.provider.invoice_usd


async def test_an_abandoned_reply_does_not_speak_into_the_next_run():
    gate, heard = threading.Event(), []
    async with offline([Say("Old old old.", gate=gate), Say("New.", delay_seconds=0.05)]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await cancel_in_mid_stream(session)
        gate.set()
        result = await session.run("Again", on_event=heard.append)
    assert result.text == "".join(event.text for event in heard if isinstance(event, TextDelta)) == "New."


async def test_a_reader_that_stops_reading_delays_nothing_and_gets_the_text_merged():
    async with offline(Say("word " * 500, chunks=200)) as orch:
        session = await orch.start(AGENT, max_usd=1)
        async with session.stream("Hi") as events:
            assert (await events.result()).cost_usd == orch.provider.invoice_usd
            unread = [event async for event in events]
    assert [event.text for event in unread if isinstance(event, TextDelta)] == ["word " * 500]
    assert isinstance(unread[-1], Finished)


async def test_a_stream_may_be_left_early_in_another_task():
    gate = threading.Event()
    async with offline([Say("A long answer.", gate=gate), "Next."]) as orch:
        session = await orch.start(AGENT, max_usd=1)

        async def deltas():
            async with session.stream("Hi") as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        yield event

        reader = deltas()
        for move in (reader.__anext__, reader.aclose):
            async with anyio.create_task_group() as another:
                another.start_soon(move)
        gate.set()
        await settled_cost(session)
        assert (await session.run()).cost_usd == orch.provider.invoice_usd
    assert not [
        task for task in anyio.get_running_tasks() if "orchestrator" in str(task.name) and "test" not in task.name
    ]


async def test_cancel_ends_a_fan_out_with_results():
    async with offline(Say("A long answer.", gate=(gate := threading.Event()))) as orch:
        session = await orch.start(AGENT, max_usd=5)

        async def cancel_soon():
            await orch.provider.await_requests(2)
            await session.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_soon)
            results = await session.fan_out(["One", "Two", "Three", "Four"], concurrency=2)
        gate.set()
        assert [result.outcome for result in results] == ["cancelled"] * 4
        assert (await settled_cost(session)).usd == orch.provider.invoice_usd
        assert len(orch.provider.requests) == 2


async def test_a_cancel_right_after_a_stream_opens_reaches_its_run():
    async with offline("Done.") as orch:
        session = await orch.start(AGENT, max_usd=1)
        async with session.stream("Hi") as events:
            await session.cancel()
            assert (await events.result()).outcome == "cancelled"
        assert not orch.provider.requests


async def test_a_cancel_during_backoff_is_never_retried():
    async with offline([RateLimit(30)]) as orch:
        session = await orch.start(AGENT, max_usd=1)
        async with session.stream("Hi") as events:
            async for event in events:
                if event.type == "retrying":
                    await session.cancel()
            result = await events.result()
    assert (result.outcome, result.cost_usd) == ("cancelled", 0)


async def test_a_session_is_busy_only_while_it_runs():
    gate = threading.Event()
    async with offline(Say("Done.", gate=gate), max_runs=2) as orch:
        session = await orch.start(AGENT, max_usd=1)
        twin = await orch.resume(session.id, AGENT)
        async with session.stream("One") as first:
            await orch.provider.await_requests(1)
            with pytest.raises(SessionBusy):
                await twin.run("Two")
            async with (await session.spawn()).stream("Other") as second:
                await orch.provider.await_requests(2)
                with pytest.raises(Overloaded):
                    await (await session.spawn()).run("One too many")
                gate.set()
                await first.result(), await second.result()
        await twin.run("Two")
        assert [message.text for message in orch.provider.requests[-1].messages] == ["One", "Done.", "Two"]


@pytest.mark.parametrize("finishes", [True, False])
async def test_leaving_drains_and_records_what_remains_as_lost(tmp_path, finishes):
    gate = threading.Event()
    with pytest.raises(KeyError):  # The block's own error comes out unwrapped.
        async with offline(Say("A long answer.", gate=gate), home=tmp_path, drain_seconds=60 * finishes) as orch:
            session = await orch.start(AGENT, max_usd=1)
            await cancel_in_mid_stream(session)
            if finishes:
                threading.Timer(0.05, gate.set).start()
            raise KeyError
    with pytest.raises(ShuttingDown):
        await session.run("More")
    async with offline([], home=tmp_path) as later:
        cost = await (await later.resume(session.id)).cost()
    assert (cost.usd, cost.reason) == (
        (orch.provider.invoice_usd, None) if finishes else (None, "billing_evidence_missing")
    )


async def test_cancelling_the_whole_block_still_drains(tmp_path):
    gate = threading.Event()
    with anyio.CancelScope() as scope:
        async with offline(Say("A long answer.", gate=gate), home=tmp_path) as orch:
            session = await orch.start(AGENT, max_usd=1)

            def interrupt(event):
                if isinstance(event, TextDelta) and not scope.cancel_called:
                    scope.cancel()
                    threading.Timer(0.05, gate.set).start()

            await session.run("Hi", on_event=interrupt)
    async with offline([], home=tmp_path) as later:
        assert (await (await later.resume(session.id)).cost()).usd == orch.provider.invoice_usd


async def test_a_full_disk_reaches_the_consumer_stops_sending_and_loses_nothing():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    calls = []

    @tool
    async def fill_the_disk() -> str:
        """Use up the room."""
        calls.append(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        return "the tool's result"

    async with offline([Call("fill_the_disk"), "Done."]) as orch:
        session = await orch.start(Agent(AGENT.model, tools=[fill_the_disk]), max_usd=1)
        try:
            with pytest.raises(RecordError, match="disk has room"):
                async with session.stream("Hi") as events:
                    async for _ in events:
                        pass
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert len(orch.provider.requests) == 1
        result = await session.run()
        assert (result.text, result.cost_usd, calls) == ("Done.", orch.provider.invoice_usd, [1])
        assert orch.provider.requests[-1].tool_results[0].text == "the tool's result"


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("one_tree", [True, False])
async def test_finished_sessions_leave_memory(anyio_backend, one_tree):
    async with offline("Done.") as orch:
        root = await orch.start(AGENT, max_usd=1_000)

        async def work():
            for _ in range(12):
                await (await (root.spawn() if one_tree else orch.start(AGENT, max_usd=1))).run("Hi")

        async def bytes_after_600_more():
            async with anyio.create_task_group() as workers:
                for _ in range(50):
                    workers.start_soon(work)
            gc.collect()
            ours = [tracemalloc.Filter(True, "*/actors/*"), tracemalloc.Filter(True, "*/orchestrator/*")]
            snapshot = tracemalloc.take_snapshot().filter_traces([*ours, tracemalloc.Filter(False, "*/testing/*")])
            return sum(trace.size for trace in snapshot.traces)

        tracemalloc.start()
        try:
            first, _, third = [await bytes_after_600_more() for _ in range(3)]
        finally:
            tracemalloc.stop()
    assert third - first < 1_200 * 200  # An account alone is more than twice that for each session.
