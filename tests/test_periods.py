"""The commands that read an allowance's whole ledger give every period's cost, whichever period it is now."""

from decimal import Decimal
from types import SimpleNamespace

import anyio
import pytest

from orchestrator import Agent
from orchestrator.testing import Cut, Say, offline
from tests.cli.process import command, data
from tests.report.ledgers import HOUR_MS, NEW_YEAR_MS

AGENT = Agent("anthropic:model")
ALLOWANCE = "allowance:acme"
PAID = Say("Paid.", input_tokens=1_000, output_tokens=100)
PAID_USD = Decimal("0.0045")
DAYS = ("2025-01-01", "2025-01-02")


async def spend_at(orch, hours, monkeypatch):
    """One request at each of these hours, counted from the start of the first day."""
    clock = SimpleNamespace(time_ns=lambda: NEW_YEAR_MS * 10**6)
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.machine.time", clock)
        await orch.context(AGENT)  # Its card is signed now, so that it is valid on both days.
        allowance = await orch.allowance("acme", max_usd=1, period="day")
        for hour in hours:
            clock.time_ns = lambda hour=hour: (NEW_YEAR_MS + hour * HOUR_MS) * 10**6
            await (await orch.start(AGENT, allowance=allowance)).run("Hi.")


@pytest.fixture
def lost_usd(tmp_path, monkeypatch):
    """Long ago, the allowance had a reply on one day, and a reply and a loss on the next."""

    async def spend():
        async with offline([PAID, PAID, Cut("Half")], home=tmp_path / "home") as orch:
            await spend_at(orch, (12, 36, 37), monkeypatch)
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


def test_reconciling_an_earlier_day_shows_in_the_whole_cost(lost_usd):
    shown = data("reconcile", ALLOWANCE, "--input-tokens", "1000", "--output-tokens", "100", "--yes")
    replayed = data("replay", ALLOWANCE)

    assert shown["cost_usd"] == replayed["cost_usd"] == 3 * PAID_USD
    assert replayed["usage"]["input_tokens"] == 3_000
    unchecked = data("replay", ALLOWANCE, "--no-trust", code=4)
    assert (unchecked["known_usd"], unchecked["by_period"]) == (0, [])


@pytest.mark.anyio
async def test_a_report_charges_the_period_that_the_ledger_did_when_a_clock_steps_back(monkeypatch):
    async with offline([PAID, PAID]) as orch:
        await spend_at(orch, (25, 23), monkeypatch)
        by_period = [(name, share.cost.usd) for name, share in (await orch.report(ALLOWANCE)).by_period]
    assert by_period == [(day, PAID_USD) for day in DAYS]
