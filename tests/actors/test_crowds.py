"""More asks than one cycle takes, and more trees and accounts than memory keeps."""

import gc
import weakref

import anyio
import pytest

from actors.budget import cycle, stored_ledger, supervisor
from actors.budget.admission import Refused
from actors.cost import KnownCost
from actors.dispatch.endings import Lost, Metered, NeverSent
from actors.errors import RecordError
from actors.usage import Usage
from simulation.record import Change
from tests.actors.test_ledger import FAILURE, USAGE
from tests.actors.test_supervisor import settle, staged

pytestmark = pytest.mark.anyio

BATCH, CROWD = 4, 10


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(supervisor, "BATCH", BATCH)


async def behind_a_commit(stage, act):
    """Gives what `act` gave. All that it has posted reaches the supervisor at once, when the gate is set."""
    stage.record.gate = anyio.Event()
    stage.tasks.start_soon(stage.cost)
    await settle()
    acted = act()
    await settle()
    return acted


async def crowd_behind_a_commit(stage):
    runs = [await stage.run() for _ in range(CROWD)]
    return await behind_a_commit(stage, lambda: [stage.ask(run) for run in runs])


async def test_a_crowd_is_admitted_a_batch_at_a_time_and_all_of_it_is_booked(monkeypatch):
    appended, append = [], Change.append_entries
    async with staged(10**9) as stage:
        calls = await crowd_behind_a_commit(stage)
        monkeypatch.setattr(Change, "append_entries", lambda *it: appended.append(len(it[2])) or append(*it))
        stage.record.gate.set()
        await settle()
        assert all(call.sent for call in calls)
        for call in calls:
            call.end(Metered(USAGE))
        costs = [(await call.answer.receive()).microusd for call in calls]
        assert appended[:3] == [4, 4, 2]
        assert await stage.cost() == KnownCost(sum(costs))


async def test_a_drain_does_not_wait_behind_a_crowd():
    async with staged(10**9) as stage:
        calls = await crowd_behind_a_commit(stage)
        drained = stage.budget.drain()
        stage.record.gate.set()
        await drained.receive()
        assert [await call.answer.receive() for call in calls] == [Refused("shutting_down")] * CROWD


async def test_a_failed_commit_fails_those_that_wait_for_a_later_one_and_does_none_of_their_work():
    done = []

    async def commit():
        with pytest.raises(RecordError):
            await stage.budget.commit(["root"], done.append)

    async with staged(10**9) as stage:
        calls = await crowd_behind_a_commit(stage)
        stage.tasks.start_soon(commit)
        await settle()
        first, stage.record.gate = stage.record.gate, anyio.Event()
        first.set()
        await settle()
        stage.record.is_full = True
        stage.record.gate.set()
        for call in calls:
            with pytest.raises(RecordError):
                await call.answer.receive()
        stage.record.is_full = False
        assert await stage.cost() == KnownCost(0)
        assert not done and not any(call.sent for call in calls)


async def test_a_loss_at_the_end_of_a_crowd_of_endings_closes_the_ceiling_before_anything_else_is_sent():
    async with staged(10**9) as stage:
        *metered, lost = await crowd_behind_a_commit(stage)
        stage.record.gate.set()
        await settle()
        later = await stage.run()

        def end_and_ask():
            for call in metered:
                call.end(Metered(USAGE))
            lost.end(Lost(FAILURE))
            return stage.ask(later)

        call = await behind_a_commit(stage, end_and_ask)
        stage.record.gate.set()
        assert (await call.answer.receive()).reason == "billing_evidence_missing"
        assert not call.sent


async def test_the_accounts_that_one_cycle_needs_are_read_together(monkeypatch):
    monkeypatch.setattr(stored_ledger, "CHECKPOINT_EVERY_ENTRIES", 1)
    read, accounts = [], {"a": 1, "b": 2, "c": 3}
    async with staged(None) as stage:
        for account, limit in accounts.items():
            await stage.budget.open_account("root", account, max_microusd=limit)
        stage.supervisor.cycles.forget()
        await stage.cost()
        parts = stage.record.disk.checkpoints
        monkeypatch.setattr(Change, "checkpoint_part", lambda _, tree, key: read.append(key) or parts.get((tree, key)))
        monkeypatch.setattr(
            Change, "checkpoint_parts", lambda _, tree, keys: read.append(keys) or {k: parts[tree, k] for k in keys}
        )
        statements = await stage.budget.statements([("root", account) for account in accounts])
        assert [each.ceilings[0].max_microusd for each in statements] == [1, 2, 3]
        assert read == [["a", "b", "c"]]
        await stage.budget.tighten("root", "a", 0)
        stage.supervisor.cycles.ledgers["root"].ledger.parts.clear()
        assert (await stage.budget.statement("root", "a")).ceilings[0].max_microusd == 0


async def test_a_tree_that_leaves_memory_is_freed_without_the_collector(monkeypatch):
    monkeypatch.setattr(cycle, "IDLE_TREES_IN_MEMORY", 1)
    gc.disable()
    try:
        async with staged(None) as stage:
            ledger = weakref.ref(stage.supervisor.cycles.ledgers["root"].ledger)
            await stage.budget.open_account("other", "other")
            assert ledger() is None
    finally:
        gc.enable()


async def test_a_write_after_a_slow_tool_still_shares_the_next_requests_commit(monkeypatch):
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0)  # So that a poll is overdue, as after a long tool call.
    changes = []
    async with staged(None) as stage:
        run = await stage.run()
        monkeypatch.setattr(supervisor, "POLL_SECONDS", 1_000)
        run.write(changes.append)
        await settle()
        assert not changes
        call = stage.ask(run)
        await settle()
        assert call.sent and [len(change.appended["root"]) for change in changes] == [1]


@pytest.mark.parametrize("cause", ["a loss", "a bill above its hold", "a loss during the metering"])
async def test_a_request_that_is_still_connecting_is_withdrawn_before_a_crowds_usage_is_all_metered(cause):
    async with staged(10**9) as stage:
        closing, *others = await crowd_behind_a_commit(stage)
        stage.record.gate.set()
        connecting = stage.ask(await stage.run(), connected=False)
        await settle()
        ask, batches = stage.metering.ask, []

        async def meter(samples):
            batches.append(samples)
            if len(batches) == 1 and cause == "a loss during the metering":
                closing.end(Lost(FAILURE))
            elif len(batches) == (1 if cause == "a loss" else 2):
                connecting.connected.set()
            for _ in range(10):
                await anyio.lowlevel.checkpoint()
            return await ask(samples)

        def end():
            if cause != "a loss during the metering":
                closing.end(Lost(FAILURE) if cause == "a loss" else Metered(Usage(output_tokens=10**5)))
            stage.tasks.start_soon(end_the_others)

        async def end_the_others():
            await anyio.lowlevel.checkpoint()  # So that they come second.
            for call in others:
                call.end(Metered(USAGE))

        stage.metering.ask = meter
        await behind_a_commit(stage, end)
        stage.record.gate.set()
        await settle()
        assert len(batches) == 3 and not connecting.sent
        assert isinstance((await connecting.answer.receive()).ending, NeverSent)
