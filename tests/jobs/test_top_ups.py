import threading
from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from actors.errors import UnverifiedRecord, UsageError
from orchestrator import NotFound, Suspend, delegate, tool
from orchestrator.testing import Call, Cut, OfflineOrchestrator, Reject, Say, offline
from tests.jobs.batches import AGENT, echo, finish, items_of, payer, paying, tickets, working
from tests.jobs.test_ceilings import cut_once, dear
from tests.parts import temporal_server
from tests.stored import write
from tests.stored.restoring import restore

pytestmark = pytest.mark.anyio


def clerk(refunds):
    """Its tool's result is too long for a ceiling of two cents."""

    @tool
    async def refund() -> str:
        """Refund the order."""
        refunds.append(1)
        return "x" * 20_000

    return replace(AGENT, tools=[refund, delegate()], name="clerk")


def refunding(request):
    if request.turn:
        return f"told: {request.tool_results[-1].text[:40]}"
    return Call("delegate", tasks=[{"prompt": "Refund."}]) if request.prompt == "Delegate." else Call("refund")


async def assert_adds_up(orch, job):
    job, items = await orch.jobs.get(job.job_id), await items_of(orch, job)
    assert sum(item.result.cost_usd for item in items) == job.cost_usd == orch.provider.invoice_usd <= job.max_usd
    report, replayed = await orch.report(job.session_id), await orch.replay(job.session_id)
    assert report.cost.usd == replayed.cost.usd == (await orch.spend()).total.cost_usd == job.cost_usd
    assert report.ceiling.max_usd == job.max_usd


async def edit(orch, statement, *values):
    await orch.engine.record.transact(lambda sql: sql.execute(statement, values))


@pytest.mark.parametrize("has_allowance", [False, True])
async def test_a_job_that_is_topped_up_twice_stays_one_job(record, midday, has_allowance):
    async with offline(dear, record=record.location) as orch:
        allowance = await orch.allowance("acme", max_usd=9) if has_allowance else None
        options = {"items": tickets(40), "key": "night", "max_usd": "0.05", "concurrency": 4}
        job = await orch.jobs.submit(AGENT, **options, allowance=allowance, tags={"team": "a"})
        for number, usd in enumerate(map(Decimal, ("0.05", "1")), 1):
            dry = await finish(orch, job)
            assert dry.state == "budget_exhausted"
            topped = await orch.jobs.top_up(job.job_id, max_usd=usd)
            assert (topped.state, topped.max_usd, topped.top_ups) == ("queued", dry.cost_usd + usd, number)
        again = await orch.jobs.submit(AGENT, **options)
        assert (again.job_id, again.added) == (job.job_id, 0)
        done = await finish(orch, job)
        assert (done.counts, done.key, done.max_usd) == ({"completed": 40}, "night", topped.max_usd)
        assert [each.job_id for each in await orch.jobs.list()] == [job.job_id]
        assert sorted(request.prompt for request in orch.provider.requests) == sorted(tickets(40).values())
        await assert_adds_up(orch, job)
        [row] = await orch.spend(by=["tag:team", "allowance"])
        assert list(row.group.values()) == ["a", "acme" if has_allowance else None]
        report = await orch.report(job.session_id)
        assert [event.kind for event in report.events] == ["topped_up"] * 2 and "Topped up to" in report.html()
        assert [each.max_usd for each in report.accounts if each.kind == "top_up"] == [Decimal("0.05"), 1]


@pytest.mark.parametrize("prompt", ["Refund.", "Delegate."])
async def test_an_item_that_had_begun_repeats_no_tool_and_no_reply(record, prompt):
    agent = clerk(refunds := [])
    async with offline(refunding, record=record.location) as orch:
        job = await orch.jobs.submit(agent, prompt, max_usd="0.02")
        assert "next request needed up to $0.0" in (await finish(orch, job, agents={"clerk": agent})).message
        assert refunds == [1]
        await orch.jobs.top_up(job.job_id, max_usd=5)
        await finish(orch, job, agents={"clerk": agent})
        [item] = await items_of(orch, job)
        assert item.result.text.startswith("told: x" if prompt == "Refund." else "told: Task 1: completed")
        assert (refunds, len(orch.provider.requests)) == ([1], 2 if prompt == "Refund." else 4)
        await assert_adds_up(orch, job)


