import json
import math
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.errors import NoVerifiedCard, UnpricedUsage, UsageError
from actors.metering.projection import Sample, content_digest
from actors.usage import Usage
from orchestrator.clock import Clock
from orchestrator.pricing.cards import load_pricing
from orchestrator.pricing.keys import load_trust
from orchestrator.pricing.signing import PriceTier, revoke_cards, sign_card, sign_cards
from orchestrator.providers.routes import resolve_route
from orchestrator.settings import ModelSettings

MODEL = "openai:gpt-5"
ROUTE = resolve_route(MODEL, "https://api.openai.com/v1")
DOUBLED = PriceTier(200_000, input=6, output=30)


def sign(home, model=MODEL, **choices):
    return sign_card(home, model, **{"input": 3, "output": 15, "context_window": 1_000_000, **choices})


def pricing(home):
    return load_pricing(home, load_trust(home))


def price(home, card, usage, **reported):
    return pricing(home).project(Sample("request", card.digest, Clock().now_ms(), usage, **reported)).microusd


def refusal(home, route=ROUTE, at_ms=None):
    with pytest.raises(NoVerifiedCard) as caught:
        pricing(home).terms(route, at_ms or Clock().now_ms())
    return str(caught.value)


def edit(home, change):
    document = json.loads((home / "rates.json").read_text())
    change(document["cards"])
    (home / "rates.json").write_text(json.dumps(document))


def test_hold_of_a_request_that_may_pass_a_tier_uses_the_doubled_rates(home):
    sign(home, tiers=[DOUBLED])
    terms = pricing(home).terms(ROUTE, Clock().now_ms())
    assert terms.worst_case_microusd(200_000, 1_000) == 615_000
    assert terms.worst_case_microusd(200_001, 1_000) == 1_230_006


def test_tier_is_chosen_per_request(home):
    card = sign(home, tiers=[DOUBLED])
    assert sum(price(home, card, Usage(input_tokens=30_000)) for _ in range(10)) == 900_000
    assert price(home, card, Usage(input_tokens=200_000, output_tokens=10)) == 600_150
    assert price(home, card, Usage(input_tokens=200_001, output_tokens=10)) == 1_200_306


def test_cached_input_counts_towards_the_tier(home):
    card = sign(home, cache_read=1, tiers=[replace(DOUBLED, cache_read=2)])
    assert price(home, card, Usage(input_tokens=1, cache_read_tokens=200_000)) == 400_006


def test_cached_tokens_pay_the_cache_rate_and_the_projection_is_sealed(home):
    card = sign(home, cache_read="0.30")
    usage = Usage(input_tokens=200, cache_read_tokens=800)
    projection = pricing(home).project(Sample("request", card.digest, 7, usage))
    assert (projection.microusd, projection.uncached_microusd, projection.at_ms) == (840, 3_000, 7)
    assert projection.content_digest == content_digest("request", card.digest, 7, usage, 840, 3_000)
    assert load_trust(home).verify(projection.content_digest.encode(), projection.hmac)


def test_one_hour_writes_and_reasoning_are_not_counted_twice(home):
    card = sign(home, cache_write="3.75", cache_write_1h=6)
    usage = Usage(cache_write_tokens=140, cache_write_1h_tokens=40, output_tokens=10, reasoning_tokens=9)
    assert price(home, card, usage) == 375 + 240 + 150


def test_price_is_the_exact_sum_rounded_up_once_and_never_above_the_hold(home):
    card = sign(home, input="0.333333", output="1.000001", cache_read="0.000007", cache_write="0.4")
    prices = pricing(home)
    terms = prices.terms(ROUTE, Clock().now_ms())

    @settings(derandomize=True, max_examples=200, database=None, deadline=None)
    @given(*[st.integers(0, 10**7)] * 4)
    def check(fresh, read, written, output):
        usage = Usage(fresh, read, written, 0, output)
        exact = Fraction(fresh * 333_333 + read * 7 + written * 400_000 + output * 1_000_001, 10**6)
        microusd = prices.project(Sample("request", card.digest, 0, usage)).microusd
        assert microusd == math.ceil(exact) <= terms.worst_case_microusd(usage.all_input_tokens, output)

    check()


