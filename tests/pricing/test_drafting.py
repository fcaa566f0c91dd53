import re
from contextlib import suppress
from dataclasses import astuple, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price, data_snapshot, types

from actors.errors import UnpricedUsage, UsageError
from actors.metering.projection import Sample
from actors.usage import Usage
from orchestrator.pricing.drafting import draft_cards
from orchestrator.pricing.model_names import same_model
from orchestrator.pricing.price_list import find_listing
from orchestrator.pricing.signing import find_route

NOW = datetime(2026, 12, 15, 12, tzinfo=UTC)


def to_ms(moment):
    return int(moment.timestamp() * 1000)


def draft(model, options=(), **given):
    return draft_cards(find_route(model, None, options), given, to_ms(NOW)).cards


def per_million(input, output, **more):
    return types.ModelPrice(input_mtok=Decimal(input), output_mtok=Decimal(output), **more)


@pytest.fixture
def list_prices():
    """Replaces the price list with one model, openai:m."""

    def install(prices):
        model = types.ModelInfo(id="m", match=types.ClauseEquals("m"), context_window=1_000, prices=prices)
        provider = types.Provider(id="openai", name="OpenAI", api_pattern="none", models=[model])
        data_snapshot.set_custom_snapshot(data_snapshot.DataSnapshot([provider], from_auto_update=False))

    yield install
    data_snapshot.set_custom_snapshot(None)


@pytest.mark.parametrize("input_tokens", [1_000, 199_500, 199_501, 400_000])
@pytest.mark.parametrize(
    ("model", "provider_id"),
    [
        ("anthropic:claude-sonnet-4-5", "anthropic"),
        ("anthropic:claude-haiku-4-5-20251001", "anthropic"),
        ("openai:gpt-5", "openai"),
        ("openai-chat:gpt-5.4", "openai"),
        ("gemini:gemini-2.5-pro", "google"),
        ("openrouter:anthropic/claude-sonnet-4.5", "openrouter"),
    ],
)
def test_drafted_card_prices_as_the_list_does(model, provider_id, input_tokens):
    card = draft(model)[0]
    listed_usage = ListedUsage(input_tokens=input_tokens + 500, cache_read_tokens=500, output_tokens=70)
    listed = calc_price(listed_usage, card.route.model, provider_id=provider_id, genai_request_timestamp=NOW)
    microusd, _ = card.price(Sample("request", card.digest, 0, Usage(input_tokens, 500, output_tokens=70)))
    assert 0 <= microusd - listed.total_price * 1_000_000 < 1


def test_a_name_that_another_model_answers_to_is_priced_under_either():
    card = draft("gemini:gemini-2.5-pro")[0]
    asked, served = (
        card.price(Sample("request", card.digest, 0, Usage(1_000, output_tokens=70), model))
        for model in ("gemini-2.5-pro", "gemini-3.8-flash")
    )
    assert asked == served


