import signal
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta

import anyio
import pytest
from temporalio.client import Client, WorkflowHistoryEventFilterType

from orchestrator import UsageError
from orchestrator.jobs import temporal_worker, temporal_workflow
from orchestrator.testing import Reject, Say, offline
from tests.cli.process import command, data, started
from tests.cli.simulated import HAIKU
from tests.jobs.batches import AGENT, echo, finish, results, submit_and_stop, submit_file, tickets, working
from tests.parts import temporal_server

pytestmark = pytest.mark.slow

CLOSE_EVENT = WorkflowHistoryEventFilterType.CLOSE_EVENT
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(scope="module")
def temporal():
    with temporal_server() as server:
        yield server.address


@pytest.fixture(autouse=True)
def patient_heartbeats(monkeypatch):
    """A worker in this process is not taken for dead when the machine stalls."""
    monkeypatch.setattr(temporal_workflow, "HEARTBEAT_TIMEOUT", timedelta(minutes=10))


async def histories(address, queue, job_id, lanes):
    """Of every run of the lanes' newest workflows."""
    client, found = await Client.connect(address), []
    for lane in range(lanes):
        name, run_id = f"{queue}/{job_id}/{lane}", None
        while run_id != "":
            found.append(await client.get_workflow_handle(name, run_id=run_id).fetch_history())
            run_id = found[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return found


def test_two_workers_finish_a_batch_though_one_is_killed(temporal, simulate):
    provider = simulate(lambda request: Say(echo(request), gate=provider.gate), write_off_lost=True)
    job_id = submit_file(40, "--max-usd", "5", "--concurrency", "4")
    worker = ("worker", "--temporal", temporal, "--concurrency", "2")
    with ExitStack() as stack:
        doomed, survivor = (stack.enter_context(started(*worker)) for _ in range(2))
        provider.wait_for_requests(4)
        doomed.kill()
        doomed.wait()
        provider.gate.set()
        job = data("jobs", "watch", job_id)
        survivor.terminate()
        assert survivor.wait() == 0
        log = survivor.stderr.read()
        # Temporal reports a stall of two seconds inside a workflow task as a deadlock, and runs the task again.
        assert "Traceback" not in log or "Potential deadlock detected" in log, log
    assert [line["text"] for line in results(job_id)] == [f"done: {prompt}" for prompt in tickets(40).values()]
    assert Counter(Counter(request.prompt for request in provider.requests).values()) == {1: 38, 2: 2}
    assert job["known_usd"] < provider.invoice_usd <= job["upper_bound_usd"]


@pytest.mark.anyio
@on_asyncio
async def test_histories_hold_only_ids_and_stay_short(temporal, monkeypatch, anyio_backend):
    monkeypatch.setattr(temporal_workflow, "ITEMS_IN_ONE_HISTORY", 5)
    monkeypatch.setattr(temporal_worker, "OPEN_LANES_EVERY_SECONDS", 3_600)  # No later workflow takes the lane's name.
    async with offline(lambda request: "private answer") as orch:
        items = {f"private key {number}": f"private prompt {number}" for number in range(18)}
        job = await orch.jobs.submit(AGENT, items=items, key="private name", owner="private owner", concurrency=1)
        assert (await finish(orch, job, temporal=temporal, task_queue="short")).state == "completed"
        sessions = {info.id for info in await orch.sessions(parent=job.session_id)}
    runs = await histories(temporal, "short", job.job_id, 1)
    activities = [
        sum(event.HasField("activity_task_scheduled_event_attributes") for event in run.events) for run in runs
    ]
    assert activities in ([3, 5, 5, 5], [4, 5, 5, 5]), "the worker may leave before the lane asks for a 19th item"
    stored = b"".join(event.SerializeToString() for run in runs for event in run.events)
    assert b"private" not in stored and len(sessions) == 18
    assert all(session_id.encode() in stored for session_id in sessions)


@pytest.mark.anyio
@on_asyncio
async def test_an_item_heartbeats_and_is_not_paid_again_when_its_activity_is_retried(temporal, anyio_backend):
    gate = threading.Event()
    async with offline(Say("ok", gate=gate)) as orch, working(orch, temporal=temporal, task_queue="retried"):
        job = await orch.jobs.submit(AGENT, "hi", max_usd=1)
        await orch.provider.await_requests(1)
        client = await Client.connect(temporal)
        lane = client.get_workflow_handle(f"retried/{job.job_id}/0")
        while not (pending := (await lane.describe()).raw_description.pending_activities[0]).heartbeat_details.payloads:
            pass
        assert (await orch.sessions(parent=job.session_id))[0].id.encode() in pending.heartbeat_details.payloads[0].data
        activity = client.get_async_activity_handle(workflow_id=lane.id, run_id=None, activity_id=pending.activity_id)
        await activity.fail(RuntimeError("as if it had timed out"))
        await lane.result()
        gate.set()
        done = await orch.jobs.wait(job.job_id)
        assert (done.state, len(orch.provider.requests)) == ("completed", 1)


@pytest.mark.anyio
@on_asyncio
async def test_an_item_whose_activity_timed_out_still_counts_against_its_workers_concurrency(temporal, anyio_backend):
    gate, options = threading.Event(), {"temporal": temporal, "task_queue": "full", "concurrency": 1}
    async with offline(Say("ok", gate=gate)) as orch, working(orch, **options):
        job = await orch.jobs.submit(AGENT, "hi")
        await orch.provider.await_requests(1)
        client = await Client.connect(temporal)
        lane = client.get_workflow_handle(f"full/{job.job_id}/0")

        async def pending():
            return (await lane.describe()).raw_description.pending_activities[0]

        activity_id = (await pending()).activity_id
        activity = client.get_async_activity_handle(workflow_id=lane.id, run_id=None, activity_id=activity_id)
        await activity.fail(RuntimeError("as if it had timed out"))
        try:
            while (await pending()).last_failure.application_failure_info.type != "Overloaded":
                pass
        finally:
            gate.set()
        assert ((await orch.jobs.wait(job.job_id)).state, len(orch.provider.requests)) == ("completed", 1)


@pytest.mark.anyio
@on_asyncio
@pytest.mark.parametrize("where", ["record", "temporal"])
async def test_cancelling_on_either_side_stops_both(temporal, where, anyio_backend):
    gate = threading.Event()
    async with offline(Say("ok", gate=gate)) as orch, working(orch, temporal=temporal, task_queue=where):
        job = await orch.jobs.submit(AGENT, items=tickets(5), concurrency=1)
        await orch.provider.await_requests(1)
        lane = (await Client.connect(temporal)).get_workflow_handle(f"{where}/{job.job_id}/0")
        await (lane.cancel() if where == "temporal" else orch.jobs.cancel(job.job_id))
        assert (await orch.jobs.wait(job.job_id)).counts == {"cancelled": 5}
        await lane.fetch_history_events(wait_new_event=True, event_filter_type=CLOSE_EVENT).__anext__()
        assert (await lane.describe()).status.name == {"record": "COMPLETED", "temporal": "CANCELED"}[where]
        assert len(orch.provider.requests) == 1
    gate.set()


def test_a_wrong_address_or_namespace_is_named(temporal, reserved_port, monkeypatch):
    address = f"127.0.0.1:{reserved_port}"
    assert f"Can't connect to Temporal at {address}" in command("worker", "--temporal", address, code=1).stderr
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "misspelt")
    assert "misspelt" in command("worker", "--temporal", temporal, code=1).stderr


