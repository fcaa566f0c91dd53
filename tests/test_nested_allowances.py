"""Allowances under allowances: each has its own period, and a request must fit them all."""

import threading
from datetime import timedelta
from decimal import Decimal
from functools import partial

import anyio
import pytest

from orchestrator import Agent, Memory, NotFound, UnverifiedRecord, UsageError
from orchestrator.testing import Cut, Quirks, Say, offline
from tests.test_allowance import AGENT, ONE_REPLY, REPLY, TICK, Clock, chat
from tests.test_tenant_notes import NOTE, finds_the_note, noting

pytestmark = pytest.mark.anyio

FOR_JOBS = Agent(AGENT.model, max_output_tokens=AGENT.max_output_tokens)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def opened(tmp_path, clock):
    return partial(offline, home=tmp_path, clock=clock, quirks=Quirks(counts="absent"))


async def tenants(orch, **of_org):
    org = await orch.allowance("org", **{"max_usd": 10} | of_org)
    return org, *[await orch.allowance(key, max_usd=1, parent=org) for key in ("acme", "globex")]


async def test_a_request_must_fit_every_level_and_each_starts_afresh_in_its_own_period(opened, clock):
    clock.now -= timedelta(days=2)
    async with opened(REPLY) as orch:
        org = await orch.allowance("org", max_usd="0.052", period=None)
        acme = await orch.allowance("acme", max_usd="0.036", parent=org)
        ann = await orch.allowance("ann", max_usd=ONE_REPLY, period="day", parent="acme")
        stops = []
        for step in (timedelta(0), timedelta(days=1), timedelta(days=1), TICK, timedelta(days=1)):
            clock.now += step
            stops.append([(await chat(orch, ann)).stopped_by for _ in range(2)])
        assert stops == [[None, ann.id], [None, ann.id], [acme.id] * 2, [None, ann.id], [org.id] * 2]
        one = orch.provider.requests[0].microusd
        assert [(await each.cost()).microusd for each in (org, acme, ann)] == [3 * one, one, 0]
        assert [len((await orch.replay(each.id)).by_period) for each in (org, acme, ann)] == [0, 2, 3]


async def test_tenants_in_two_processes_together_stay_under_their_parent(opened, record):
    async with opened(REPLY, record=record.location) as one, opened(REPLY, record=record.location) as other:
        org, *both = await tenants(one, max_usd="0.25")
        async with anyio.create_task_group() as tasks:
            for orch in (one, other):
                for tenant in both * 8:
                    tasks.start_soon(chat, orch, await orch.allowance(tenant.key))
        invoice = one.provider.invoice_usd + other.provider.invoice_usd
        assert Decimal("0.20") <= invoice <= Decimal("0.25")
        assert (await org.cost()).usd == sum([(await each.cost()).usd for each in both]) == invoice


async def test_reading_changes_nothing_and_a_later_call_keeps_what_it_leaves_out(opened, record):
    async with opened([], record=record.location) as orch:
        org = await orch.allowance("org", max_usd=10)
        made = await orch.allowance("ann", max_usd=1, period="day", parent=org, on_loss="close")
        entries = record.sql("SELECT count(*) FROM ledger")
        assert await orch.allowance("ann") == made
        for options in ({}, {"on_loss": "count"}, {"parent": org}):
            with pytest.raises(NotFound, match="allowances set Ann --max-usd"):
                await orch.allowance("Ann", **options)
        assert record.sql("SELECT count(*) FROM ledger") == entries

        assert await orch.allowance("ann", max_usd=2) == made
        assert (made.period, made.parent, made.tree, org.parent, org.period) == ("day", "org", org.id, None, "month")
        assert [(each.max_usd, each.on_loss) for each in await made.ceilings()] == [(2, "close"), (10, "count")]
        ceiling = await (await orch.allowance("ann", on_loss="count")).ceiling()
        assert (ceiling.max_usd, ceiling.on_loss) == (2, "count")


@pytest.mark.parametrize(
    ("key", "options", "complaint"),
    [
        ("acme", {"parent": "globex"}, "made under allowance:org, which can't change"),
        ("acme", {"parent": "acme"}, "made under allowance:org"),
        ("org", {"parent": "acme"}, "made with no parent"),
        ("acme", {"period": None}, "period='month', which can't change"),
        ("new", {"parent": "new"}, "No allowance has the key 'new'"),
        ("new", {"parent": "allowance:org"}, "without 'allowance:'"),
        ("new", {"parent": 7}, "parent takes an Allowance"),
        ("new", {"period": "week"}, "period must be"),
    ],
)
async def test_a_wrong_parent_or_period_is_refused_and_changes_nothing(opened, key, options, complaint):
    async with opened([]) as orch:
        await tenants(orch)
        before = await orch.allowances()
        with pytest.raises(UsageError, match=complaint):
            await orch.allowance(key, max_usd=3, **options)
        assert await orch.allowances() == before


