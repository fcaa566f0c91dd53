"""What only PostgreSQL can do, or get wrong."""

import secrets
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

import anyio
import pytest

from actors.ports import Sealed
from orchestrator import Agent, Orchestrator, RecordError, UsageError
from orchestrator.record import sessions
from orchestrator.record.location import find_record
from orchestrator.testing import Call, Say, offline
from simulation.cards import Keys

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")


@pytest.fixture
async def database(postgres, tmp_path):
    database = find_record(postgres.location, tmp_path)
    await database.open(Keys())
    yield database
    await database.aclose()


@pytest.mark.parametrize("scheme", ["postgresql", "postgres", " PostgreSQL+psycopg"])
async def test_the_variable_chooses_postgres_and_leaves_an_applications_tables_alone(postgres, monkeypatch, scheme):
    postgres.sql("CREATE TABLE public.sessions (mine TEXT)")
    monkeypatch.setenv("ORCHESTRATOR_RECORD", postgres.location.replace("postgresql", scheme, 1) + "\r\n")
    async with Orchestrator() as orch:
        session = await orch.start(AGENT)
    assert postgres.sql("SELECT id FROM orchestrator.sessions") == [(session.id,)]
    assert postgres.sql("SELECT mine FROM public.sessions") == []


async def test_a_schema_that_holds_other_tables_is_refused(postgres):
    postgres.sql("CREATE SCHEMA orchestrator; CREATE TABLE orchestrator.theirs (x TEXT)")
    with pytest.raises(RecordError, match="holds other tables"):
        await Orchestrator(record=postgres.location).__aenter__()
    assert postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'orchestrator'") == [("theirs",)]


async def test_a_role_needs_only_a_schema_of_its_own(postgres):
    role = f"role_{secrets.token_hex(4)}"
    postgres.sql(f"CREATE ROLE {role} LOGIN")
    url = postgres.location.replace("postgres@", f"{role}@")
    with pytest.raises(RecordError, match="needs to own a schema named orchestrator"):
        await Orchestrator(record=url).__aenter__()
    postgres.sql(f"CREATE SCHEMA orchestrator AUTHORIZATION {role}")
    async with offline("Hello.", record=url) as orch:
        assert (await (await orch.start(AGENT, max_usd=1)).run("Hi.")).outcome == "completed"


async def test_commits_are_synchronous_and_silence_is_bounded_whatever_the_server_prefers(postgres, tmp_path):
    database = find_record(f"{postgres.location}?options=-c%20synchronous_commit%3Doff", tmp_path)
    await database.open(Keys())
    names = ("synchronous_commit", "tcp_keepalives_idle", "tcp_user_timeout", "idle_in_transaction_session_timeout")
    settings = await database.transact(lambda sql: [sql.query(f"SHOW {name}")[0][0] for name in names])
    await database.aclose()
    assert settings == ["on", "15", "30000", "30s"]


async def test_different_trees_are_written_at_once_even_with_the_same_new_recipes(database, postgres, tmp_path):
    other = find_record(postgres.location, tmp_path)
    await other.open(Keys())
    both_under_way = threading.Barrier(2, timeout=240)

    def write(tree, seals, sql):
        sql.lock_trees([tree])
        for seal in seals:
            sessions.save_recipe(sql, seal, b"")
            sql.flush()
            both_under_way.wait()

    async with anyio.create_task_group() as writers:
        writers.start_soon(database.transact, partial(write, "a", ["x", "y"]))
        writers.start_soon(other.transact, partial(write, "b", ["y", "x"]))
    await other.aclose()
    assert postgres.sql("SELECT seal FROM recipes ORDER BY seal") == [("x",), ("y",)]


@pytest.mark.slow
async def test_a_frozen_writer_holds_up_its_tree_only_until_the_server_ends_it(database, postgres, tmp_path):
    other = find_record(postgres.location, tmp_path)
    await other.open(Keys())
    seen = []
    loop = anyio.lowlevel.current_token()

    def freeze(sql):
        sql.lock_trees(["a"])
        sql.append_entries("a", [Sealed(1, b"", "")])
        sql.flush()
        sql.execute("SET idle_in_transaction_session_timeout = '1s'")
        seen.append(anyio.from_thread.run(other.transact, lambda sql: sql.lock_trees(["a"]), token=loop))

    with pytest.raises(RecordError):
        await database.transact(freeze)
    await other.aclose()
    assert seen == [{"a": 0}]


