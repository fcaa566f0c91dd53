"""The record behind the real pgbouncer."""

import itertools
import threading
import traceback
from contextlib import ExitStack, contextmanager

import anyio
import psycopg
import pytest

from orchestrator import Agent, Orchestrator, RecordError
from orchestrator.record import postgres_pooling
from orchestrator.testing import Say, offline
from tests.cli.process import command, started
from tests.cli.simulated import MODEL, simulate_fixture  # noqa: F401
from tests.record.servers import PASSWORD, pgbouncer

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=400)
REFUSAL = "pgbouncer, in transaction mode.*pool_mode=session"
LOCKS = "SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database WHERE datname = current_database() AND locktype = 'advisory'"  # noqa: E501
UNTOUCHED = "SELECT current_setting('search_path'), (SELECT count(*) FROM pg_listening_channels())"


@pytest.fixture
def anyio_backend():
    """The record's work is done in threads."""
    return "asyncio"


def client(url):
    return psycopg.connect(url, autocommit=True, prepare_threshold=None)


@contextmanager
def every_server(pooler, count):
    """Clients that keep `count` of the pool's connections, which are made if need be."""
    with ExitStack() as stack:
        clients = [stack.enter_context(client(pooler.url)) for _ in range(count)]
        for each in clients:
            each.execute("BEGIN")
        yield clients


@contextmanager
def kept_busy(pooler, count):
    """Another application, which must notice nothing."""
    over, seen = threading.Event(), set()

    def work():
        with client(pooler.url) as db:
            while not over.is_set():
                seen.add(db.execute("SELECT current_setting('search_path'), pg_sleep(0.001)").fetchone()[0])

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for thread in threads:
            thread.join()
    assert seen <= {'"$user", public'}


async def refusal_of(url, **options):
    with pytest.raises(RecordError) as caught:
        async with Orchestrator(record=url, **options):
            pass
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    return caught


async def until(is_so):
    while not await is_so():
        await anyio.sleep(0.01)


@pytest.mark.parametrize(
    ("mode", "size", "round_robin", "others"),
    [
        ("transaction", 20, 0, 0),
        ("transaction", 1, 0, 0),
        ("transaction", 2, 1, 0),
        ("transaction", 3, 1, 0),
        ("transaction", 1, 0, 3),
        ("transaction", 3, 0, 2),
        ("transaction", 3, 1, 5),
        ("statement", 20, 0, 0),
        ("statement", 2, 1, 3),
    ],
)
async def test_a_pool_that_shares_connections_is_refused_and_left_as_it_was(postgres, mode, size, round_robin, others):
    with pgbouncer(postgres.location, pool_mode="transaction", default_pool_size=size) as pooler:
        with every_server(pooler, min(size, 3)):
            pooler.admin(f"SET server_round_robin = {round_robin}")
        pooler.admin(f"SET pool_mode = '{mode}'")
        with kept_busy(pooler, others):
            for read_only in (False, False, False, True):
                (await refusal_of(pooler.url, read_only=read_only)).match(REFUSAL)
        assert postgres.sql(LOCKS) == postgres.sql("SELECT 1 FROM pg_namespace WHERE nspname = 'orchestrator'") == []
        pooler.admin("SET pool_mode = 'transaction'")
        with every_server(pooler, min(size, 3)) as clients:
            assert {each.execute(UNTOUCHED).fetchone()[0] for each in clients} == {'"$user", public'}


async def test_a_pool_that_happens_to_give_each_client_the_same_server_is_still_refused(postgres, monkeypatch):
    server_of, looks = postgres_pooling.server_of, itertools.count()
    monkeypatch.setattr(postgres_pooling, "server_of", lambda db: id(db) if next(looks) < 10 else server_of(db))
    with pgbouncer(postgres.location, pool_mode="transaction") as pooler:
        (await refusal_of(pooler.url)).match(REFUSAL)
        with client(pooler.url) as db:
            assert db.execute(UNTOUCHED).fetchone() == ('"$user", public', 0)


