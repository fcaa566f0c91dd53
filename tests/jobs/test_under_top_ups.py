"""What reaches a job's items, or names the job, does so under a top-up too."""

import threading

import pytest

from orchestrator.testing import Cut, Say, offline
from tests.jobs.batches import AGENT, finish, tickets, working

pytestmark = pytest.mark.anyio


async def topped_up(orch, has_allowance):
    allowance = await orch.allowance("team", max_usd=100) if has_allowance else None
    job = await orch.jobs.submit(AGENT, items=tickets(2), max_usd=0, allowance=allowance)
    return await orch.jobs.top_up(job.job_id, max_usd=1)


@pytest.mark.parametrize("has_allowance", [False, True])
async def test_cancelling_the_jobs_session_ends_its_items(has_allowance):
    gate = threading.Event()
    async with offline(Say("Done.", gate=gate)) as orch, working(orch):
        try:
            job = await topped_up(orch, has_allowance)
            await orch.provider.await_requests(2)
            await (await orch.resume(job.session_id, AGENT)).cancel()
        finally:
            gate.set()
        assert (await orch.jobs.wait(job.job_id)).counts == {"cancelled": 2}


@pytest.mark.parametrize("has_allowance", [False, True])
async def test_an_alert_names_the_jobs_session(has_allowance):
    told = []
    async with offline(Cut("Half"), on_alert=told.append) as orch:
        job = await finish(orch, await topped_up(orch, has_allowance))
    assert [(alert.type, alert.ceiling.id) for alert in told] == [("ceiling_closed", job.session_id)]
