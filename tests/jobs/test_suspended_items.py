"""Items that wait. SUSPENDED_ITEMS sets the size of the test with kills, and `pytest -s` shows its figures."""

import os
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator.record.sql import Sql
from orchestrator.testing import Call
from tests.cli.process import data, started
from tests.cli.simulated import SONNET
from tests.jobs.batches import finish, items_of, results, submit_file
from tests.parts import temporal_server
from tests.test_suspend import PAID, TIMED, Shop

ITEMS = int(os.environ.get("SUSPENDED_ITEMS", 24))

_AGENT = f'''
from orchestrator import Agent, Suspend, tool

@tool(idempotent=True)
async def wait(ticket: int) -> str:
    """Wait for a ticket's reply. Every fourth waits only for a time."""
    with open("ran.txt", "a") as ran:
        print(ticket, file=ran)
    raise Suspend(key=f"reply-{{ticket}}", seconds=86_400) if ticket % 4 else Suspend(seconds=1)

agent = Agent({SONNET!r}, tools=[wait])
'''


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def orch(shop, record):
    async with shop.open(record=record.location) as orch:
        yield orch


@pytest.fixture
def work(shop, orch):
    return partial(finish, orch, agents={"shop": shop.agent})


@pytest.mark.anyio
@pytest.mark.parametrize("prompt", ["Go.", "Delegate."])
async def test_a_delivery_wakes_an_item_under_an_allowance(shop, orch, work, prompt):
    await orch.allowance("other", max_usd=5)
    job = await orch.jobs.submit(shop.agent, prompt, allowance=await orch.allowance("acme", max_usd=5))
    waiting = await work(job)
    assert (waiting.state, waiting.counts, waiting.at_rest) == ("suspended", {"suspended": 1}, True)
    [item], [wait] = await items_of(orch, job), await orch.waits(job.session_id)
    assert (item.result.waits, wait.job_id) == ((wait,), job.job_id) and "resume" not in item.result.message

    await orch.deliver("paid-7", "Here.")
    assert (await orch.jobs.get(job.job_id)).state == "queued"
    assert ((await work(job)).state, shop.ran) == ("completed", ["wait"])
    assert (await items_of(orch, job))[0].result.text.endswith("Here.")


@pytest.mark.anyio
async def test_an_item_goes_on_as_each_of_its_times_runs_out(shop, orch, work):
    shop.calls = [TIMED, Call("pay")]
    job, states = await orch.jobs.submit(shop.agent, "Go."), []
    for seconds in (0, 60, 539, 1):
        shop.now += seconds
        states.append(((await work(job)).state, len(await orch.waits())))
    assert states == [("awaiting_approval", 2), ("awaiting_approval", 1), ("awaiting_approval", 1), ("completed", 0)]
    assert (len(orch.provider.requests), shop.ran) == (2, ["wait"])


@pytest.mark.anyio
async def test_a_delivery_that_comes_before_its_item_has_stopped_is_not_missed(shop, record):
    class Sender:
        async def after_run(self, ctx, result):
            await orch.deliver("paid-7", "Here.")

    async with shop.open(record=record.location, hooks=[Sender()]) as orch:
        job = await orch.jobs.submit(shop.agent, "Go.")
        assert (await finish(orch, job, agents={"shop": shop.agent})).state == "completed"


@pytest.mark.anyio
@pytest.mark.parametrize("is_early", [False, True])
async def test_cancelling_ends_the_wait_and_submitting_again_takes_it_up(shop, orch, work, is_early):
    submit = partial(orch.jobs.submit, shop.agent, "Go.", key="orders")
    await work(job := await submit())
    await orch.jobs.cancel(job.job_id)
    assert await orch.waits() == []
    if is_early:
        assert (await orch.deliver("paid-7", "Here.")).status == "kept"
    await submit()
    if not is_early:
        assert (await work(job)).state == "suspended"
        assert (await orch.deliver("paid-7", "Here.")).status == "delivered"
    assert ((await work(job)).state, shop.ran) == ("completed", ["wait"])


@pytest.mark.anyio
@pytest.mark.parametrize("prompt", ["Go.", "Delegate."])
@pytest.mark.parametrize("is_early", [False, True])
async def test_a_wait_outlasts_a_top_up(shop, orch, work, prompt, is_early):
    await work(job := await orch.jobs.submit(shop.agent, prompt, max_usd=1))
    if is_early:
        assert (await orch.deliver("paid-7", "Here.")).status == "delivered"
    await orch.jobs.top_up(job.job_id, max_usd=2)
    if not is_early:
        assert (await work(job)).state == "suspended"
        assert (await orch.deliver("paid-7", "Here.")).status == "delivered"
    assert ((await work(job)).state, shop.ran, await orch.waits()) == ("completed", ["wait"], [])
    assert (await items_of(orch, job))[0].result.text.endswith("Here.")


@pytest.mark.anyio
async def test_cancelling_ends_the_other_waits_of_an_item_that_has_woken(shop, orch, work):
    shop.calls = [PAID, Call("pay")]
    await work(job := await orch.jobs.submit(shop.agent, "Go."))
    await orch.deliver("paid-7", "Here.")
    await orch.jobs.cancel(job.job_id)
    assert ((await work(job)).state, await orch.waits()) == ("cancelled", [])