@pytest.mark.parametrize(
    ("rates", "usage", "flag"),
    [
        ({}, Usage(cache_write_tokens=1), "--cache-write USD"),
        ({"cache_write": 4}, Usage(cache_write_tokens=1, cache_write_1h_tokens=1), "--cache-write-1h USD"),
        ({"cache_write": 4, "tiers": [DOUBLED]}, Usage(cache_write_tokens=200_001), "--cache-write USD"),
    ],
)
def test_class_with_no_rate_is_unpriced_never_free(home, rates, usage, flag):
    with pytest.raises(UnpricedUsage, match=flag):
        price(home, sign(home, **rates), usage)


def test_cache_read_with_no_rate_of_its_own_is_priced_as_its_tiers_input(home):
    card = sign(home, tiers=[DOUBLED])
    assert [price(home, card, Usage(cache_read_tokens=tokens)) for tokens in (1_000, 300_000)] == [3_000, 1_800_000]


def test_card_that_was_signed_with_no_cache_read_rate_keeps_its_meaning(home):
    draft = sign(home)
    (card,) = sign_cards(home, [replace(draft, rates=(replace(draft.rates[0], cache_read=None),))])
    with pytest.raises(UnpricedUsage, match="--cache-read USD"):
        price(home, card, Usage(cache_read_tokens=1))


def test_modifier_is_priced_only_by_a_card_that_names_it(home):
    usage, flex, geo = Usage(input_tokens=1), "service_tier=flex", "inference_geo=us"
    with pytest.raises(UnpricedUsage, match=flex):
        price(home, sign(home), usage, modifiers=(flex,))
    assert price(home, sign(home, options=[flex], covers=[geo]), usage, modifiers=(flex, geo)) == 3


def test_a_card_with_several_options_prices_only_a_reply_that_had_them_all(home):
    usage, options = Usage(input_tokens=1), ("inference_geo=us", "speed=fast")
    card = sign_card(home, "anthropic:m", input=3, output=15, context_window=9_000, options=options)
    assert price(home, card, usage, served_model="m", modifiers=options) == 3
    with pytest.raises(UnpricedUsage, match=r"standard speed.* --covers speed=standard"):
        price(home, card, usage, served_model="m", modifiers=options[:1])


def test_flex_rates_do_not_price_a_reply_served_at_the_standard_tier(home):
    usage, flex = Usage(input_tokens=1), ["service_tier=flex"]
    with pytest.raises(UnpricedUsage, match="standard tier"):
        price(home, sign(home, options=flex), usage, served_model="gpt-5")
    assert price(home, sign(home, options=flex), usage, served_model="gpt-5", modifiers=tuple(flex)) == 3
    assert price(home, sign(home, options=flex, covers=["service_tier=default"]), usage, served_model="gpt-5") == 3


