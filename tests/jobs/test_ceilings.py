from dataclasses import replace

import pytest

from orchestrator import delegate, tool
from orchestrator.testing import Call, Cut, Prices, Say, offline
from tests.jobs.batches import AGENT, echo, finish, items_of, tickets, working

pytestmark = pytest.mark.anyio


def dear(request):
    return Say(echo(request), output_tokens=250)


def cut_once(prompt):
    cuts = [Cut("par")]
    return lambda request: cuts.pop() if cuts and request.prompt == prompt else echo(request)


@pytest.mark.slow
async def test_a_closed_ceiling_pauses_the_job_until_it_is_reconciled(record):
    async with offline(cut_once("ticket 3"), record=record.location) as orch, working(orch):
        job = await orch.jobs.submit(AGENT, items=tickets(10), max_usd=5, concurrency=1)
        paused = await orch.jobs.wait(job.job_id)
        assert (paused.state, paused.counts) == ("cost_unknown", {"completed": 3, "queued": 7})
        assert f"orchestrator reconcile {job.session_id}" in paused.message
        assert len(orch.provider.requests) == 4
        await orch.reconcile(job.session_id, write_off=True)
        done = await orch.jobs.wait(job.job_id)
        assert (done.state, len(orch.provider.requests)) == ("completed", 11)
        assert done.known_usd < orch.provider.invoice_usd <= done.upper_bound_usd


async def test_work_done_while_a_job_is_being_read_does_not_pass_for_a_stop():
    async with offline(cut_once("ticket 3")) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(10), max_usd=5, concurrency=1)

        async def statements_after_a_stall(accounts):
            del orch.engine.budget.statements
            await orch.jobs.work(until_idle=True)
            return await orch.engine.budget.statements(accounts)

        orch.engine.budget.statements = statements_after_a_stall
        paused = await orch.jobs.get(job.job_id)
        assert (paused.state, paused.counts) == ("cost_unknown", {"completed": 3, "queued": 7})


async def test_an_items_own_closed_ceiling_holds_up_no_other(record):
    async with offline(cut_once("ticket 0"), record=record.location) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(5), max_usd_each=1, concurrency=1)
        paused = await finish(orch, job)
        assert (paused.state, paused.counts) == ("cost_unknown", {"completed": 4, "cost_unknown": 1})
        await orch.reconcile(job.session_id, write_off=True)
        assert (await orch.jobs.get(job.job_id)).state == "queued"
        assert (await finish(orch, job)).counts == {"completed": 5}


@pytest.mark.slow
async def test_an_exhausted_ceiling_stops_the_job_and_a_new_one_runs_only_what_is_left(record):
    async with offline(dear, record=record.location) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(60), max_usd="0.05", concurrency=4)
        dry = await finish(orch, job)
        assert (dry.state, dry.reason, dry.stopped_by) == ("budget_exhausted", "max_usd", job.session_id)
        assert f"top-up {job.job_id}" in dry.message and f"${dry.max_usd - dry.cost_usd} is left" in dry.message
        assert 0 < dry.cost_usd == orch.provider.invoice_usd <= dry.max_usd
        assert len(await orch.sessions(parent=job.session_id)) <= dry.finished + 8 < 30

        rest = await orch.jobs.carry_on(job.job_id, max_usd=5)
        assert rest.added == 60 - dry.finished
        assert (await orch.jobs.carry_on(job.job_id, max_usd=5)).job_id == rest.job_id
        assert (await finish(orch, rest)).state == "completed"
        assert sorted(request.prompt for request in orch.provider.requests) == sorted(tickets(60).values())
        assert (await orch.jobs.get(job.job_id)).counts == {"completed": dry.finished, "moved": rest.added}


async def test_an_item_that_moves_to_a_new_ceiling_does_not_repeat_its_tools():
    refunds = []

    @tool
    async def refund() -> str:
        """Refund the order."""
        refunds.append(1)
        return "x" * 20_000

    agent = replace(AGENT, tools=[refund], name="clerk")
    async with offline([Call("refund"), "refunded"]) as orch:
        job = await orch.jobs.submit(agent, "go", max_usd="0.02")
        assert (await finish(orch, job, agents={"clerk": agent})).state == "budget_exhausted"
        rest = await orch.jobs.carry_on(job.job_id, max_usd=5)
        await finish(orch, rest, agents={"clerk": agent})
        assert ((await items_of(orch, rest))[0].result.text, refunds) == ("refunded", [1])