async def test_allowances_nest_eight_deep(opened):
    async with opened(REPLY) as orch:
        parent = None
        for depth in range(8):
            parent = await orch.allowance(f"level {depth}", max_usd=1, parent=parent)
        assert (await chat(orch, parent)).outcome == "completed"
        with pytest.raises(UsageError, match="at most 8 deep"):
            await orch.allowance("deeper", max_usd=1, parent=parent)
        assert len(await orch.allowances()) == 8


async def test_of_two_processes_that_make_one_key_under_different_parents_one_is_refused(opened, record):
    async with opened([], record=record.location) as one, opened([], record=record.location) as other:
        for key in ("left", "right"):
            await one.allowance(key, max_usd=1)
        outcomes = {str(number): [] for number in range(120)}

        async def make(orch, key, parent):
            try:
                outcomes[key].append((await orch.allowance(key, max_usd=1, parent=parent)).parent)
            except UsageError as error:
                outcomes[key].append(str(error))

        async with anyio.create_task_group() as tasks:
            for key, last_first in zip(outcomes, reversed(outcomes), strict=True):  # As a deadlock would need.
                tasks.start_soon(make, one, key, "left")
                tasks.start_soon(make, other, last_first, "right")
        for each in await one.allowances():
            if each.parent:
                [refusal] = set(outcomes.pop(each.key)) - {each.parent}
                assert f"made under allowance:{each.parent}" in refusal
        assert (outcomes, record.sql("SELECT count(*) FROM ledger")) == ({}, [(122,)])


async def test_a_loss_is_counted_or_closes_at_each_level_by_its_own_rule_and_period(opened, clock):
    clock.now -= timedelta(days=1)
    async with opened([Cut("Half"), *[REPLY] * 3]) as orch:
        org, acme, globex = await tenants(orch)
        ann = await orch.allowance("ann", max_usd=1, period="day", parent=acme, on_loss="close")
        assert (await chat(orch, ann)).stopped_by == ann.id
        (lost,) = await orch.lost(org.id)
        assert [(each.closed, each.spent_usd) for each in await ann.ceilings()] == [
            ("billing_evidence_missing", 0),
            (None, lost.bound_usd),
            (None, lost.bound_usd),
        ]
        clock.now += timedelta(days=1)
        assert (await chat(orch, ann)).outcome == "completed"
        await orch.allowance("acme", on_loss="close")
        assert [(await chat(orch, each)).stopped_by for each in (ann, globex)] == [acme.id, None]
        clock.now += TICK
        assert (await chat(orch, ann)).outcome == "completed"


async def test_a_tenant_reconciles_only_its_own_losses_and_a_session_also_those_in_its_way(opened):
    async with opened([Cut("Half"), Cut("Half"), REPLY]) as orch:
        org, acme, globex = await tenants(orch)
        ours, theirs = [(await chat(orch, each, max_usd=1)).session_id for each in (acme, globex)]

        async def lost_in(name):
            return [each.session_id for each in await orch.lost(name)]

        assert [await lost_in(each) for each in (org.id, acme.id, ours)] == [[ours, theirs], [ours], [ours]]
        await orch.allowance("org", on_loss="close")
        assert [each.session_id for each in await orch.reconcile(acme.id, write_off=True)] == [ours]
        stopped = await chat(orch, acme)
        assert (stopped.stopped_by, await lost_in(acme.id)) == (org.id, [ours])
        assert f"orchestrator reconcile {stopped.session_id}" in stopped.message
        assert [each.session_id for each in await orch.reconcile(stopped.session_id, write_off=True)] == [theirs]
        assert (await chat(orch, acme)).outcome == "completed"


async def test_going_on_and_a_job_that_is_submitted_again_stay_under_the_nearest_allowance(opened):
    async with opened(REPLY) as orch:
        _, acme, globex = await tenants(orch)
        old = (await chat(orch, acme)).session_id
        await chat(orch, None, history=old, max_usd=5)
        await orch.jobs.submit(FOR_JOBS, "More.", history=old, max_usd=5)
        first = await orch.jobs.submit(FOR_JOBS, items=["a"], key="nightly", allowance=acme)
        assert (await orch.jobs.submit(FOR_JOBS, items=["a", "b"], key="nightly")).job_id == first.job_id
        with pytest.raises(UsageError, match="another allowance"):
            await orch.jobs.submit(FOR_JOBS, items=["a"], key="nightly", allowance=globex)
        await orch.jobs.work(until_idle=True)
        assert (len(orch.provider.requests), (await acme.cost()).usd) == (5, orch.provider.invoice_usd)
        results = [item.result async for item in orch.jobs.results(first.job_id)]
        assert (await orch.jobs.get(first.job_id)).cost_usd == sum(each.cost_usd for each in results) > 0


async def test_a_job_that_a_parent_stops_names_it_and_goes_on_once_it_is_raised(opened):
    async with opened(REPLY) as orch:
        org, acme, _ = await tenants(orch, max_usd=ONE_REPLY)
        job_id = (await orch.jobs.submit(FOR_JOBS, items=["a", "b", "c"], allowance=acme)).job_id
        await orch.jobs.work(until_idle=True)
        job = await orch.jobs.get(job_id)
        assert (job.state, job.stopped_by, job.finished) == ("budget_exhausted", org.id, 1)
        await orch.allowance("org", max_usd=1)
        await orch.jobs.work(until_idle=True)
        assert (await orch.jobs.get(job_id)).state == "completed"


