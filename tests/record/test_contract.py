"""What every record must do, on each database and event loop."""

import threading
from contextlib import AsyncExitStack
from functools import partial

import anyio
import pytest

from actors.ports import Sealed
from orchestrator import Agent, RecordError
from orchestrator.record.location import find_record
from orchestrator.testing import offline
from simulation.cards import Keys

pytestmark = pytest.mark.anyio


@pytest.fixture
async def connect(record, tmp_path):
    async with AsyncExitStack() as stack:

        async def connect():
            database = find_record(record.location, tmp_path)
            stack.push_async_callback(database.aclose)
            await database.open(Keys())
            return database

        yield connect


def append(tree, sql):
    seq = sql.lock_trees([tree])[tree] + 1
    sql.append_entries(tree, [Sealed(seq, b"\0\xff%d" % seq, "seal")])
    return seq


def seqs(tree, sql):
    return [entry.seq for entry in sql.entries(tree, 0, 10_000)]


async def test_entries_outlive_the_connection_and_come_back_in_pages(connect):
    first = await connect()
    for _ in range(4):
        await first.transact(partial(append, "a"))
    await first.aclose()
    second = await connect()
    page = await second.read(lambda sql: sql.entries("a", 1, 2))
    assert page == [Sealed(2, b"\0\xff2", "seal"), Sealed(3, b"\0\xff3", "seal")]
    assert await second.transact(lambda sql: sql.lock_trees(["a", "b"])) == {"a": 4, "b": 0}


async def test_a_taken_sequence_number_fails_the_whole_transaction(connect):
    database = await connect()
    await database.transact(partial(append, "a"))

    def clash(sql):
        append("b", sql)
        sql.append_entries("a", [Sealed(1, b"private text", "seal")])

    with pytest.raises(RecordError) as raised:
        await database.transact(clash)
    assert "private text" not in str(raised.value)
    assert await database.transact(lambda sql: sql.lock_trees(["a", "b"])) == {"a": 1, "b": 0}


async def test_work_that_raises_writes_nothing_and_keeps_the_owner(connect):
    database = await connect()
    owner = await database.transact(lambda sql: sql.process)

    def fail(sql):
        append("a", sql)
        sql.flush()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await database.transact(fail)
    assert await database.transact(lambda sql: (seqs("a", sql), sql.process)) == ([], owner)


async def test_a_checkpoint_part_is_replaced_and_the_others_stay(connect):
    database = await connect()
    old, new = Sealed(1, b"old", "x"), Sealed(2, b"new", "y")
    await database.transact(lambda sql: sql.save_checkpoint("a", {"": old, "kept": old}))
    await database.transact(lambda sql: sql.save_checkpoint("a", {"": new}))
    parts = await database.read(lambda sql: [sql.checkpoint_part("a", key) for key in ("", "kept", "none")])
    assert parts == [new, old, None]


async def test_marks_inside_a_statements_own_strings_are_not_parameters(connect):
    database = await connect()
    rows = await database.read(lambda sql: sql.query("SELECT 'why? 100%s', CAST(? AS TEXT)", ("it's?",)))
    assert rows == [("why? 100%s", "it's?")]


async def test_a_read_sees_one_moment_and_cannot_write(connect):
    reader, writer = await connect(), await connect()
    loop = anyio.lowlevel.current_token()

    def read_twice(sql):
        before = seqs("a", sql)
        anyio.from_thread.run(writer.transact, partial(append, "a"), token=loop)
        return before, seqs("a", sql)

    assert await reader.read(read_twice) == ([], [])
    assert await reader.read(partial(seqs, "a")) == [1]
    with pytest.raises(RecordError):
        await reader.read(lambda sql: sql.execute("DELETE FROM ledger"))


