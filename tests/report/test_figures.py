"""A report's figures, judged by the provider's own invoice and by the ledger's own totals."""

import threading
from decimal import Decimal

import anyio
import pytest

from actors.budget.entries import CeilingSet, Opened
from orchestrator import Agent, NotFound, Orchestrator, Usage, delegate
from orchestrator.testing import Call, Cut, Say, SimulatedProvider, offline
from tests.report.ledgers import (
    EVENTFUL,
    HAIKU,
    HOUR_MS,
    NEW_YEAR_MS,
    SONNET,
    company,
    eventful,
    request,
    tamper,
    write_ledger,
)

pytestmark = pytest.mark.anyio


def billed(orch, model):
    return sum(each.microusd for each in orch.provider.requests if model.endswith(each.model))


async def test_cost_by_model_and_by_agent_equals_the_invoice(record):
    def script(request):
        if request.prompt == "Lead" and not request.tool_results:
            return Call("delegate", tasks=[{"prompt": "Part one"}, {"prompt": "Part two"}])
        return Say("Done.", output_tokens=1_000)

    async with offline(script, record=record.location) as orch:
        session = await orch.start(Agent(SONNET, name="lead", tools=[delegate(model=HAIKU)]), max_usd=5)
        await session.run("Lead")
        await session.fan_out(["a", "b", "c"], agent=Agent("openai:gpt-5", name="checker"), max_usd=1)
        report = await orch.report(session.id)

        assert report.cost.usd == orch.provider.invoice_usd
        assert {model: (share.requests, share.cost.microusd) for model, share in report.by_model} == {
            model: (requests, billed(orch, model)) for model, requests in ((SONNET, 2), (HAIKU, 2), ("openai:gpt-5", 3))
        }
        assert [(agent, share.cost.microusd) for agent, share in report.by_agent] == [
            ("lead", billed(orch, SONNET) + billed(orch, HAIKU)),
            ("checker", billed(orch, "gpt-5")),
        ]
        kinds = [account.kind for account in report.accounts]
        assert kinds == ["session", "delegate", "session", "session", "fan_out", "session", "session", "session"]
        assert report.accounts[4].total.cost.microusd == billed(orch, "gpt-5")


@pytest.mark.parametrize(
    ("usage", "saved"),
    [({"cache_read_tokens": 10_000}, "0.027"), ({"cache_write_tokens": 10_000}, "-0.0075"), ({}, "0")],
)
async def test_reads_save_money_and_unread_writes_cost_it(usage, saved):
    async with offline(Say("Done.", **usage)) as orch:
        session = await orch.start(Agent(SONNET))
        await session.run("Go")
        assert (await orch.report(session.id)).total.cache_saved_usd == Decimal(saved)


async def test_every_account_agrees_with_the_ledger_through_losses_and_write_offs(record):
    async with offline(EVENTFUL, record=record.location) as orch:
        report = await orch.report((await eventful(orch)).id)
        for account in report.accounts:
            replayed = await orch.replay(account.id)
            assert (account.total.cost, account.total.usage) == (replayed.cost, replayed.usage)
        assert report.cost.usd is None
        assert report.cost.known_usd < orch.provider.invoice_usd <= report.cost.upper_bound_usd

    assert [each.state for each in report.requests] == ["booked", "released", "booked", "lost", "booked", "lost"]
    assert [each.written_off for each in report.unknown_requests] == [False, True]
    assert {model: share.cost.status for model, share in report.by_model} == {SONNET: "known", HAIKU: "unknown"}
    assert [event.kind for event in report.events] == ["tightened", "closed", "written_off", "reopened", "closed"]
    assert report.ceiling.closed == "billing_evidence_missing"


async def test_attested_usage_replaces_a_loss():
    async with offline(Cut("Half")) as orch:
        session = await orch.start(Agent(SONNET), max_usd=1)
        await session.run("Go")
        assert (await orch.report(session.id)).total.cache_saved_usd is None
        await orch.reconcile(session.id, usage=Usage(input_tokens=1_000))
        report = await orch.report(session.id)
    assert (report.cost.usd, report.requests[0].why, report.unknown_requests) == (Decimal("0.003"), "attested", [])


async def test_unpriced_usage_is_counted_and_has_no_bound():
    async with offline(Say("Done.", service_tier="priority", output_tokens=70)) as orch:
        session = await orch.start(Agent(SONNET), max_usd=1)
        await session.run("Go")
        report = await orch.report(session.id)
        assert report.cost == await session.cost()
    assert (report.cost.reason, report.cost.upper_bound_usd) == ("unpriced_usage", None)
    assert report.total.usage.output_tokens == 70


async def test_a_request_with_no_card_is_never_shown_as_free(monkeypatch):
    with SimulatedProvider("Done.") as provider:
        for name, value in provider.environment().items():
            monkeypatch.setenv(name, value)
        async with Orchestrator() as orch:
            session = await orch.start(Agent(SONNET))
            await session.run("Go")
            report = await orch.report(session.id)
            assert report.cost == await session.cost()
    assert report.cost.reason == "no_verified_rate_card"
    assert "$0" not in report.html()


