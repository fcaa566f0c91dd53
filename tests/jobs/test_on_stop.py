"""The application's function that a worker calls when a job ends or needs a person."""

import math
import threading
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from orchestrator import Suspend, Usage, UsageError, tool
from orchestrator.jobs import stop_caller
from orchestrator.jobs.runner import Runner
from orchestrator.server import Service
from orchestrator.testing import Call, Cut, Reject, Say, offline
from tests.cli.process import command, read_until, started
from tests.jobs.batches import AGENT, echo, finish, payer, paying, submit_file, tickets, working

pytestmark = pytest.mark.anyio


@pytest.fixture
def calls():
    send, receive = anyio.create_memory_object_stream(math.inf)
    with send, receive:
        yield send.send, receive.receive


async def stops(orch, **options):
    told = []
    assert await orch.jobs.work(until_idle=True, on_stop=told.append, **options) == {}
    return [job.state for job in told]


async def test_each_stop_is_told_once_and_the_past_is_not(record):
    agents = payer([])
    async with offline(paying, record=record.location) as orch:
        await orch.jobs.cancel((await orch.jobs.submit(AGENT, "Long ago.")).job_id)
        assert await stops(orch) == []
        job = await orch.jobs.submit(agents["payer"], items=["Pay.", "Pay!", "Pay?"], key="pay", sample=1)
        assert [await stops(orch, agents=agents) for _ in range(2)] == [["awaiting_approval"], []]
        await orch.decide((await orch.approvals())[0], approve=True)
        await finish(orch, job, agents=agents)  # By a worker that has no function.
        assert await stops(orch) == ["paused"]
        await orch.jobs.submit(agents["payer"], items=["Pay.", "Pay!", "Pay?"], key="pay", sample=1)
        assert await stops(orch) == []
        for _ in range(2):
            await orch.jobs.submit(agents["payer"], items=["Pay.", "Pay!", "Pay?"], key="pay")
            await orch.jobs.cancel(job.job_id)
            assert await stops(orch) == ["cancelled"]
        await orch.jobs.cancel(job.job_id)
        assert await stops(orch) == []


async def test_running_out_of_money_is_told_each_time_and_so_is_a_closed_ceiling():
    answers = [Say("Done.", output_tokens=250)]
    async with offline(lambda request: answers[0]) as orch:
        await orch.jobs.submit(AGENT, "Nothing fits.", max_usd=0)
        assert await stops(orch) == ["budget_exhausted"]
        job = await orch.jobs.submit(AGENT, items=tickets(40), max_usd="0.02")
        assert [await stops(orch), await stops(orch)] == [["budget_exhausted"], []]
        await orch.jobs.top_up(job.job_id, max_usd="0.03")
        assert await stops(orch) == ["budget_exhausted"]
        answers[0] = Cut("Half")
        await orch.jobs.top_up(job.job_id, max_usd=1)
        assert await stops(orch) == ["cost_unknown"]


async def test_a_worker_that_was_about_to_claim_does_not_stop_the_job_a_second_time(monkeypatch):
    claim, told = Runner.claim, []

    async def late_claim(*arguments):
        monkeypatch.setattr(Runner, "claim", claim)
        told.extend(await stops(orch))  # Another worker runs the job out of money meanwhile.
        return await claim(*arguments)

    monkeypatch.setattr(Runner, "claim", late_claim)
    async with offline(Say("Done.", output_tokens=250)) as orch:
        await finish(orch, await orch.jobs.submit(AGENT, items=tickets(9), max_usd="0.02"))
        assert (told, await stops(orch)) == (["budget_exhausted"], [])


async def test_a_job_that_another_has_left_without_money_is_told():
    async with offline(echo) as orch:
        team = await orch.allowance("team", max_usd=1)
        await orch.jobs.submit(AGENT, "Hi.", allowance=team, agent_name="absent")
        await orch.jobs.work(until_idle=True, on_stop=lambda job: pytest.fail("It has not stopped."))
        await orch.allowance("team", max_usd=0)
        assert await stops(orch) == ["budget_exhausted"]


async def test_what_a_reconcile_leaves_too_little_for_is_told():
    async with offline([Cut("Half")]) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(3), max_usd="0.01", concurrency=1)
        assert await stops(orch) == ["cost_unknown"]
        await orch.reconcile(job.session_id, usage=Usage(input_tokens=1_000, output_tokens=256))
        assert [await stops(orch), await stops(orch)] == [["budget_exhausted"], []]


async def test_an_erased_job_is_told_and_holds_up_no_other():
    async with offline(echo) as orch:
        await stops(orch)
        ended = await finish(orch, await orch.jobs.submit(AGENT, "Hi."))
        paused = await finish(orch, await orch.jobs.submit(AGENT, items=tickets(3), sample=1))
        for job in (ended, paused):
            await orch.erase(job.session_id)
        await orch.jobs.submit(AGENT, "Hi.")
        assert sorted(await stops(orch)) == ["cancelled", "completed", "completed"]


async def test_deciding_some_approvals_does_not_tell_of_the_others_again():
    agents = payer([])
    async with offline(paying) as orch:
        await orch.jobs.submit(agents["payer"], items=["Pay.", "Pay!", "Pay?"])
        told = [(await stops(orch, agents=agents))[-1:]]
        for approval in await orch.approvals():
            await orch.decide(approval, approve=True)
            told.append(await stops(orch, agents=agents))
        assert told == [["awaiting_approval"], [], [], ["completed"]]


async def test_a_worker_that_exits_tells_of_an_approval_in_a_job_whose_rest_starts_later():
    agents = payer([])
    async with offline(paying) as orch:
        await finish(orch, await orch.jobs.submit(agents["payer"], items=["Pay."], key="pay"), agents=agents)
        await orch.jobs.submit(agents["payer"], items=["Pay.", "Pay!"], key="pay", not_before="1d")
        assert [await stops(orch), await stops(orch)] == [["queued"], []]