def test_each_dated_price_gets_its_own_card(list_prices):
    rise = types.ConditionalPrice(types.StartDateConstraint(date(2027, 1, 1)), prices=per_million(2, 8))
    list_prices([types.ConditionalPrice(prices=per_million(1, 4)), rise])
    before, after = draft("openai:m")
    assert (before.rates[0].input, after.rates[0].input) == (1_000_000, 2_000_000)
    assert before.valid_until_ms == after.valid_from_ms == to_ms(datetime(2027, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(("start", "end"), [(1, 2), (11, 13), (22, 3)])
@pytest.mark.parametrize(("usual", "special"), [((1, 4), (2, 8)), ((2, 8), (1, 4)), ((2, 4), (1, 8))])
def test_hourly_prices_are_drafted_at_the_dearest(list_prices, start, end, usual, special):
    hours = types.TimeOfDateConstraint(time(start, tzinfo=UTC), time(end, tzinfo=UTC))
    list_prices(
        [
            types.ConditionalPrice(prices=per_million(*usual)),
            types.ConditionalPrice(hours, prices=per_million(*special)),
        ]
    )
    (card,) = draft("openai:m")
    assert (card.rates[0].input, card.rates[0].output) == (2_000_000, 8_000_000)


def test_price_finer_than_a_card_holds_is_rounded_up(list_prices):
    list_prices(per_million("0.0000001", 1))
    assert draft("openai:m")[0].rates[0].input == 1


@pytest.mark.parametrize(
    ("prices", "cause"),
    [
        (types.ModelPrice(), "no input or output price"),
        (types.ModelPrice(input_mtok=Decimal(1)), "no output price"),
        (per_million(1, 2, requests_kcount=Decimal(5)), "each request"),
        (per_million(1, 2, output_reasoning_mtok=Decimal(3)), "reasoning tokens"),
    ],
)
def test_prices_that_a_card_cannot_hold_are_not_drafted(list_prices, prices, cause):
    list_prices(prices)
    with pytest.raises(UsageError, match=f"{cause}.*--input USD --output USD"):
        draft("openai:m")


def test_service_tier_takes_its_own_prices_and_never_the_standard_ones():
    assert draft("openai:gpt-5", ["service_tier=priority"])[0].rates[0].input > draft("openai:gpt-5")[0].rates[0].input
    with pytest.raises(UsageError, match="no prices for openai:gpt-5 with service_tier=gold"):
        draft("openai:gpt-5", ["service_tier=gold"])


def test_own_rates_take_nothing_but_the_window_from_the_list():
    (card,) = draft("anthropic:claude-sonnet-4-5", input=1_000, output=2_000)
    assert (len(card.rates), card.rates[0].cache_read, card.context_window) == (1, 1_000, 200_000)


def test_one_rate_may_be_added_to_the_list_but_not_beneath_its_tiers():
    rates = draft("openai:gpt-5", cache_write=7)[0].rates[0]
    assert (rates.input, rates.cache_write) == (1_250_000, 7)
    with pytest.raises(UsageError, match="--from FILE"):
        draft("anthropic:claude-sonnet-4-5", cache_write=7)


def test_deepseek_card_prices_the_model_that_answers_in_its_name():
    card = draft("deepseek:deepseek-reasoner")[0]
    sample = Sample("request", card.digest, 0, Usage(1_000, output_tokens=1_000), served_model="deepseek-v4-flash")
    assert card.price(sample) >= draft("deepseek:deepseek-v4-flash")[0].price(sample)


@pytest.mark.parametrize("model", ["deepseek-chat", "deepseek-v4-flash", "deepseek-v4-pro"])
def test_retired_deepseek_names_price_a_reply_from_their_successor(model):
    card = draft(f"deepseek:{model}")[0]
    sample = Sample("request", card.digest, 0, Usage(1_000, output_tokens=1_000), served_model="deepseek-flash")
    assert card.price(sample) >= draft("deepseek:deepseek-flash")[0].price(sample)


@pytest.mark.parametrize("model", ["openai:gpt-5-pro", "openai:gpt-5.4-pro", "groq:qwen/qwen3-32b"])
def test_cache_read_with_no_listed_discount_is_priced_as_the_list_does(model):
    card = draft(model)[0]
    listed_usage = ListedUsage(input_tokens=3_000, cache_read_tokens=2_000)
    listed = calc_price(listed_usage, card.route.model, provider_id=card.route.provider, genai_request_timestamp=NOW)
    assert card.price(Sample("request", card.digest, 0, Usage(1_000, 2_000)))[0] == listed.total_price * 1_000_000


@pytest.mark.parametrize(
    "model", ["groq:llama-3.3-70b-versatile", *(f"mistral:mistral-{size}-latest" for size in ("small", "large"))]
)
def test_common_models_need_no_window_from_the_operator(model):
    assert draft(model)[0].context_window >= 128_000


def test_output_limit_below_the_default_cap_is_drafted():
    assert draft("openai:gpt-4-turbo")[0].output_limit == 4_096


def test_name_that_stands_for_the_newest_model_needs_an_alias():
    with pytest.raises(UsageError, match="--alias NAME"):
        draft("openrouter:~anthropic/claude-sonnet-latest")
    assert draft("openrouter:~anthropic/claude-sonnet-latest", aliases=("m",))[0].aliases == ("m",)


@pytest.mark.parametrize(
    ("model", "served"),
    [
        ("deepseek/deepseek-v4-flash-0731", "deepseek/deepseek-v4-flash-20260731"),
        ("meta-llama/llama-4-maverick", "meta-llama/llama-4-maverick-17b-128e-instruct"),
        ("qwen/qwen3-coder", "qwen/qwen3-coder-480b-a35b-07-25"),
    ],
)
def test_openrouter_card_prices_a_reply_under_the_permanent_name(model, served):
    card = draft(f"openrouter:{model}", context_window=100_000)[0]
    sample = Sample("request", card.digest, 0, Usage(1_000_000), served_model=served)
    assert card.price(sample)[0] == card.rates[0].input


def at_host(model, url, **given):
    return draft_cards(find_route(model, url, ()), given, to_ms(NOW))


@pytest.mark.parametrize("url", ["https://eu.api.openai.com/v1", "https://US.api.openai.com/v1/"])
@pytest.mark.parametrize("given", [{}, {"prices_of": "openai:gpt-6.2-sol"}], ids=["drafted", "renewed"])
def test_regional_host_adds_its_surcharge_to_every_rate(url, given):
    regional = at_host("openai:gpt-6.2-sol", url, **given)
    assert [astuple(rates) for rates in regional.cards[0].rates] == [
        (0, 2_200_000, 11_000_000, 110_000, 2_750_000, None),
        (272_000, 4_400_000, 16_500_000, 220_000, 5_500_000, None),
    ]
    assert "adds 10%" in " ".join(regional.notes)


@pytest.mark.parametrize(("model", "percent"), [("gpt-4o", 0), ("o3", 0), ("gpt-5.2", 0), ("gpt-5.4-mini", 10)])
def test_regional_host_spares_older_models(model, percent):
    regional = at_host(f"openai-chat:{model}", "https://eu.api.openai.com/v1").cards[0]
    assert regional.rates[0].output * 100 == draft(f"openai:{model}")[0].rates[0].output * (100 + percent)


@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("openai:gpt-6.2-sol", "https://ae.api.openai.com/v1"),
        ("openai-chat:gpt-6.2-sol", "https://proxy.example/v1"),
        ("anthropic:claude-sonnet-5-6", "https://bedrock-mantle.us-east-1.api.aws/anthropic"),
    ],
)
def test_another_host_gets_list_prices_only_on_request(model, url):
    for given in ({}, {"input": 3_000_000}):
        with pytest.raises(UsageError, match=f"may charge others.*--prices-of {model}.*--input USD"):
            at_host(model, url, **given)
    assert at_host(model, url, prices_of=model).cards[0].rates == draft(model)[0].rates
    assert at_host(model, url, input=3_000_000, output=9_000_000).cards[0].rates[0].output == 9_000_000