async def test_a_request_in_flight_is_unknown_up_to_its_hold():
    gate = threading.Event()
    async with offline(Say("Done.", gate=gate)) as orch, anyio.create_task_group() as tasks:
        session = await orch.start(Agent(SONNET), max_usd=1)
        tasks.start_soon(session.run, "Go")
        await orch.provider.await_requests(1)
        report = await orch.report(session.id)
        gate.set()
    assert (report.cost.reason, report.cost.upper_bound_usd) == ("usage_pending", report.ceiling.held_usd)
    assert (report.requests[0].state, report.accounts[0].state) == ("in_flight", "running")


async def test_a_child_is_reported_alone_but_against_all_that_shares_its_ceiling():
    async with offline(Say("Done.", output_tokens=1_000)) as orch:
        session = await orch.start(Agent(SONNET), max_usd=1)
        await session.run("First")
        child = await session.fork()
        result = await child.run("Second")
        report = await orch.report(child.id)
        assert (report.cost.usd, len(report.requests), report.ceiling.id) == (result.cost_usd, 1, session.id)
        assert report.levels[-1].spent_microusd == orch.provider.invoice_microusd


async def test_an_allowance_is_reported_by_period_and_starts_each_afresh():
    allowance, chat, february_ms = "allowance:Acme", "s_0a", NEW_YEAR_MS + 31 * 24 * HOUR_MS
    entries = [
        Opened(NEW_YEAR_MS, allowance, None, 50_000, "month"),
        Opened(NEW_YEAR_MS, chat, allowance, None),
        *request(chat, february_ms - 1_000, 2_000, 7_000),  # Charged to the month that admitted it.
        CeilingSet(february_ms + HOUR_MS, allowance, 80_000),
        *request(chat, february_ms + 2 * HOUR_MS, 2_000, 3_000),
    ]
    async with offline("unused") as orch:
        report = await orch.report(await write_ledger(orch, entries))
        with pytest.raises(NotFound, match="Letter case"):
            await orch.report("allowance:acme")
    assert [(name, share.cost.microusd) for name, share in report.by_period] == [("2025-01", 7_000), ("2025-02", 3_000)]
    assert report.cost.microusd == 10_000
    assert [level.top_microusd for level in report.levels if level.at_ms == february_ms] == [0]
    assert [(event.kind, event.microusd) for event in report.events] == [("raised", 80_000)]


async def test_a_nested_allowance_is_reported_alone_by_its_own_period_and_with_the_limit_above(midday):
    async with offline("Done.") as orch:
        gateway = await company(orch)
        org, acme, alone = [await orch.report(name) for name in ("allowance:org", "allowance:acme", gateway)]
        by_session, by_gateway = (request.microusd for request in orch.provider.requests)
    assert [(each.kind, each.name, each.state, each.max_usd, each.period) for each in acme.accounts] == [
        ("allowance", "acme", None, 5, "day"),
        ("gateway", None, "completed", None, None),
        ("api_key", "ci", None, None, None),
        ("api_key", "laptop", "revoked", None, None),
    ]
    assert (org.cost.microusd, acme.cost.microusd, alone.cost) == (by_session + by_gateway, by_gateway, acme.cost)
    assert [len(period) for report in (org, acme) for period, _ in report.by_period] == [7, 10]
    assert {name for name, _ in org.by_agent} == {"lead", "gateway"}
    assert (acme.levels[-1].spent_microusd, acme.ceiling.id) == (by_gateway, "allowance:acme")
    assert (acme.ceilings_above, org.ceilings_above) == ((org.ceiling,), ())
    assert f"but allowance:org, above it, has ${org.ceiling.left_usd} left" in acme.html()
    assert "from 1 session, 1 gateway, 2 API keys" in org.html()


async def test_the_requests_of_an_api_key_go_under_its_name():
    keys = ["api_key:01:ci", "api_key:02:ci"]  # The name was used again.
    entries = [Opened(NEW_YEAR_MS, "allowance:Acme", None, 50_000)]
    for key in keys:
        entries += [Opened(NEW_YEAR_MS, key, "allowance:Acme", None), *request(key, NEW_YEAR_MS, 2_000, 7_000)]
    async with offline("unused") as orch:
        report = await orch.report(await write_ledger(orch, entries))
    assert [(name, share.cost.microusd) for name, share in report.by_agent] == [("API key ci", 14_000)]


async def test_an_edited_ledger_gives_no_figure(tmp_path):
    async with offline(EVENTFUL, home=tmp_path) as orch:
        session = await eventful(orch)
        tamper(tmp_path)
        report = await orch.report(session.id)
    assert (report.cost.reason, report.problem) == ("unverified_record", "ledger entry 3 doesn't match its seal")
    assert not (report.accounts or report.requests or report.by_model or report.ceiling or report.levels)
    assert "$" not in report.html()
