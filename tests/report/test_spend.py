"""`orch.spend()` on real runs. The simulated provider's invoice is the truth."""

import threading
from datetime import UTC, datetime
from decimal import Decimal

import anyio
import pytest

from actors.budget.entries import Held, Opened
from actors.budget.stored_ledger import DAY_MS
from orchestrator import Agent, NotFound, Orchestrator, Spend, SpendRow, UnknownCost, UsageError
from orchestrator.testing import Cut, Say, offline
from tests.gateway.calling import CHAT, body, client_of
from tests.record.test_tampering import ENTRIES
from tests.report.ledgers import EVENTFUL, HAIKU, NEW_YEAR_MS, SONNET, eventful, request, write_ledger
from tests.stored.restoring import restore

pytestmark = pytest.mark.anyio


async def test_sessions_jobs_and_gateways_add_up_to_the_invoice(record):
    async with offline("Done.", record=record.location) as orch:
        org = await orch.allowance("org", max_usd=50)
        acme = await orch.allowance("acme", max_usd=5, parent=org, period="day")
        await (await orch.start(Agent(HAIKU))).run("Alone")
        session = await orch.start(Agent(SONNET), allowance=acme, tags={"feature": "search"})
        await session.fan_out(["One", "Two"], agent=Agent(HAIKU))
        await orch.jobs.submit(Agent(SONNET), items=["A", "B", "C"], allowance=org, tags={"feature": "batch"})
        await orch.jobs.work(until_idle=True)
        async with orch.gateway(allowance=acme, tags={"team": "web"}) as gateway, client_of(gateway) as client:
            await client.post(CHAT, json=body())
            await client.post(CHAT, json=body(), headers={"x-orchestrator-tags": "feature=chat"})

        rows = await orch.spend(by=["allowance", "tag:feature", "tag:team"])
        assert isinstance(rows, Spend) and isinstance(rows[0], SpendRow)
        assert [(row.allowance, *row.tags.values(), row.requests) for row in rows] == [
            ("acme", "chat", "web", 1),
            ("acme", "search", None, 2),
            ("acme", None, "web", 1),
            ("org", "batch", None, 3),
            (None, None, None, 1),
        ]
        assert sum(row.cost_usd for row in rows) == rows.total.cost_usd == orch.provider.invoice_usd
        billed = {each.id: (Decimal(each.microusd) / 10**6, each.usage) for each in orch.provider.requests}
        assert {row.provider_request_id: (row.cost_usd, row.usage) for row in await orch.spend("request")} == billed

        assert [row.allowance for row in await orch.spend("allowance", allowance="org")] == ["acme", "org"]
        for named in (acme, "acme", acme.id):
            assert (await orch.spend(allowance=named)).total.cost == await acme.cost()


async def test_a_loss_is_unknown_until_its_usage_is_attested(midday):
    async with offline(EVENTFUL) as orch:
        session = await eventful(orch)
        haiku, sonnet = await orch.spend("model")
        assert (sonnet.cost_status, haiku.cost_usd, haiku.cost_reason) == ("known", None, "billing_evidence_missing")
        assert (haiku.requests, haiku.unknown_requests) == (5, 2)
        assert (await orch.spend()).total.cost == await session.cost()
        assert haiku.known_usd + sonnet.cost_usd < orch.provider.invoice_usd < haiku.upper_bound_usd + sonnet.cost_usd

        usage = {each.id: each.usage for each in orch.provider.requests}
        for row in await orch.spend("request"):
            if row.cost_usd is None:
                await orch.reconcile(session.id, request=row.request, usage=usage[row.provider_request_id])
        assert (await orch.spend()).total.cost_usd == orch.provider.invoice_usd
        assert len([row for row in await orch.spend("request") if row.provider_request_id]) == 5


async def test_a_request_in_flight_is_pending_and_holds_nothing_up():
    gate = threading.Event()
    async with offline(Say("Slow.", gate=gate)) as orch, anyio.create_task_group() as tasks:
        session = await orch.start(Agent(SONNET), max_usd=1)
        tasks.start_soon(session.run, "Go")
        await orch.provider.await_requests(1)
        (row,) = await orch.spend()
        gate.set()
    assert (row.cost_usd, row.cost_reason, row.known_usd) == (None, "usage_pending", 0)
    assert row.upper_bound_usd > orch.provider.invoice_usd


async def test_the_hold_of_a_dead_process_is_lost(record):
    async with Orchestrator(record=record.location) as orch:
        held = Held(NEW_YEAR_MS, "r_1", "tree", "8" + "0" * 14, HAIKU, "card", 900)
        await write_ledger(orch, [Opened(NEW_YEAR_MS, "tree", None, None), held])
        assert (await orch.spend()).total.cost == UnknownCost("billing_evidence_missing", 0, 900)