@pytest.mark.slow
async def test_a_job_goes_on_when_its_allowance_is_raised(midday):
    async with offline(dear) as orch, working(orch):
        allowance = await orch.allowance("acme", max_usd="0.03")
        job = await orch.jobs.submit(AGENT, items=tickets(20), allowance=allowance)
        dry = await orch.jobs.wait(job.job_id)
        assert (dry.state, dry.stopped_by) == ("budget_exhausted", allowance.id)
        await orch.allowance("acme", max_usd=5)
        assert (await orch.jobs.wait(job.job_id)).state == "completed"
        assert len(orch.provider.requests) == 20


async def test_an_item_past_its_own_ceiling_ends_alone_and_runs_again_under_a_higher_one():
    async with offline("ok") as orch:
        items = {"long": "word " * 5_000, "short": "hi"}
        job = await orch.jobs.submit(AGENT, items=items, key="k", max_usd_each="0.02")
        assert (await finish(orch, job)).counts == {"completed": 1, "budget_exhausted": 1}
        assert (await orch.jobs.submit(AGENT, items=items, key="k")).skipped == 2, "leaving it out keeps it"
        assert (await orch.jobs.submit(AGENT, items=items, key="k", max_usd_each=1)).retried == 1
        assert (await finish(orch, job)).state == "completed"


async def test_a_ceiling_of_zero_opens_no_session():
    async with offline(echo) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(3), max_usd=0)
        assert (await finish(orch, job)).state == "budget_exhausted"
        assert await orch.sessions(parent=job.session_id) == []


async def test_a_sub_agent_stopped_by_a_closed_ceiling_finishes_after_the_reconciliation():
    agent = replace(AGENT, tools=[delegate()], name="lead")
    async with offline([Call("delegate", tasks=[{"prompt": "part"}]), Cut("hal"), "whole answer", "summary"]) as orch:
        job = await orch.jobs.submit(agent, "go", max_usd=5)
        assert (await finish(orch, job, agents={"lead": agent})).state == "cost_unknown"
        await orch.reconcile(job.session_id, write_off=True)
        assert (await finish(orch, job, agents={"lead": agent})).state == "completed"
        assert orch.provider.requests[-1].tool_results[0].text == "Task 1: completed\nwhole answer"


async def test_an_items_stored_message_gives_no_amount():
    async with offline(Say("Long.", output_tokens=50_000, ignore_cap=True)) as orch:
        await finish(orch, job := await orch.jobs.submit(AGENT, "Go.", max_usd_each=5))
        [item] = await items_of(orch, job)
    assert item.result.cost_usd == orch.provider.invoice_usd and "$" not in item.result.message


@pytest.mark.slow
@pytest.mark.parametrize(("max_usd", "times_said"), [("0.2", 1), (50, 0)])
async def test_a_worker_says_once_that_a_job_mostly_waited_though_it_is_topped_up(caplog, max_usd, times_said):
    agent = replace(AGENT, max_output_tokens=8_000)
    async with offline(Say("Done.", output_tokens=20, delay_seconds=0.03)) as orch, working(orch):
        for count in (10, 20):
            job = await orch.jobs.submit(agent, items=tickets(count), key="k", max_usd=max_usd)
            await orch.jobs.wait(job.job_id)
            # The worker has looked at the jobs again by the time that it has run another.
            await orch.jobs.wait((await orch.jobs.submit(AGENT, "Hi.")).job_id)
            said = [each.getMessage() for each in caplog.records if "group_waited" in each.getMessage()]
            assert len(said) == times_said and all(job.job_id in each and "20 tokens" in each for each in said)


async def test_an_items_last_word_is_stored_with_its_typed_output():
    @tool
    async def look() -> str:
        """Look."""
        return "Seen."

    def script(request):
        is_last = "call no tools" in request.messages[-1].text
        return '{"found": 3}' if is_last else Say(calls=[Call("look")], output_tokens=200)

    agent = replace(AGENT, tools=[look], name="looker", wrap_up=True, output=dict[str, int])
    async with offline(script) as orch:
        job = await orch.jobs.submit(agent, "Look around.", max_usd_each="0.05")
        await finish(orch, job, agents={"looker": agent})
        [item] = await items_of(orch, job)
    assert (item.state, item.result.text, item.result.output) == ("budget_exhausted", '{"found": 3}', {"found": 3})


async def test_a_job_that_is_out_of_money_says_what_was_needed_and_what_is_left(record):
    async with offline(dear, record=record.location, prices=Prices(input=0, output=10)) as orch:
        agent = replace(AGENT, max_output_tokens=1_000)
        job = await orch.jobs.submit(agent, items=tickets(5), max_usd="0.0061", concurrency=1)
        assert "needed up to $0.01, and $0.0011 is left." in (await finish(orch, job)).message
        record.sql("UPDATE jobs SET dry_need = '9' || dry_need")
        assert "is used up: $0.0011 is left." in (await orch.jobs.get(job.job_id)).message
