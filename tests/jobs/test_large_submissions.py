"""Submissions that go in by parts, with parts of five items."""

from contextlib import contextmanager

import anyio
import pytest

from orchestrator import UsageError
from orchestrator.record.jobs import intake
from orchestrator.testing import offline
from tests.jobs.batches import AGENT, echo, finish, items_of, tickets

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for name, value in {"PART_ITEMS": 5, "_PAGE_ITEMS": 2, "_PAUSE_SECONDS": 0}.items():
        monkeypatch.setattr(intake, name, value)


@contextmanager
def after_the_first_part(orch, action):
    record = orch.engine.record

    async def transact(work):
        done = await type(record).transact(record, work)
        if isinstance(done, tuple) and isinstance(done[0], intake.Merged):
            del record.transact
            await action()
        return done

    record.transact = transact
    yield
    assert "transact" not in vars(record)


async def test_two_submissions_that_overlap_add_each_item_once_and_in_order(record):
    async with offline(echo, record=record.location) as orch:
        others = []

        async def submit_some():
            others.append(await orch.jobs.submit(AGENT, items=tickets(12), key="k"))

        with after_the_first_part(orch, submit_some):
            job = await orch.jobs.submit(AGENT, items=tickets(23), key="k")
        assert [(each.added, each.pending) for each in (job, *others)] == [(16, 7), (7, 5)]
        assert [(item.position, item.key) for item in await items_of(orch, job)] == list(enumerate(tickets(23), 1))
        assert (await finish(orch, job)).counts == {"completed": 23}
        assert (await orch.jobs.submit(AGENT, items=tickets(23), key="k")).skipped == 23


async def test_a_cancel_ends_the_submission_and_submitting_again_adds_the_rest(record):
    async with offline(echo, record=record.location) as orch:

        async def cancel():
            await orch.jobs.cancel((await orch.jobs.list())[0].job_id)

        with after_the_first_part(orch, cancel), pytest.raises(UsageError, match="cancelled while"):
            await orch.jobs.submit(AGENT, items=tickets(12), key="k")
        assert [job.counts for job in await orch.jobs.list()] == [{"cancelled": 5}]
        again = await orch.jobs.submit(AGENT, items=tickets(12), key="k")
        assert (again.retried, again.added) == (5, 7)


@pytest.mark.parametrize("count", [10, 12])
async def test_what_is_left_moves_to_a_new_ceiling_in_order(record, count):
    async with offline(echo, record=record.location) as orch:
        await finish(orch, await orch.jobs.submit(AGENT, items=tickets(6), key="k"))
        old = await orch.jobs.submit(AGENT, items=tickets(count), key="k")
        rest = await orch.jobs.carry_on(old.job_id, max_usd=1)
        await finish(orch, rest)
        assert (await orch.jobs.get(old.job_id)).counts == {"completed": 6, "moved": rest.added}
        texts = [item.result.text for item in await items_of(orch, rest)]
        assert texts == [f"done: ticket {number}" for number in range(6, count)]


async def test_one_item_past_the_limit_is_refused_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.spool.MAX_ITEMS", 7)
    async with offline(echo) as orch:
        with pytest.raises(UsageError, match="at most 7 items"):
            await orch.jobs.submit(AGENT, items=tickets(8))
        assert await orch.jobs.list() == await orch.sessions() == []
        assert (await orch.jobs.submit(AGENT, items=tickets(7))).added == 7


async def cut_short(orch, submitting):
    """Cancels the call after its first part, and gives the job as it was seen just before."""
    seen = []

    async def cancel():
        seen.append((await orch.jobs.list())[0])
        await orch.jobs.work(until_idle=True)
        scope.cancel()

    with after_the_first_part(orch, cancel), anyio.CancelScope() as scope:
        await submitting
    assert scope.cancelled_caught
    return seen[0]


async def test_a_job_runs_only_once_its_submission_is_whole(record):
    async with offline(echo, record=record.location) as orch:
        job = await cut_short(orch, orch.jobs.submit(AGENT, items=tickets(12), key="k"))
        assert orch.provider.requests == []
        assert job.state == "queued" and "still going in" in job.message
        job = await finish(orch, job)
        assert (job.state, job.reason, job.counts) == ("failed", "partial_submission", {"queued": 5})
        with pytest.raises(UsageError, match="lacks part"):
            await orch.jobs.carry_on(job.job_id, max_usd=1)
        other = await orch.jobs.submit(AGENT, items={"other": "No repeat of it."}, key="k")
        assert "partial" in other.notices[0] and (await finish(orch, job)).reason == "partial_submission"
        assert (await orch.jobs.submit(AGENT, items=tickets(12), key="k")).notices == ()
        assert (await finish(orch, job)).counts == {"completed": 13}


async def test_a_finished_job_is_partial_while_it_lacks_a_later_submission(record):
    async with offline(echo, record=record.location) as orch:
        await finish(orch, job := await orch.jobs.submit(AGENT, items=tickets(6), key="k"))
        await cut_short(orch, orch.jobs.submit(AGENT, items=tickets(12), key="k"))
        assert (await orch.jobs.wait(job.job_id)).reason == "partial_submission"
        assert (await orch.jobs.cancel(job.job_id)).state == "cancelled"


async def test_new_settings_reach_every_item_though_their_submission_was_cut_short():
    async with offline(echo) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(12), key="k", max_usd_each="0.000001")
        assert (await finish(orch, job)).counts == {"budget_exhausted": 12}
        await cut_short(orch, orch.jobs.submit(AGENT, items=tickets(12), key="k", max_usd_each=1))
        await orch.jobs.submit(AGENT, items=tickets(12), key="k", max_usd_each=1)
        assert (await finish(orch, job)).counts == {"completed": 12}


async def test_a_taking_over_that_is_cut_short_is_partial_until_it_is_repeated(record):
    async with offline(echo, record=record.location) as orch:
        old = await orch.jobs.submit(AGENT, items=tickets(12), max_usd=0)
        new = await cut_short(orch, orch.jobs.carry_on(old.job_id, max_usd=1))
        assert (await finish(orch, new)).reason == "partial_submission"
        await orch.jobs.carry_on(old.job_id, max_usd=1)
        assert (await finish(orch, new)).counts == {"completed": 12}
