"""Processes that fork while they have a record open."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.testing import Say
from tests.cli.process import started
from tests.cli.simulated import simulate_fixture  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PARENT = """
import multiprocessing, os, sys, anyio
from orchestrator import Agent, Orchestrator, RecordError

AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=400)

def script(main):
    async def opened():
        async with Orchestrator() as orch:
            await main(orch)
    anyio.run(opened)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def on_the_record(record, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)


def printed_by(program):
    done = subprocess.run([sys.executable, "-c", PARENT + program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


async def test_a_killed_process_is_dead_though_its_children_live(simulate):
    provider = simulate(lambda request: Say("Slow.", gate=provider.gate))
    with started(str(Path(__file__).with_name("forking.py")), "trio", program=[sys.executable]) as parent:
        session_id, *children = parent.stdout.readline().split()
        try:
            provider.wait_for_requests(1)
            parent.kill()
            parent.wait()
            async with Orchestrator() as orch:
                session = await orch.resume(session_id)
                with anyio.fail_after(20):  # PostgreSQL frees a lock a moment after its connection closes.
                    while (await session.cost()).reason != "billing_evidence_missing":
                        await anyio.sleep(0.02)
                assert [each.state for each in await orch.sessions()] == ["interrupted"]
        finally:
            for pid in children:
                os.kill(int(pid), signal.SIGKILL)


def test_a_child_that_uses_and_closes_what_it_inherited_leaves_its_parent_unharmed(simulate):
    provider = simulate("Fine.")
    lines = printed_by("""
def child(record):
    async def use():
        try:
            await record.transact(lambda sql: sql.query("SELECT 1"))
        except RecordError as error:
            print(error, flush=True)
        await record.aclose()
    anyio.run(use)

@script
async def main(orch):
    session, record = await orch.start(AGENT, max_usd=1), orch.engine.record
    name = await record.transact(lambda sql: sql.process)
    process = multiprocessing.get_context("fork").Process(target=child, args=(record,))
    await anyio.to_thread.run_sync(process.start)
    process.join()
    async with Orchestrator() as other:
        print(await other.engine.record.read(lambda sql: sql.is_alive(name)))
    print((await session.run("Hi.")).cost_usd, name == await record.transact(lambda sql: sql.process))
""")
    assert "Open another" in lines[0] and lines[1:] == ["True", f"{provider.invoice_usd} True"]


def test_a_child_with_an_orchestrator_of_its_own_loses_nothing_when_its_parent_closes(record):
    lines = printed_by("""
context = multiprocessing.get_context("fork")
has_opened, parent_has_closed = context.Event(), context.Event()

async def in_child(orch):
    has_opened.set()
    parent_has_closed.wait()
    await orch.start(AGENT, key="the child's")
    os._exit(0)

process = context.Process(target=script, args=(in_child,))

@script
async def main(orch):
    await orch.start(AGENT, key="the parent's")
    await anyio.to_thread.run_sync(process.start)
    has_opened.wait()

parent_has_closed.set()
process.join()
print(process.exitcode)
""")
    assert lines == ["0"]
    assert sorted(record.sql("SELECT key FROM sessions")) == [("the child's",), ("the parent's",)]
