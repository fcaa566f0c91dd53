"""Erasing by age: what goes, what stays, and what happens when runs begin or the command stops meanwhile."""

import itertools
import json
import os
import threading
import time
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, Image, Memory, NotFound, Suspend, UsageError, delegate, tool
from orchestrator.cli.main import main
from orchestrator.record import pacing
from orchestrator.record.erasing import TABLES_WITH_TEXT
from orchestrator.testing import Call, Say, offline
from tests.stored.restoring import restore
from tests.test_erase import AGENT, SECRET, echo, stored
from tests.test_tenant_notes import noting

in_each_loop = pytest.mark.anyio

PLAIN = Agent("anthropic:claude-sonnet-4-5")
PICTURE = Image(
    "image/png", "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


class Calendar:
    """A clock that begins a hundred days ago."""

    days_ago = 100

    def __call__(self):
        return time.time() - self.days_ago * 86_400


@asynccontextmanager
async def in_the_past(record, script=echo, **options):
    async with offline(script, record=record.location, clock=(calendar := Calendar()), **options) as orch:
        yield orch, calendar


async def talked(orch, text, agent=AGENT, **options):
    session = await orch.start(agent, **options)
    await session.run(text)
    await session.cost()
    return session


async def finished_job(orch, texts, **options):
    job = await orch.jobs.submit(PLAIN, items=texts, **options)
    await orch.jobs.work(until_idle=True)
    return await orch.jobs.get(job.job_id)


def erased_ids(record):
    return {session_id for (session_id,) in record.sql("SELECT id FROM sessions WHERE erased <> 0")}


def before_transaction(monkeypatch, orch, number, action):
    """Runs `action` just before the orchestrator's transaction of that number. Gives a list that says if it did."""
    transact, count, acted = orch.engine.record.transact, itertools.count(), []

    async def counted(work):
        if next(count) == number:
            acted.append(True)
            await action()
        return await transact(work)

    monkeypatch.setattr(orch.engine.record, "transact", counted)
    return acted


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr("orchestrator.admin.retention.BATCH_SESSIONS", 2)
    monkeypatch.setattr("orchestrator.record.retention._PAGE", 3)
    monkeypatch.setattr(pacing, "STEP_ROWS", 3)
    monkeypatch.setattr(pacing, "_MAX_REST_SECONDS", 0)


@in_each_loop
async def test_old_text_goes_from_every_table_and_the_accounts_still_verify(record, small_steps):
    async with in_the_past(record) as (orch, calendar):
        old = await talked(orch, SECRET, max_usd=5)
        await old.fan_out([f"{SECRET} {number}" for number in range(3)])
        decided = await old.run(f"Refund {SECRET}")
        await orch.decide(decided.approvals[0], approve=False, note=SECRET)
        await old.run()
        await old.run(SECRET, images=[PICTURE])
        await talked(orch, "Go on.", history=old.id, max_usd=1)
        job = await finished_job(orch, {f"{SECRET}-{n}": f"{SECRET} {n}" for n in range(4)}, key="night")
        unbegun = await orch.jobs.submit(PLAIN, items=[f"{SECRET} never {n}" for n in range(7)])
        await orch.jobs.cancel(unbegun.job_id)
        calendar.days_ago = 0
        recent = await orch.start(AGENT, history=[{"role": "user", "content": "Keep this."}])

        plan = await orch.erase_older_than("30d", dry_run=True)
        assert (plan.erased, plan.kept, erased_ids(record)) == (11, {}, set())
        done = await orch.erase_older_than(timedelta(days=30))
        assert (done.erased, done.kept, done.purged) == (11, {}, not record.is_postgres)
        left = stored(record)
        assert SECRET.encode() not in left and PICTURE.base64.encode() not in left and b"Keep this." in left
        assert [each.id for each in await orch.sessions() if each.state != "erased"] == [recent.id]
        assert (await orch.spend()).total.cost.usd == orch.provider.invoice_usd
        assert [(await orch.replay(each)).problem for each in (old.id, job.session_id)] == [None, None]

        asked = record.sql("SELECT * FROM purge")
        assert (await orch.erase_older_than("30d")).erased == 0
        assert record.sql("SELECT * FROM purge") == asked


@in_each_loop
async def test_what_is_still_in_use_stays_and_is_counted_by_reason(record, small_steps):
    gate, started = threading.Event(), anyio.Event()

    def script(request):
        return Say("Done.", gate=gate) if request.prompt == "Slow." else echo(request)

    async with in_the_past(record, script) as (orch, calendar), anyio.create_task_group() as tasks:
        used, template, first = [await talked(orch, "Hello.") for _ in range(3)]
        await (await used.spawn()).run("An old part of a conversation that goes on.")
        await (old_fork := await template.fork()).run(SECRET)
        second = await talked(orch, "Again.", history=first.id)
        await talked(orch, "Refund me.")
        await finished_job(orch, ["One.", "Two."], key="resubmitted")
        quoted = await finished_job(orch, ["Three.", "Four."], key="quoted")
        await finished_job(orch, ["Five."], key="unfinished")
        await orch.jobs.submit(PLAIN, items={"later": "Six."}, key="unfinished")
        slow = await orch.start(AGENT)
        tasks.start_soon(lambda: slow.run("Slow.", on_event=lambda _: started.set()))
        await started.wait()
        calendar.days_ago = 1
        await used.run("Yesterday.")
        await template.fork()
        third = await talked(orch, "Still.", history=second.id)
        await orch.jobs.submit(PLAIN, items=["One.", "Two."], key="resubmitted")
        await orch.start(PLAIN, history=(await orch.sessions(parent=quoted.session_id))[0].id)
        calendar.days_ago = 0
        try:
            plan, done = [await orch.erase_older_than("30d", dry_run=dry) for dry in (True, False)]
        finally:
            gate.set()
        kept = {"running": 1, "waiting": 1, "unfinished_job": 2, "used_since": 5, "continued": 6}
        assert (plan.erased, plan.kept) == (done.erased, done.kept) == (1, kept)
        assert erased_ids(record) == {old_fork.id}
        assert len(await (await orch.resume(third.id, AGENT)).messages()) == 6


@tool
def wait_for(key: str, days: int) -> str:
    """Wait for a delivery, or for some days."""
    raise Suspend(key=key or None, seconds=days * 86_400 or None)


def waiting(request):
    key, _, days = request.prompt.partition(" ")
    return "Done." if request.messages[-1].role != "user" else Call("wait_for", key=key.strip("-"), days=int(days))


@in_each_loop
async def test_a_call_that_waits_for_a_time_or_a_delivery_keeps_its_session(record):
    agent = Agent(PLAIN.model, tools=[wait_for])
    async with in_the_past(record, waiting) as (orch, calendar):
        abandoned, *kept = [await talked(orch, each, agent) for each in ("- 1", "- 90", "- 200", "never 0", "late 0")]
        assert len(await orch.sessions(state="suspended")) == 5
        calendar.days_ago = 0
        await orch.deliver("late", "Paid.")
        assert (await orch.erase_older_than("30d")).kept == {"waiting": 3, "used_since": 1}
        assert erased_ids(record) == {abandoned.id}
        assert (await kept[-1].run()).text == "Done."


@in_each_loop
async def test_a_call_that_waits_for_one_sub_agent_keeps_the_answers_of_the_others(record):
    def script(request):
        if request.messages[-1].role != "user":
            return request.tool_results[0].text
        if request.prompt == "Split.":
            return Call("delegate", tasks=[{"prompt": "Quick."}, {"prompt": "paid 0"}])
        return "Finished early." if request.prompt == "Quick." else waiting(request)

    async with in_the_past(record, script) as (orch, calendar):
        lead = await talked(orch, "Split.", Agent(PLAIN.model, tools=[wait_for, delegate()]))
        calendar.days_ago = 0
        await orch.erase_older_than("30d")
        await orch.deliver("paid", "Paid.")
        text = (await lead.run()).text
        assert "Finished early." in text and "Paid." in text


@in_each_loop
@pytest.mark.parametrize("how", ["by age", "by tag", "by id", "by allowance"])
async def test_deliveries_go_too_whether_or_not_a_call_took_them(record, how):
    async with in_the_past(record, waiting) as (orch, calendar):
        acme = await orch.allowance("acme", max_usd=9)
        session = await talked(orch, "paid 0", Agent(PLAIN.model, tools=[wait_for]), allowance=acme, tags={"a": "b"})
        await orch.deliver("paid", f"Taken {SECRET}", allowance=acme)
        await session.run()
        await session.run("paid 1")
        calendar.days_ago -= 2
        await session.run()
        await orch.deliver("paid", f"Too late {SECRET}", allowance=acme)
        await orch.deliver("other", "Never asked for.", allowance=acme)
        calendar.days_ago -= 3
        if how in ("by age", "by tag"):
            await orch.deliver("paid", "Early for the next.", allowance=acme)
            done = await orch.erase_older_than("2d", tags={"a": "b"} if how == "by tag" else None)
            assert b"Early for the next." in stored(record) and done.deliveries == (2 if how == "by age" else 0)
        else:
            await orch.erase(session.id if how == "by id" else acme.id)
        assert SECRET.encode() not in stored(record)
        assert (b"Never asked for." in stored(record)) == (how in ("by tag", "by id"))


@in_each_loop
async def test_a_job_stays_while_it_is_paused_or_lately_topped_up_and_then_goes_with_all_its_ceilings(record):
    async with in_the_past(record) as (orch, calendar):
        paused = await finished_job(orch, ["A.", "B.", "C."], key="paused", sample=1)
        job = await finished_job(orch, [f"{SECRET} {number}" for number in range(3)], key="dry", max_usd="0.0001")
        assert (paused.state, job.state) == ("paused", "budget_exhausted")
        calendar.days_ago = 90
        assert list((await orch.erase_older_than("5d")).kept) == ["unfinished_job"]
        await orch.jobs.top_up(job.job_id, max_usd=5)
        await orch.jobs.work(until_idle=True)
        assert (await orch.erase_older_than("5d")).erased == 0
        calendar.days_ago, told = 80, []
        assert (await orch.erase_older_than("5d")).kept == {"unfinished_job": 2}
        assert SECRET.encode() not in stored(record) and (await orch.replay(job.session_id)).problem is None
        with pytest.raises(NotFound, match="erased"):
            await orch.jobs.top_up(job.job_id, max_usd=6)
        await orch.jobs.work(until_idle=True, on_stop=told.append)
        assert job.job_id not in [each.job_id for each in told]


@in_each_loop
async def test_a_session_whose_process_died_long_ago_goes(record):
    async with in_the_past(record) as (orch, calendar):
        await talked(orch, SECRET)
        record.sql("UPDATE sessions SET process = '800000000000001'")
        calendar.days_ago = 0
        assert (await orch.erase_older_than("30d")).erased == 1


@in_each_loop
async def test_an_allowance_and_tags_limit_it_and_a_history_that_others_need_stays(record):
    async with in_the_past(record) as (orch, calendar):
        org = await orch.allowance("org", max_usd=9)
        acme = await orch.allowance("acme", max_usd=9, parent=org)
        both = await talked(orch, "Hi.", allowance=acme, tags={"plan": "free"})
        fork = await both.fork()
        paid = await talked(orch, "Hi.", allowance=acme, tags={"plan": "paid"})
        needed = await talked(orch, "Hi.", allowance=org, tags={"plan": "free"})
        await talked(orch, "Hi.", history=needed.id, tags={}, allowance=await orch.allowance("other", max_usd=9))
        await talked(orch, "Hi.", tags={"plan": "free"})
        calendar.days_ago = 0
        done = await orch.erase_older_than("30d", allowance="org", tags={"plan": "free"})
        assert (erased_ids(record), done.kept) == ({both.id, fork.id}, {"continued": 1})
        await orch.erase_older_than("30d", allowance=acme)
        assert erased_ids(record) == {both.id, fork.id, paid.id}
        with pytest.raises(NotFound, match="No allowance has the key 'Acme'"):
            await orch.erase_older_than("30d", allowance="Acme")


@in_each_loop
async def test_a_tag_that_only_a_part_of_a_job_has_leaves_the_job_alone(record):
    async with in_the_past(record) as (orch, calendar):
        job = await finished_job(orch, ["One."])
        item = await orch.resume((await orch.sessions(parent=job.session_id))[0].id, PLAIN)
        async with item.gateway(tags={"kind": "script"}) as gateway:
            pass
        calendar.days_ago = 0
        await orch.erase_older_than("30d", tags={"kind": "script"})
        assert erased_ids(record) == {gateway.id}


@in_each_loop
async def test_a_note_that_several_saved_goes_with_the_last_of_them(record, tmp_path):
    memory = Memory(tmp_path / "notes.db")
    async with in_the_past(record, noting) as (orch, calendar):
        for calendar.days_ago in (100, 50, 20):
            await talked(orch, f"Save {SECRET}", Agent(PLAIN.model, sources=[memory]))
        calendar.days_ago = 0
        for age in ("60d", "30d", "10d"):
            assert SECRET.encode() in memory.path.read_bytes()
            assert (await orch.erase_older_than(age)).erased == 1
    assert SECRET.encode() not in memory.path.read_bytes()


@in_each_loop
async def test_notes_go_with_their_session(record, tmp_path):
    memory = Memory(tmp_path / "notes.db")
    agent = Agent(PLAIN.model, sources=[memory])
    async with in_the_past(record, noting) as (orch, calendar):
        await talked(orch, f"Save {SECRET}", agent)
        calendar.days_ago = 0
        await talked(orch, "Save Keep this.", agent)
        await orch.erase_older_than("30d")
    assert SECRET.encode() not in memory.path.read_bytes() and b"Keep this." in memory.path.read_bytes()


@pytest.mark.slow
@in_each_loop
@pytest.mark.parametrize("use", ["run", "fork", "go on"])
async def test_a_run_that_begins_at_any_step_has_its_whole_history_or_is_refused(
    record, tmp_path, small_steps, monkeypatch, use
):
    outcomes = set()
    async with (
        in_the_past(record, home=tmp_path) as (orch, calendar),
        offline(echo, record=record.location, home=tmp_path, clock=calendar) as eraser,
    ):
        for number in itertools.count():
            tags = {"attempt": str(number)}
            first = await talked(orch, "First.", tags=tags)
            second = await talked(orch, "Second.", history=first.id)
            await second.fan_out(["A.", "B."])
            calendar.days_ago, begun = calendar.days_ago - 31, []

            async def begin(second=second, begun=begun):
                with suppress(NotFound):
                    session = await (second.fork() if use == "fork" else orch.resume(second.id, AGENT))
                    session = await orch.start(AGENT, history=second.id) if use == "go on" else session
                    begun.append((await session.run("Now.")).session_id)

            with monkeypatch.context() as patch:
                acted = before_transaction(patch, eraser, number, begin)
                await eraser.erase_older_than("30d", tags=tags, purge=False)
            if not acted:
                break
            outcomes.add(bool(begun))
            for session_id in begun:
                texts = [each.text for each in await (await orch.resume(session_id, AGENT)).messages()]
                assert texts[::2] == ["First.", "Second.", "Now."]
            assert erased_ids(record).isdisjoint([first.id, second.id]) == bool(begun)
    assert outcomes == {True, False}


@in_each_loop
async def test_a_job_that_is_submitted_to_at_any_step_is_whole_or_refused(record, tmp_path, small_steps, monkeypatch):
    outcomes, texts = set(), ["A.", "B.", "C."]
    async with (
        in_the_past(record, home=tmp_path) as (orch, calendar),
        offline(echo, record=record.location, home=tmp_path, clock=calendar) as eraser,
    ):
        for number in range(3):
            tags = {"attempt": str(number)}
            job = await finished_job(orch, texts, key=str(number), tags=tags)
            calendar.days_ago, taken = calendar.days_ago - 31, []

            async def submit(number=number, taken=taken):
                with suppress(NotFound):
                    taken.append(await orch.jobs.submit(PLAIN, items=texts, key=str(number)))

            with monkeypatch.context() as patch:
                before_transaction(patch, eraser, number, submit)
                await eraser.erase_older_than("30d", tags=tags, purge=False)
            outcomes.add(bool(taken))
            assert (await orch.jobs.get(job.job_id)).counts == {"completed" if taken else "erased": 3}
    assert outcomes == {True, False}


@in_each_loop
async def test_wherever_it_is_stopped_a_repeat_finishes_it(record, tmp_path, small_steps, monkeypatch):
    async def stop():
        raise InterruptedError

    async with in_the_past(record, home=tmp_path) as (orch, _):
        session = await talked(orch, SECRET)
        for _ in range(4):
            await session.run(SECRET)
        await finished_job(orch, [f"{SECRET} {number}" for number in range(5)])
    async with offline(echo, record=record.location, home=tmp_path) as orch:
        for stops in itertools.count():  # Each attempt gets one step further than the last.
            with monkeypatch.context() as patch, suppress(InterruptedError):
                before_transaction(patch, orch, 1 + stops, stop)
                await orch.erase_older_than("30d")
                break
        assert stops > 2 and SECRET.encode() not in stored(record)
        assert record.sql("SELECT DISTINCT erased FROM sessions") == [(1,)]


@in_each_loop
async def test_a_migrated_session_is_as_old_as_its_last_request(record, tmp_path):
    home = restore(tmp_path / "home", record)
    record.sql("UPDATE sessions SET created_at_us = created_at_us - 31536000000000")
    times = [json.loads(bytes(body))["at_ms"] for (body,) in record.sql("SELECT body FROM ledger")]
    now = [max(times) / 1_000 + 86_400]
    async with offline(echo, record=record.location, home=home, clock=lambda: now[0]) as orch:
        assert (await orch.erase_older_than("30d")).erased == 0
        now[0] += 30 * 86_400
        assert (await orch.erase_older_than("30d")).kept == {"waiting": 2, "unfinished_job": 2}
        assert {each.key for each in await orch.sessions(state="erased")} >= {"talk", "lost", "refunded"}


@in_each_loop
async def test_every_table_that_can_hold_text_is_purged(tmp_path):
    async with offline(echo, home=tmp_path) as orch:
        with_bytes = (
            "SELECT DISTINCT t.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c WHERE c.type = 'BLOB'"
        )
        tables = {name for (name,) in await orch.engine.record.read(lambda sql: sql.query(with_bytes))}
    assert tables - set(TABLES_WITH_TEXT) == {"ledger", "checkpoints", "recipes", "api_keys"}


@in_each_loop
@pytest.mark.parametrize("age", [30, timedelta(0), timedelta(days=-1), None])
async def test_an_unclear_age_is_refused_in_python(age):
    async with offline(echo) as orch:
        with pytest.raises(UsageError, match="Nothing was erased"):
            await orch.erase_older_than(age)


@pytest.mark.parametrize(
    "words",
    [
        *([f"--older-than={age}"] for age in ("30", "30m", "30M", "30s", "6mo", "1y", "0d", "-1d", "", "1.5d", "now")),
        ["--older-than", "2027-01-01"],
        [],
        ["s_1", "--older-than", "30d"],
        ["s_1", "--dry-run"],
        ["s_1", "--tag", "a=b"],
    ],
)
def test_the_command_refuses_a_slip(words, capsys):
    assert main(["erase", "--yes", *words]) == 2
    assert "Nothing was erased" in capsys.readouterr().err


def test_the_command_has_a_dry_run_and_suits_cron(record, monkeypatch, capsys):
    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)

    async def talk():
        async with in_the_past(record, home=Path(os.environ["ORCHESTRATOR_HOME"])) as (orch, _):
            await talked(orch, SECRET, tags={"plan": "free"})
            await talked(orch, "Refund me.")

    def shown(*words, code=0):
        assert main(["erase", "--older-than", *words]) == code
        return capsys.readouterr()

    anyio.run(talk)
    assert "add --yes" in shown("30d", code=2).err
    assert "No allowance has the key" in shown("30d", "--yes", "--allowance", "nobody", code=2).err
    assert shown("30d", "--yes", "--allowance", "", code=2).err
    assert shown("30d", "--yes", "--tag", "plan=paid").out.startswith("Erased 0 sessions")
    assert shown("999999999 weeks", "--yes").out.startswith("Erased 0 sessions")
    dry = shown(" 30 Days", "--dry-run").out
    assert dry.startswith("Would erase 1 session last used before") and "  1 waiting for approval" in dry
    assert SECRET.encode() in stored(record)
    done = shown("4w", "--yes", "--output-format", "json")
    assert (json.loads(done.out)["erased"], json.loads(done.out)["kept"], done.err) == (1, {"waiting": 1}, "")
    assert SECRET.encode() not in stored(record)
