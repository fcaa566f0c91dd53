"""Which job runs next: priorities and start times, on the embedded worker and on Temporal."""

import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import anyio
import pytest
from temporalio.client import Client

from orchestrator import Suspend, UsageError, tool
from orchestrator.jobs.runner import Runner
from orchestrator.testing import Call, Say, offline
from tests.cli.process import command, data
from tests.jobs.batches import AGENT, echo, finish, submit_file, tickets, working
from tests.parts import temporal_server

pytestmark = pytest.mark.anyio
SATURDAY_NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def temporal():
    with temporal_server() as server:
        yield server.address


@pytest.fixture(params=["asyncio", "trio", pytest.param("temporal", marks=pytest.mark.slow)])
def kind(request):
    return request.param


@pytest.fixture
def anyio_backend(kind):
    return "trio" if kind == "trio" else "asyncio"


@pytest.fixture
def on(kind, request):
    return {"temporal": request.getfixturevalue("temporal")} if kind == "temporal" else {}


def prompts(orch):
    return [request.first_prompt for request in orch.provider.requests]


async def test_higher_priority_runs_first_then_the_oldest(record, on):
    now = [SATURDAY_NOON.timestamp()]
    async with offline(echo, record=record.location, clock=lambda: now[0]) as orch:
        for name, priority in [
            ("low", -1),
            ("old", None),
            ("kept", 5),
            ("new", 0),
            ("raised", 1),
            ("kept", None),
            ("raised", 9),
        ]:
            now[0] += 1
            job = await orch.jobs.submit(AGENT, items={"1": name, "2": name}, key=name, priority=priority)
        assert (await finish(orch, job, concurrency=1, **on)).priority == 9
        assert prompts(orch) == [name for name in ("raised", "kept", "old", "new", "low") for _ in range(2)]


@pytest.mark.slow
async def test_a_new_urgent_job_gets_the_next_free_slots(on, monkeypatch):
    gate, seen, survey = threading.Event(), anyio.Event(), Runner.survey

    async def watched_survey(runner):
        if len(jobs := await survey(runner)) == 2:
            seen.set()
        return jobs

    monkeypatch.setattr(Runner, "survey", watched_survey)
    async with offline(lambda request: Say("Done.", gate=gate)) as orch, working(orch, concurrency=1, **on):
        try:
            bulk = await orch.jobs.submit(AGENT, items=tickets(8))
            await orch.provider.await_requests(1)
            await orch.jobs.submit(AGENT, items=dict.fromkeys("abc", "urgent"), priority=1)
            await seen.wait()
        finally:
            gate.set()
        await orch.jobs.wait(bulk.job_id)
        assert prompts(orch)[1:4] == ["urgent"] * 3


async def test_nothing_runs_before_its_time(record, on):
    now = [SATURDAY_NOON.timestamp()]
    async with offline(echo, record=record.location, clock=lambda: now[0]) as orch:
        await orch.jobs.submit(AGENT, "Hi.", key="later", not_before="2h")
        now[0] += 7_199
        job = await finish(orch, await orch.jobs.submit(AGENT, "Hi.", key="later"), **on)
        assert (job.state, job.not_before, prompts(orch)) == ("queued", SATURDAY_NOON + timedelta(hours=2), [])
        assert "2027-01-02 14:00:00 UTC" in job.message
        async with working(orch, **on):
            now[0] += 1
            assert (await orch.jobs.wait(job.job_id)).state == "completed"