@pytest.mark.parametrize(
    ("model", "served"),
    [
        ("openai:gpt-5", ""),
        ("openai:gpt-5", "gpt-5-2025-08-07"),
        ("openai:gpt-5", "OpenAI/GPT-5"),
        ("openai:gpt-4", "gpt-4-0613"),
        ("openai:gpt-5", "my-deployment"),
        ("gemini:gemini-2.0-flash", "models/gemini-2.0-flash-001"),
        ("mistral:mistral-large-latest", "mistral-large-2411"),
        ("anthropic:claude-sonnet-4-0", "claude-sonnet-4-20250514"),
        ("anthropic:claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("anthropic:claude-sonnet-4-5", "claude-sonnet-4-5@20250929"),
        ("openrouter:anthropic/claude-sonnet-4.5:nitro", "anthropic/claude-4.5-sonnet-20250929"),
        ("ollama:llama3", "llama3:latest"),
        ("llamacpp:smol", "/models/q8.gguf"),
    ],
)
def test_another_name_for_the_same_model_is_priced(home, model, served):
    assert price(home, sign(home, model, aliases=["my-deployment"]), Usage(input_tokens=1), served_model=served) == 3


@pytest.mark.parametrize(
    ("model", "served"),
    [
        ("openai:gpt-5", "gpt-5-mini"),
        ("openai:gpt-5-mini", "gpt-5-2025-08-07"),
        ("openai:gpt-5", "gpt-5.1"),
        ("openai:gpt-4.5", "gpt-5.4"),
        ("openai:gpt-4o-2024-08-06", "gpt-4o-2024-05-13"),
        ("anthropic:claude-sonnet-4", "claude-sonnet-4-5-20250929"),
        ("deepseek:deepseek-v3", "deepseek-v4"),
        ("ollama:llama3:8b", "llama3:70b"),
        ("openai:gpt-5", "a." * 100_000),
    ],
    ids=lambda name: name[:40],
)
def test_fallback_model_is_unpriced(home, model, served):
    with pytest.raises(UnpricedUsage, match="another model"):
        price(home, sign(home, model), Usage(input_tokens=1), served_model=served)


@pytest.mark.parametrize(
    ("model", "aliases", "served"),
    [
        ("openai:gpt-4o", [], "gpt-4o-2024-05-13"),
        ("openrouter:openai/gpt-4o:nitro", [], "openai/GPT-4o-2024-05-13"),
        ("openai:my-deployment", ["gpt-4o"], "gpt-4o-2024-05-13"),
        ("mistral:mistral-medium", [], "mistral-medium-2604"),
    ],
)
def test_dearer_release_is_unpriced_until_the_card_names_it(home, model, aliases, served):
    usage = Usage(input_tokens=1)
    with pytest.raises(UnpricedUsage, match=r"listed at a higher price.*--alias"):
        price(home, sign(home, model, aliases=aliases), usage, served_model=served)
    assert price(home, sign(home, model, aliases=[*aliases, served]), usage, served_model=served) == 3


def test_pricing_a_dated_reply_imports_no_price_list(home):
    card = sign(home, "openai:gpt-4o")
    program = (
        "import pathlib, sys; from actors.metering.projection import Sample; from actors.usage import Usage\n"
        "from orchestrator.pricing.cards import load_pricing; from orchestrator.pricing.keys import load_trust\n"
        "home = pathlib.Path(sys.argv[1]); sample = Sample('r', sys.argv[2], 0, Usage(1), 'gpt-4o-2024-08-06')\n"
        "print(load_pricing(home, load_trust(home)).project(sample).microusd, 'genai_prices' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, home, card.digest], text=True) == "3 False\n"


def test_all_zero_card_prices_everything_at_zero(home):
    card = sign(home, input=0, output=0)
    assert price(home, card, Usage(1, 2, 3, 1, 4), served_model="other", modifiers=("speed=fast",)) == 0


def test_terms_carry_the_dearest_input_rate_and_what_softens_a_loss(home):
    sign(home, cache_read=1, cache_write=4, cache_write_1h=9, write_off_lost=True, unbilled_statuses=[])
    terms = pricing(home).terms(ROUTE, Clock().now_ms())
    assert (terms.rates[0].input_rate, terms.prices_cache) == (4_000_000, True)
    assert (terms.write_off_lost, terms.unbilled_statuses) == (True, frozenset())
    sign(home, cache_read=1)
    terms = pricing(home).terms(ROUTE, Clock().now_ms())
    assert (terms.prices_cache, terms.write_off_lost, terms.output_limit_tokens) == (False, False, 1_000_000)
    assert terms.unbilled_statuses == {400, 401, 402, 403, 404, 413, 422, 429, 503, 529}


@pytest.mark.parametrize(
    ("model", "documented_most"),
    [
        ("anthropic:claude-opus-4-7", 4_784),
        ("gemini:gemini-3-pro-preview", 2_240),
        ("openai:gpt-4o-mini", 48_169),
        ("openai:gpt-4.1-nano", 3_779),
        ("openai:gpt-5.6-sol", 36_000),
        ("openrouter:openai/gpt-6-astra", 36_000),
    ],
)
def test_image_bound_covers_the_largest_image(home, model, documented_most):
    assert sign(home, model).terms.image_tokens >= documented_most


def test_image_bound_is_absent_for_an_unknown_model_unless_given(home):
    assert sign(home, "groq:openai/gpt-oss-120b").terms.image_tokens is None
    assert sign(home, "groq:openai/gpt-oss-120b", image_tokens=900).terms.image_tokens == 900


def test_misspelt_model_has_no_card(home):
    sign(home)
    assert refusal(home, resolve_route("openai:gpt5")).endswith("Run: orchestrator rates sign openai:gpt5")


def test_card_is_bound_to_its_endpoint_and_options(home):
    sign(home)
    elsewhere = refusal(home, resolve_route(MODEL, "http://127.0.0.1:9/v1"))
    assert "another endpoint" in elsewhere
    assert elsewhere.endswith("sign openai:gpt-5 --base-url http://127.0.0.1:9/v1")
    flex = refusal(home, resolve_route(MODEL, settings=ModelSettings(service_tier="flex")))
    assert "other options" in flex
    assert flex.endswith("sign openai:gpt-5 --option service_tier=flex")


def test_card_admits_only_within_its_window(home):
    card, prices = sign(home), pricing(home)
    assert prices.terms(ROUTE, card.valid_from_ms) is prices.terms(ROUTE, card.valid_until_ms - 1)
    with pytest.raises(NoVerifiedCard, match=r"expired on .* --renew"):
        prices.terms(ROUTE, card.valid_until_ms)
    with pytest.raises(NoVerifiedCard, match="not yet valid"):
        prices.terms(ROUTE, card.valid_from_ms - 1)


def test_card_for_a_later_date_takes_over_on_that_date(home):
    today, later = sign(home), sign(home, input=9, valid_from=datetime.now(UTC) + timedelta(days=1))
    prices = pricing(home)
    assert prices.terms(ROUTE, later.valid_from_ms - 1).card_digest == today.digest
    assert prices.terms(ROUTE, later.valid_from_ms).card_digest == later.digest


def test_running_process_sees_a_new_card_and_a_revocation_within_a_second(home, pass_a_second):
    prices = pricing(home)
    first = sign(home)
    assert prices.terms(ROUTE, Clock().now_ms()).card_digest == first.digest
    second = sign(home, input=4)
    pass_a_second()
    assert (prices.terms(ROUTE, Clock().now_ms()).card_digest, second.version) == (second.digest, 2)
    revoke_cards(home, lambda card: True)
    pass_a_second()
    with pytest.raises(NoVerifiedCard, match="was revoked"):
        prices.terms(ROUTE, Clock().now_ms())


def test_request_settles_under_the_card_that_admitted_it(home):
    superseded, revoked = sign(home), sign(home, input=4)
    revoke_cards(home, lambda card: True)
    expired = sign(home, input=5, valid_from=datetime(2020, 1, 1, tzinfo=UTC))
    assert [price(home, card, Usage(input_tokens=1)) for card in (superseded, revoked, expired)] == [3, 4, 5]


def test_request_in_flight_settles_after_the_home_files_are_lost(home, pass_a_second):
    card, prices = sign(home), pricing(home)
    prices.terms(ROUTE, Clock().now_ms())
    for path in home.iterdir():
        path.unlink()
    pass_a_second()
    with pytest.raises(NoVerifiedCard):
        prices.terms(ROUTE, Clock().now_ms())
    assert prices.project(Sample("request", card.digest, 0, Usage(input_tokens=1))).microusd == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry["card"]["rates"][0].update(output=1),
        lambda entry: entry["card"].update(write_off_lost=True),
        lambda entry: entry["card"].update(valid_until_ms=4 * 10**12),
        lambda entry: entry["card"]["unbilled_statuses"].append(500),
        lambda entry: entry["capabilities"].update(image_tokens=1),
        lambda entry: entry["catalog"].update(model="gpt-5-pro"),
        lambda entry: entry.update(signatures=["00"]),
        lambda entry: entry.update(signatures=[]),
    ],
)
def test_tampered_card_admits_nothing_and_prices_nothing(home, change):
    card = sign(home)
    edit(home, lambda cards: change(cards[0]))
    assert "tampered" in refusal(home)
    with pytest.raises(UnpricedUsage):
        price(home, card, Usage(input_tokens=1))
    assert sign(home).digest == pricing(home).terms(ROUTE, Clock().now_ms()).card_digest


