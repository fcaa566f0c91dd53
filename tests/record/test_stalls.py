"""Time limits and cancelling while the record doesn't answer. It stays frozen until the call has returned."""

import fcntl
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import anyio
import pytest

from orchestrator import Agent, Orchestrator, RecordError
from orchestrator.testing import Say, offline
from tests.jobs.batches import tickets, working
from tests.record.freezing import Locked, Relayed, freezable  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(50)]

AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=256)


@pytest.fixture(autouse=True)
def short_stalls(monkeypatch):
    monkeypatch.setattr("orchestrator.record.threads.STALL_SECONDS", 0.3)


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


async def until(is_so):
    while not await is_so():
        await anyio.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("ended_by", ["max_seconds", "cancel"])
async def test_a_run_and_its_orchestrator_end_and_unwritten_usage_counts_as_lost(freezable, tmp_path, gate, ended_by):  # noqa: F811
    agent = replace(AGENT, max_seconds=1.5 if ended_by == "max_seconds" else None)
    options = {"home": tmp_path, "record": freezable.location}
    with ExitStack() as freeze:
        async with offline(["First.", Say("Second.", gate=gate)], drain_seconds=0.1, **options) as orch:
            session = await orch.start(AGENT, max_usd=1)
            first, session.agent = await session.run("One."), agent
            async with session.stream("Two.") as events:
                await orch.provider.await_requests(2)
                freeze.enter_context(freezable.frozen())
                gate.set()
                if ended_by == "cancel":
                    await session.cancel()
                result = await events.result()
    assert result.reason == ("cancelled" if ended_by == "cancel" else "max_seconds")
    assert (result.cost_usd, result.known_usd, result.upper_bound_usd) == (None, first.cost_usd, None)
    assert result.max_usd == 1 and "record didn't answer" in result.warnings[0]
    async with offline([], **options) as later:

        async def is_lost():
            return (await (await later.resume(session.id)).cost()).reason != "usage_pending"

        await until(is_lost)
        [lost] = await later.lost(session.id)
        cost = await (await later.resume(session.id)).cost()
        assert (cost.reason, cost.known_usd) == ("billing_evidence_missing", first.cost_usd)
        assert lost.request_id and orch.provider.invoice_usd <= cost.upper_bound_usd


@pytest.mark.slow
async def test_a_run_that_cannot_claim_its_session_sends_nothing_and_the_session_goes_on_later(freezable):  # noqa: F811
    async with offline("Hello.", record=freezable.location) as orch:
        session = await orch.start(replace(AGENT, max_seconds=0.1), max_usd=1)
        with freezable.frozen():
            result = await session.run("Hi.")
            with pytest.raises(RecordError, match="doesn't answer"):
                await session.fork()
        assert (result.reason, result.cost_status, result.max_usd) == ("max_seconds", "unknown", 1)
        assert "sent nothing" in result.message and not orch.provider.requests
        session.agent = AGENT
        assert (await session.run("Hi.")).cost_usd == orch.provider.invoice_usd


async def test_usage_is_written_if_the_record_answers_before_the_drain_ends(record, gate):
    async with offline(Say("Whole.", gate=gate), record=record.location) as orch:
        session = await orch.start(AGENT, max_usd=1)
        async with session.stream("Hi.") as events:
            await orch.provider.await_requests(1)
            with Locked(record).frozen():
                gate.set()
                await session.cancel()
                assert (await events.result()).cost_usd is None
        await orch.drain()
        assert (await session.cost()).usd == orch.provider.invoice_usd
        assert len(orch.provider.requests) == 1


@pytest.mark.slow
async def test_a_drain_with_no_time_limit_gives_up_on_a_silent_record(freezable, gate, monkeypatch):  # noqa: F811
    monkeypatch.setattr("orchestrator.running.engine.PATIENCE_SECONDS", 0.4)
    async with offline(Say("Whole.", gate=gate), record=freezable.location) as orch:
        await orch.jobs.submit(AGENT, items=tickets(2), max_usd=1)
        with ExitStack() as freeze:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(orch.jobs.work)
                await orch.provider.await_requests(2)
                freeze.enter_context(freezable.frozen())
                gate.set()
                await orch.drain()
            assert len(orch.provider.requests) == 2


async def test_a_cancelled_worker_returns_and_its_items_are_free_once_the_record_answers(freezable, gate):  # noqa: F811
    async with offline(Say("Slow.", gate=gate), record=freezable.location) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(3))
        with ExitStack() as freeze:
            async with working(orch):
                await orch.provider.await_requests(3)
                freeze.enter_context(freezable.frozen())
        assert (await orch.jobs.cancel((await orch.jobs.submit(AGENT, "Other.")).job_id)).state == "cancelled"
        assert (await orch.jobs.get(job.job_id)).counts == {"queued": 3}


