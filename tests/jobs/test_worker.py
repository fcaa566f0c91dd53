import threading
from collections import Counter
from dataclasses import replace

import anyio
import pytest

from orchestrator import Agent, Retry, delegate, tool
from orchestrator.jobs import agents
from orchestrator.testing import Call, Cut, Reject, Say, offline
from tests.cli.simulated import HAIKU
from tests.jobs.batches import AGENT, ONE_TRY, echo, finish, items_of, tickets, working

pytestmark = pytest.mark.anyio


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(agents, "PATIENT", replace(agents.PATIENT, first_delay_seconds=1e-3, max_delay_seconds=1e-3))


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@tool(approval=True)
async def refund() -> str:
    """Refund the order."""
    return "refunded"


def refunding(request):
    if request.tool_results:
        return request.tool_results[0].text
    steps = {"refund": Call("refund"), "hand over": Call("delegate", tasks=[{"prompt": "refund"}])}
    return steps.get(request.prompt, "nothing to do")


CLERK = replace(AGENT, tools=[refund, delegate()], name="clerk")


@pytest.mark.parametrize("prompt", ["refund", "hand over"])
async def test_an_item_awaiting_approval_blocks_no_other_and_the_decision_wakes_it(record, prompt):
    async with offline(refunding, record=record.location) as orch, working(orch, agents={"clerk": CLERK}):
        job = await orch.jobs.submit(CLERK, items=[prompt, "a", "b"], concurrency=1)
        waiting = await orch.jobs.wait(job.job_id)
        assert (waiting.state, waiting.counts) == ("awaiting_approval", {"awaiting_approval": 1, "completed": 2})
        [approval] = await orch.approvals(job.session_id)
        assert (await items_of(orch, job))[0].result.approvals == (approval,)
        await orch.decide(approval, approve=True)
        assert (await orch.jobs.wait(job.job_id)).state == "completed"
        assert (await items_of(orch, job))[0].result.text.endswith("refunded")


async def test_cancelling_withdraws_the_approvals_that_wait(record):
    async with offline(refunding, record=record.location) as orch:
        job = await orch.jobs.submit(CLERK, "refund")
        await finish(orch, job, agents={"clerk": CLERK})
        assert (await orch.jobs.cancel(job.job_id)).state == "cancelled"
        assert await orch.approvals() == []


async def test_an_outage_is_waited_out_and_shown(quick_retries):
    outage = [Reject(503)]
    async with offline(lambda request: outage[0] if outage else "fine") as orch, working(orch):
        job = await orch.jobs.submit(AGENT, items=tickets(20), max_usd=5, concurrency=2)
        await orch.provider.await_requests(60)
        waiting = await orch.jobs.get(job.job_id)
        assert waiting.counts == {"running": 2, "queued": 18} and "to recover" in waiting.message
        outage.clear()
        done = await orch.jobs.wait(job.job_id)
        assert (done.state, done.message) == ("completed", None)


async def test_a_fallback_is_tried_soon_and_an_outage_of_both_fails_no_item(monkeypatch):
    monkeypatch.setattr(agents, "FALLING_BACK", Retry(attempts=2, first_delay_seconds=1e-3))
    agent = replace(AGENT, fallback=HAIKU, name="spare")
    async with offline([Reject(503)] * 6 + ["from the fallback"]) as orch:
        job = await orch.jobs.submit(agent, "hi", max_usd=1)
        assert "every fallback" in (await orch.jobs.work(agents={"spare": agent}, until_idle=True))[job.job_id]
        assert (await finish(orch, job, agents={"spare": agent})).state == "completed"
        assert orch.provider.requests[-1].model in HAIKU


async def test_an_agents_own_retry_is_kept():
    agent = replace(AGENT, retry=ONE_TRY, name="hasty")
    async with offline(Reject(503)) as orch:
        job = await orch.jobs.submit(agent, "hi")
        assert (await finish(orch, job, agents={"hasty": agent})).state == "failed"
        assert len(orch.provider.requests) == 1


