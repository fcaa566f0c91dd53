"""A reply can show that its card's amount is wrong: by the provider's own figure, or by the release that served it."""

from decimal import Decimal

import pytest

from orchestrator import Agent, Replied, Usage, UsageError
from orchestrator.testing import Prices, Say, offline

pytestmark = pytest.mark.anyio

AGENT = Agent("openrouter:vendor/model", max_output_tokens=1_000)
USAGE = Usage(input_tokens=100, output_tokens=1_000)  # $0.0153 on the card.


def charged(usd, **options):
    return Say("Hi.", input_tokens=100, output_tokens=1_000, cost_usd=usd, **options)


async def test_a_charge_above_the_cards_amount_closes_the_ceiling_and_shows_both(record):
    events = []
    async with offline(charged("0.153"), record=record.location) as orch:
        session = await orch.start(AGENT, max_usd="0.20")
        first = await session.run("One.", on_event=events.append)
        later = [await session.run("More.") for _ in range(12)]

        assert {(result.outcome, result.reason) for result in (first, *later)} == {("cost_unknown", "unpriced_usage")}
        assert orch.provider.invoice_usd == Decimal("0.153")
        (lost,) = await orch.lost(session.id)
        assert all("$0.153 " in said and "$0.0153." in said for said in (first.message, lost.why))
        assert [event.cost_usd for event in events if isinstance(event, Replied)] == [None]
        for cost in (await session.cost(), (await orch.replay(session.id)).cost, (await orch.report(session.id)).cost):
            assert (cost.usd, cost.upper_bound_usd) == (None, None)


@pytest.mark.parametrize("usd", ["0", "0.01", "0.0153", "0.015301", "0.0154"])
async def test_a_charge_that_is_lower_or_differs_by_rounding_closes_nothing(usd):
    async with offline(charged(usd)) as orch:
        result = await (await orch.start(AGENT, max_usd="0.20")).run("One.")
    assert (result.outcome, result.cost_usd) == ("completed", Decimal("0.0153"))


@pytest.mark.parametrize(
    ("prices", "usd", "reason"),
    [
        (Prices("0.001", "0.001"), "0.000003", None),
        (Prices(3, 15), "0.016", "unpriced_usage"),
        (Prices(0, 0), "0.001", "unpriced_usage"),
    ],
    ids=["a millionth over", "a twentieth over", "a free card"],
)
async def test_only_rounding_is_allowed_for(prices, usd, reason):
    async with offline(charged(usd), prices=prices) as orch:
        assert (await (await orch.start(AGENT, max_usd=1)).run("One.")).cost_reason == reason


@pytest.mark.parametrize("served_model", [None, "vendor/fallback"])
async def test_a_write_off_counts_no_less_than_the_provider_charged(tmp_path, served_model):
    async with offline(charged("0.153", served_model=served_model), home=tmp_path) as orch:
        session = await orch.start(AGENT, max_usd="0.20")
        await session.run("One.")
    async with offline([], home=tmp_path) as orch:
        with pytest.raises(UsageError, match=r"write it off instead.*\$0\.153 .*\$0\.0153"):
            await orch.reconcile(session.id, usage=USAGE)
        (done,) = await orch.reconcile(session.id, write_off=True)

        (ceiling,) = await (await orch.resume(session.id)).ceilings()
        assert done.bound_usd == done.reported_usd == ceiling.spent_usd == Decimal("0.153")
        assert (ceiling.closed, (await orch.replay(session.id)).cost.upper_bound_usd) == (None, None)


async def test_a_refunded_charge_can_be_attested_as_not_billed():
    async with offline(charged("0.153")) as orch:
        session = await orch.start(AGENT, max_usd="0.20")
        await session.run("One.")
        await orch.reconcile(session.id, not_billed=True)
        assert (await session.cost()).usd == 0


@pytest.mark.parametrize(("served", "reason"), [("gpt-4o-2024-05-13", "unpriced_usage"), ("gpt-4o-2024-08-06", None)])
async def test_a_release_listed_above_the_cards_model_is_unpriced(served, reason):
    prices = {"gpt-4o": Prices("2.50", 10), "gpt-4o-2024-05-13": Prices(5, 15)}
    async with offline(Say("Hi.", served_model=served), prices=prices) as orch:
        result = await (await orch.start(Agent("openai:gpt-4o"), max_usd=1)).run("One.")
        assert (result.reason, result.cost_usd) == (reason, None if reason else orch.provider.invoice_usd)
