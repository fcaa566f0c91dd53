"""Jobs under an allowance that counts a lost request at its bound, and under one that closes."""

from dataclasses import replace

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.jobs import agents
from orchestrator.testing import Cut, Say, offline
from tests.cli.process import started
from tests.jobs.batches import AGENT, echo, finish, items_of, tickets

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("midday")]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(agents, "PATIENT", replace(agents.PATIENT, first_delay_seconds=1e-3, max_delay_seconds=1e-3))


def cut_once(prompt):
    cuts = [Cut("par")]
    return lambda request: cuts.pop() if cuts and request.prompt == prompt else echo(request)


async def test_a_job_goes_on_through_a_loss_and_only_that_items_cost_is_unknown(record):
    async with offline(cut_once("ticket 1"), record=record.location) as orch:
        allowance = await orch.allowance("acme", max_usd=5)
        job = await orch.jobs.submit(AGENT, items=tickets(4), allowance=allowance, concurrency=1)
        done = await finish(orch, job)
        assert (done.state, done.message, done.cost_reason) == ("completed", None, "billing_evidence_missing")
        assert done.known_usd < orch.provider.invoice_usd <= done.upper_bound_usd
        assert [item.result.cost_usd is None for item in await items_of(orch, job)] == [False, True, False, False]


@pytest.mark.parametrize(("on_loss", "max_usd"), [("close", None), ("count", 1)])
async def test_a_loss_stops_the_job_at_the_ceiling_that_it_closes(on_loss, max_usd):
    async with offline(cut_once("ticket 1")) as orch:
        allowance = await orch.allowance("acme", max_usd=5, on_loss=on_loss)
        job = await orch.jobs.submit(AGENT, items=tickets(4), allowance=allowance, max_usd=max_usd, concurrency=1)
        paused, closed = await finish(orch, job), job.session_id if max_usd else allowance.id
        assert (paused.state, paused.stopped_by, paused.finished) == ("cost_unknown", closed, 1)
        assert f"ceiling of {closed} is closed" in paused.message
        await orch.reconcile(job.session_id, write_off=True)
        assert (await finish(orch, job)).state == "completed"


async def test_a_stopped_job_goes_on_once_its_allowance_counts_losses():
    async with offline(cut_once("ticket 1")) as orch:
        allowance = await orch.allowance("acme", max_usd=5, on_loss="close")
        job = await orch.jobs.submit(AGENT, items=tickets(4), allowance=allowance, concurrency=1)
        assert (await finish(orch, job)).state == "cost_unknown"
        await orch.allowance("acme", max_usd=5, on_loss="count")
        assert (await orch.jobs.get(job.job_id)).state == "queued"
        assert (await finish(orch, job)).state == "completed"


async def test_a_loss_parks_only_its_own_item_under_a_ceiling_for_each():
    async with offline(cut_once("ticket 1")) as orch:
        allowance = await orch.allowance("acme", max_usd=5)
        job = await orch.jobs.submit(AGENT, items=tickets(4), allowance=allowance, max_usd_each=1, concurrency=1)
        assert (await finish(orch, job)).counts == {"completed": 3, "cost_unknown": 1}


async def test_losses_that_use_the_allowance_up_stop_the_job_until_they_are_found_unbilled():
    async with offline([Cut("par")] * 2 + ["Fine."] * 3) as orch:
        allowance = await orch.allowance("acme", max_usd="0.3")
        agent = replace(AGENT, max_output_tokens=10_000)
        job = await orch.jobs.submit(agent, items=tickets(3), allowance=allowance, concurrency=1)
        dry = await finish(orch, job)
        assert (dry.state, dry.stopped_by, dry.known_usd) == ("budget_exhausted", allowance.id, 0)
        assert dry.upper_bound_usd <= dry.max_usd and f"orchestrator reconcile {job.session_id}" in dry.message
        lost = [each.request_id for each in await orch.lost(allowance.id)]
        for request in lost:
            await orch.reconcile(allowance.id, request=request, not_billed=True)
        assert (await finish(orch, job)).state == "completed"


@pytest.mark.slow
@pytest.mark.parametrize(("on_loss", "state"), [("count", "completed"), ("close", "cost_unknown")])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_after_a_kill_the_job_goes_on_unless_its_allowance_closes(simulate, on_loss, state, anyio_backend):
    provider = simulate(lambda request: Say(echo(request), gate=provider.gate))
    async with Orchestrator() as orch:
        allowance = await orch.allowance("acme", max_usd=5, on_loss=on_loss)
        job = await orch.jobs.submit(AGENT, items=tickets(4), allowance=allowance, concurrency=2)
        with started("worker"):
            await anyio.to_thread.run_sync(provider.wait_for_requests, 2)
        provider.gate.set()
        after = await finish(orch, job)
    assert (after.state, after.cost_reason) == (state, "billing_evidence_missing")
    assert len(provider.requests) == (6 if on_loss == "count" else 2)
    assert after.known_usd <= provider.invoice_usd <= after.upper_bound_usd