async def test_an_item_whose_stream_is_always_cut_fails_in_the_end(quick_retries):
    async with offline(Cut("par")) as orch:
        job = await orch.jobs.submit(AGENT, "hi")
        await finish(orch, job)
        assert ((await items_of(orch, job))[0].result.reason, len(orch.provider.requests)) == ("stream_cut", 16)


async def test_a_tool_that_exits_ends_neither_the_worker_nor_the_item():
    @tool
    def leave() -> str:
        """Exit."""
        raise SystemExit(2)

    agent = replace(AGENT, tools=[leave], name="quitter")
    async with offline([Say(calls=[Call("leave"), Call("leave")]), "noted"]) as orch:
        job = await orch.jobs.submit(agent, "go")
        assert (await finish(orch, job, agents={"quitter": agent})).state == "completed"
        assert [result.text for result in orch.provider.requests[1].tool_results] == ["SystemExit: 2"] * 2


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (Reject(401), "Check the key"),
        (Reject(402), "Add credit"),
        (Reject(400, "Your credit balance is too low to access the Anthropic API."), "Add credit"),
    ],
)
async def test_a_refused_key_or_an_empty_account_fails_no_item(refusal, advice):
    refusals = [refusal]
    async with offline(lambda request: refusals[0] if refusals else "fine") as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(50), concurrency=2)
        assert advice in (await orch.jobs.work(until_idle=True))[job.job_id]
        blocked = await orch.jobs.get(job.job_id)
        assert blocked.counts == {"queued": 50} and advice in blocked.message
        assert len(orch.provider.requests) <= 4
        refusals.clear()
        assert (await finish(orch, job)).counts == {"completed": 50}


async def test_a_long_row_of_refusals_pauses_the_job_and_bad_items_still_fail_in_the_end():
    async with offline(Reject(400, "This organization is on hold.")) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(30), concurrency=1)
        assert "on hold" in (await orch.jobs.work(until_idle=True))[job.job_id]
        assert (await orch.jobs.get(job.job_id)).counts == {"failed": 20, "queued": 10}
        assert (await finish(orch, job)).counts == {"failed": 30}


async def test_refusals_among_answers_pause_nothing():
    async with offline(lambda request: "fine" if request.prompt.endswith("0") else Reject(400)) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(40), concurrency=1)
        assert (await finish(orch, job)).counts == {"failed": 36, "completed": 4}


async def test_a_refusal_that_is_asked_again_without_its_schema_is_no_outage():
    typed = Agent("anthropic:claude-sonnet-5-6", output={"type": "object", "properties": {"a": {"type": "string"}}})
    async with offline(Reject(400)) as orch:
        job = await orch.jobs.submit(typed, "hi", agent_name="typed")
        assert (await finish(orch, job, agents={"typed": typed})).counts == {"failed": 1}
        assert len(orch.provider.requests) == 2


async def test_an_items_cost_follows_a_reconciliation(quick_retries):
    async with offline([Cut("par"), "whole"], write_off_lost=True) as orch:
        job = await orch.jobs.submit(AGENT, "hi", max_usd=1)
        await finish(orch, job)
        assert (await items_of(orch, job))[0].result.cost_usd is None
        [lost] = await orch.lost(job.session_id)
        await orch.reconcile(job.session_id, request=lost.request_id, not_billed=True)
        [item] = await items_of(orch, job)
        assert 0 < item.result.cost_usd == (await orch.jobs.get(job.job_id)).cost_usd


async def test_a_worker_without_the_agent_leaves_the_job_and_runs_the_others():
    async with offline(refunding) as orch:
        named, plain = await orch.jobs.submit(CLERK, "hi"), await orch.jobs.submit(AGENT, "hi")
        assert "no agent named 'clerk'" in (await orch.jobs.work(until_idle=True))[named.job_id]
        assert [(await orch.jobs.get(job.job_id)).state for job in (named, plain)] == ["queued", "completed"]
        assert (await finish(orch, named, agents={"clerk": CLERK})).state == "completed"


