"""Web search by the provider, from the hold to the invoice."""

import json
import sys
from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from actors.metering.projection import Projection
from actors.money import to_usd
from orchestrator import (
    Agent,
    CapLowered,
    Citation,
    Compacted,
    KnownCost,
    Orchestrator,
    Searched,
    TextDelta,
    Usage,
    UsageError,
    WebSearch,
    sign_card,
)
from orchestrator.admin.metrics.page import Metrics
from orchestrator.serialise import to_json
from orchestrator.testing import Call, Cut, Page, Prices, Say, SimulatedProvider, offline
from orchestrator.testing.offline import OfflineOrchestrator
from tests.admin.test_metrics import samples
from tests.gateway.calling import ask

pytestmark = pytest.mark.anyio
MODELS = ["anthropic:model", "openai:model"]
PRICES = Prices(input=1, output=10)
TIDES = Page("https://example.com/tides", "Tides", "Twice a day. " * 500)
MOON = Page("https://example.org/moon", "Moon", "It pulls. " * 500, cited=False)
FOUND = Say("Twice a day.", before_search="Looking.", searches={"tides": [TIDES, MOON], "moon": [MOON]})
# Three windows of 200,000 tokens at $1, three caps of 1,000 at $10, and two fees of a cent.
HOLD = Decimal("0.65")


def searcher(model=MODELS[0], *tools, **options):
    return Agent(model, tools=[WebSearch(max_uses=2), *tools], max_output_tokens=1_000, **options)


def note() -> str:
    """Take a note."""
    return "Noted."


@pytest.mark.parametrize("model", MODELS)
async def test_a_search_is_told_cited_untrusted_and_costs_what_is_invoiced(model, record, tmp_path):
    events, place = [], {"prices": PRICES, "record": record.location, "home": tmp_path}
    async with offline([FOUND], **place) as orch:
        session = await orch.start(searcher(model), max_usd=HOLD)
        result = await session.run("When are the tides?", on_event=events.append)
        invoice = KnownCost(orch.provider.invoice_microusd)
    assert (result.outcome, result.tier, result.usage.web_searches) == ("completed", "untrusted", 2)
    assert result.cost_usd == invoice.usd > Decimal("0.02")
    told = [
        (each.query, each.urls) if isinstance(each, Searched) else ""
        for each in events
        if isinstance(each, Searched | TextDelta)
    ]
    assert told[0] == told[-1] == ""
    assert list(filter(None, told)) == [("tides", (TIDES.url, MOON.url)), ("moon", (MOON.url,))]
    assert [(each.url, each.title) for each in result.citations] == [(TIDES.url, "Tides")]
    assert json.loads(to_json(result))["citations"][0]["url"] == TIDES.url

    async with offline([Say("Welcome.")], **place) as orch:
        replayed, report, spend = await orch.replay(session.id), await orch.report(session.id), await orch.spend()
        assert replayed.cost == report.cost == spend.total.cost == invoice
        assert replayed.usage == report.total.usage == spend.total.usage == result.usage
        resumed = await orch.resume(session.id, Agent(model))
        assert (await resumed.run()).citations == result.citations
        thanked = await resumed.run("Thanks.")
        assert (thanked.outcome, thanked.citations, thanked.tier) == ("completed", (), "untrusted")


@pytest.mark.slow
async def test_replay_and_the_metrics_count_searches(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path))
    async with offline([FOUND], home=tmp_path) as orch:
        metrics = Metrics(orch.engine)
        result = await (await orch.start(searcher())).run("Tides?")
        assert samples(await metrics.page())["web_searches_total", MODELS[0]] == 2
    replayed = await anyio.run_process([sys.executable, "-m", "orchestrator", "replay", result.session_id])
    assert b"searches 2\n" in replayed.stdout


async def test_a_run_that_does_not_search_pays_no_fee_and_keeps_its_tier():
    async with offline([Say("Four.")]) as orch:
        result = await (await orch.start(searcher(), max_usd=5)).run("Two and two?")
    assert (result.tier, result.usage.web_searches, result.citations) == ("operator", 0, ())


async def test_a_jobs_result_keeps_its_citations():
    async with offline([FOUND]) as orch:
        job = await orch.jobs.submit(agent := searcher(name="searcher"), items=["Tides?"], max_usd=5)
        await orch.jobs.work(agents={"searcher": agent}, until_idle=True)
        [item] = [each async for each in orch.jobs.results(job.job_id)]
    assert item.result.citations == (Citation(TIDES.url, "Tides", item.result.citations[0].cited_text),)


