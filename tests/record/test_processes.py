"""Real processes on one record. Half of them run on trio."""

import itertools
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, Orchestrator, RecordError, SessionBusy, Waiting
from orchestrator.pricing.signing import find_route
from orchestrator.testing import Call, Say, SimulatedProvider
from orchestrator.testing.offline import sign_simulated_card

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5", max_output_tokens=400)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def serve(record, monkeypatch):
    """Points this process and its children at the record, and at a provider that follows a script."""
    with ExitStack() as stack:

        def serve(script):
            provider = stack.enter_context(SimulatedProvider(script))
            for name, value in (provider.environment() | {"ORCHESTRATOR_RECORD": record.location}).items():
                monkeypatch.setenv(name, value)
            sign_simulated_card(Path(os.environ["ORCHESTRATOR_HOME"]), find_route(AGENT.model, None, ()), provider)
            return provider

        yield serve


@pytest.fixture
def launch():
    backends = itertools.cycle(["trio", "asyncio"])
    with ExitStack() as stack:

        def launch(count, *arguments):
            processes = []
            for _ in range(count):
                command = [sys.executable, "-m", "tests.record.process", next(backends), *arguments]
                options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
                processes.append(stack.enter_context(subprocess.Popen(command, **options)))
                stack.callback(processes[-1].kill)
            assert [process.stdout.readline() for process in processes] == [b"ready\n"] * count
            for process in processes:
                process.stdin.close()
            return processes

        yield launch


def answer(process):
    printed = process.stdout.read()
    assert process.wait() == 0
    return json.loads(printed)


@pytest.mark.slow
async def test_four_processes_use_most_of_one_ceiling_and_never_pass_it(serve, launch):
    spenders, all_have_begun = set(), threading.Event()

    def script(request):  # Three processes can't hold the whole ceiling, so the slowest still gets a share.
        spenders.add(request.prompt)
        if len(spenders) == 4:
            all_have_begun.set()
        return Say("Spent.", output_tokens=250, delay_seconds=0.02, gate=all_have_begun)

    provider = serve(script)
    ceiling = Decimal("0.40")
    async with Orchestrator() as orch:
        root = await orch.start(AGENT, max_usd=ceiling)
        outcomes = [answer(process) for process in launch(4, "spend", root.id)]
        assert (await root.cost()).usd == (await orch.replay(root.id)).cost.usd == provider.invoice_usd
    assert ceiling * Decimal("0.9") <= provider.invoice_usd <= ceiling
    assert all("completed" in each for each in outcomes)
    assert set(itertools.chain(*outcomes)) == {"completed", "budget_exhausted"}


@pytest.mark.slow
async def test_a_session_is_busy_only_while_another_process_runs_it(serve, launch):
    gate = threading.Event()
    provider = serve([Say("Theirs.", gate=gate), "Ours."])
    async with Orchestrator() as orch:
        session = await orch.start(AGENT, max_usd=1)
        (other,) = launch(1, "run", session.id)
        await provider.await_requests(1)
        with pytest.raises(SessionBusy, match="another process"):
            await session.run("Me too.")
        with pytest.raises(SessionBusy):
            await orch.erase(session.id)
        assert (await orch.sessions())[0].state == "running"
        gate.set()
        assert answer(other) == "completed"
        assert (await session.run("Now me.")).cost_usd == provider.invoice_usd
    assert [message.text for message in provider.requests[1].messages] == [
        "From another process.",
        "Theirs.",
        "Now me.",
    ]


@pytest.mark.slow
async def test_a_killed_process_s_hold_is_lost_for_a_waiter_in_another(serve, launch):
    provider = serve([Say("Never ends.", gate=threading.Event()), "After the write-off."])
    async with Orchestrator() as orch:
        root = await orch.start(AGENT, max_usd="0.015")  # Not enough for two, even by the provider's count.
        theirs, ours = await root.spawn(), await root.spawn()
        (other,) = launch(1, "run", theirs.id)
        await provider.await_requests(1)
        result = await ours.run("Wait.", on_event=lambda event: isinstance(event, Waiting) and other.kill())
        assert (result.outcome, result.reason, result.stopped_by) == (
            "cost_unknown",
            "billing_evidence_missing",
            root.id,
        )
        assert len(provider.requests) == 1
        (lost,) = await orch.lost(ours.id)
        assert (lost.session_id, lost.why) == (theirs.id, "process_died")
        assert (await root.children())[0].state == "interrupted"

        await orch.reconcile(root.id, usage=provider.requests[0].usage)
        assert (await ours.run()).outcome == "completed"
        assert (await root.cost()).usd == provider.invoice_usd


@pytest.mark.parametrize("written_off", [False, True])
async def test_an_owner_that_loses_its_lock_sends_no_more_and_its_late_usage_counts_once(serve, record, written_off):
    def look() -> str:
        """Look."""
        return "Seen."

    gate = threading.Event()
    provider = serve([Say("Looking.", calls=[Call("look")], gate=gate), "Done."])
    async with Orchestrator() as orch, anyio.create_task_group() as tasks:
        session = await orch.start(Agent(AGENT.model, tools=[look]), max_usd=1)
        stopped = anyio.Event()

        async def run_until_cut_off():
            with pytest.raises(RecordError, match="lost its lock"):
                await session.run("Look.")
            stopped.set()

        tasks.start_soon(run_until_cut_off)
        await provider.await_requests(1)
        record.break_locks()
        async with Orchestrator() as other:
            assert [lost.why for lost in await other.lost(session.id)] == ["process_died"]
            if written_off:
                await other.reconcile(session.id, write_off=True)
            gate.set()
            await stopped.wait()
            assert len(provider.requests) == 1
            assert await other.lost(session.id) == []
            assert (await other.replay(session.id)).cost.usd == provider.invoice_usd
            assert (await session.ceilings())[0].spent_usd == provider.invoice_usd
        result = await session.run()
        assert (result.text, result.cost_usd) == ("Done.", provider.invoice_usd)


@pytest.mark.slow
async def test_processes_that_race_for_a_key_on_a_new_record_open_one_ceiling(serve, launch, record):
    serve([])
    answers = [answer(process) for process in launch(4, "use_keys", "15")]
    assert len({tuple(session_id for session_id, _ in found) for found in answers}) == 1
    creations = Counter(session_id for found in answers for session_id, created in found if created)
    assert list(creations.values()) == [1] * 30
    assert record.sql("SELECT count(*) FROM ledger") == record.sql("SELECT count(*) FROM sessions") == [(30,)]