async def test_a_worker_with_another_hmac_key_says_so_and_leaves_the_job(tmp_path):
    async with offline(echo, record=tmp_path / "r.db") as orch, offline([], record=tmp_path / "r.db") as stranger:
        job = await orch.jobs.submit(AGENT, "hi")
        assert "HMAC key" in (await stranger.jobs.work(until_idle=True))[job.job_id]
        assert "HMAC key" in (await orch.jobs.get(job.job_id)).message
        assert (await finish(orch, job)).state == "completed"


@pytest.mark.slow
async def test_workers_share_a_jobs_concurrency_and_run_no_item_twice(record, tmp_path):
    active, peaks = set(), []

    async def script(request):
        active.add(request.prompt)
        peaks.append(len(active))
        await anyio.sleep(0.02)
        active.remove(request.prompt)
        return "ok"

    options = {"home": tmp_path, "record": record.location}
    async with offline(script, **options) as one:
        job = await one.jobs.submit(AGENT, items=tickets(60), concurrency=3)
        async with type(one)(one.provider, **options) as two, working(one, concurrency=2), working(two, concurrency=2):
            assert (await one.jobs.wait(job.job_id)).state == "completed"
        assert Counter(request.prompt for request in one.provider.requests) == Counter(tickets(60).values())
        assert max(peaks) <= 3


async def test_draining_keeps_the_replies_in_flight_and_queues_the_rest(tmp_path, gate):
    steps = [Call("delegate", tasks=[{"prompt": "part"}]), Say(calls=[Call("look")], gate=gate), "whole", "summary"]

    @tool
    async def look() -> str:
        """Look."""
        return "seen"

    lead = replace(AGENT, tools=[delegate(), look], name="lead")
    async with offline(steps, home=tmp_path) as orch:
        job = await orch.jobs.submit(lead, "go", max_usd=5)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: orch.jobs.work(agents={"lead": lead}))
            await orch.provider.await_requests(2)
            tasks.start_soon(orch.drain)
            await orch.engine.draining.wait()
            gate.set()
        stopped = await orch.jobs.get(job.job_id)
        assert (stopped.state, stopped.cost_usd) == ("queued", orch.provider.invoice_usd)
        async with type(orch)(orch.provider, tmp_path) as deployed:
            assert (await finish(deployed, job, agents={"lead": lead})).state == "completed"
        assert orch.provider.requests[-1].tool_results[0].text == "Task 1: completed\nwhole"


async def test_a_worker_that_is_cancelled_gives_its_items_back_however_long_the_record_takes(gate, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.runner._GIVE_BACK_SECONDS", 0)
    async with offline(Say("slow", gate=gate)) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(3))
        async with working(orch):
            await orch.provider.await_requests(3)
        assert (await orch.jobs.get(job.job_id)).counts == {"queued": 3}


async def test_a_cancelled_job_goes_on_only_if_it_is_submitted_again():
    async with offline(echo) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(3), key="k")
        await orch.jobs.cancel(job.job_id)
        assert ((await finish(orch, job)).state, orch.provider.requests) == ("cancelled", [])
        assert (await orch.jobs.submit(AGENT, items=tickets(3), key="k")).retried == 3
        await finish(orch, job)
        assert (await orch.jobs.cancel(job.job_id)).state == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_worker_outlives_a_restart_of_the_database(cluster, postgres, gate, anyio_backend):
    def script(request):
        return Say(echo(request), gate=gate if request.prompt == "ticket 10" else None)

    async with offline(script, record=postgres.location, write_off_lost=True) as orch, working(orch):
        job = await orch.jobs.submit(AGENT, items=tickets(40), max_usd=5, concurrency=4)
        await orch.provider.await_requests(15)
        await anyio.to_thread.run_sync(cluster.stop)
        gate.set()
        await anyio.to_thread.run_sync(cluster.start)
        done = await orch.jobs.wait(job.job_id)
        assert done.counts == {"completed": 40}
        assert done.known_usd <= orch.provider.invoice_usd <= done.upper_bound_usd