async def test_a_top_up_does_not_reset_an_items_own_ceiling():
    @tool
    async def look() -> str:
        """Look again."""
        return "Nothing."

    agent = replace(AGENT, tools=[look], name="clerk", max_turns=1_000)
    async with offline(lambda request: Call("look")) as orch:
        job = await orch.jobs.submit(agent, "go", max_usd="0.03", max_usd_each="0.05")
        assert (await finish(orch, job, agents={"clerk": agent})).reason == "max_usd"
        await orch.jobs.top_up(job.job_id, max_usd=5)
        assert (await finish(orch, job, agents={"clerk": agent})).reason == "item_limit"
        [item] = await items_of(orch, job)
        assert Decimal("0.03") < item.result.cost_usd == orch.provider.invoice_usd <= item.result.max_usd
        assert item.result.max_usd == Decimal("0.05")


@pytest.mark.parametrize("prompt", ["Pay.", "Delegate."])
async def test_an_approval_outlasts_a_top_up(record, prompt):
    agents = payer(paid := [])
    async with offline(paying, record=record.location) as orch:
        job = await orch.jobs.submit(agents["payer"], prompt, max_usd=1)
        await finish(orch, job, agents=agents)
        [approval] = await orch.approvals(job.session_id)
        assert (await orch.jobs.top_up(job.job_id, max_usd=2)).state == "awaiting_approval"
        assert await orch.approvals(job.session_id) == [approval]
        await orch.decide(approval, approve=True)
        assert ((await finish(orch, job, agents=agents)).state, paid) == ("completed", [700])
        await assert_adds_up(orch, job)


@pytest.mark.parametrize("prompt", ["Pay.", "Delegate."])
async def test_a_call_that_waited_behind_an_approval_runs_after_a_top_up(prompt):
    payer_agent, refund = payer(paid := [])["payer"], clerk(refunds := []).tools[0]
    pay, hand_over = payer_agent.tools
    agents = {"payer": replace(payer_agent, tools=[replace(pay, alone=True), replace(refund, alone=True), hand_over])}

    def script(request):
        if request.turn:
            return "Done."
        return Say(calls=[Call("pay", usd=700), Call("refund")]) if request.prompt == "Pay." else paying(request)

    async with offline(script) as orch:
        job = await orch.jobs.submit(agents["payer"], prompt, max_usd=1)
        await finish(orch, job, agents=agents)
        before = len(refunds)
        await orch.jobs.top_up(job.job_id, max_usd=2)
        await orch.decide((await orch.approvals())[0], approve=True)
        assert ((await finish(orch, job, agents=agents)).state, paid, before, refunds) == ("completed", [700], 0, [1])


@pytest.mark.parametrize("prompt", ["Wait.", "Delegate."])
async def test_suspended_calls_outlast_top_ups_and_each_wakes_once(record, prompt):
    calls = []

    @tool
    async def wait_for(key: str) -> str:
        """Wait."""
        calls.append(key)
        raise Suspend(key=key)

    def script(request):
        if request.turn:
            return " ".join(each.text for each in request.tool_results)
        if request.prompt == "Delegate.":
            return Call("delegate", tasks=[{"prompt": "Wait."}])
        return Say(calls=[Call("wait_for", key=key) for key in "ab"])

    agents = {"clerk": replace(AGENT, tools=[wait_for, delegate()], name="clerk")}
    async with offline(script, record=record.location) as orch:
        job = await orch.jobs.submit(agents["clerk"], prompt, max_usd=1)
        for usd, key in ((2, "a"), (3, "b")):
            assert (await finish(orch, job, agents=agents)).state == "suspended"
            await orch.jobs.top_up(job.job_id, max_usd=usd)
            await orch.deliver(key, f"Got {key}.")
        assert (await finish(orch, job, agents=agents)).state == "completed"
        [item] = await items_of(orch, job)
        assert (item.result.text.count("Got a."), item.result.text.count("Got b."), sorted(calls)) == (1, 1, ["a", "b"])
        await assert_adds_up(orch, job)