async def test_a_request_belongs_to_the_day_that_admitted_it():
    async with Orchestrator() as orch:
        last_ms = NEW_YEAR_MS + DAY_MS - 1
        requests = [*request("tree", last_ms, 40 * DAY_MS, 7), *request("tree", last_ms + 1, 5, 11)]
        await write_ledger(orch, [Opened(NEW_YEAR_MS, "tree", None, None), *requests])

        async def days(**when):
            return [(row.day, row.cost.microusd) for row in await orch.spend("day", **when)]

        assert await days() == [("2025-01-01", 7), ("2025-01-02", 11)]
        assert await days(until="2025-01-01") == await days(until=datetime(2025, 1, 1).date()) == [("2025-01-01", 7)]
        assert await days(since="2 Jan 2025") == await days(since="2025-01-02T01:00+01:00") == [("2025-01-02", 11)]
        assert await days(since="2025-01", until="2025/1") == await days()
        february = await orch.spend(since="2024-02", until="2024-02")
        assert (february.since.day, february.until) == (1, datetime(2024, 2, 29, 23, 59, 59, tzinfo=UTC))
        assert await days(since=datetime(2025, 1, 3, tzinfo=UTC)) == []
        assert (await orch.spend("request"))[0].group["admitted_at"] == "2025-01-01T23:59:59.999Z"


DAMAGE = ENTRIES | {
    "cut behind its checkpoint": lambda record, tree, _: record.sql(
        "DELETE FROM ledger WHERE tree = ? AND seq > 9", tree
    )
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_damaged_tree_adds_nothing_and_makes_the_total_unknown(record, monkeypatch):
    """Each kind of damage, in a tree that is read with others and in one that is read in pages."""
    async with Orchestrator(record=record.location) as orch:
        for name in ["sound", *DAMAGE]:
            requests = [entry for number in range(40) for entry in request(name, NEW_YEAR_MS + 9 * number, 1, 100)]
            await write_ledger(orch, [Opened(NEW_YEAR_MS, name, None, None), *requests])
        for name, damage in DAMAGE.items():
            damage(record, name, "sound")
        for page_entries, since in ((2_000, None), (2_000, "2025-01-01"), (2, None), (2, "2025-01-01")):
            monkeypatch.setattr("orchestrator.report.scan.PAGE_ENTRIES", page_entries)
            sound, unverified = rows = await orch.spend("model", since=since)
            assert (sound.model, sound.requests, sound.cost_usd) == (HAIKU, 40, Decimal("0.004"))
            assert (unverified.model, unverified.cost) == (None, UnknownCost("unverified_record"))
            assert rows.total.cost == UnknownCost("unverified_record", 4_000)
            assert (set(rows.problems), rows.unverified_trees) == (set(DAMAGE), len(DAMAGE))


async def test_an_edit_of_the_days_hides_nothing_before_a_later_entry_or_from_all_time(record):
    async with Orchestrator(record=record.location) as orch:
        requests = [entry for number in range(300) for entry in request("tree", NEW_YEAR_MS + 9 * number, 1, 100)]
        await write_ledger(orch, [Opened(NEW_YEAR_MS, "tree", None, None), *requests])
        record.sql("UPDATE ledger_days SET first_seq = 500")
        assert (await orch.spend(since="2025-01-01")).total.requests == 300
        record.sql("DELETE FROM ledger_days")
        assert (await orch.spend()).total.requests == 300


async def test_another_key_verifies_nothing(tmp_path):
    async with offline(["One.", Cut("Two")], record=tmp_path / "record.db") as orch:
        await (await orch.start(Agent(SONNET))).run("Go")
    async with Orchestrator(record=tmp_path / "record.db") as orch:
        (row,) = await orch.spend()
    assert (row.cost, row.usage.total_tokens) == (UnknownCost("unverified_record"), 0)


async def test_what_the_first_release_stored_is_found_by_date(record, tmp_path):
    async with Orchestrator(home=restore(tmp_path / "stored", record), record=record.location) as orch:
        rows = await orch.spend("day")
        trees = [await orch.replay(tree) for (tree,) in record.sql("SELECT DISTINCT tree FROM ledger")]
        assert rows.total.known_usd == sum(tree.cost.known_usd for tree in trees) > 0
        assert await orch.spend("day", since=rows[0].day, until=rows[-1].day) == rows


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_names_are_read_as_people_type_them_and_mistakes_are_explained():
    async with Orchestrator() as orch:
        rows = await orch.spend(["Models, API-key ,", " Tag: Feature", "model"])
        assert (rows, rows.by, rows.total.cost_usd) == ([], ("model", "api_key", "tag:Feature"), 0)
        for asked, said in [
            ({"by": "modle"}, "the nearest is model"),
            ({"by": "feature"}, "The choices are allowance, model, day, api_key, tag:NAME and request"),
            ({"by": "model:gpt"}, "can't be grouped by 'model:gpt'"),
            ({"by": "tag"}, "as in tag:feature"),
            ({"by": "tag:a=b"}, "A tag's name is"),
            ({"by": [f"tag:t{number}" for number in range(17)]}, "at most 16 tags"),
            ({"by": 3}, "by takes a list of names"),
            ({"since": "03/04/2027"}, "since must be a date"),
            ({"since": "2027-02-01", "until": "2027-01-01"}, "Swap them"),
            ({"allowance": ""}, "A key must be"),
            ({"allowance": 3}, "an allowance or its key"),
        ]:
            with pytest.raises(UsageError, match=said):
                await orch.spend(**asked)
        with pytest.raises(NotFound, match="No allowance has the key 'nobody'"):
            await orch.spend(allowance="nobody")