@pytest.mark.parametrize("model", MODELS)
async def test_a_ceiling_below_the_hold_lowers_the_cap_and_then_points_to_the_tighter_bound(model):
    events = []
    async with offline([FOUND], prices=PRICES) as orch:
        await (await orch.start(searcher(model), max_usd=HOLD - Decimal("0.015"))).run("Go.", on_event=events.append)
        assert [each.max_output_tokens for each in events if isinstance(each, CapLowered)] == [500]
        refused = await (await orch.start(searcher(model), max_usd="0.60")).run("Go.")
        assert (refused.reason, len(orch.provider.requests)) == ("max_usd", 1)
        assert f"needed up to ${HOLD}" in refused.message and "--renew --search-tokens TOKENS" in refused.message


@pytest.mark.parametrize("model", MODELS)
async def test_a_signed_bound_fits_a_small_ceiling_and_closes_it_when_it_is_passed(model):
    long = Say("Much.", searches={"all": [replace(TIDES, text="word " * 100_000)]})
    async with offline([FOUND, Say("More."), long], prices=PRICES, search_tokens=5_000) as orch:
        session = await orch.start(searcher(model), max_usd="0.25")
        assert [(await session.run(prompt)).outcome for prompt in ("Tides?", "And?")] == ["completed"] * 2
        passed = await session.run("Everything.")
        assert (passed.reason, passed.cost_usd) == ("bound_exceeded", to_usd(orch.provider.invoice_microusd))
        assert "higher --search-tokens" in passed.message


async def test_a_card_with_no_fee_refuses_before_any_request(tmp_path):
    with SimulatedProvider([]) as provider:
        url = provider.base_url("anthropic")
        sign_card(tmp_path, MODELS[0], base_url=url, input=1, output=10, context_window=200_000)
        async with Orchestrator(home=tmp_path) as orch:
            result = await (await orch.start(searcher(base_url=url), max_usd=5)).run("Go.")
    assert (result.outcome, result.reason, provider.requests) == ("cost_unknown", "unpriced_usage", [])
    assert result.message.endswith(f"orchestrator rates sign {MODELS[0]} --base-url {url} --renew --search-fee USD")


async def test_a_pricing_adapter_that_knows_nothing_of_searches_does_not_price_them(tmp_path):
    class Older:
        def __init__(self, cards):
            self.terms, self._cards = cards.terms, cards

        def project(self, sample):
            it = self._cards.project(sample)
            return Projection(
                it.card_digest, it.at_ms, it.usage, it.microusd, it.uncached_microusd, it.content_digest, it.hmac
            )

    with SimulatedProvider([Say("Hi."), FOUND]) as provider:
        url = provider.base_url("anthropic")
        sign_card(tmp_path, MODELS[0], base_url=url, input=1, output=10, search_fee=10, context_window=200_000)
        async with Orchestrator(home=tmp_path) as orch:
            cards = orch.engine.adapters.pricing
        async with Orchestrator(home=tmp_path, pricing=Older(cards)) as orch:
            session = await orch.start(searcher(base_url=url), max_usd=5)
            assert (await session.run("Hello.")).cost_status == "known"
            result = await session.run("Tides?")
    assert result.reason == result.cost_reason == "unpriced_usage" and "prices_searches" in result.message


async def test_a_paused_turn_goes_on_with_no_new_prompt_and_each_request_is_held_anew():
    script = [Say("So far.", searches={"tides": [TIDES], "moon": [MOON]}, pause=True), Say("Twice a day.")]
    events = []
    async with offline(script, prices=PRICES) as orch:
        result = await (await orch.start(searcher(), max_usd=5)).run("Tides?", on_event=events.append)
        assert (result.outcome, result.cost_usd) == ("completed", to_usd(orch.provider.invoice_microusd))
        assert result.usage.web_searches == 2 and result.text.endswith("Twice a day.")
        assert [each.query for each in events if isinstance(each, Searched)] == ["tides", "moon"]
        last = orch.provider.requests[1].json["messages"][-1]
        assert last["role"] == "assistant"

    async with offline(script, prices=PRICES) as orch:
        session = await orch.start(searcher(), max_usd=HOLD - Decimal("0.02"))
        assert ((await session.run("Tides?")).reason, len(orch.provider.requests)) == ("max_usd", 1)


async def test_a_paused_turn_goes_on_after_a_restart_or_is_left_for_a_new_prompt(tmp_path):
    paused = Say("So far.", searches={"tides": [TIDES], "moon": [MOON]}, pause=True)
    with SimulatedProvider([paused, Say("Very well."), Say("Twice a day."), Say("Welcome.")]) as provider:
        async with OfflineOrchestrator(provider, tmp_path) as orch:
            session = await orch.start(searcher(max_turns=1), max_usd=9)
            assert (await session.run("Tides?")).reason == "max_turns"
        async with OfflineOrchestrator(provider, tmp_path) as orch:
            session = await orch.resume(session.id, searcher())
            assert (await (await session.fork()).run("Never mind.")).text == "Very well."
            assert (await session.run()).usage.web_searches == 2
            assert (await session.run("Thanks.")).text == "Welcome."


