"""The commit that ends a job's items also claims their successors, and must keep every rule of a claim."""

import threading
from collections import Counter

import anyio
import pytest

from orchestrator import RecordError
from orchestrator.jobs import runner
from orchestrator.jobs.runner import Runner
from orchestrator.record.jobs.exchange import Exchange
from orchestrator.testing import Say, offline
from tests.jobs.batches import AGENT, echo, finish, tickets, working

pytestmark = pytest.mark.anyio


async def test_room_that_comes_while_an_urgent_job_is_being_claimed_goes_to_it_too(monkeypatch):
    gates = {"ticket 0": threading.Event(), "ticket 1": threading.Event()}
    survey, claim, end = Runner.survey, Runner.claim, Runner.end
    ended, both_ended = [], anyio.Event()

    async def watched_survey(self):
        if len(jobs := await survey(self)) == 2:
            gates["ticket 0"].set()
        return jobs

    async def slow_claim(self, job, most):
        if job.priority:
            gates["ticket 1"].set()
            await both_ended.wait()
        return await claim(self, job, most)

    async def watched_end(self, endings, **options):
        ended.append(successors := await end(self, endings, **options))
        if len(ended) == 2:
            both_ended.set()
        return successors

    for name, method in {"survey": watched_survey, "claim": slow_claim, "end": watched_end}.items():
        monkeypatch.setattr(Runner, name, method)
    async with offline(lambda asked: Say("Done.", gate=gates.get(asked.prompt))) as orch, working(orch, concurrency=2):
        try:
            await orch.jobs.submit(AGENT, items=tickets(8))
            await orch.provider.await_requests(2)
            await orch.jobs.submit(AGENT, items=dict.fromkeys("abcd", "urgent"), priority=1)
            await both_ended.wait()
        finally:
            for gate in gates.values():
                gate.set()
    assert ended[:2] == [[], []]


@pytest.mark.parametrize("was_committed", [False, True])
async def test_a_commit_that_fails_runs_no_item_twice_and_leaves_none_claimed(record, monkeypatch, was_committed):
    monkeypatch.setattr(runner, "RECHECK_SECONDS", 0.001)
    async with offline(echo, record=record.location) as orch:
        report, tried = orch.engine.budget.report, []

        async def failing_once(tree, account, work=None):
            exchange = getattr(getattr(work, "func", None), "__self__", None)
            if not isinstance(exchange, Exchange) or any(exchange is each for each in tried):
                return await report(tree, account, work)
            tried.append(exchange)
            if was_committed:
                await report(tree, account, work)
            raise RecordError("The connection was lost.")

        monkeypatch.setattr(orch.engine.budget, "report", failing_once)
        job = await finish(orch, await orch.jobs.submit(AGENT, items=tickets(12), max_usd=5, concurrency=3))
        assert Counter(request.prompt for request in orch.provider.requests) == Counter(tickets(12).values())
    assert job.counts == {"completed": 12} and sum(len(each.endings) for each in tried) == 12