async def test_a_reply_that_the_old_ceiling_cut_is_finished_under_the_new_one():
    async with offline([Say("word " * 5_000), "end."]) as orch:
        job = await orch.jobs.submit(replace(AGENT, max_output_tokens=8_000), "Go.", max_usd="0.02")
        assert (await finish(orch, job)).reason == "max_usd"
        await orch.jobs.top_up(job.job_id, max_usd=1)
        await finish(orch, job)
        [item] = await items_of(orch, job)
        assert item.result.text.startswith("word word") and item.result.text.endswith("end.")
        await assert_adds_up(orch, job)


async def test_a_job_of_format_1_is_topped_up(record, tmp_path):
    async with offline(write.model, record=record.location, home=restore(tmp_path / "old", record)) as orch:
        [old] = await orch.jobs.list()
        await orch.jobs.top_up(old.job_id, max_usd=9)
        [approval] = await orch.approvals(old.session_id)
        await orch.decide(approval, approve=True)
        done = await finish(orch, old, agents={"support": write.support})
        assert (done.counts, done.max_usd) == ({"completed": 3}, old.cost_usd + 9)
        items = await items_of(orch, old)
        assert sum(each.result.cost_usd for each in items) == done.cost_usd == old.cost_usd + orch.provider.invoice_usd


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_job_on_temporal_is_topped_up_and_retried(anyio_backend, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.temporal_worker.OPEN_LANES_EVERY_SECONDS", 0.2)
    faults = {"ticket 1": Reject(400)}
    with temporal_server() as server:
        script = lambda request: faults.pop(request.prompt, None) or dear(request)  # noqa: E731
        async with offline(script) as orch, working(orch, temporal=server.address):
            job = await orch.jobs.submit(AGENT, items=tickets(8), max_usd="0.02", concurrency=2)
            assert (await orch.jobs.wait(job.job_id)).state == "budget_exhausted"
            await orch.jobs.top_up(job.job_id, max_usd=1)
            assert (await orch.jobs.wait(job.job_id)).counts == {"completed": 7, "failed": 1}
            await orch.jobs.retry(job.job_id)
            assert ((await orch.jobs.wait(job.job_id)).state, len(orch.provider.requests)) == ("completed", 9)
            await assert_adds_up(orch, job)


async def test_items_keep_the_jobs_history_and_trust(record):
    agent = clerk([])
    async with offline(
        lambda r: "Hi." if r.prompt == "Hello." else "Done." if r.tool_results else Call("refund")
    ) as orch:
        session = await orch.start(agent)
        await session.run("Hello.")
        items = {"begun": "One.", "waiting": "Two."}
        job = await orch.jobs.submit(
            agent, items=items, history=session.id, trust="untrusted", max_usd="0.02", concurrency=1
        )
        assert (await finish(orch, job, agents={"clerk": agent})).state == "budget_exhausted"
        await orch.jobs.top_up(job.job_id, max_usd=5)
        await finish(orch, job, agents={"clerk": agent})
        assert [(each.result.text, each.result.tier) for each in await items_of(orch, job)] == [
            ("Done.", "untrusted")
        ] * 2
        assert [request.first_prompt for request in orch.provider.requests] == ["Hello."] * 5


async def test_a_top_up_while_items_run_loses_nothing(record):
    entered, release = [anyio.Event() for _ in range(3)], anyio.Event()
    calls = []

    @tool
    async def work() -> str:
        """Work."""
        entered[min(len(calls), 2)].set()
        calls.append(1)
        await release.wait()
        return "Worked."

    agent = replace(AGENT, tools=[work], name="clerk")
    async with offline(lambda request: "Done." if request.turn else Call("work"), record=record.location) as orch:
        job = await orch.jobs.submit(agent, items=tickets(6), max_usd=1, concurrency=3)
        async with working(orch, agents={"clerk": agent}):
            await entered[2].wait()
            spent = orch.provider.invoice_usd
            assert (await orch.jobs.top_up(job.job_id, max_usd=2)).max_usd == spent + 2
            release.set()
            done = await orch.jobs.wait(job.job_id)
        assert (done.counts, len(calls), len(orch.provider.requests)) == ({"completed": 6}, 6, 12)
        assert done.max_usd == spent + 2
        await assert_adds_up(orch, job)


@pytest.mark.slow
async def test_top_ups_at_once_and_repeats_grant_once(record, tmp_path):
    async with (
        offline(dear, record=record.location, home=tmp_path) as orch,
        OfflineOrchestrator(orch.provider, tmp_path, record=record.location) as other,
    ):
        job = await orch.jobs.submit(AGENT, items=tickets(60), max_usd="0.05")
        dry = await finish(orch, job)
        async with anyio.create_task_group() as tasks:
            for each in (orch, other) * 3:
                tasks.start_soon(lambda each=each: each.jobs.top_up(job.job_id, max_usd="0.06"))
        assert (await orch.jobs.get(job.job_id)).max_usd == dry.cost_usd + Decimal("0.06")
        await finish(orch, job)
        keyed = await orch.jobs.top_up(job.job_id, max_usd="0.06", key="k")
        assert (await finish(orch, job)).state == "budget_exhausted"
        repeated = await other.jobs.top_up(job.job_id, max_usd="0.06", key="k")
        assert (repeated.state, repeated.max_usd, repeated.top_ups) == ("budget_exhausted", keyed.max_usd, 2)
        with pytest.raises(UsageError, match="give another key"):
            await orch.jobs.top_up(job.job_id, max_usd=1, key="k")
        partly_spent = await orch.jobs.top_up(job.job_id, max_usd=1)
        assert (await finish(orch, job)).state == "completed"
        assert (await orch.jobs.top_up(job.job_id, max_usd=1)).max_usd == partly_spent.max_usd


async def test_a_top_up_never_takes_money_away_and_submitting_again_still_tightens():
    async with offline(dear) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(3), max_usd=5, key="night")
        with pytest.raises(UsageError, match=r"still has \$5"):
            await orch.jobs.top_up(job.job_id, max_usd=1)
        await orch.jobs.top_up(job.job_id, max_usd=8)
        for asked, kept in ((5, 8), (20, 8), (2, 2)):
            await orch.jobs.submit(AGENT, items=tickets(3), max_usd=asked, key="night")
            assert (await orch.jobs.get(job.job_id)).max_usd == kept
        with pytest.raises(NotFound):
            await orch.jobs.top_up(job.job_id, max_usd=9, owner="another")


