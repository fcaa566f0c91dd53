"""A submission that is cut short leaves its sample, its priority and its start time with the items that went in."""

import pytest

from orchestrator import UsageError
from orchestrator.testing import offline
from tests.jobs.batches import AGENT, echo, finish, tickets
from tests.jobs.test_large_submissions import after_the_first_part, small_parts  # noqa: F401

pytestmark = pytest.mark.anyio


async def cancelled_and_retried(orch, **plan):
    async def cancel():
        await orch.jobs.cancel((await orch.jobs.list())[0].job_id)

    with after_the_first_part(orch, cancel), pytest.raises(UsageError, match="cancelled while"):
        await orch.jobs.submit(AGENT, items=tickets(12), key="k", **plan)
    return await finish(orch, await orch.jobs.retry((await orch.jobs.list())[0].job_id))


async def test_a_retry_runs_only_a_sample(record):
    async with offline(echo, record=record.location) as orch:
        job = await cancelled_and_retried(orch, sample=2)
        assert (job.state, job.counts) == ("paused", {"completed": 2, "queued": 3})
        assert (await finish(orch, await orch.jobs.retry(job.job_id))).finished == 2


async def test_a_retry_waits_for_the_start_time():
    async with offline(echo) as orch:
        job = await cancelled_and_retried(orch, not_before="1d", priority=3)
        assert (job.counts, job.priority) == ({"queued": 5}, 3)
