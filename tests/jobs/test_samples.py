"""Running a sample of a job, pausing with an estimate, and going on."""

import re
import shlex
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pytest

from orchestrator import UsageError, tool
from orchestrator.record.jobs.claims import open_jobs
from orchestrator.testing import Call, Cut, Prices, Reject, Say, offline
from tests.cli.process import command, data
from tests.cli.simulated import HAIKU, MODEL
from tests.jobs.batches import AGENT, echo, finish, items_of, submit_file, tickets

pytestmark = pytest.mark.anyio


def dearer_with_each(request):
    return Say("Done.", output_tokens=10 + 2 * int(request.first_prompt.split()[1]))


def asked(orch):
    return [int(request.first_prompt.split()[1]) for request in orch.provider.requests]


async def sampled(orch, size, count=40, agent=AGENT, **options):
    job = await orch.jobs.submit(agent, items=tickets(count), key="night", sample=size, **options)
    return await finish(orch, job, agents={agent.name: agent} if agent.name else {})


@pytest.mark.slow
async def test_a_sample_pauses_and_the_rest_costs_what_was_estimated(record):
    async with offline(dearer_with_each, record=record.location) as orch:
        job = await sampled(orch, 10, 100, max_usd=5)
        assert (job.state, job.finished, job.counts) == ("paused", 10, {"completed": 10, "queued": 90})
        assert job.cost_usd == orch.provider.invoice_usd and f"(10 items): ${job.cost_usd}" in job.message
        assert {number // 20 for number in asked(orch)} == {0, 1, 2, 3, 4}
        assert sum(item.result is not None for item in await items_of(orch, job)) == 10
        estimate, first = job.estimate, asked(orch)
        assert (estimate.kind, estimate.measured, estimate.remaining, estimate.fits_ceiling) == (
            "estimate",
            10,
            90,
            "yes",
        )

        assert await sampled(orch, 10, 100) == job == await sampled(orch, 3, 100) and asked(orch) == first
        assert (await sampled(orch, 25, 100)).estimate.measured == len(asked(orch)) == 25

        done = await sampled(orch, None, 100)
        assert (done.state, done.estimate, sorted(asked(orch))) == ("completed", None, list(range(100)))
        assert estimate.estimated_low_usd < done.cost_usd < estimate.estimated_high_usd < 2 * done.cost_usd
    async with offline(dearer_with_each) as orch:
        await sampled(orch, 10, 100)
        assert set(asked(orch)) == set(first)


@pytest.mark.parametrize("size", [5, 6])
async def test_a_sample_of_everything_does_not_pause(size):
    async with offline(echo) as orch:
        submitted = await orch.jobs.submit(AGENT, items=tickets(5), key="night", sample=size)
        assert "won't pause" in submitted.notices[0]
        job = await finish(orch, submitted)
        assert (job.state, job.estimate) == ("completed", None)


async def test_one_item_gives_a_wide_range_and_says_so():
    async with offline(echo) as orch:
        job = await sampled(orch, 1)
        assert job.estimate.estimated_low_usd == job.cost_usd and job.estimate.estimated_high_usd > 200 * job.cost_usd
        assert job.estimate.fits_ceiling is None and "only 1 item." in job.message


async def test_workers_do_not_look_at_a_paused_job_and_items_that_are_added_to_it_wait(record):
    async with offline(echo, record=record.location) as orch:
        await sampled(orch, 2, 5)
        assert await orch.engine.record.read(partial(open_jobs, now_ms=0)) == []
        assert [(await sampled(orch, size, 9)).finished for size in (2, 3, None)] == [2, 3, 9]


async def test_a_job_with_no_name_gets_one_to_go_on_by():
    async with offline(echo) as orch:
        job = await finish(orch, await orch.jobs.submit(AGENT, items=tickets(5), sample=2))
        assert f"key={job.key!r}" in job.message
        assert (await orch.jobs.submit(AGENT, items=tickets(5), key=job.key)).pending == 3


async def test_failed_items_are_retried_within_the_sample_and_a_top_up_leaves_it_paused():
    answers = [Reject(400)]
    async with offline(lambda request: answers[0]) as orch:
        job = await sampled(orch, 10, 400, max_usd="0.2")
        assert (job.state, job.estimate) == ("paused", None) and "10 of them failed" in job.message
        answers[0] = Say("Done.", output_tokens=200)
        await orch.jobs.retry(job.job_id)
        job = await finish(orch, job)
        assert (job.state, job.finished, job.estimate.fits_ceiling) == ("paused", 10, "no") and "top-up" in job.message
        await orch.jobs.top_up(job.job_id, max_usd=10)
        job = await finish(orch, job)
        assert (job.state, job.finished, job.estimate.fits_ceiling) == ("paused", 10, "yes")
        job = await orch.jobs.cancel(job.job_id)
        assert (job.state, job.counts, job.estimate) == ("cancelled", {"completed": 10, "cancelled": 390}, None)
        await orch.jobs.retry(job.job_id)
        assert (await finish(orch, job)).state == "paused" and len(asked(orch)) == 20


async def test_a_sample_that_waits_for_approval_is_not_paused_until_it_ends():
    @tool(approval=True)
    def pay() -> str:
        """Pay."""
        return "Paid."

    async with offline(
        lambda request: Call("pay") if request.prompt == "ticket 20" and not request.turn else "No."
    ) as orch:
        payer = replace(AGENT, tools=[pay], name="payer")
        job = await sampled(orch, 4, agent=payer)
        assert (job.state, job.estimate.measured) == ("awaiting_approval", 3) and "may be low" in job.message
        await orch.decide((await orch.approvals())[0], approve=True)
        job = await finish(orch, job, agents={"payer": payer})
        assert (job.state, job.estimate.measured) == ("paused", 4)


async def test_a_lost_request_is_not_shown_as_a_known_cost():
    async with offline([Cut("Half"), *["Done."] * 4], write_off_lost=True) as orch:
        job = await sampled(orch, 4, max_usd=5)
        assert (job.state, job.cost_usd) == ("paused", None) and "(4 items): unknown" in job.message
        assert job.estimate.estimated_high_usd > job.upper_bound_usd and "lost a request" in job.message


@pytest.mark.slow
async def test_a_cold_cache_in_the_sample_does_not_put_the_truth_out_of_range():
    def script(request):
        cache = "cache_write_tokens" if len(orch.provider.requests) <= 10 else "cache_read_tokens"
        return Say("Done.", input_tokens=10, output_tokens=10, **{cache: 5_000})

    async with offline(script, prices=Prices(3, 15, cache_read="0.3", cache_write="3.75")) as orch:
        estimate = (await sampled(orch, 10, 100, concurrency=1)).estimate
        assert estimate.estimated_low_usd <= (await sampled(orch, None, 100)).cost_usd <= estimate.estimated_high_usd


async def test_other_settings_get_a_new_sample_and_no_item_is_paid_for_twice():
    async with offline(echo) as orch:
        await sampled(orch, 5)
        job = await sampled(orch, 5, agent=replace(AGENT, model=HAIKU))
        assert (job.state, job.finished, job.estimate.measured, len(set(asked(orch)))) == ("paused", 10, 5, 10)


@pytest.mark.parametrize("size", [0, -1, True, "5", 10_001])
async def test_a_bad_size_is_refused(size):
    async with offline(echo) as orch:
        with pytest.raises(UsageError, match="sample"):
            await sampled(orch, size)


@pytest.mark.slow
def test_the_command_leads_from_the_sample_to_the_figures_and_to_the_rest(simulate):
    provider = simulate(echo)
    job_id = submit_file(30, "--sample", "4", "--max-usd", "5")
    command("worker", "--exit-when-idle")
    said = command("jobs", "watch", job_id, code=7).stdout
    assert f"(4 items): ${provider.invoice_usd}" in said and "Estimate for all 30 items" in said
    estimate = data("jobs", "show", job_id)["estimate"]
    low, high = map(Decimal, re.search(r"items: \$(\S+) to \$(\S+)\.", said).groups())
    assert low <= estimate["estimated_low_usd"] < estimate["estimated_high_usd"] <= high
    assert estimate["kind"] == "estimate" and max(len(each.normalize().as_tuple().digits) for each in (low, high)) <= 3
    command(*shlex.split(said.rpartition("--sample: orchestrator")[2]))
    command("worker", "--exit-when-idle")
    assert data("jobs", "watch", job_id)["cost_usd"] == provider.invoice_usd
    assert Counter(request.prompt for request in provider.requests) == Counter(tickets(30).values())


def test_items_that_are_piped_in_beside_a_prompt_are_not_said_to_be_unread(simulate):
    simulate(echo)
    words = ("jobs", "submit", "Triage {id}", *MODEL, "--each", "-", "--name", "night", "--sample", "1")
    said = command(*words, input='{"id": 1}\n{"id": 2}\n').stderr
    assert "2 added" in said and "stdin" not in said