@pytest.mark.anyio
@pytest.mark.parametrize("prompt", ["Go.", "Delegate."])
@pytest.mark.parametrize("method", ["before_tool", "after_run"])
async def test_cancelling_ends_the_waits_of_an_item_that_still_runs(shop, record, prompt, method):
    listed = []

    async def cancel(*_):
        await orch.jobs.cancel(job.job_id)
        listed.append(await orch.waits())  # As it would stay if the worker died here.

    shop.calls = [PAID, Call("pay")]
    async with shop.open(record=record.location, hooks=[SimpleNamespace(**{method: cancel})]) as orch:
        job = await orch.jobs.submit(shop.agent, prompt)
        assert ((await finish(orch, job, agents={"shop": shop.agent})).state, await orch.waits()) == ("cancelled", [])
    assert method == "before_tool" or not any(listed)


@pytest.mark.anyio
async def test_a_samples_item_wakes_and_the_rest_stays_paused(shop, orch, work):
    job = await orch.jobs.submit(shop.agent, items=["Go.", "Go on.", "Go now."], sample=1, key="orders")
    assert (await work(job)).state == "suspended"
    await orch.deliver("paid-7", "Here.")
    assert ((paused := await work(job)).state, paused.counts) == ("paused", {"completed": 1, "queued": 2})


@pytest.mark.anyio
async def test_an_idle_worker_does_the_same_work_however_many_items_wait(shop, tmp_path, monkeypatch):
    """Counted in steps of SQLite's virtual machine."""
    steps, statements, query = [], [], Sql.query
    async with shop.open(record=tmp_path / "record.db") as orch:
        for count in (1, 30):
            for number in range(count):
                shop.calls = [TIMED, PAID]
                await orch.jobs.submit(shop.agent, items=[f"Go {count} {number} {each}." for each in range(2)])
            await orch.jobs.work(agents={"shop": shop.agent}, until_idle=True)
            with monkeypatch.context() as patch:
                patch.setattr(Sql, "query", lambda sql, *given: statements.append(given) or query(sql, *given))
                await orch.jobs.work(until_idle=True)
            steps.append(_steps(tmp_path / "record.db", statements))
            statements.clear()
    assert 0 < steps[0] == steps[1]


def _steps(path, statements):
    steps = []
    with closing(sqlite3.connect(path)) as db:
        db.execute("SELECT 1 FROM jobs")
        db.set_progress_handler(lambda: steps.append(1), 1)
        for given in statements:
            db.execute(*given).fetchall()
    return len(steps)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("record", "on_temporal"), [("sqlite", False), ("postgres", False), ("postgres", True)], indirect=["record"]
)
def test_suspended_items_outlive_every_worker_and_each_wakes_once(simulate, record, on_temporal, monkeypatch):
    def script(request):
        ticket = int(request.first_prompt.split()[1])
        return request.tool_results[0].text if request.tool_results else Call("wait", ticket=ticket)

    async def deliver(tickets):
        async with Orchestrator() as orch:
            return [(await orch.deliver(f"reply-{each}", f"Reply {each}.")).status for each in tickets for _ in "12"]

    def kill(count):
        for _ in range(count):
            (worker := workers.pop(0)).kill()
            worker.wait()

    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    Path("waiter.py").write_text(_AGENT)
    provider, began = simulate(script, write_off_lost=True), time.monotonic()
    job_id = submit_file(ITEMS, "--max-usd", "200", "--concurrency", "16", agent=("--agent", "waiter:agent"))
    keyed = [ticket for ticket in range(ITEMS) if ticket % 4]
    early, rest = keyed[: len(keyed) // 6], keyed[len(keyed) // 6 :]
    with ExitStack() as stack:
        flags = ("--temporal", stack.enter_context(temporal_server()).address) if on_temporal else ()

        def start(count):
            return [stack.enter_context(started("worker", "--concurrency", "8", *flags)) for _ in range(count)]

        statuses = Counter(anyio.run(deliver, early))
        workers = start(2)
        provider.wait_for_requests(ITEMS // 2, 240)
        kill(1)  # While items are on their way to a wait.
        assert data("jobs", "watch", job_id, code=6)["counts"]["suspended"] >= len(rest)
        kill(1)

        statuses += Counter(anyio.run(deliver, rest))  # With no worker alive.
        asked, workers = len(provider.requests), start(2)
        provider.wait_for_requests(asked + len(rest) // 2, 240)
        kill(1)  # While they wake.
        while (job := data("jobs", "show", job_id))["state"] != "completed":
            assert job["state"] in ("queued", "running", "suspended"), job["message"]

    assert statuses == {"kept": len(early), "delivered": len(rest), "duplicate": len(keyed)}
    texts = [line["text"].partition(". It ended")[0] for line in results(job_id)]
    assert texts == [f"Reply {ticket}." if ticket % 4 else "The wait is over" for ticket in range(ITEMS)]
    stored = Counter(bytes(body).split(b'"')[3] for (body,) in record.sql("SELECT body FROM transcripts"))
    assert (stored[b"deferred"], stored[b"tool_result"], stored[b"reply"]) == (ITEMS, ITEMS, 2 * ITEMS)
    assert record.sql("SELECT count(*), sum(is_open) FROM waits") == [(ITEMS, 0)]
    runs = len(Path("ran.txt").read_text().split())
    assert ITEMS <= runs <= ITEMS + 8, "only a call that the first kill cut short is run again"
    assert job["known_usd"] <= provider.invoice_usd <= (job["cost_usd"] or job["upper_bound_usd"])
    print(f"\n{ITEMS} items, {time.monotonic() - began:.0f} s, {runs} tool runs, {len(provider.requests)} requests")
