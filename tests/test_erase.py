import json
import os
import random
import subprocess
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, NotFound, RecordError, SessionBusy, tool
from orchestrator.cli.main import main
from orchestrator.testing import Call, Say, offline

in_each_loop = pytest.mark.anyio

SECRET = "zebra-7731"


@tool(approval=True)
def refund(reason: str) -> str:
    """Refund an order."""
    return "Refunded."


AGENT = Agent("anthropic:claude-sonnet-4-5", tools=[refund])


def on_disk(path):
    """Read by another process: closing a file here would drop this one's SQLite locks on it."""
    return subprocess.run(["cat", path, f"{path}-wal"], capture_output=True).stdout


def stored(record):
    if not record.is_postgres:
        return on_disk(record.location)
    tables = [name for (name,) in record.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'orchestrator'")]
    return repr([record.sql(f"SELECT * FROM {table}") for table in tables]).encode()


def echo(request):
    return Call("refund", reason=request.prompt) if request.prompt.startswith("Refund") else request.prompt


@in_each_loop
async def test_erasing_removes_a_family_s_text_and_keeps_the_accounts_and_other_sessions(record):
    async with offline(echo, record=record.location) as orch:
        root = await orch.start(AGENT, max_usd=5)
        await root.run("Keep this.")
        session = await root.fork()
        await session.run(f"My code is {SECRET}. " * 2000)
        child = await session.spawn()
        decided = await child.run(f"Refund {SECRET}.")
        await orch.decide(decided.approvals[0], approve=False, note=f"Not {SECRET}.")
        (waiting,) = await child.fan_out([f"Refund {SECRET} again."])
        assert SECRET.encode() in stored(record)

        erased = await orch.erase(session.id)
        assert erased.session_ids == (session.id, child.id, waiting.session_id)
        assert erased.purged == (not record.is_postgres)
        assert SECRET.encode() not in stored(record) and b"Keep this." in stored(record)
        assert await orch.approvals() == [] == await session.messages()
        assert [(each.state, each.title) for each in await root.children()] == [("erased", "")]
        assert (await orch.replay(root.id)).cost.usd == orch.provider.invoice_usd
        assert (await root.run("Still here.")).cost_usd == orch.provider.invoice_usd
        assert await orch.erase(session.id) == erased


@pytest.mark.slow
@in_each_loop
async def test_no_copy_stays_in_a_sqlite_file_whose_rows_have_moved_between_pages(tmp_path):
    chance = random.Random(1)
    async with offline(echo, home=tmp_path) as orch:
        sessions = [await orch.start(AGENT) for _ in range(200)]
        for _ in range(2):
            async with anyio.create_task_group() as tasks:
                for session in sessions:
                    tasks.start_soon(session.run, f"<{session.id}> " * chance.randint(1, 20))
        chance.shuffle(sessions)
        for session in sessions[:180]:
            await orch.erase(session.id, purge=session is sessions[179])
        left = on_disk(tmp_path / "record.db")
        assert [session for session in sessions if f"<{session.id}>".encode() in left] == sessions[180:]


@in_each_loop
async def test_a_live_handle_can_neither_read_nor_send_nor_restore_the_text(record, tmp_path):
    opened = partial(offline, echo, record=record.location, home=tmp_path)
    async with opened() as orch:
        session = await orch.start(AGENT, key="chat")
        await session.run(SECRET)
        fork = await session.fork()
        async with opened() as other:
            await other.erase(session.id)
        for handle in (session, fork, await orch.resume(session.id, AGENT), await orch.start(AGENT, key="chat")):
            uses = (handle.run, handle.fork, handle.spawn, handle.compact, handle.context)
            for use in (*uses, partial(handle.fan_out, ["Hi."]), partial(orch.start, AGENT, history=handle.id)):
                with pytest.raises(NotFound, match="has been erased"):
                    await use()
            assert await handle.messages() == []
            assert (await handle.cost()).status == "known"
        assert len(orch.provider.requests) == 1
        assert SECRET.encode() not in stored(record)


@in_each_loop
async def test_a_tree_that_went_on_from_the_history_stays_valid_and_never_sends_it_again(record):
    async with offline("Noted.", record=record.location) as orch:
        old = await orch.start(AGENT, max_usd=1)
        await old.run(SECRET)
        new = await orch.start(AGENT, max_usd=1, history=old.id, key="new")
        await new.run("Mine.")
        fork, idle = await new.fork(), await orch.resume(new.id, AGENT)
        await idle.context()
        assert (await orch.erase(old.id)).continued_in == (new.id, fork.id)

        for handle in (await idle.fork(), fork, new):
            assert (await handle.run("More.")).cost_status == "known"
            assert [message.text for message in orch.provider.requests[-1].messages] == ["Mine.", "Noted.", "More."]
        assert (await orch.replay(new.id)).problem is None
        assert (await orch.start(AGENT, max_usd=1, history=old.id, key="new")).id == new.id


@in_each_loop
@pytest.mark.parametrize("runner", ["itself", "descendant", "heir"])
async def test_erasing_is_refused_while_a_session_runs_with_the_text(record, runner):
    gate = threading.Event()
    async with offline(["Noted.", Say("Slow.", gate=gate)], record=record.location) as orch:
        session = await orch.start(AGENT)
        await session.run(SECRET)
        others = {"descendant": await session.spawn(), "heir": await orch.start(AGENT, history=session.id)}
        running = others.get(runner, session)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(running.run, "Go.")
            await orch.provider.await_requests(2)
            with pytest.raises(SessionBusy, match=running.id):
                await orch.erase(session.id)
            assert (await session.messages())[0].text == SECRET
            gate.set()
        assert session.id in (await orch.erase(session.id)).session_ids


@in_each_loop
@pytest.mark.parametrize("ending", ["cancelled", "lock lost"])
async def test_a_reply_that_arrives_after_the_erasure_is_paid_for_and_not_stored(record, ending):
    gate = threading.Event()
    async with offline([Say(SECRET, calls=[Call("refund", reason=SECRET)], gate=gate)], record=record.location) as orch:
        session, returned = await orch.start(AGENT, max_usd=1), anyio.Event()

        async def run():
            with pytest.raises(RecordError, match="lost its lock") if ending == "lock lost" else nullcontext():
                await session.run(SECRET)
            returned.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            await orch.provider.await_requests(1)
            if ending == "cancelled":
                await session.cancel()
                await returned.wait()
            else:
                record.break_locks()
            await orch.erase(session.id)
            gate.set()
        await orch.drain()
        assert (await session.cost()).usd == orch.provider.invoice_usd
        assert SECRET.encode() not in stored(record)


@in_each_loop
async def test_a_tree_whose_ledger_is_damaged_can_still_be_erased(record, tmp_path):
    async with offline(echo, record=record.location, home=tmp_path) as orch:
        session = await orch.start(AGENT)
        await session.run(SECRET)
    record.sql("UPDATE ledger SET seal = 'wrong'")
    async with offline(echo, record=record.location, home=tmp_path) as orch:
        await orch.erase(session.id)
        assert SECRET.encode() not in stored(record)


@in_each_loop
async def test_postgres_keeps_the_text_in_its_table_files_until_a_full_vacuum(postgres):
    def in_table_files():
        postgres.sql("CHECKPOINT")
        statement = "SELECT pg_read_binary_file(pg_relation_filepath(?))"
        return [SECRET.encode() in postgres.sql(statement, table)[0][0] for table in ("transcripts", "sessions")]

    async with offline(echo, record=postgres.location) as orch:
        session = await orch.start(AGENT)
        await session.run(SECRET)
        await orch.erase(session.id)
        assert in_table_files() == [True, True]
        postgres.sql("VACUUM FULL transcripts, sessions")
        assert in_table_files() == [False, False]


def test_the_command_asks_first_and_erases_all_of_an_allowance(record, midday, monkeypatch, capsys):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)

    async def talk():
        async with offline(echo, home=Path(os.environ["ORCHESTRATOR_HOME"]), record=record.location) as orch:
            ids = []
            for tenant, text in (("acme", SECRET), ("acme", SECRET), ("other", "Keep this.")):
                session = await orch.start(AGENT, allowance=await orch.allowance(tenant, max_usd=1))
                ids.append((await session.run(text)).session_id)
            return ids

    ids = anyio.run(talk)
    assert main(["erase", ids[0]]) == 2
    assert "add --yes" in capsys.readouterr().err
    assert main(["erase", ids[0].upper(), "--yes"]) == 0
    shown = capsys.readouterr()
    assert shown.out == "Erased 1 session. The accounts stay.\n" and ("VACUUM FULL" in shown.err) == record.is_postgres
    assert SECRET.encode() in stored(record)
    assert main(["erase", "allowance:acme", "--yes", "--output-format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["session_ids"] == ids[:2]
    assert SECRET.encode() not in stored(record) and b"Keep this." in stored(record)