async def test_a_submission_cancelled_meanwhile_is_cut_short_once_the_record_answers(freezable, monkeypatch):  # noqa: F811
    monkeypatch.setattr("orchestrator.record.jobs.intake.PART_ITEMS", 5)
    monkeypatch.setattr("orchestrator.record.jobs.intake._PAUSE_SECONDS", 3_600)
    async with offline([], record=freezable.location) as orch:
        with ExitStack() as freeze:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(partial(orch.jobs.submit, AGENT, items=tickets(8)))
                await until(orch.jobs.list)
                freeze.enter_context(freezable.frozen())
                tasks.cancel_scope.cancel()
        [job] = await orch.jobs.list()
        assert (await orch.jobs.wait(job.job_id)).state == "failed"


@pytest.mark.slow
async def test_an_item_whose_time_went_on_a_frozen_record_goes_on_later(record, gate):
    async with offline(Say("Whole.", gate=gate), record=record.location) as orch, working(orch):
        job = await orch.jobs.submit(replace(AGENT, max_seconds=1.5), "Hi.", max_usd=1)
        await orch.provider.await_requests(1)
        with Locked(record).frozen():
            gate.set()
            await orch.engine.runs.wait_until_none()
        done = await orch.jobs.wait(job.job_id)
        assert (done.state, done.cost_usd, len(orch.provider.requests)) == ("completed", orch.provider.invoice_usd, 1)


async def test_a_cancelled_write_returns_and_is_not_made_later(freezable):  # noqa: F811
    async with offline("Hi.", record=freezable.location) as orch:
        record = orch.engine.record
        with freezable.frozen(), anyio.move_on_after(0.1) as scope:
            await record.transact(lambda sql: sql.execute("INSERT INTO recipes VALUES ('late', ?)", (b"",)))
        assert scope.cancelled_caught
        assert not await record.transact(lambda sql: sql.query("SELECT * FROM recipes"))


@pytest.mark.slow
async def test_a_record_that_is_only_busy_is_waited_for_past_the_drain_time():
    async with offline("Hi.", drain_seconds=0) as orch:
        await orch.drain()
        assert await orch.engine.record.transact(lambda sql: threading.Event().wait(0.8) or "written") == "written"


async def test_opening_can_be_cancelled_while_another_process_is_stuck_opening(tmp_path):
    (tmp_path / "record.db-owners").mkdir()
    opening = partial(Orchestrator, record=tmp_path / "record.db")
    folder = os.open(tmp_path / "record.db-owners", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    with anyio.move_on_after(0.2) as scope:
        async with opening():
            pytest.fail("It opened.")
    os.close(folder)
    assert scope.cancelled_caught
    async with opening() as orch:
        assert await orch.sessions() == []


async def test_opening_can_be_cancelled_while_postgresql_is_silent(postgres):
    with ExitStack() as stack:
        relayed = Relayed(postgres, stack)
        with relayed.frozen(), anyio.move_on_after(0.2) as scope:
            async with Orchestrator(record=relayed.location + "?connect_timeout=3600"):
                pytest.fail("It opened.")
        assert scope.cancelled_caught


@pytest.mark.slow
@pytest.mark.parametrize("ended_by", ["max_seconds", "cancel"])
async def test_a_fan_out_ends_though_it_has_children_still_to_make(record, gate, ended_by):
    agent = replace(AGENT, max_seconds=1 if ended_by == "max_seconds" else None)
    async with offline(Say("Slow.", gate=gate), record=record.location, drain_seconds=0) as orch:
        session = await orch.start(AGENT, max_usd=1)

        async def fan_out():
            with pytest.raises(RecordError, match="doesn't answer"):
                await session.fan_out(["a", "b", "c"], agent=agent, concurrency=1)

        with ExitStack() as freeze:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(fan_out)
                await orch.provider.await_requests(1)
                freeze.enter_context(Locked(record).frozen())
                if ended_by == "cancel":
                    await session.cancel()


@pytest.mark.slow
async def test_starting_and_resuming_keep_to_the_agents_time_limit(freezable):  # noqa: F811
    async with offline([], record=freezable.location) as orch:
        session, hasty = await orch.start(AGENT), replace(AGENT, max_seconds=0.1)
        start = partial(orch.start, hasty)
        with freezable.frozen():
            for opening in (start, partial(start, history=session.id), partial(orch.resume, session.id, hasty)):
                with pytest.raises(RecordError, match="doesn't answer"):
                    await opening()