def test_no_edit_brings_back_a_revoked_or_superseded_card(home):
    sign(home, input=1)
    sign(home)
    revoke_cards(home, lambda card: True)
    edit(home, lambda cards: cards[1].update(status="active"))
    assert "tampered" in refusal(home)
    edit(home, lambda cards: cards.pop())
    assert "superseded" in refusal(home)


def test_card_needs_the_public_key_that_signed_it(home, tmp_path):
    sign(home)
    sign(tmp_path / "other")
    (home / "public.key").unlink()
    assert "no public key" in refusal(home)
    (tmp_path / "other/public.key").rename(home / "public.key")
    assert "another key" in refusal(home)


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"version":1,"cards":[1]}', b'{"version":"1"}', b'{"version":2}'],
    ids=range(8),
)
def test_damaged_rates_file_refuses_and_is_left_untouched(home, content):
    sign(home)
    (home / "rates.json").write_bytes(content)
    assert "rates.json" in refusal(home)
    with pytest.raises(UsageError, match=r"rates\.json"):
        sign(home)
    assert (home / "rates.json").read_bytes() == content


def test_any_value_of_the_wrong_kind_in_the_file_refuses_without_a_crash(home):
    sign(home)
    clean = (home / "rates.json").read_text()
    entry = json.loads(clean)["cards"][0]
    places = [(key,) for key in entry] + [(p, key) for p in ("card", "catalog", "capabilities") for key in entry[p]]
    for *parents, key in places:
        for value in (None, -1, 1e30, "x", [[]], {"a": 1}):
            document = json.loads(clean)
            entry = document["cards"][0]
            (entry[parents[0]] if parents else entry)[key] = value
            (home / "rates.json").write_text(json.dumps(document))
            assert refusal(home).startswith("No verified rate card")