async def test_a_closed_job_is_topped_up_only_once_it_is_reconciled(record):
    async with offline(cut_once("ticket 3"), record=record.location) as orch:
        job = await orch.jobs.submit(AGENT, items=tickets(6), max_usd=1, concurrency=1)
        await orch.jobs.top_up(job.job_id, max_usd=2)
        assert (await finish(orch, job)).state == "cost_unknown"
        with pytest.raises(UsageError, match=f"orchestrator reconcile {job.session_id}"):
            await orch.jobs.top_up(job.job_id, max_usd=5)
        assert len(await orch.reconcile(job.session_id, write_off=True)) == 1
        await orch.jobs.top_up(job.job_id, max_usd=5)
        done = await finish(orch, job)
        assert done.state == "completed" and done.known_usd < orch.provider.invoice_usd <= done.upper_bound_usd
        assert sum(each.result.upper_bound_usd for each in await items_of(orch, job)) == done.upper_bound_usd


async def test_editing_rows_neither_hides_a_ceiling_nor_borrows_anothers():
    async with offline(dear) as orch:
        job, other = [await orch.jobs.submit(AGENT, items=tickets(2), max_usd=1) for _ in range(2)]
        await orch.jobs.top_up(job.job_id, max_usd=2)
        assert (await finish(orch, job)).cost_usd == orch.provider.invoice_usd / 2
        foreign = (await items_of(orch, other))[0].result.session_id
        await edit(orch, "UPDATE job_items SET session = ? WHERE job = ? AND position = 1", foreign, job.job_id)
        assert [each.result.cost_reason for each in await items_of(orch, job)] == ["unverified_record", None]
        await edit(orch, "UPDATE jobs SET session = ?, tree = ? WHERE id = ?", *[other.session_id] * 2, job.job_id)
        assert (await orch.jobs.get(job.job_id)).cost_reason == "unverified_record"
        with pytest.raises(UnverifiedRecord):
            await orch.jobs.top_up(job.job_id, max_usd=9)