def test_trio_is_refused_with_the_reason(temporal):
    async def work():
        async with offline(echo) as orch:
            await orch.jobs.work(temporal=temporal)

    with pytest.raises(UsageError, match="needs asyncio"):
        anyio.run(work, backend="trio")


def test_a_partial_job_gets_no_work_until_it_is_submitted_again(temporal, simulate):
    provider = simulate(echo)
    job_id = submit_and_stop(8, signal.SIGKILL)
    command("worker", "--temporal", temporal, "--exit-when-idle")
    assert provider.requests == []
    assert submit_file(8) == job_id
    command("worker", "--temporal", temporal, "--exit-when-idle")
    assert data("jobs", "show", job_id)["counts"] == {"completed": 8}


@pytest.mark.anyio
@on_asyncio
@pytest.mark.timeout(100)
async def test_a_job_on_a_dead_provider_leaves_the_workers_slots_to_others(temporal, anyio_backend):
    outage = [Reject(503)]
    async with offline(lambda request: outage[0] if outage and request.model not in HAIKU else "Fine.") as orch:
        stuck = await orch.jobs.submit(AGENT, items=tickets(3), concurrency=2)
        async with working(orch, temporal=temporal, concurrency=2):
            while (await orch.jobs.get(stuck.job_id)).counts.get("running") != 2:
                await anyio.sleep(0.05)
            healthy = await orch.jobs.submit(replace(AGENT, model=HAIKU), "Hi.")
            assert (await orch.jobs.wait(healthy.job_id)).state == "completed"
            outage.clear()
            assert (await orch.jobs.wait(stuck.job_id)).state == "completed"
