"""How often a request waits for PostgreSQL, and what sending statements together must not change."""

import logging

import anyio
import pytest

from benchmarks.interfaces._round_trips import CountingRelay
from benchmarks.interfaces.postgres import round_trips
from orchestrator import Agent, RecordError
from orchestrator.testing import offline
from tests.record.servers import pgbouncer

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")
REFUSED = "CHECK (position(CAST('poison' AS BYTEA) IN body) = 0)"


@pytest.mark.parametrize("is_pooled", [False, True])
async def test_each_way_of_making_a_request_takes_this_many_round_trips(postgres, is_pooled, monkeypatch):
    # On a busy machine, a write that waits for the next request's commit would otherwise get one of its own.
    monkeypatch.setattr("actors.budget.supervisor.POLL_SECONDS", 60)
    if is_pooled:
        with pgbouncer(postgres.location, pool_mode="session") as pooler:
            counts = await round_trips(pooler.url)
    else:
        counts = await round_trips(postgres.location)
    assert list(counts.values()) == [[7, 11], [7, 15], [5, 9], [11, 15], [9, 13], [7, 11], [2, 4]]


async def test_a_list_of_trees_that_are_new_to_the_process_takes_no_round_trip_for_each(postgres, tmp_path):
    with CountingRelay(postgres.location) as relay:
        async with offline(lambda _: "Done.", record=relay.url, home=tmp_path) as orch:
            sessions = [await orch.start(AGENT, max_usd=1) for _ in range(12)]
            costs = [(await session.run("Hi. " * number)).cost_usd for number, session in enumerate(sessions, 1)]
        async with offline("Done.", record=relay.url, home=tmp_path) as orch:
            before = relay.round_trips
            assert [each.cost.usd for each in await orch.sessions()] == costs[::-1]
            assert relay.round_trips - before == 6


@pytest.mark.parametrize("refused", ["prompt", "reply"])
async def test_a_write_that_the_server_refuses_fails_its_own_run_alone(postgres, refused, caplog):
    results = {}

    async def run(session, prompt):
        results[prompt] = await session.run(prompt)

    async with offline(lambda request: request.prompt[::-1], record=postgres.location) as orch:
        root = await orch.start(AGENT, max_usd=100)
        sessions = [await root.spawn() for _ in range(4)]
        postgres.sql(f"ALTER TABLE transcripts ADD {REFUSED}")
        async with anyio.create_task_group() as tasks:
            bad = "poison" if refused == "prompt" else "nosiop"
            for session, prompt in zip(sessions, ["a", bad, "b", "c"], strict=True):
                tasks.start_soon(run, session, prompt)
        assert results.pop(bad).reason == "crashed"
        assert [each.outcome for each in results.values()] == ["completed"] * 3
        assert len(orch.provider.requests) == (3 if refused == "prompt" else 4)
        assert (await orch.replay(root.id)).cost.usd == orch.provider.invoice_usd
    assert not [each for each in caplog.records if each.name == "psycopg" and each.levelno >= logging.WARNING]


async def test_connections_that_died_while_idle_are_replaced_unnoticed(postgres):
    async with offline(lambda _: "Done.", record=postgres.location) as orch:
        session = await orch.start(AGENT, max_usd=1)
        for _ in range(2):
            postgres.break_locks()
            assert (await (await orch.resume(session.id, AGENT)).run("Hi.")).text == "Done."
        assert len(await session.messages()) == 4


async def test_work_is_not_repeated_once_its_transaction_has_begun(postgres):
    calls = []

    def work(sql):
        calls.append(sql.lock_trees(["a"]))
        postgres.break_locks()
        sql.defer("INSERT INTO recipes VALUES (?, ?)", ("seal", b""))

    async with offline(lambda _: "Done.", record=postgres.location) as orch:
        with pytest.raises(RecordError):
            await orch.engine.record.transact(work)
    assert (len(calls), postgres.sql("SELECT seal FROM recipes")) == (1, [])
