"""Opening a format-1 record: all or nothing, whoever else is there and whenever the process dies."""

import fcntl
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import orjson
import psycopg
import pytest

from actors.budget.entries import Booked, Held, Opened
from actors.budget.stored_ledger import CHECKPOINT_EVERY_ENTRIES, StoredLedger
from actors.metering.projection import Projection
from orchestrator import Orchestrator, RecordError, Usage
from orchestrator.pricing.keys import load_trust
from orchestrator.record.schema import FORMAT_VERSION
from orchestrator.testing import offline
from simulation.record import Change, Disk
from tests.record.records import Stored
from tests.stored.restoring import restore
from tests.stored.write import model, support

SEALED = (
    "SELECT tree, seq, body, seal FROM ledger",
    "SELECT tree, part, seq, body, seal FROM checkpoints",
    "SELECT seal, body FROM recipes",
    "SELECT job, seal, body FROM job_specs",
)
# Kills itself after the given number of a migration's statements, or else opens the record once its stdin has a line.
OPENER = """
import os, sys, anyio
from orchestrator import Orchestrator
from orchestrator.record.sql import Sql

left, execute = int(sys.argv[1]), Sql.execute

def execute_and_count(*arguments):
    global left
    changed = execute(*arguments)
    if not (left := left - 1):
        os.kill(os.getpid(), 9)
    return changed

async def main():
    print("ready", flush=True)
    sys.stdin.readline()
    async with Orchestrator() as orch:
        print(len(await orch.sessions()), flush=True)
        sys.stdin.readline()

Sql.execute = execute_and_count
anyio.run(main)
"""