@pytest.mark.parametrize("whole", [False, True])
async def test_erasing_takes_an_items_sessions_under_every_ceiling(record, whole):
    agent = clerk([])
    async with offline(refunding, record=record.location) as orch:
        job = await orch.jobs.submit(agent, "Refund.", max_usd="0.001")
        for usd in ("0.02", "5"):
            await finish(orch, job, agents={"clerk": agent})
            await orch.jobs.top_up(job.job_id, max_usd=usd)
        done = await finish(orch, job, agents={"clerk": agent})
        first, *_ = had = [each.id for each in await orch.sessions(parent=job.session_id)]
        erased = await orch.erase(job.session_id if whole else first)
        assert len(had) == 3 and set(had) <= set(erased.session_ids)
        after = await orch.jobs.get(job.job_id)
        assert (after.counts, after.cost_usd) == ({"erased": 1}, done.cost_usd)
        if whole:
            with pytest.raises(NotFound, match="erased"):
                await orch.jobs.top_up(job.job_id, max_usd=9)


async def test_the_rest_of_a_topped_up_job_can_still_move_to_another():
    agent = clerk(refunds := [])
    async with offline(refunding) as orch:
        job = await orch.jobs.submit(agent, "Refund.", max_usd="0.001")
        await finish(orch, job, agents={"clerk": agent})
        await orch.jobs.top_up(job.job_id, max_usd="0.02")
        await finish(orch, job, agents={"clerk": agent})
        rest = await orch.jobs.carry_on(job.job_id, max_usd=5)
        assert ((await finish(orch, rest, agents={"clerk": agent})).state, refunds) == ("completed", [1])


@pytest.mark.parametrize("ending", [Say("Kept."), Cut("par")])
async def test_a_request_in_flight_is_settled_before_the_new_ceiling_is_used(ending, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.runner.RECHECK_SECONDS", 0.01)
    asked, release = threading.Event(), threading.Event()

    def held(request):
        asked.set()
        return replace(ending, gate=release) if request.prompt == "ticket 0" else echo(request)

    async with offline(held) as orch, working(orch):
        job = await orch.jobs.submit(AGENT, items=tickets(2), max_usd=1, concurrency=1)
        await anyio.to_thread.run_sync(asked.wait)
        await orch.jobs.cancel(job.job_id)
        await orch.jobs.top_up(job.job_id, max_usd=2)
        await orch.jobs.retry(job.job_id)
        release.set()
        done = await orch.jobs.wait(job.job_id)
        expected = ("cost_unknown", 1) if isinstance(ending, Cut) else ("completed", 2)
        assert (done.state, len(orch.provider.requests)) == expected