@pytest.mark.slow
async def test_a_job_that_a_worker_cannot_run_is_told_once_however_often_it_is_tried(record, calls, monkeypatch):
    monkeypatch.setattr(stop_caller, "GATHER_SECONDS", 0)
    monkeypatch.setattr("orchestrator.jobs.runner.FIRST_REST_SECONDS", 0.001)
    (send, receive), answers = calls, [Reject(401)]
    async with offline(lambda request: answers[0], record=record.location) as orch, working(orch, on_stop=send):
        await orch.jobs.submit(AGENT, "Hi.")
        assert "Check the key" in (await receive()).message
        await orch.provider.await_requests(len(orch.provider.requests) + 3)
        answers[0] = "Done."
        assert (await receive()).state == "completed"


@pytest.mark.slow
async def test_many_workers_make_one_call_for_each_job(record, tmp_path):
    told, options = [], {"record": record.location, "home": tmp_path}
    async with offline(echo, **options) as one, offline(echo, **options) as two:
        await stops(one)
        jobs = [(await one.jobs.submit(AGENT, items=tickets(2))).job_id for _ in range(20)]
        await one.jobs.work(until_idle=True)
        async with anyio.create_task_group() as tasks:
            for orch in (one, one, two, two):
                tasks.start_soon(lambda orch=orch: orch.jobs.work(until_idle=True, on_stop=told.append))
        assert sorted(job.job_id for job in told) == sorted(jobs)


async def test_a_function_that_raises_is_called_again_after_longer_and_longer(record):
    now, tries = [1_798_891_200.0], []

    def failing(job):
        tries.append(now[0] - 1_798_891_200)
        if len(tries) < 4:
            raise SystemExit("https://hooks.example/secret")

    async with offline(echo, record=record.location, clock=lambda: now[0]) as orch:
        job = await orch.jobs.submit(AGENT, "Hi.")
        trouble = (await orch.jobs.work(until_idle=True, on_stop=failing))[job.job_id]
        assert "SystemExit" in trouble and "secret" not in trouble
        for _ in range(16):
            now[0] += 1
            await orch.jobs.work(until_idle=True, on_stop=failing)
        assert tries == [0, 1, 3, 7]


async def test_a_function_that_hangs_holds_up_no_other_job_and_is_not_lost(calls):
    (send, receive), gate = calls, threading.Event()

    def on_stop(job):
        anyio.from_thread.run(send, job.key)
        if job.key == "hangs":
            gate.wait()

    async with offline(echo) as orch:
        try:
            async with working(orch, on_stop=on_stop):
                for key in ("hangs", "next"):
                    await orch.jobs.submit(AGENT, "Hi.", key=key)
                    assert await receive() == key
            assert "completed" in await stops(orch)
        finally:
            gate.set()


async def test_a_call_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(stop_caller, "CALL_SECONDS", 0)
    async with offline(echo) as orch:
        job = await orch.jobs.submit(AGENT, "Hi.")
        troubles = await orch.jobs.work(until_idle=True, on_stop=lambda job: anyio.sleep_forever())
        assert "did not return" in troubles[job.job_id]


@pytest.mark.parametrize("other", ["running", "suspended"])
async def test_an_approval_is_told_while_other_items_go_on(other, calls, monkeypatch):
    monkeypatch.setattr(stop_caller, "GATHER_SECONDS", 0)
    send, receive = calls

    @tool
    async def wait() -> str:
        """Wait."""
        if other == "running":
            await anyio.sleep_forever()
        raise Suspend(key="never")

    agent = payer([])["payer"]
    agent = replace(agent, tools=[*agent.tools, wait])
    async with (
        offline(lambda request: Call("wait") if request.prompt == "Wait." else paying(request)) as orch,
        working(orch, agents={"payer": agent}, on_stop=send),
    ):
        await orch.jobs.submit(agent, items=["Wait.", "Pay."])
        assert (await receive()).counts["awaiting_approval"] == 1


@pytest.mark.parametrize("run_jobs", [True, False])
async def test_a_service_tells_of_stops_whether_or_not_it_runs_jobs(run_jobs, calls):
    send, receive = calls
    async with offline(echo) as orch:
        await stops(orch)
        options = {"orchestrator": orch, "run_jobs": run_jobs, "on_job_stop": send}
        async with Service({"agent": AGENT}, authenticate=lambda request: None, **options).lifespan():
            job = await orch.jobs.cancel((await orch.jobs.submit(AGENT, "Hi.", not_before="1d")).job_id)
            assert await receive() == job


@pytest.mark.parametrize("function", ["app:tell", lambda: None, lambda job: (yield)])
async def test_what_cannot_be_called_with_a_job_is_refused(function):
    async with offline(echo) as orch:
        with pytest.raises(UsageError, match="one argument"):
            await orch.jobs.work(on_stop=function)


@pytest.mark.slow
def test_a_call_outlives_a_kill_and_a_cancel_with_no_worker_is_told(simulate):
    simulate(echo)
    Path("telling.py").write_text(
        "import signal\n"
        "def tell(job): print(job.job_id, job.state, flush=True)\n"
        "async def hang(job): tell(job); signal.pause()\n"
    )
    job_id, telling = submit_file(2), ("worker", "--exit-when-idle", "--on-stop", "telling:tell")
    with started("worker", "--on-stop", "telling:hang") as worker:
        read_until(worker.stdout, "completed")
    assert command(*telling).stdout == f"{job_id} completed\n"
    submit_file(3)
    command("jobs", "cancel", job_id)
    assert command(*telling).stdout == f"{job_id} cancelled\n"
