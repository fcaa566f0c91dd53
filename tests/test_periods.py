"""The commands that read an allowance's whole ledger give every period's cost, whichever period it is now."""

import json
from contextlib import asynccontextmanager
from decimal import Decimal

import anyio
import pytest

from actors.budget import stored_ledger
from orchestrator import Agent, Retry, Usage
from orchestrator.testing import Cut, Say, offline
from tests.cli.process import command, data
from tests.report.ledgers import HOUR_MS, NEW_YEAR_MS

AGENT = Agent("anthropic:model", retry=Retry(attempts=1))
ALLOWANCE = "allowance:acme"
PAID = Say("Paid.", input_tokens=1_000, output_tokens=100)
PAID_USD = Decimal("0.0045")
DAYS = ("2025-01-01", "2025-01-02")


@asynccontextmanager
async def spent_at(hours, script, **options):
    """An orchestrator that has made one request at each of these hours, counted from the start of the first day."""
    now_ms = NEW_YEAR_MS
    async with offline(script, clock=lambda: now_ms / 1000, **options) as orch:
        await orch.context(AGENT)  # Its card is signed now, so that it is valid on both days.
        allowance = await orch.allowance("acme", max_usd=1, period="day")
        for hour in hours:
            now_ms = NEW_YEAR_MS + hour * HOUR_MS
            await (await orch.start(AGENT, allowance=allowance)).run("Hi.")
        yield orch


@pytest.fixture
def lost_usd(tmp_path):
    """Long ago, the allowance had a reply on one day, and a reply and a loss on the next."""

    async def spend():
        async with spent_at((12, 36, 37), [PAID, PAID, Cut("Half")], home=tmp_path / "home") as orch:
            return (await orch.lost(ALLOWANCE))[0].bound_usd

    return anyio.run(spend)


@pytest.mark.parametrize(("name", "code"), [("replay", 4), ("reconcile", 0), ("report", 0)])
def test_a_later_day_shows_the_whole_ledger_by_period(lost_usd, name, code):
    shown = data(name, ALLOWANCE, code=code)

    assert (shown["cost_reason"], shown["known_usd"]) == ("billing_evidence_missing", 2 * PAID_USD)
    assert shown["upper_bound_usd"] == 2 * PAID_USD + lost_usd
    assert [(each["period"], each["cost_usd"], each["upper_bound_usd"]) for each in shown["by_period"]] == [
        (DAYS[0], PAID_USD, PAID_USD),
        (DAYS[1], None, PAID_USD + lost_usd),
    ]
    text = command(name, ALLOWANCE, code=code).stdout
    assert all(words in text for words in (*DAYS, "over all periods", "$0.009"))
    assert ("counted at their bounds" in text, "closed" in text) == (name == "report", False)


def test_reconciling_an_earlier_day_shows_in_the_whole_cost(lost_usd):
    shown = data("reconcile", ALLOWANCE, "--input-tokens", "1000", "--output-tokens", "100", "--yes")
    replayed = data("replay", ALLOWANCE)

    assert shown["cost_usd"] == replayed["cost_usd"] == 3 * PAID_USD
    assert replayed["usage"]["input_tokens"] == 3_000
    unchecked = data("replay", ALLOWANCE, "--no-trust", code=4)
    assert (unchecked["known_usd"], unchecked["by_period"]) == (0, [])


@pytest.mark.anyio
async def test_a_report_charges_the_period_that_the_ledger_did_when_a_clock_steps_back():
    async with spent_at((25, 23), [PAID, PAID]) as orch:
        by_period = [(name, share.cost.usd) for name, share in (await orch.report(ALLOWANCE)).by_period]
    assert by_period == [(day, PAID_USD) for day in DAYS]


@pytest.mark.anyio
async def test_past_days_leave_an_allowances_part_and_still_count_when_they_are_needed(record, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_ledger, "CHECKPOINT_EVERY_ENTRIES", 1)
    options = {"record": record.location, "home": tmp_path}
    async with spent_at((0, 1, *range(24, 240, 24)), [PAID, Cut("Half"), *[PAID] * 9], **options):
        pass
    [(body,)] = record.sql("SELECT body FROM checkpoints WHERE part = ?", ALLOWANCE)
    assert list(json.loads(bytes(body))["periods"]) == ["2025-01-09", "2025-01-10"]

    async with offline([], clock=lambda: NEW_YEAR_MS / 1000, **options) as orch:
        allowance, (lost,) = await orch.allowance("acme"), await orch.lost(ALLOWANCE)
        assert (await allowance.ceiling()).spent_usd == PAID_USD + lost.bound_usd
        await orch.reconcile(ALLOWANCE, usage=Usage(input_tokens=1_000, output_tokens=100))
        assert (await allowance.cost()).usd == 2 * PAID_USD
        assert [cost.usd for _, cost in (await orch.replay(ALLOWANCE)).by_period] == [2 * PAID_USD, *[PAID_USD] * 9]
        record.sql("DELETE FROM checkpoints WHERE part = ?", f"period:{DAYS[1]}:{ALLOWANCE}")
        assert (await orch.replay(ALLOWANCE)).problem == "the checkpoint doesn't match the entries"
