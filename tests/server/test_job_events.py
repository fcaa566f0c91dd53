"""`GET /jobs/{id}/events`, on real sockets."""

from contextlib import AsyncExitStack

import pytest

from orchestrator.testing import Say
from tests.server.serving import LONG_TEXT, workers
from tests.server.test_callers import CLERK, clerk

pytestmark = pytest.mark.anyio


async def up_to(events, is_wanted):
    while not is_wanted(job := (await anext(events)).data["job"]):
        pass
    return job


@pytest.mark.slow
async def test_a_job_is_followed_through_an_approval_to_its_end_from_another_worker(tmp_path, record):
    async with workers(tmp_path, clerk, 2, {"clerk": CLERK}, {"record": record.location}) as (provider, one, other):
        job = "/jobs/" + (await one.post("/jobs", prompts=["Hello.", "Refund.", "Hello."]))["id"]
        async with other.stream("GET", f"{job}/events") as events:
            waiting = await up_to(events, lambda job: job["state"] == "awaiting_approval")
            assert waiting["counts"] == {"completed": 2, "awaiting_approval": 1}
            (approval,) = (await one.get("/approvals"))["approvals"]
            await one.post(f"/approvals/{approval['id']}", approve=True)
            *before, last = [event async for event in events]
        assert {event.name for event in before} <= {"job_changed"}
        assert (last.id, last.name, last.data["job"]) == ("end", "job_ended", await one.get(job))
        assert (last.data["job"]["finished"], last.data["job"]["cost"]["cost_usd"]) == (3, provider.invoice_usd)
        assert (await one.send("GET", f"{job}/events", headers={"Last-Event-ID": "end"})).status_code == 204


async def test_a_client_that_was_cut_off_gets_the_job_as_it_stands_and_its_numbers_go_on(tmp_path):
    async with workers(tmp_path, "Hi.", run_jobs=False) as (_, client):
        job = "/jobs/" + (await client.post("/jobs", prompts=["Hello."]))["id"]
        async with client.stream("GET", f"{job}/events", after="7") as events:
            first = await anext(events)
            assert (first.id, first.data["job"]) == ("8", await client.get(job))
        await client.post(f"{job}/cancel")
        async with client.stream("GET", f"{job}/events", after="8") as events:
            assert [(event.id, event.data["job"]["state"]) async for event in events] == [("end", "cancelled")]
        bad = {"Last-Event-ID": "x"}
        assert await client.refusal("GET", f"{job}/events", headers=bad) == (422, "invalid_request")
        assert await client.calling_as("bob").refusal("GET", f"{job}/events") == (404, "not_found")


@pytest.mark.slow
async def test_every_follower_of_a_cancelled_job_gets_the_cost_of_its_last_reply(tmp_path, gate):
    async with workers(tmp_path, Say(LONG_TEXT, gate=gate)) as (provider, client), AsyncExitStack() as stack:
        job = "/jobs/" + (await client.post("/jobs", prompts=["Hello."]))["id"]
        streams = [await stack.enter_async_context(client.stream("GET", f"{job}/events")) for _ in range(3)]
        await client.once(job, lambda job: provider.requests)
        await client.post(f"{job}/cancel")
        await up_to(streams[0], lambda job: job["state"] == "cancelled")
        gate.set()
        costs = [[event async for event in events][-1].data["job"]["cost"]["cost_usd"] for events in streams]
        assert costs == [provider.invoice_usd] * 3
        assert provider.invoice_usd > 0


async def test_draining_cuts_the_streams_of_a_job_that_waits(tmp_path):
    async with workers(tmp_path, "Hi.", run_jobs=False) as (_, client):
        job = "/jobs/" + (await client.post("/jobs", prompts=["Hello."]))["id"]
        async with client.stream("GET", f"{job}/events") as events:
            await anext(events)
            await client.service.orchestrator.drain()
            assert [event async for event in events] == []
        async with client.stream("GET", f"{job}/events") as events:
            assert [event.name async for event in events] == ["job_changed"]
