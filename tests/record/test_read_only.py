"""Commands that only read, on records that can't be written."""

import json
import os
import re
import secrets
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, Orchestrator, RecordError, UsageError
from orchestrator.cli.main import main
from orchestrator.home import find_home
from orchestrator.testing import Say, offline
from tests.cli.process import started
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.parts import program_path
from tests.record.records import Stored
from tests.record.servers import pgbouncer, standby_of
from tests.stored.restoring import restore

AGENT = Agent(SONNET, max_output_tokens=400)
DOUBT = "cannot tell which processes are alive"
END_WRITER = "SELECT pg_terminate_backend(pid, 30000) FROM pg_locks WHERE locktype = 'advisory'"
# Many commands in one process, since each start takes most of a second.
RUN_EACH = """
import contextlib, io, json, sys
from orchestrator.cli.main import main
for line in sys.stdin:
    out, err = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(line.split())
    print(json.dumps([code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()]), flush=True)
"""
READ_ON_DEMAND = """
import sys, anyio
from orchestrator import Orchestrator, RecordError
def count_twice(sql):
    print(sql.query("SELECT count(*) FROM recipes")[0][0], flush=True)
    sys.stdin.readline()
    return sql.query("SELECT count(*) FROM recipes WHERE length(body) > 0")[0][0]
async def main():
    async with Orchestrator(read_only=True) as orch:
        while sys.stdin.readline():
            try:
                print(await orch.engine.record.read(count_twice), flush=True)
            except RecordError as error:
                print(error, flush=True)
anyio.run(main)
"""


def bound_by_modes():
    """The start of a command line. Root ignores a file's mode until it gives these rights up."""
    rights = "-dac_override,-dac_read_search"
    return [program_path("setpriv"), f"--bounding-set={rights}", f"--inh-caps={rights}"] * (os.geteuid() == 0)