async def test_notes_stay_within_the_nearest_allowance_whatever_a_row_says(opened, record):
    agent = Agent(AGENT.model, sources=[Memory()])
    async with opened(noting, record=record.location) as orch:
        org, acme, globex = await tenants(orch)
        await (await orch.start(agent, allowance=acme)).run(f"Save {NOTE}")
        sessions = [await orch.start(agent, allowance=each) for each in (acme, globex, org)]
        record.sql("UPDATE sessions SET allowance = ?", acme.id)
        found = [await finds_the_note(orch, await orch.resume(each.id, agent)) for each in sessions]
        assert found == [True, False, False]


async def test_erasing_an_allowance_takes_all_under_it_and_nothing_beside_it(opened, record):
    async with opened(REPLY, record=record.location) as orch:
        org, acme, globex = await tenants(orch)
        ann = await orch.allowance("ann", max_usd=1, parent=acme)
        of_org, of_acme, of_globex, of_ann = [await orch.start(AGENT, allowance=a) for a in (org, acme, globex, ann)]
        fork = await of_ann.fork()
        assert (await orch.erase(acme.id, purge=False)).session_ids == (of_acme.id, of_ann.id, fork.id)
        assert [(await each.run("Hi.")).outcome for each in (of_org, of_globex)] == ["completed"] * 2


async def test_the_list_has_each_under_its_parent_with_what_it_holds_and_has_left(opened):
    gate = threading.Event()
    async with opened([REPLY, Say("Slow.", gate=gate)]) as orch:
        _, acme, globex = await tenants(orch, max_usd="0.50")
        ann = await orch.allowance("ann", max_usd="0.10", period="day", parent=acme)
        await orch.allowance("zeta", max_usd=0, period=None)
        spent = (await chat(orch, ann)).cost_usd
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat, orch, globex)
            await orch.provider.await_requests(2)
            listed, held = await orch.allowances(), (await globex.ceiling()).held_usd
            gate.set()
        left = Decimal("0.50") - spent - held
        assert [(a.key, a.parent, a.period, a.spent_usd, a.held_usd, a.left_usd, a.available_usd) for a in listed] == [
            ("org", None, "month", spent, held, left, left),
            ("acme", "org", "month", spent, 0, 1 - spent, left),
            ("ann", "acme", "day", spent, 0, Decimal("0.10") - spent, Decimal("0.10") - spent),
            ("globex", "org", "month", 0, held, 1 - held, left),
            ("zeta", None, None, 0, 0, 0, 0),
        ]
        assert [each.cost.reason for each in listed[:2]] == ["usage_pending", None]
        assert [each.key for each in await orch.allowances(under=acme)] == ["acme", "ann"]
        assert [each.key for each in await orch.allowances(limit=3)] == ["org", "acme", "zeta"]


async def test_a_damaged_tree_or_row_is_marked_and_hides_no_other_and_starts_nothing_afresh(opened, record):
    async with opened([], record=record.location) as orch:
        await tenants(orch)
        await orch.allowance("ann", max_usd=1, parent=await orch.allowance("other", max_usd=1))
        await orch.allowance("sound", max_usd=1)
    record.sql("UPDATE ledger SET seal = 'x' WHERE tree = 'allowance:org' AND seq = 2")
    record.sql("UPDATE allowances SET tree = 'allowance:sound' WHERE id = 'allowance:ann'")
    record.sql("UPDATE allowances SET parent = 'allowance:acme' WHERE id = 'allowance:org'")
    async with opened([], record=record.location) as orch:
        damaged = dict.fromkeys(("org", "acme", "globex", "ann"), (None, "unverified_record"))
        listed = {each.key: (each.max_usd, each.closed) for each in await orch.allowances()}
        assert listed == damaged | {"other": (1, None), "sound": (1, None)}
        for key in ("acme", "ann"):
            with pytest.raises(UnverifiedRecord, match=f"allowance:{key} can't be verified"):
                await orch.allowance(key, max_usd=5)


async def test_a_gateway_spends_under_a_nested_allowance_and_is_no_conversation(opened):
    async with opened([]) as orch:
        _, acme, _ = await tenants(orch)
        async with orch.gateway(allowance=acme) as gateway:
            assert [(each.agent, each.state) for each in await orch.sessions()] == [("gateway", "running")]
        for refused in (
            partial(orch.resume, gateway.id),
            partial(orch.resume, gateway.id, AGENT),
            partial(orch.recipe, gateway.id),
            partial(orch.start, AGENT, history=gateway.id, max_usd=1),
            partial(orch.jobs.submit, FOR_JOBS, "Hi.", history=gateway.id),
        ):
            with pytest.raises(UsageError, match="is a gateway"):
                await refused()
        assert ((await orch.replay(gateway.id)).cost.usd, await orch.lost(gateway.id)) == (0, [])
        assert (await orch.erase(acme.id, purge=False)).session_ids == (gateway.id,)
