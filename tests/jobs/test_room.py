"""Items that wait for one provider or one ceiling take no room from jobs that need neither."""

import threading
from dataclasses import replace

import anyio
import pytest

from orchestrator.testing import Reject, Say, offline
from tests.cli.simulated import HAIKU
from tests.jobs.batches import AGENT, tickets, working

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(50)]

OTHER = replace(AGENT, model=HAIKU)


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


async def running(orch, jobs):
    return [(await orch.jobs.get(job.job_id)).counts.get("running", 0) for job in jobs]


@pytest.mark.parametrize("trouble", ["errors", "silence"])
async def test_jobs_on_a_dead_provider_hold_up_no_job_on_another(trouble, gate, monkeypatch):
    if trouble == "silence":
        monkeypatch.setattr("orchestrator.jobs.holdups.SILENT_SECONDS", 0.2)
    dead = Reject(503) if trouble == "errors" else Say("Slow.", gate=gate)
    async with offline(lambda request: "Fine." if request.model in HAIKU else dead, drain_seconds=0) as orch:
        stuck = [await orch.jobs.submit(AGENT, items=tickets(4), concurrency=2) for _ in range(8)]
        healthy = await orch.jobs.submit(OTHER, items=tickets(10))
        async with working(orch, concurrency=4):
            assert (await orch.jobs.wait(healthy.job_id)).state == "completed"
            assert sum(await running(orch, stuck)) == 4, "jobs on the dead provider still share one worker's room"


async def test_items_that_wait_for_their_jobs_money_hold_up_no_other_job(gate, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.holdups.SILENT_SECONDS", 3_600)
    async with offline(lambda request: Say("Fine.", gate=gate if "ticket" in request.prompt else None)) as orch:
        tight = await orch.jobs.submit(replace(AGENT, max_output_tokens=8_000), items=tickets(9), max_usd="0.2")
        other = await orch.jobs.submit(AGENT, items=["a", "b", "c"])
        async with working(orch, concurrency=4):
            assert (await orch.jobs.wait(other.job_id)).state == "completed"
            assert (await running(orch, [tight]), len(orch.provider.requests)) == ([4], 4)
            gate.set()
            assert (await orch.jobs.wait(tight.job_id)).state == "completed"


async def test_items_that_get_on_keep_to_the_workers_concurrency():
    active, peaks = set(), []

    async def script(request):
        active.add(key := (request.model, request.prompt))
        peaks.append(len(active))
        await anyio.sleep(0.02)
        active.remove(key)
        return "Fine."

    async with offline(script) as orch:
        for agent in (AGENT, OTHER):
            await orch.jobs.submit(agent, items=tickets(6))
        await orch.jobs.work(concurrency=2, until_idle=True)
    assert len(peaks) == 12 and max(peaks) <= 2