def answers(commands, before=None):
    """Each command's exit code, stdout and stderr."""
    program = [*(bound_by_modes() if before is None else before), sys.executable, "-c", RUN_EACH]
    done = subprocess.run(program, input="\n".join(commands), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    lines = re.sub(r"\d+ entries|entry \d+", "entries", done.stdout).splitlines()  # A loss on record is one more.
    return dict(zip(commands, map(json.loads, lines), strict=True))


@contextmanager
def modes(folder, files=0o400, folders=0o500):
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(folders if path.is_dir() else files)
    try:
        yield
    finally:
        for path in filter(Path.exists, paths):
            path.chmod(0o700 if path.is_dir() else 0o600)


def contents(folder):
    """The index beside the log is SQLite's scratch space, in which a reader may mark its place."""
    return {path: path.is_file() and not path.name.endswith("-shm") and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def sqlite():
    return Stored(find_home() / "record.db")


@pytest.fixture
def provider(simulate):
    provider = simulate(lambda request: Say("Hello.", gate=provider.gate if request.prompt == "Hang." else None))
    return provider


@contextmanager
def hanging(provider):
    """A process with a request in flight, which is killed at the end."""
    before = len(provider.requests)
    with started("run", "Hang.", *MODEL, "--max-usd", "1"):
        anyio.run(provider.await_requests, before + 1)
        yield


def fill(provider, record):
    """Leaves a hold whose owner is dead and that no one has recorded as lost. Gives the commands that read it all."""

    async def write():
        async with Orchestrator() as orch:
            session = await orch.start(AGENT, allowance=await orch.allowance("acme", max_usd=5))
            await session.run("Hi.")
            await orch.api_keys.create("app", allowance="acme")
            job = await orch.jobs.submit(AGENT, ["One."], max_usd=1)
            await orch.jobs.cancel(job.job_id)
            return session.id, job.job_id

    session, job = anyio.run(write)
    with hanging(provider):
        [(lost,)] = record.sql("SELECT id FROM sessions WHERE process IS NOT NULL")
    while record.is_postgres and record.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"):
        pass
    return [
        *("sessions", "spend", "reconcile --all", "approvals list", "allowances", "api-keys list", "jobs list"),
        *(f"{name} {each}" for name in ("show", "report", "replay", "reconcile") for each in (session, lost)),
        *(f"jobs {name} {job}" for name in ("show", "watch", "results")),
        *(f"context {session}", "context", "report allowance:acme", "memory list", "rates list"),
        *("waits", "erase --older-than 1d --dry-run"),
    ]


def as_a_writer_answers(commands):
    """With the loss on record."""

    async def record_losses():
        async with Orchestrator() as orch:
            assert len(await orch.lost(all=True)) == 1

    anyio.run(record_losses)
    expected = answers(commands)
    assert "interrupted" in expected["sessions"][1] and "process_died" in expected["reconcile --all"][1]
    assert not any("error:" in said for _, _, said in expected.values()), expected
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("left", ["log and index", "log", "nothing"])
def test_a_read_only_home_gives_a_writers_answers_and_is_not_touched(provider, sqlite, left, tmp_path, monkeypatch):
    commands = fill(provider, sqlite)
    if left == "nothing":
        sqlite.sql("SELECT 1 FROM ledger")
    copy = shutil.copytree(find_home(), tmp_path / "a copy?#%20")
    if left == "log":
        (copy / "record.db-shm").unlink()
    assert (copy / "record.db-wal").exists() == (left != "nothing")
    expected, before = as_a_writer_answers(commands), contents(copy)

    monkeypatch.setenv("ORCHESTRATOR_HOME", str(copy))
    for files, folders, count in ((0o400, 0o500, None), (0o400, 0o700, 1), (0o600, 0o500, 1)):
        with modes(copy, files, folders):
            found = answers([*commands[:count], "allowances set acme --max-usd 9"])
        code, _, said = found.popitem()[1]
        assert code == 1 and "read-only. This needs to write" in said
        assert found == {each: expected[each] for each in commands[:count]}
        assert contents(copy) == before


@pytest.mark.slow
def test_a_live_writer_is_seen_through_a_read_only_mount_and_never_missed(provider, sqlite, tmp_path):
    mount, home = [program_path("bwrap"), "--dev-bind", "/", "/"], find_home()
    with hanging(provider):
        code, out, said = answers(["sessions"], [*mount, "--ro-bind", home, home])["sessions"]
        assert (code, said) == (0, "") and "running" in out

        alone = ["--tmpfs", home, "--ro-bind", sqlite.location, sqlite.location]
        code, _, said = answers(["sessions"], [*mount, *alone])["sessions"]
        assert code == 1 and "Mount the folder" in said

        with modes(home / "record.db-owners", folders=0):
            code, out, said = answers(["sessions"])["sessions"]
        assert code == 0 and "running" in out and DOUBT in said


def test_a_writer_that_comes_in_the_middle_of_a_read_never_tears_it(sqlite):
    def write(*, fills_the_log=False):
        with modes(find_home(), 0o600, 0o700), closing(sqlite3.connect(sqlite.location, isolation_level=None)) as db:
            db.execute("INSERT INTO recipes VALUES (random(), 'body')")
            if fills_the_log:
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def step():
        reader.stdin.write("\n")
        reader.stdin.flush()
        return reader.stdout.readline().strip()

    assert main(["allowances", "set", "acme", "--max-usd", "1"]) == 0
    program = [*bound_by_modes(), sys.executable, "-c", READ_ON_DEMAND]
    with started(program=program, stdin=subprocess.PIPE) as reader:
        for count, fills_the_log in enumerate((False, True)):
            sqlite.sql("SELECT 1 FROM ledger")  # The last to close removes the log.
            with modes(find_home()):
                assert step() == str(count)
            write(fills_the_log=fills_the_log)
            assert ("changed it while it was being read" in step()) if fills_the_log else (step() == str(count))
            with modes(find_home()):
                assert (step(), step()) == (str(count + 1), str(count + 1))


@pytest.mark.slow
def test_a_role_that_may_only_select_and_a_read_only_session_give_a_writers_answers(provider, postgres, monkeypatch):
    role = f"reader_{secrets.token_hex(4)}"
    as_role = postgres.location.replace("postgres@", f"{role}@")
    monkeypatch.setenv("ORCHESTRATOR_RECORD", postgres.location)
    commands = fill(provider, postgres)
    entries, found = postgres.sql("SELECT count(*) FROM ledger"), []

    postgres.sql(f"CREATE ROLE {role} LOGIN")
    with pytest.raises(RecordError, match="needs USAGE on the schema"):
        anyio.run(Orchestrator(record=as_role, read_only=True).__aenter__)
    postgres.sql(f"GRANT USAGE ON SCHEMA orchestrator TO {role}")
    postgres.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA orchestrator TO {role}")
    for url in (as_role, f"{postgres.location}?options=-c%20default_transaction_read_only%3Don"):
        with monkeypatch.context() as patch, modes(find_home()):
            patch.setenv("ORCHESTRATOR_RECORD", url)
            found.append(answers([*commands, "worker"]))
        code, _, said = found[-1].pop("worker")
        assert code == 1 and "This needs to write" in said
    assert postgres.sql("SELECT count(*) FROM ledger") == entries
    assert found == [as_a_writer_answers(commands)] * 2


@pytest.mark.slow
def test_a_standby_takes_no_one_for_dead_and_says_that_it_cant_tell(provider, postgres, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", postgres.location)
    commands = fill(provider, postgres)
    with standby_of(postgres.location) as standby, pgbouncer(standby.url, pool_mode="session") as pooler:
        monkeypatch.setenv("ORCHESTRATOR_RECORD", standby.url)
        found = answers([*commands, "worker"])
        code, _, said = found.pop("worker")
        assert code == 1 and "This needs to write" in said
        assert not any("error:" in said for _, _, said in found.values()), found
        assert "running" in found["sessions"][1] and "No request is lost" in found["reconcile --all"][1]
        assert [DOUBT in found[each][2] for each in commands[:5]] == [True, True, True, False, False]

        monkeypatch.setenv("ORCHESTRATOR_RECORD", pooler.url)
        assert answers(["sessions"])["sessions"] == found["sessions"]
        monkeypatch.setenv("ORCHESTRATOR_RECORD", postgres.location.replace("@", f"@{standby.address},"))
        assert "interrupted" in answers(["sessions"])["sessions"][1]


def test_a_record_that_is_not_there_is_not_made(record, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    assert main(["sessions"]) == 1
    assert "There is no record at" in capsys.readouterr().err
    assert main(["context", "-C", str(tmp_path)]) == 0
    assert list(tmp_path.iterdir()) == []
    assert not (record.is_postgres and record.sql("SELECT 1 FROM pg_namespace WHERE nspname = 'orchestrator'"))


def test_a_fresh_install_is_empty_and_a_named_home_is_pointed_out(monkeypatch, tmp_path, capsys):
    assert main(["sessions"]) == 0
    assert "check ORCHESTRATOR_HOME" in capsys.readouterr().err
    monkeypatch.delenv("ORCHESTRATOR_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["sessions"]) == 0
    assert capsys.readouterr() == ("No sessions. Start one with: orchestrator run\n", "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_format_1_is_migrated_by_a_command_that_may_write_and_explained_to_others(record, monkeypatch, tmp_path):
    restore(find_home(), record)
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    with pytest.raises(RecordError, match=r"has format 1.*without read_only"):
        anyio.run(Orchestrator(read_only=True).__aenter__)
    with monkeypatch.context() as patch, modes(tmp_path):
        patch.setenv("PGOPTIONS", "-c default_transaction_read_only=on")
        code, _, said = answers(["sessions"])["sessions"]
    assert code == 1 and "has format 1" in said and "can't be written from here" in said
    assert record.sql("SELECT version FROM record_format") == [(1,)]
    assert "awaiting_approval" in answers(["sessions"])["sessions"][1]


@pytest.mark.anyio
async def test_a_reader_follows_a_writer_and_refuses_every_change(record, tmp_path):
    async with (
        offline("Hello.", record=record.location, home=find_home()) as orch,
        Orchestrator(record=record.location, read_only=True) as reader,
    ):
        session = await orch.start(AGENT, allowance=await orch.allowance("acme", max_usd=5))
        job = await orch.jobs.submit(AGENT, ["One."], max_usd=1)
        for _ in range(2):
            await session.run("Hi.")
            assert (await reader.spend()).total.cost.usd == orch.provider.invoice_usd
            assert await reader.allowances() == await orch.allowances()
        resumed = await reader.resume(session.id, AGENT)
        acme, entries = await reader.allowance("acme"), record.sql("SELECT count(*) FROM ledger")
        for change in (
            lambda: reader.start(AGENT),
            lambda: resumed.run("Again."),
            lambda: resumed.fork(),
            lambda: reader.allowance("acme", max_usd=9),
            lambda: reader.allowance("other", max_usd=9),
            lambda: reader.api_keys.create("app", allowance=acme),
            lambda: reader.erase(session.id),
            lambda: reader.jobs.cancel(job.job_id),
            lambda: reader.jobs.submit(AGENT, ["Two."]),
        ):
            with pytest.raises(UsageError, match="read_only=True"):
                await change()
        assert record.sql("SELECT count(*) FROM ledger") == entries
        assert await reader.sessions() == await orch.sessions()


@pytest.mark.anyio
async def test_an_owner_that_leaves_during_a_read_is_not_taken_for_dead(record):
    async with Orchestrator(record=record.location) as orch:
        process = await orch.engine.record.transact(lambda sql: sql.process)
        async with Orchestrator(record=record.location, read_only=True) as reader:

            def look(sql):
                record.sql(END_WRITER) if record.is_postgres else record.break_locks()
                return sql.is_alive(process)

            assert await reader.engine.record.read(look)
            assert not await reader.engine.record.read(look)
