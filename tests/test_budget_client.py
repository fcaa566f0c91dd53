"""Spending under a ceiling through the budget's client alone: no agent, no session and no provider adapter."""

import sqlite3
from collections import Counter

import anyio
import psycopg
import pytest

from actors.budget.admission import MustWait, Quote, Refused, Shortfall
from actors.budget.messages import Ended
from actors.dispatch.endings import Failure, Lost, Metered, NeverSent
from actors.errors import CallerFault, RecordError
from actors.ports import Route
from orchestrator import Orchestrator, Usage, sign_card

pytestmark = pytest.mark.anyio

ROUTE = Route("mine", "openai-chat", "http://127.0.0.1:9/v1", "model")  # Names the card. Nothing connects to it.
REQUEST_MICROUSD = 11_000  # 1,000 tokens in at $1 a million, and 1,000 out at $10.


@pytest.fixture
async def budget(tmp_path, record):
    sign_card(tmp_path, ROUTE, input=1, output=10, cache_read=1, cache_write=1, context_window=100_000)
    async with Orchestrator(home=tmp_path, record=record.location) as orch:
        yield orch.budget


def quote(budget):
    return Quote(ROUTE, budget.terms(ROUTE), input_bound_tokens=1_000, max_output_tokens=1_000)


async def bill_the_most(permit):
    permit.sending()
    await anyio.lowlevel.checkpoint()
    return Metered(Usage(input_tokens=1_000, output_tokens=permit.max_output_tokens))


async def spent(budget, account="root"):
    return (await budget.statement("root", account)).cost


async def test_many_runs_under_one_account_spend_its_ceiling_and_no_more(budget):
    await budget.open_account("root", "root", max_microusd=10 * REQUEST_MICROUSD + 6_000)
    outcomes, notices = [], []

    async def work():
        async with budget.run("root", "root") as run:
            outcomes.append(await run.spend(quote(budget), bill_the_most, on_notice=notices.append))

    async with anyio.create_task_group() as tasks:
        for _ in range(30):
            tasks.start_soon(work)

    ended = [each for each in outcomes if isinstance(each, Ended)]
    assert Counter((each.microusd, each.shortfall and each.shortfall.ceiling) for each in ended) == {
        (11_000, None): 10,
        (6_000, "root"): 1,
    }
    refused = Refused("max_usd", "root", shortfall=Shortfall("root", 11_000, 3_560, 0))
    assert [each for each in outcomes if each not in ended] == [refused] * 19
    assert set(notices) == {MustWait("root")}
    assert (await spent(budget)).microusd == 10 * REQUEST_MICROUSD + 6_000


async def test_a_loss_closes_the_ceiling_for_other_accounts_under_it(budget):
    async def get_cut(permit):
        permit.sending()
        return Lost(Failure("stream_cut", "The stream was cut."))

    await budget.open_account("root", "root", max_microusd=1_000_000)
    for account in ("first", "second"):
        await budget.open_account("root", account)
    async with budget.run("root", "first") as run:
        assert (await run.spend(quote(budget), get_cut)).closed.stopped_by == "root"
    async with budget.run("root", "second") as run:
        assert await run.spend(quote(budget), bill_the_most) == Refused("billing_evidence_missing", "root")
    assert (await spent(budget)).upper_bound_microusd == REQUEST_MICROUSD


async def test_a_commit_that_only_writes_withdraws_what_another_process_has_shut_out(budget, record, tmp_path):
    connecting, connected = anyio.Event(), anyio.Event()

    async def connect_slowly(permit):
        connecting.set()
        await connected.wait()
        return await bill_the_most(permit)

    async def get_cut(permit):
        permit.sending()
        return Lost(Failure("stream_cut", "The stream was cut."))

    await budget.open_account("root", "root", max_microusd=1_000_000)
    async with budget.run("root", "root") as run, anyio.create_task_group() as tasks:
        spending = tasks.start_soon(run.spend, quote(budget), connect_slowly)
        await connecting.wait()
        async with (
            Orchestrator(home=tmp_path, record=record.location) as other,
            other.budget.run("root", "root") as cut,
        ):
            await cut.spend(quote(budget), get_cut)
        await budget.commit(["root"], lambda sql: None)
        connected.set()
    assert isinstance(spending.return_value.ending, NeverSent)


