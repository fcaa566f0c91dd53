"""`orch.spend()` against the ledger's own fold, on seeded records. Set SPEND_SEEDS=500 for a longer search."""

import os
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from actors.budget.entries import Opened
from actors.budget.stored_ledger import DAY_MS, StoredLedger
from orchestrator import Orchestrator
from orchestrator.pricing.keys import Keyring
from orchestrator.record import days
from tests.report.histories import DAYS, History, folded
from tests.report.ledgers import NEW_YEAR_MS, request, write_ledger

pytestmark = pytest.mark.anyio
NAMES = ["allowance", "model", "day", "api_key", "tag:a", "tag:B", "tag:absent", "request"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def small_pages(monkeypatch):
    """So that a few hundred entries take every path that a million do."""
    monkeypatch.setattr("orchestrator.report.scan.PAGE_ENTRIES", 30)
    monkeypatch.setattr("orchestrator.report.scan.MIN_SKIPPED_ENTRIES", 10)
    monkeypatch.setattr("orchestrator.report.tally.MAX_PAYERS", 8)
    monkeypatch.setattr("orchestrator.record.trees.WINDOW_DAYS", 3)


@pytest.fixture
def seals_checked(monkeypatch):
    checked, verify = [], Keyring.verify
    monkeypatch.setattr(Keyring, "verify", lambda *arguments: checked.append(1) or verify(*arguments))
    return checked


def when(at_ms):
    """To the millisecond. An odd number is never a whole second, which `until` would take all of."""
    return at_ms and datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=at_ms)


async def check_some_queries(orch, history, queries):
    chance = history.chance
    for _ in range(queries):
        by = chance.sample(NAMES, chance.randrange(4))
        times = sorted(chance.choice(history.requests).entries[0].at_ms | 1 for _ in range(2))
        since_ms, until_ms = (chance.choice([at_ms, at_ms, None]) for at_ms in times)
        allowance = chance.choice([None, None, *chance.sample(history.keys, min(1, len(history.keys)))])
        rows = await orch.spend(by, since=when(since_ms), until=when(until_ms), allowance=allowance)
        names = by + ["provider_request_id"] * ("request" in by)
        found = {tuple(map(row.group.get, names)): (row.requests, row.cost, row.usage) for row in rows}
        assert len(found) == len(rows)
        assert found == history.expected(names, since_ms, until_ms, allowance), (by, since_ms, until_ms, allowance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SPEND_SEEDS", 4))))
async def test_every_row_is_what_the_ledger_folds_its_requests_to(record, small_pages, seed):
    async with Orchestrator(record=record.location) as orch:
        history = await History(seed).write(orch, [0, 1, 3, 5, 8, 20, 40, 300, 300])
        await check_some_queries(orch, history, 20)
        total = (await orch.spend("day")).total
        assert (total.requests, total.cost, total.usage) == (len(history.requests), *folded(history.requests))
        for key in history.keys:
            total, replayed = (await orch.spend([], allowance=key)).total, await orch.replay(f"allowance:{key}")
            assert (total.cost, total.usage) == (replayed.cost, replayed.usage)


@pytest.mark.slow
async def test_the_days_that_a_migration_finds_serve_as_well(record, small_pages, monkeypatch):
    monkeypatch.setattr(days, "PAGE_ENTRIES", 50)
    async with Orchestrator(record=record.location) as orch:
        history = await History(1).write(orch, [3, 5, 300])
        firsts = "SELECT tree, day, first_seq FROM ledger_days ORDER BY tree, day"
        written = record.sql(firsts)
        record.sql("DELETE FROM ledger_days")
        await orch.engine.record.transact(days.mark_all)
        assert record.sql(firsts) == written
        await check_some_queries(orch, history, 20)


async def test_checkpoints_may_be_deleted(record, small_pages):
    async with Orchestrator(record=record.location) as orch:
        history = await History(2).write(orch, [300])
        record.sql("DELETE FROM checkpoints")
        await check_some_queries(orch, history, 8)


@pytest.mark.slow
async def test_more_trees_than_a_page_are_each_counted_once(record):
    async with Orchestrator(record=record.location) as orch:
        history = await History(3).write(orch, [1] * (520 if record.is_postgres else 1_100))
        await check_some_queries(orch, history, 4)
        assert (await orch.spend([])).total.requests == len(history.requests)


async def test_one_day_costs_no_more_than_its_own_entries(record, small_pages, seals_checked):
    """In a large tree with a loss each day, and among small trees."""
    async with Orchestrator(record=record.location) as orch:
        large = [Opened(NEW_YEAR_MS, "large", None, None, tags=(("team", "search"),))]
        for day in range(DAYS):
            at_ms = NEW_YEAR_MS + day * DAY_MS
            for number in range(100):
                large += request("large", at_ms + number * 1_000, 10, 7 if number else None)
            await write_ledger(orch, [Opened(at_ms, f"small{day}", None, None), *request(f"small{day}", at_ms, 10, 5)])
        await write_ledger(orch, large)
        seals_checked.clear()
        rows = await orch.spend("tag:team", since="2025-01-06", until="2025-01-06")
    assert [(row.tags, row.requests, row.share.priced_requests) for row in rows] == [
        ({"team": "search"}, 100, 99),
        ({"team": None}, 1, 1),
    ]
    assert 203 <= len(seals_checked) < 250


async def test_a_process_whose_clock_is_behind_is_heard_after_one_whose_clock_is_ahead(small_pages):
    async with Orchestrator() as orch:
        behind, ahead = (StoredLedger("tree", orch.engine.adapters.trust) for _ in range(2))
        tomorrow = [entry for _ in range(20) for entry in request("tree", NEW_YEAR_MS + DAY_MS, 1, 5)]

        def write(book, entries, sql):
            book.begin(sql, sql.lock_trees(["tree"])["tree"])
            for entry in entries:
                book.write(entry)
            book.end(())

        await orch.engine.record.transact(partial(write, behind, [Opened(NEW_YEAR_MS, "tree", None, None)]))
        await orch.engine.record.transact(partial(write, ahead, tomorrow))
        await orch.engine.record.transact(partial(write, behind, request("tree", NEW_YEAR_MS, 1, 7)))
        assert (await orch.spend(until="2025-01-01")).total.cost.microusd == 7