@pytest.fixture
def home(tmp_path, record, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    return restore(tmp_path / "home", record)


def version(record):
    return record.sql("SELECT version FROM record_format")


def contents(record, statements=SEALED):
    return [sorted(record.sql(statement), key=repr) for statement in statements]


def layout(record):
    """Each column with its type and whether it may be null, and each index."""
    if record.is_postgres:
        columns = (
            "SELECT table_name, column_name, data_type, is_nullable, column_default FROM information_schema.columns"
        )
        indexes = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'orchestrator'"
        return contents(record, (f"{columns} WHERE table_schema = 'orchestrator'", indexes))
    columns = 'SELECT m.name, c.name, c.type, "notnull", pk FROM sqlite_master m, pragma_table_info(m.name) c'
    return contents(record, (columns, "SELECT name, sql FROM sqlite_master WHERE type = 'index'"))


def opener(kill_after=0):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", OPENER, str(kill_after)], text=True, **pipes)


@contextmanager
def format_1_process(record):
    """A lock as that release takes it."""
    if record.is_postgres:
        with psycopg.connect(record.location, autocommit=True) as db:
            db.execute("SELECT pg_advisory_lock(%s)", (1 << 59 | 12345,))
            yield
            db.execute("SELECT pg_advisory_unlock_all()")
    else:
        (folder := Path(f"{record.location}-owners")).mkdir(exist_ok=True)
        with open(folder / "0123456789abcdef", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@pytest.mark.anyio
async def test_a_migrated_record_has_the_tables_of_a_new_one_and_every_sealed_row_unchanged(home, record):
    before = contents(record)
    async with Orchestrator():
        pass
    assert (version(record), contents(record)) == ([(2,)], before)

    migrated = layout(record)
    record.sql("DROP SCHEMA orchestrator CASCADE") if record.is_postgres else os.unlink(record.location)
    async with Orchestrator():
        assert layout(record) == migrated


@pytest.mark.anyio
async def test_the_tables_change_only_with_a_new_format_and_its_fixture(tmp_path):
    frozen, new = Stored(tmp_path / "frozen.db"), Stored(tmp_path / "new.db")
    restore(tmp_path / "frozen", frozen, FORMAT_VERSION)
    async with Orchestrator(record=new.location):
        assert layout(new) == layout(frozen)


@pytest.mark.anyio
async def test_a_process_with_another_key_does_not_migrate_and_void_the_decisions(home, record, tmp_path):
    record.sql("UPDATE approvals SET decision = 'denied'")
    with pytest.raises(RecordError, match="another HMAC key"):
        async with Orchestrator(home=tmp_path / "laptop"):
            pass
    assert version(record) == [(1,)]
    async with Orchestrator():
        assert version(record) == [(2,)]


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_migrates_leaves_format_1_whole(home, record):
    before = (layout(record), contents(record), record.sql("SELECT * FROM approvals ORDER BY id"))
    for statements in (1, 4, 7, 11, 15):
        with opener(kill_after=statements) as process:
            process.communicate("\n\n", timeout=120)
        assert (process.returncode, version(record)) == (-signal.SIGKILL, [(1,)])
        assert (layout(record), contents(record), record.sql("SELECT * FROM approvals ORDER BY id")) == before

    with opener() as process:
        assert process.communicate("\n\n", timeout=120)[0].split() == ["ready", "7"]
    assert version(record) == [(2,)]


@pytest.mark.slow
def test_of_processes_that_race_one_migrates_and_all_open_the_record(home, record):
    processes = [opener() for _ in range(4)]
    try:
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
        for process in processes:
            print(file=process.stdin, flush=True)
        assert [process.stdout.readline() for process in processes] == ["7\n"] * 4
    finally:
        logs = [process.communicate(timeout=120)[1] for process in processes]
    assert ("".join(logs).count("record_migrating"), version(record)) == (1, [(2,)])


@pytest.mark.anyio
async def test_a_record_that_the_earlier_release_has_open_is_left_alone_until_that_has_stopped(home, record):
    before = layout(record)
    with format_1_process(record), pytest.raises(RecordError, match=r"earlier release has it open.*Stop those"):
        async with Orchestrator():
            pass
    assert (version(record), layout(record)) == ([(1,)], before)

    async with Orchestrator() as orch:
        assert len(await orch.sessions()) == 7


@pytest.mark.anyio
async def test_a_format_1_process_that_lost_its_lock_can_write_no_entry_and_claim_nothing(home, record):
    """The statements are that release's. It writes a checkpoint only with entries, and erases only after this read."""
    statements = (
        ("INSERT INTO ledger VALUES (?, ?, ?, ?)", "tree", 1, b"{}", "seal"),
        ("SELECT owner, erasures FROM sessions WHERE id = ? AND erased = 0", "s_0"),
        ("UPDATE sessions SET owner = ? WHERE id = ?", "old", "s_0"),
        ("UPDATE job_items SET state = 'running', worker = ? WHERE job = ?", "old", "j_0"),
        ("INSERT INTO runs (id, session, caller, created_at_us, owner) VALUES (?, ?, ?, 0, ?)", "r", "s", "c", "old"),
    )
    for statement in statements:
        record.sql(*statement)
    record.sql("DELETE FROM ledger WHERE tree = 'tree'")
    record.sql("DELETE FROM runs")
    async with Orchestrator():
        for statement in statements:
            with pytest.raises((sqlite3.OperationalError, psycopg.DatabaseError)):
                record.sql(*statement)


@pytest.mark.anyio
async def test_a_process_that_lost_its_lock_writes_nothing_once_a_later_release_has_migrated(home, record):
    async with Orchestrator() as orch:
        record.break_locks()
        record.sql("UPDATE record_format SET version = 3")
        for _ in range(2):
            with pytest.raises(RecordError, match="Upgrade"):
                await orch.allowance("late", max_usd=1)
    assert record.sql("SELECT 1 FROM ledger WHERE tree = 'allowance:late'") == []


@pytest.mark.anyio
async def test_a_call_that_was_approved_in_format_1_runs_with_no_new_decision(home, record):
    record.sql("UPDATE approvals SET decision = 'approved', note = ? WHERE decision IS NULL", b"")
    async with offline(model, home=home, record=record.location) as orch:
        [waiting] = [each for each in await orch.sessions() if each.key == "waiting"]
        assert (await (await orch.resume(waiting.id, support)).run()).text == "Refunded $700."


@pytest.mark.anyio
async def test_a_bill_above_its_bound_that_lies_behind_a_format_1_checkpoint_can_be_signed_for(home, record):
    tree, trust, disk = "allowance:old", load_trust(home, {}), Disk()
    stored = StoredLedger(tree, trust)
    stored.begin(change := Change(disk, "old"), 0)
    stored.write(Opened(0, tree, None, 1_000_000))
    for number in range(CHECKPOINT_EVERY_ENTRIES):
        stored.write(Held(0, f"r_{number}", tree, "old", "model", "card", 10 if number == 3 else 20))
        stored.write(Booked(0, f"r_{number}", Projection("card", 0, Usage(input_tokens=1), 20, 20, "", "")))
    stored.end(())
    for entry in change.appended[tree]:
        record.sql("INSERT INTO ledger VALUES (?, ?, ?, ?)", tree, entry.seq, entry.body, entry.seal)
    for key in ("", tree):  # As format 1 wrote them: with a flag, and no part for the request.
        part = change.checkpoints[tree, key]
        body = part.body.replace(b'"bound_exceeded":1', b'"bound_exceeded":true')
        seal = trust.seal(orjson.dumps(("checkpoint", tree, key, part.seq)) + body)
        record.sql("INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?)", tree, key, part.seq, body, seal)

    async with Orchestrator() as orch:
        allowance = await orch.allowance("old", max_usd=1, period=None)
        assert (await allowance.ceiling()).closed == "bound_exceeded"
        assert [each.request_id for each in await orch.reconcile(tree, write_off=True)] == ["r_3"]
        assert ((await allowance.ceiling()).closed, (await orch.replay(tree)).cost.usd) == (None, Decimal("0.00128"))


@pytest.mark.anyio
async def test_rows_that_borrowed_another_table_move_to_their_own(home, record):
    [(session, job)] = record.sql("SELECT session, id FROM jobs")
    record.sql("INSERT INTO transcripts VALUES (?, -4, ?)", session, b"reply")
    record.sql("INSERT INTO job_waits VALUES (?, -1, 'dead token')", job)
    async with Orchestrator() as orch:
        assert (await orch.jobs.get(job)).reason == "partial_submission"
    assert record.sql("SELECT * FROM set_aside") == [(session, 3, b"reply")]
    assert record.sql("SELECT count(*) FROM transcripts WHERE position < 0") == [(0,)]


@pytest.mark.anyio
async def test_an_item_whose_approval_was_decided_before_the_upgrade_is_queued(record, tmp_path):
    home = restore(tmp_path / "home", record)
    record.sql("UPDATE approvals SET decision = 'approved' WHERE id IN (SELECT approval FROM job_waits)")
    async with Orchestrator(home=home, record=record.location) as orch:
        [job] = await orch.jobs.list()
        assert job.counts == {"completed": 1, "queued": 2}


@pytest.mark.anyio
@pytest.mark.parametrize("group", [b"delegate:", b"fan_out:"])
async def test_a_sub_agents_approval_still_goes_on_with_the_session_that_delegated(record, tmp_path, group):
    home = restore(tmp_path / "home", record)
    tree, seq, body, _ = next(row for row in record.sql(SEALED[0]) if b'"parent":"fan_out:' in row[2])
    record.sql("UPDATE ledger SET body = ? WHERE tree = ? AND seq = ?", body.replace(b"fan_out:", group), tree, seq)
    child = orjson.loads(body)["account"]
    record.sql("INSERT INTO approvals VALUES ('a_1', ?, 'give_refund', ?, 0, NULL, NULL)", child, b"{}")
    async with Orchestrator(home=home, record=record.location) as orch:
        [wait] = await orch.waits(child)
        assert wait.resume_id == (tree if group == b"delegate:" else child)