async def test_a_sample_that_waits_holds_no_slot_and_its_pause_is_told(on):
    @tool
    def wait() -> str:
        """Wait."""
        raise Suspend(key="go")

    agent, told = replace(AGENT, tools=[wait], name="waiter"), []
    async with offline(lambda request: "Done." if request.turn else Call("wait")) as orch:
        options = {"agents": {"waiter": agent}, "concurrency": 1, "on_stop": told.append, **on}
        job = await finish(orch, await orch.jobs.submit(agent, items=tickets(9), sample=3), **options)
        assert (job.state, job.counts, told) == ("suspended", {"suspended": 3, "queued": 6}, [])
        if on:
            client = await Client.connect(on["temporal"])
            lanes = [each async for each in client.list_workflows() if job.job_id in each.id]
            async with working(orch, **options):  # The last worker may have exited before each lane's last step.
                assert {await client.get_workflow_handle(each.id).result() for each in lanes} == {None}
        await orch.deliver("go", "Go.")
        assert [await finish(orch, job, **options)] == told and (told[0].state, told[0].finished) == ("paused", 3)


@pytest.mark.parametrize("kind", ["asyncio"])
async def test_a_job_that_takes_over_keeps_the_priority_and_the_start_time():
    async with offline(echo) as orch:
        old = await orch.jobs.submit(AGENT, "Hi.", max_usd=1, priority=3, not_before="2h")
        job = await finish(orch, await orch.jobs.carry_on(old.job_id, max_usd=2))
        assert (job.state, job.priority, prompts(orch)) == ("queued", 3, [])


@pytest.mark.parametrize("kind", ["asyncio"])
async def test_times_are_read_as_people_write_them():
    expected = {
        "2h": "01-02 14:00",
        "In 90 minutes": "01-02 13:30",
        "+1d": "01-03 12:00",
        "1h30m": "01-02 13:30",
        "1.5 hours": "01-02 13:30",
        "2 weeks from now": "01-16 12:00",
        "22:00": "01-02 22:00",
        "9am": "01-03 09:00",
        "9amZ": "01-03 09:00",
        " 10 PM ": "01-02 22:00",
        "tomorrow": "01-03 00:00",
        "Tomorrow at 9:30": "01-03 09:30",
        "today 18:00": "01-02 18:00",
        "monday": "01-04 00:00",
        "Sat 8am": "01-09 08:00",
        "13:00+02:00": "01-03 11:00",
        "tomorrow 09:00 +13:00": "01-03 20:00",
        "2027-03-31": "03-31 00:00",
        "2027-03-31T14:30Z": "03-31 14:30",
        "2027/03/31 2:30pm": "03-31 14:30",
        "22:00 UTC": "01-02 22:00",
        timedelta(minutes=5): "01-02 12:05",
        "now": None,
        "2020-01-01": None,
        datetime(2027, 2, 1, 9, tzinfo=timezone(timedelta(hours=-5))): "02-01 14:00",
    }
    async with offline(echo, clock=SATURDAY_NOON.timestamp) as orch:
        for given, time in expected.items():
            job = await orch.jobs.get((await orch.jobs.submit(AGENT, "Hi.", key="k", not_before=given)).job_id)
            assert (job.not_before and f"{job.not_before:%m-%d %H:%M}") == time, given
        for bad in (
            "",
            "soon",
            "2h ago",
            "5",
            "03/04/2027",
            "25:00",
            "2 months",
            "999999 weeks",
            1_900_000_000,
            "1h" * 99,
        ):
            with pytest.raises(UsageError, match="not_before must be"):
                await orch.jobs.submit(AGENT, "Hi.", not_before=bad)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["asyncio"])
def test_the_command_says_when_and_an_idle_worker_does_not_wait(simulate, anyio_backend):
    provider = simulate(echo)
    job_id = submit_file(2, "--not-before", "2099-01-01 9am", "--priority", "-3")
    assert "1 job starts later, from 2099-01-01 09:00:00 UTC" in command("worker", "--exit-when-idle").stderr
    assert "2099-01-01 09:00:00 UTC" in command("jobs", "show", job_id).stdout and not provider.requests
    assert data("jobs", "show", job_id)["not_before"] == "2099-01-01T09:00:00Z"
    submit_file(2, "--not-before", "now")
    command("worker", "--exit-when-idle")
    assert data("jobs", "watch", job_id)["priority"] == -3