async def test_an_owner_that_loses_its_connection_commits_nothing_and_comes_back_under_a_new_name(database, postgres):
    owners = []

    def cut_off(sql):
        owners.append(sql.process)
        sql.append_entries("a", [Sealed(1, b"", "")])
        sql.flush()
        postgres.break_locks()

    with pytest.raises(RecordError, match="Check that the server is up"):
        await database.transact(cut_off)
    owner, entries = await database.transact(lambda sql: (sql.process, sql.entries("a", 0, 1)))
    assert entries == [] and len(owners) == 1 and owner != owners[0]


async def test_a_failed_statement_that_work_swallows_is_not_reported_as_committed(database):
    def swallow(sql):
        with pytest.raises(Exception, match="nowhere"):
            sql.execute("DELETE FROM nowhere")

    with pytest.raises(RecordError, match="Nothing was written"):
        await database.transact(swallow)


@pytest.mark.slow
async def test_a_writer_frozen_in_a_batch_is_ended_by_one_that_has_waited_for_it(database, postgres, tmp_path):
    other = find_record(postgres.location, tmp_path)
    await other.open(Keys())
    seen = []

    def wait_for_locks(how_long):
        # In a transaction, this would itself wait.
        other._writer._db.execute(f"SET lock_timeout = '{how_long}'")  # noqa: SLF001

    async def wait_twice():
        wait_for_locks("1s")
        with pytest.raises(RecordError, match="kept it locked"):
            await other.transact(lambda sql: sql.lock_trees(["a"]))
        wait_for_locks("60s")
        seen.append(await other.transact(lambda sql: sql.lock_trees(["a"])))

    loop = anyio.lowlevel.current_token()

    def freeze(sql):
        sql.lock_trees(["a"])
        sql.execute("SET idle_in_transaction_session_timeout = 0")
        sql.append_entries("a", [Sealed(1, b"", ""), Sealed(2, b"", "")])
        sql.flush()
        anyio.from_thread.run(wait_twice, token=loop)

    with pytest.raises(RecordError):
        await database.transact(freeze)
    await other.aclose()
    assert seen == [{"a": 0}]


@pytest.mark.slow
async def test_a_crash_of_the_server_loses_nothing_and_the_same_orchestrator_goes_on(cluster, postgres):
    gate = threading.Event()
    async with offline(["One.", Say("Two.", gate=gate), "Three."], record=postgres.location) as orch:
        session = await orch.start(AGENT, max_usd=1)
        await session.run("First.")

        async def run_into_the_outage():
            with pytest.raises(RecordError, match="Check that the server is up"):
                await session.run("Second.")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_into_the_outage)
            await orch.provider.await_requests(2)
            cluster.stop()
            gate.set()
        cluster.start()

        result = await session.run("Third.")
        assert (result.outcome, result.cost_usd) == ("completed", orch.provider.invoice_usd)
        assert (await orch.replay(session.id)).cost.usd == orch.provider.invoice_usd
        said = [message.text for message in await session.messages()]
        assert said == ["First.", "One.", "Second.", "Two.", "Third.", "Three."]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:a/hunter2@127.0.0.1:{port}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=a&hunter2",
        "mysql://me:hunter2@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} password=hunter2",
        Path("postgresql://me:hunter2@127.0.0.1/db"),
    ],
)
async def test_no_error_log_or_file_name_shows_the_password(address, reserved_port, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("DEBUG")
    caplog.set_level("DEBUG", "psycopg")
    with pytest.raises((UsageError, RecordError)) as raised:
        await Orchestrator(
            record=address.format(port=reserved_port) if isinstance(address, str) else address
        ).__aenter__()
    assert "hunter2" not in "".join(
        [*traceback.format_exception(raised.value), caplog.text, *map(str, Path().rglob("*"))]
    )


@pytest.mark.parametrize(("written", "password"), [("s3cret%2Fpass", "s3cret/pass"), ("word", ":word@")])
async def test_a_tool_cannot_show_the_model_the_password(postgres, written, password):
    url = postgres.location.replace("postgres@", f"postgres:{written}@")

    def settings() -> str:
        """Show the settings."""
        return f"{url} {password} and a word"

    async with offline([Call("settings"), "Done."], record=url) as orch:
        await (await orch.start(Agent(AGENT.model, tools=[settings]))).run("Look.")
        shown = orch.provider.requests[-1].tool_results[0].text
    assert password not in shown and f":{written}@" not in shown and shown.endswith("and a word")


async def test_without_the_driver_the_error_says_what_to_install(monkeypatch, reserved_port):
    for name in [name for name in sys.modules if name.startswith("orchestrator.record.postgres")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[postgres\]"'):
        await Orchestrator(record=f"postgresql://127.0.0.1:{reserved_port}/db").__aenter__()