async def test_a_sum_over_calls_is_not_taken_for_the_size_of_the_conversation():
    summed, events = replace(FOUND, input_tokens=450_000, calls=[Call("note")]), []
    async with offline([Say("Hello."), summed, Say("Done.")], prices=PRICES) as orch:
        session = await orch.start(searcher(MODELS[0], note), max_usd=5)
        await session.run("Hello. " * 500)
        result = await session.run("Tides?", on_event=events.append)
        assert result.text == "Done." and not any(isinstance(each, Compacted) for each in events)


@pytest.mark.parametrize("model", MODELS)
async def test_the_next_hold_covers_the_echoed_results_and_not_the_sum(model):
    async with offline([replace(FOUND, input_tokens=20_000), Cut()], prices=PRICES, search_tokens=5_000) as orch:
        session = await orch.start(searcher(model), max_usd=5)
        await session.run("Tides?")
        assert (await session.context()).estimated_tokens < 10_000
        await session.run("And?")
        [lost], request = await orch.lost(session.id), orch.provider.requests[1]
    first_call = (lost.bound_usd * 1_000_000 - 20_000 - 30_000 - 15_000) / 3 - 8_192
    assert request.context_tokens < first_call < len(json.dumps(request.json)) + 1_200


async def test_a_long_context_tier_is_chosen_by_the_sum_and_is_held():
    prices = Prices(input=1, output=10, above={200_000: Prices(input=2, output=20)})
    async with offline([replace(FOUND, input_tokens=590_000, output_tokens=100)], prices=prices) as orch:
        result = await (await orch.start(searcher(), max_usd=5)).run("Tides?")
        assert (result.outcome, result.cost_usd) == ("completed", to_usd(orch.provider.invoice_microusd))
    assert result.cost_usd > Decimal("1.2")


async def test_a_lost_search_is_written_off_at_its_hold_and_then_attested_with_its_fees():
    async with offline([Cut()], prices=PRICES) as orch:
        session = await orch.start(searcher(), max_usd=5)
        assert (await session.run("Tides?")).reason == "billing_evidence_missing"
        await orch.reconcile(session.id, write_off=True)
        assert (await session.ceilings())[0].spent_usd == HOLD
        await orch.reconcile(session.id, usage=Usage(input_tokens=30_000, output_tokens=100, web_searches=2))
        assert await session.cost() == (await orch.replay(session.id)).cost == KnownCost(51_000)


async def test_the_last_word_is_asked_for_with_no_search_once_another_turn_would_not_fit():
    script = [replace(FOUND, calls=[Call("note")]), Say("Twice a day, I found.")]
    async with offline(script, prices=PRICES) as orch:
        result = await (await orch.start(searcher(MODELS[0], note, wrap_up=True), max_usd=HOLD)).run("Tides?")
        assert (result.reason, result.text) == ("max_usd", "Twice a day, I found.")
        assert result.citations and orch.provider.requests[1].web_search is None


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("anthropic", {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 2}]}),
        ("openai-responses", {"tools": [{"type": "web_search"}], "max_tool_calls": 2}),
    ],
)
async def test_the_gateway_holds_and_books_a_search_as_an_agents(protocol, fields):
    async with offline([FOUND], prices=PRICES) as orch:
        async with orch.gateway(max_usd=HOLD) as gateway:
            got = await ask(gateway, protocol, cap=1_000, **fields)
            assert (got.status_code, "x-orchestrator-max-output-tokens" in got.headers) == (200, False)
            assert await gateway.cost() == KnownCost(orch.provider.invoice_microusd)
            assert (await gateway.result()).usage.web_searches == 2
        async with orch.gateway(max_usd="0.60") as gateway:
            refused = await ask(gateway, protocol, cap=1_000, **fields)
            assert refused.status_code == 402 and "--search-tokens" in refused.text


@pytest.mark.parametrize("uses", [0, -1, 1_001, 2.0, True, None, "3"])
def test_max_uses_must_be_a_small_whole_number(uses):
    with pytest.raises(UsageError, match="max_uses must be a whole number from 1 to 1,000"):
        WebSearch(max_uses=uses)


def test_domains_are_read_as_people_write_them():
    given = [" HTTPS://Example.com/ ", "example.com", "docs.example.org/Guide"]
    assert WebSearch(allowed_domains=given).allowed_domains == ("docs.example.org/Guide", "example.com")
    assert WebSearch(allowed_domains="example.com") == WebSearch(allowed_domains={"example.com"})
    for wrong in ([""], ["*.example.com"], ["a.com, b.com"], ["example"], [7], None):
        with pytest.raises(UsageError, match="allowed_domains"):
            WebSearch(allowed_domains=wrong)