def test_another_path_of_the_providers_own_host_gets_list_prices():
    model = "deepseek:deepseek-flash"
    assert at_host(model, "https://api.deepseek.com/v1").cards[0].rates == draft(model)[0].rates


@pytest.mark.parametrize(
    ("model", "cache_write"),
    [
        ("openai:gpt-6.2-sol", 5_000_000),
        ("openrouter:openai/gpt-5.6-sol", 5_000_000),
        ("openai:gpt-5", None),
        ("anthropic:claude-sonnet-5-6", None),
        ("groq:not-listed", None),
    ],
)
def test_own_rates_price_the_caching_that_a_provider_does_unasked(model, cache_write):
    (card,) = draft(model, input=4_000_000, output=9_000_000, context_window=200_000)
    assert card.price(Sample("request", card.digest, 0, Usage(1_000, 9_000)))[0] == 40_000
    assert card.rates[0].cache_write == cache_write


def test_cache_read_with_no_listed_discount_follows_a_changed_input_rate(list_prices):
    list_prices(per_million(1, 2))
    assert draft("openai:m", input=3_000_000)[0].rates[0].cache_read == 3_000_000


def test_prices_of_a_dearer_release_price_that_release():
    (card,) = draft("openai:gpt-4o", prices_of="openai:gpt-4o-2024-05-13")
    sample = Sample("request", card.digest, 0, Usage(1_000), served_model="gpt-4o-2024-05-13")
    assert card.price(sample)[0] == 5_000


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini", "groq", "deepseek", "mistral"])
def test_a_dated_release_is_priced_unless_the_list_has_it_dearer(provider):
    """When this fails after an upgrade of the price list, bring `DEARER_RELEASES` up to date."""
    providers = {each.id: each for each in data_snapshot.get_snapshot().providers}
    cards = {}
    for model in providers[provider.replace("gemini", "google")].models:
        with suppress(UsageError):
            listing = find_listing(find_route(f"{provider}:{model.id}", None, ()))
            for name in (model.id, *(listing.spellings if listing else ())):
                cards[name] = draft(f"{provider}:{name}", context_window=100_000)[0]
    dated = [name for name in cards if re.search(r"\d{4}", name)]
    pairs = [(name, served) for name in cards.keys() - dated for served in dated if same_model(name, served)]
    usage, wrong = Usage(1_000, output_tokens=1_000), []
    for name, served in pairs:
        sample = Sample("request", "", 0, usage, served_model=served)
        is_dearer = cards[served].price(sample) > cards[name].price(replace(sample, served_model=name))
        try:
            cards[name].price(sample)
            is_priced = True
        except UnpricedUsage:
            is_priced = False
        if is_priced == is_dearer:
            wrong.append((name, served))
    assert cards and wrong == []