@pytest.mark.parametrize(
    "choices",
    [
        {"input": "nan"},
        {"output": -1},
        {"context_window": 0},
        {"output_limit": 2_000_000},
        {"unbilled_statuses": [200]},
        {"tiers": [DOUBLED, DOUBLED]},
        {"options": ["fast"]},
        {"input": 3e-6},
        {"valid_until": datetime(2020, 1, 1, tzinfo=UTC)},
    ],
)
def test_impossible_card_is_not_signed(home, choices):
    with pytest.raises(UsageError):
        sign(home, **choices)
    assert not home.exists()


def test_one_name_is_a_list_of_one_and_a_date_is_in_utc(home):
    card = sign(home, aliases="other", covers="inference_geo=us", valid_until=date(2099, 1, 1))
    assert (card.aliases, card.covers) == (("other",), ("inference_geo=us",))
    assert card.valid_until_ms == datetime(2099, 1, 1, tzinfo=UTC).timestamp() * 1000


def test_a_card_under_another_letter_case_is_named(home):
    sign_card(home, "openai:Qwen3", input=1, output=1, context_window=9)
    with pytest.raises(NoVerifiedCard, match="signed as openai:Qwen3"):
        pricing(home).terms(resolve_route("openai:qwen3"), Clock().now_ms())


@pytest.mark.slow
def test_processes_that_sign_at_once_lose_no_card(home):
    program = (
        "import pathlib, sys; from orchestrator.pricing.signing import sign_card; print(flush=True); input()\n"
        "for n in range(5): sign_card(pathlib.Path(sys.argv[1]), f'openai:{sys.argv[2]}{n}', input=1, output=1, "
        "context_window=9)"
    )
    command = [sys.executable, "-c", program, home]
    signers = [subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for name in "abcd"]
    for signer in signers:
        signer.stdout.readline()
    for signer in signers:
        signer.stdin.write(b"\n")
        signer.stdin.flush()
    for signer in signers:
        signer.communicate()
    prices = pricing(home)
    routes = [resolve_route(f"openai:{name}{n}") for name in "abcd" for n in range(5)]
    assert len({prices.terms(route, Clock().now_ms()).card_digest for route in routes}) == 20