@pytest.mark.slow
def test_a_command_names_the_cause(postgres, monkeypatch):
    with pgbouncer(postgres.location, pool_mode="transaction") as pooler:
        monkeypatch.setenv("ORCHESTRATOR_RECORD", pooler.url)
        said = command("allowances", "set", "acme", "--max-usd", "5", code=1).stderr
    assert "transaction mode" in said and PASSWORD not in said


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "taken"), [("session", 0), ("transaction", 1)])
async def test_a_pool_with_no_room_is_not_waited_for_without_end(postgres, mode, taken):
    with pgbouncer(postgres.location, pool_mode=mode, default_pool_size=1) as pooler, every_server(pooler, taken):
        (await refusal_of(f"{pooler.url}?connect_timeout=2")).match("pool is full.*pool_size of two")


@pytest.mark.slow
async def test_session_mode_needs_two_connections_even_to_reconnect(postgres):
    with pgbouncer(postgres.location, pool_mode="session", default_pool_size=2, server_round_robin=1) as pooler:
        async with offline("Hello.", record=pooler.url) as orch:
            for _ in range(3):
                session = await orch.start(AGENT, max_usd=1)
                assert (await session.run("Hi.")).outcome == "completed"
                assert (await orch.replay(session.id)).cost.status == "known"
                postgres.break_locks()
        assert postgres.sql(LOCKS) == []


@pytest.mark.slow
async def test_in_session_mode_a_live_process_keeps_its_hold_and_a_killed_one_loses_it(postgres, simulate, monkeypatch):
    provider = simulate(lambda _: Say("Hello.", gate=provider.gate))
    with pgbouncer(postgres.location, pool_mode="session") as pooler:
        monkeypatch.setenv("ORCHESTRATOR_RECORD", pooler.url)
        async with Orchestrator() as orch, Orchestrator(read_only=True) as reader:
            with started("run", "Hi.", *MODEL, "--max-usd", "1"):
                await provider.await_requests(1)
                for each in (orch, reader):
                    [listed] = await each.sessions()
                    assert (listed.state, listed.cost.reason) == ("running", "usage_pending")
            await until(lambda: reader.lost(all=True))
            for each in (reader, orch):
                [listed] = await each.sessions()
                assert (listed.state, listed.cost.reason) == ("interrupted", "billing_evidence_missing")


async def change_mode(pooler, mode, *orchestrators):
    """Returns once each has been refused. One is safe for as long as it happens to meet its own connection."""
    pooler.admin(f"SET pool_mode = '{mode}'")
    for orch in orchestrators:
        with pytest.raises(RecordError, match=REFUSAL), client(pooler.url) as another:
            for turn in range(20):
                await orch.engine.record.transact(lambda sql: sql.query("SELECT 1"))
                await orch.engine.record.read(lambda sql: sql.query("SELECT 1"))
                for _ in range(turn):
                    another.execute("SELECT 1")


@pytest.mark.parametrize("mode", ["transaction", "statement"])
async def test_a_change_of_mode_stops_writes_closes_nothing_and_can_be_undone(postgres, mode):
    gate = threading.Event()
    with pgbouncer(postgres.location, pool_mode="session", server_round_robin=1) as pooler:
        async with (
            offline([Say("One.", gate=gate), "Two."], record=pooler.url, drain_seconds=1) as orch,
            Orchestrator(record=pooler.url, trust=orch.engine.adapters.trust) as other,
        ):
            allowance = await orch.allowance("acme", max_usd=1, on_loss="close")
            session = await orch.start(AGENT, allowance=allowance)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(session.run, "Hi.")
                await orch.provider.await_requests(1)
                await change_mode(pooler, mode, other, orch)
                assert postgres.sql("SELECT seq FROM ledger WHERE position(? IN body) > 0", b'"lost"') == []
                pooler.admin("SET pool_mode = 'session'")
                gate.set()
            assert (await session.run("Again.")).outcome == "completed"
            [now] = await other.allowances()
            assert (now.closed, now.cost.usd) == (None, orch.provider.invoice_usd)
        assert postgres.sql(LOCKS) == []


async def test_leaving_after_a_change_of_mode_leaves_no_lock_in_the_pool(postgres):
    with pgbouncer(postgres.location, pool_mode="session", server_round_robin=1) as pooler:
        async with Orchestrator(record=pooler.url) as orch:
            await change_mode(pooler, "transaction", orch)
        assert postgres.sql(LOCKS) == []