async def test_writers_of_shared_trees_and_common_rows_neither_clash_nor_deadlock(connect):
    def cycle(trees, recipes, sql):
        last = sql.lock_trees(trees)
        for tree, recipe in zip(trees, recipes, strict=True):
            sql.append_entries(tree, [Sealed(last[tree] + 1, b"", "")])
            sql.defer_common("INSERT INTO recipes VALUES (?, ?) ON CONFLICT DO NOTHING", (recipe, b""))
            sql.flush()

    def count_up(sql):
        seq = len(seqs("a", sql)) + 1
        sql.append_entries("a", [Sealed(seq, b"", "")])

    async def write(database, trees, direction):
        for round in range(15):
            recipes = [f"{round}x", f"{round}y"][::direction]
            await database.transact(partial(cycle, trees, recipes) if trees else count_up)

    async with anyio.create_task_group() as writers:
        for trees, direction in ((["a", "b"], 1), (["b", "a"], 1), (["c", "d"], -1), (None, 1), (None, 1)):
            writers.start_soon(write, await connect(), trees, direction)
    assert await (await connect()).transact(lambda sql: sql.lock_trees([*"abcd"])) == {
        "a": 60,
        "b": 30,
        "c": 15,
        "d": 15,
    }


async def test_one_transaction_locks_twenty_thousand_trees(connect):
    trees = [f"s_{number:05}" for number in range(20_000)]
    assert await (await connect()).transact(lambda sql: sql.lock_trees(trees)) == dict.fromkeys(trees, 0)


async def test_an_owner_is_alive_until_it_closes(connect):
    watcher, watched = await connect(), await connect()
    owner = await watched.transact(lambda sql: sql.process)
    for look in (watcher.read, watcher.transact):
        assert await look(lambda sql: [sql.is_alive(name) for name in (owner, "", "../x", "f" * 15)]) == [1, 0, 0, 0]
    await watched.aclose()
    assert not await watcher.read(lambda sql: sql.is_alive(owner))


async def test_a_lost_lock_is_dead_to_all_and_its_name_is_never_used_again(connect, record):
    database = await connect()
    old = await database.transact(lambda sql: sql.process)
    record.break_locks()
    new, old_is_alive = await database.transact(lambda sql: (sql.process, sql.is_alive(old)))
    assert new != old and not old_is_alive
    assert await (await connect()).read(lambda sql: (sql.is_alive(old), sql.is_alive(new))) == (False, True)


async def test_several_may_open_a_new_record_at_once(record, tmp_path):
    databases = [find_record(record.location, tmp_path) for _ in range(6)]
    together = threading.Barrier(len(databases))

    async def open_and_write(database):
        await anyio.to_thread.run_sync(together.wait)
        await database.open(Keys())
        await database.transact(partial(append, "a"))
        await database.aclose()

    async with anyio.create_task_group() as tasks:
        for database in databases:
            tasks.start_soon(open_and_write, database)
    assert record.sql("SELECT count(*) FROM ledger") == [(6,)]
    assert record.sql("SELECT version FROM record_format") == [(2,)]


async def test_a_newer_format_is_refused_and_left_untouched(connect, record):
    database = await connect()
    await database.transact(partial(append, "a"))
    await database.aclose()
    record.sql("UPDATE record_format SET version = 3")
    record.sql("DROP TABLE waits")
    with pytest.raises(RecordError, match=r"has format 3.*Upgrade"):
        await connect()
    assert record.sql("SELECT version, (SELECT count(*) FROM ledger) FROM record_format") == [(3, 1)]
    with pytest.raises(Exception, match="waits"):
        record.sql("SELECT 1 FROM waits")


@pytest.mark.parametrize("text", ["line\u2028break", "nul\0byte", "half\ud83d pair"], ids=["2028", "nul", "surrogate"])
async def test_awkward_text_is_stored_resumed_and_sent(record, tmp_path, text):
    kept = text.replace("\ud83d", "\ufffd")
    options = {"record": record.location, "home": tmp_path}
    agent = Agent("anthropic:claude-sonnet-4-5", instructions=text)
    async with offline(lambda request: request.prompt, **options) as orch:
        session = await orch.start(agent, max_usd=1)
        assert (await session.run(text)).text == kept
    async with offline("Fine.", **options) as orch:
        assert (await (await orch.resume(session.id)).run("Again.")).outcome == "completed"
        (request,) = orch.provider.requests
        assert [request.system, *(message.text for message in request.messages)] == [kept, kept, kept, "Again."]
        assert (await orch.sessions())[0].title == kept
