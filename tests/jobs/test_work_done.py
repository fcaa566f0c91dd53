"""How much the record does for a job, in counts that stand for speed."""

import pytest

from orchestrator.record.jobs import claims
from orchestrator.record.jobs.rows import count_with_warnings
from orchestrator.testing import offline
from tests.jobs.batches import AGENT, echo, finish, tickets

pytestmark = pytest.mark.anyio


async def test_an_item_is_claimed_in_the_commit_that_ends_the_one_before(record, monkeypatch):
    commits, end, claim = {"end": [], "claim": []}, claims.end, claims.claim

    def noted_end(sql, job_id, endings):
        commits["end"] += [sql] * len(endings)
        end(sql, job_id, endings)

    def noted_claim(sql, *arguments, **options):
        taken = claim(sql, *arguments, **options)
        commits["claim"] += [sql] * len(taken)
        return taken

    monkeypatch.setattr(claims, "end", noted_end)
    monkeypatch.setattr(claims, "claim", noted_claim)
    async with offline(echo, record=record.location) as orch:
        job = await finish(orch, await orch.jobs.submit(AGENT, items=tickets(12), max_usd=5, concurrency=1))
    assert job.counts == {"completed": 12}
    assert commits["claim"][1:] == commits["end"][:-1]


@pytest.mark.parametrize("state", ["queued", "completed"])
async def test_a_jobs_state_and_a_retry_of_few_items_cost_the_same_for_any_size(state):
    async def steps_for(size):
        async with offline(echo) as orch:
            job, record, steps = await orch.jobs.submit(AGENT, items=tickets(size)), orch.engine.record, []
            update = "UPDATE job_items SET state = CASE WHEN position < 4 THEN 'failed' ELSE ? END"
            await record.transact(lambda sql: sql.execute(update, (state,)))
            for connection in (record._reader, record._writer):  # noqa: SLF001
                connection.db.set_progress_handler(lambda: steps.append(1), 10)
            assert (await orch.jobs.list())[0].counts == {"failed": 3, state: size - 3}
            assert await record.read(lambda sql: count_with_warnings(sql, job.job_id)) == 0
            assert (await orch.jobs.retry(job.job_id)).counts["queued"] == (size if state == "queued" else 3)
            return len(steps)

    assert await steps_for(2_000) < 1.2 * await steps_for(20)