async def test_a_caller_that_is_cancelled_is_still_metered(budget):
    may_answer, kept = anyio.Event(), []

    async def answer_late(permit):
        permit.sending()
        scope.cancel()
        await may_answer.wait()
        return Metered(Usage(input_tokens=1_000, output_tokens=1_000))

    await budget.open_account("root", "root", max_microusd=1_000_000)
    with anyio.CancelScope() as scope:
        async with budget.run("root", "root") as run:
            await run.spend(quote(budget), answer_late, keep=lambda tx, ending: kept.append(ending))
    assert (await spent(budget)).reason == "usage_pending"
    may_answer.set()
    await budget.drain().receive()
    assert ((await spent(budget)).microusd, len(kept)) == (REQUEST_MICROUSD, 1)


async def test_runs_under_way_finish_before_new_ones_start(budget):
    await budget.open_account("root", "root", max_microusd=REQUEST_MICROUSD * 7)
    paid = Counter()

    async def work(name):
        async with budget.run("root", "root") as run:
            for _ in range(3):
                if isinstance(await run.spend(quote(budget), bill_the_most), Ended):
                    paid[name] += 1
                if name == "first" and paid[name] == 1:
                    await budget.tighten("root", "root", REQUEST_MICROUSD * 2)
                    for number in range(5):
                        tasks.start_soon(work, f"new {number}")
                    await spent(budget)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work, "first")
    assert paid == {"first": 2}


def raise_an_error(sql):
    sql.execute("INSERT INTO recipes VALUES ('half written', ?)", (b"",))
    raise KeyError


def put_off_a_bad_statement(sql):
    sql.execute("INSERT INTO recipes VALUES ('half written', ?)", (b"",))
    sql.defer("INSERT INTO no_such_table VALUES (?)", (1,))


def put_off_text_that_cannot_be_encoded(sql):
    sql.defer("INSERT INTO recipes VALUES (?, ?)", ("\ud800", b""))


def put_off_a_duplicate(sql):
    for _ in range(2):
        sql.defer("INSERT INTO recipes VALUES ('half written', ?)", (b"",))


@pytest.mark.parametrize("where", ["keep", "write"])
@pytest.mark.parametrize(
    "bad", [raise_an_error, put_off_a_bad_statement, put_off_text_that_cannot_be_encoded, put_off_a_duplicate]
)
async def test_a_write_at_fault_is_undone_and_fails_its_own_run_after_the_cost_is_booked(budget, record, bad, where):
    await budget.open_account("root", "root", max_microusd=1_000_000)

    async def sound(number):
        async with budget.run("root", "root") as run:
            for turn in range(3):
                run.write(
                    lambda sql, key=f"{number}.{turn}": sql.defer("INSERT INTO recipes VALUES (?, ?)", (key, b""))
                )
                assert (await run.spend(quote(budget), bill_the_most)).microusd == REQUEST_MICROUSD

    async def faulty():
        async with budget.run("root", "root") as run:
            with pytest.raises(CallerFault, match="Writing to the record failed"):
                await run.spend(quote(budget), bill_the_most, keep=lambda sql, _: where == "keep" and bad(sql))
                run.write(bad)
                await run.spend(quote(budget), bill_the_most)
            with pytest.raises(CallerFault):
                await run.spend(quote(budget), bill_the_most)

    async with anyio.create_task_group() as tasks:
        for number in range(4):
            tasks.start_soon(sound, number)
        tasks.start_soon(faulty)

    assert (await spent(budget)).microusd == 13 * REQUEST_MICROUSD
    assert sorted(record.sql("SELECT seal FROM recipes")) == [(f"{n}.{turn}",) for n in range(4) for turn in range(3)]


@pytest.mark.parametrize("error", [sqlite3.OperationalError, psycopg.OperationalError, RecordError])
async def test_a_failure_of_a_callers_own_database_is_not_taken_for_the_records(budget, error):
    def keep(sql, ending):
        raise error("unable to open database file")

    await budget.open_account("root", "root")
    async with budget.run("root", "root") as run:
        with pytest.raises(CallerFault):
            await run.spend(quote(budget), bill_the_most, keep=keep)
    assert (await spent(budget)).microusd == REQUEST_MICROUSD


async def test_a_drain_that_comes_while_a_faulty_write_is_rolled_back_admits_nothing(budget):
    loop = anyio.lowlevel.current_token()

    def drain_and_fail(sql):
        anyio.from_thread.run_sync(budget.drain, token=loop)
        raise KeyError

    await budget.open_account("root", "root")
    faulty, run = budget.new_run(), budget.new_run()
    await faulty.begin("root", "root")
    await run.begin("root", "root")
    faulty.write(drain_and_fail)
    assert await run.spend(quote(budget), bill_the_most) == Refused("shutting_down")


async def test_a_last_write_that_fails_is_raised_as_its_run_ends(budget):
    await budget.open_account("root", "root")
    with pytest.raises(CallerFault):
        async with budget.run("root", "root") as run:
            run.write(put_off_a_bad_statement)
