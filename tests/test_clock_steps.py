"""Waits last as long as they should when the date is set back an hour. One that followed the date would time out."""

import time

import pytest

from orchestrator import Agent
from orchestrator.testing import RateLimit, Reject, offline
from tests.jobs.batches import AGENT, tickets, working

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(50)]


class SetBack:
    """A clock that is an hour ahead until the provider has had its first request, and a moment has passed."""

    def __init__(self, first_step):
        self._first_step = first_step
        self.asked_at = []

    def __call__(self):
        is_set_back = self.asked_at and time.monotonic() > self.asked_at[0] + 0.2
        return time.time() + (0 if is_set_back else 3_600)

    def script(self, request):
        self.asked_at.append(time.monotonic())
        return self._first_step if len(self.asked_at) == 1 else "Fine."


async def with_a_card_from_before_the_step(orch):
    route = orch.engine.adapters.providers.route(AGENT.model, None, AGENT.settings)
    orch.engine.adapters.pricing.terms(route, int(time.time() * 1000))


async def test_a_pause_that_the_provider_asks_for_ends_on_time():
    clock = SetBack(RateLimit(0.5))
    async with offline(clock.script, clock=clock) as orch:
        await with_a_card_from_before_the_step(orch)
        assert (await (await orch.start(Agent(AGENT.model), max_usd=1)).run("Hi.")).outcome == "completed"
    assert clock.asked_at[1] - clock.asked_at[0] >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [RateLimit(0.5), Reject(401)], ids=["pause", "rest"])
async def test_a_job_goes_on_after_a_pause_or_a_workers_rest(first_step, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.runner.FIRST_REST_SECONDS", 0.5)
    clock = SetBack(first_step)
    async with offline(clock.script, clock=clock) as orch, working(orch):
        await with_a_card_from_before_the_step(orch)
        job = await orch.jobs.submit(AGENT, items=tickets(3), max_usd=1, concurrency=1)
        assert (await orch.jobs.wait(job.job_id)).state == "completed"
