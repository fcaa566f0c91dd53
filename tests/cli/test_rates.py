import io
import json
import re
import shlex
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from actors.errors import NoVerifiedCard
from orchestrator.cli.main import main
from orchestrator.clock import Clock
from orchestrator.home import find_home
from orchestrator.pricing.cards import load_pricing
from orchestrator.pricing.keys import load_trust
from orchestrator.pricing.signing import PriceTier, sign_card
from orchestrator.providers.routes import resolve_route
from orchestrator.settings import ModelSettings

LOCAL = "ollama:smol --input 0 --output 0 --context-window 2048"
TOML = """input = 3.00
output = 15
cache_read = 0.30
context_window = 1_000_000

[[tiers]]
above_input_tokens = 200_000
input = 6
output = 22.50
"""
JSON = """{"input": 3.0, "output": 15, "cacheRead": 3e-1, "cache_write": null, "context_window": 1e6,
"tiers": [{"above_input_tokens": 200000, "input": 6, "output": "22.5"}]}"""


@pytest.fixture
def rates(capsys):
    def run(line, code=0):
        assert main(["rates", *shlex.split(line)]) == code, capsys.readouterr()
        return capsys.readouterr()

    return run


def cards(rates, line="list"):
    return json.loads(rates(f"{line} --output-format json").out)["cards"]


def terms(route):
    return load_pricing(find_home(), load_trust(find_home())).terms(route, Clock().now_ms())


def test_sign_shows_the_matched_model_and_its_rates(rates):
    shown = rates("sign anthropic:claude-sonnet-4-5-20250929 --yes").err
    assert "Matched anthropic:claude-sonnet-4-5 " in shown
    assert re.search(r"base +\$3.00 +\$15.00 +\$0.30 +\$3.75", shown)
    assert terms(resolve_route("anthropic:claude-sonnet-4-5-20250929")).rates[0].input_rate == 3_750_000


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), (" YES\r\n", 0), ("\n", 1), ("no\n", 1), ("", 1)])
def test_sign_asks_on_a_terminal(rates, monkeypatch, answer, code):
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(answer))
    terminal.isatty = lambda: True
    assert "[y/N]" in rates(f"sign {LOCAL}", code).err
    assert len(cards(rates)) == 1 - code


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"sign {LOCAL}", "add --yes"),
        ("sign anthropic:claude-sonnet-4-5-nonsense --yes", "--prices-of anthropic:claude-sonnet-4-5."),
        ("sign openai:no-such-model --yes", "--input USD --output USD"),
        ("sign ollama:smol --input 0 --output 0 --yes", "Add --context-window"),
        ("sign ollama:smol --input 0 --context-window 9 --yes", "No output rate"),
        ("sign smol --input 0 --output 0 --yes", "PROVIDER:MODEL"),
        ("sign openai:gpt-5 --input 1,500 --output 1 --yes", "--input is ambiguous"),
        ("sign openai:gpt-5 --context-window 128k --yes", "written out in digits"),
        ("sign openai:gpt-5 --valid-until 01/02/2099 --yes", "year first"),
        ("sign openai:gpt-5 --input 0.000003 --output 0.000015 --yes", "a price for one token"),
        ("sign openai:gpt-5 --output 0.000015 --yes", "a price for one token"),
        ("sign openai:gpt-5 --valid-until 2020-01-01 --yes", "later --valid-until"),
        ("sign openai:gpt-5 --unbilled-statuses 200 --yes", "400 to 599"),
        ("sign openai:gpt-5 --from no-such-file --yes", "no file no-such-file"),
        ("sign openai:gpt-5 --renew --yes", "card to renew"),
        ("export", "rates sign MODEL"),
    ],
)
def test_bad_input_says_what_to_do_and_changes_nothing(rates, monkeypatch, line, advice):
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    result = rates(line, code=2)
    assert advice in result.err
    assert not result.out
    assert not find_home().exists()


def test_flags_set_every_term(rates):
    (card,) = cards(
        rates,
        "sign openai:mine --base-url http://127.0.0.1:9/v1 --prices-of openai:gpt-5 --context-window 200,000 "
        "--output-limit 900 --image-tokens 70 --alias theirs --covers speed=fast --unbilled-statuses none "
        "--valid-until 2099-01-01 --write-off-lost --yes",
    )
    assert (card["aliases"], card["covers"], card["rates"][0]["input"]) == (["theirs", "gpt-5"], ["speed=fast"], 1.25)
    signed = terms(resolve_route("openai:mine", "http://127.0.0.1:9/v1"))
    assert (signed.window_tokens, signed.output_limit_tokens, signed.image_tokens) == (200_000, 900, 70)
    assert (signed.unbilled_statuses, signed.write_off_lost) == (frozenset(), True)


@pytest.mark.parametrize("date", ["2099-02-01", "2099/2/1", "1 Feb 2099", "February 1, 2099", "2099-02-01T01:00+01:00"])
def test_date_is_read_in_any_unambiguous_spelling(rates, date):
    (card,) = cards(rates, f"sign {LOCAL} --valid-until '{date}' --yes")
    assert card["valid_until"] == "2099-02-01T00:00:00Z"


def test_command_in_a_refusal_fixes_it(rates):
    route = resolve_route("openai:gpt-5", "http://127.0.0.1:9/v1", ModelSettings(service_tier="flex"))
    with pytest.raises(NoVerifiedCard) as caught:
        terms(route)
    rates(str(caught.value).partition("Run: orchestrator rates ")[2] + " --yes")
    assert terms(route).rates[0].output_rate == 5_000_000


def test_command_for_an_expired_card_renews_its_own_rates_and_terms(rates):
    choices = {"context_window": 99, "tiers": [PriceTier(50, 7, 8)], "write_off_lost": True, "unbilled_statuses": []}
    old = sign_card(find_home(), "openai:gpt-5", input=1, output=2, valid_from=datetime(2020, 1, 1), **choices)
    assert cards(rates)[0]["state"] == "expired"
    with pytest.raises(NoVerifiedCard) as caught:
        terms(old.route)
    rates(str(caught.value).partition("Run: orchestrator rates ")[2] + " --yes")
    new = terms(old.route)
    assert (new.rates, new.window_tokens, new.write_off_lost) == (old.terms.rates, 99, True)
    assert not new.unbilled_statuses


def test_renewing_list_prices_drafts_them_again(rates):
    rates("sign openai:gpt-5 --write-off-lost --yes")
    assert "Matched openai:gpt-5" in rates("sign openai:gpt-5 --renew --yes").err
    assert terms(resolve_route("openai:gpt-5")).write_off_lost


def test_own_rates_show_cache_reads_at_the_input_rate_and_renewing_keeps_them_so(rates):
    shown = rates("sign groq:mine --input 3 --output 15 --context-window 9000 --yes").err
    assert "Cache reads are drafted at the input rate" in shown
    assert re.search(r"base +\$3.00 +\$15.00 +\$3.00 +unpriced", shown)
    assert cards(rates, "sign groq:mine --renew --input 4 --yes")[0]["rates"][0]["cache_read"] == 4


def test_a_new_draft_shows_what_differs_from_the_card_in_use(rates):
    first = rates("sign openai:gpt-6.2-sol --input 3 --output 10 --alias mine --write-off-lost --yes").err
    assert "in use" not in first
    assert "Only its dates differ from the card in use" in rates("sign openai:gpt-6.2-sol --renew --yes").err

    shown = rates("sign openai:gpt-6.2-sol --yes").err.partition("It differs from the card in use (version 2,")[2]

    for line in (
        "--write-off-lost: a loss is written off at its bound -> a loss closes the ceiling",
        "--alias: mine -> none",
        "--input: $3.00 -> $2.00",
        "--output, over 272,000 input tokens: none -> $15.00",
        "add --renew",
    ):
        assert line in shown
    assert "--output:" not in shown and "--context-window" not in shown


def test_differences_are_shown_before_the_question(rates, monkeypatch):
    rates(f"sign {LOCAL} --write-off-lost --yes")
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO("n\n"))
    terminal.isatty = lambda: True
    assert "--write-off-lost" in rates(f"sign {LOCAL}", code=1).err.partition("[y/N]")[0]
    assert cards(rates)[0]["write_off_lost"]


def test_leaving_unbilled_statuses_out_makes_no_more_errors_free(rates):
    rates(f"sign {LOCAL} --unbilled-statuses 429,500 --yes")
    assert "--unbilled-statuses: 429, 500 -> 429\n" in rates(f"sign {LOCAL} --yes").err
    assert cards(rates, f"sign {LOCAL} --unbilled-statuses 400,429 --yes")[0]["unbilled_statuses"] == [400, 429]


@pytest.mark.parametrize(
    "text",
    [
        TOML,
        JSON,
        "\ufeff" + TOML.replace("\n", "\r\n"),
        "\ufeff\r\n" + JSON.replace(": ", ":\xa0"),
        TOML.upper().replace("CACHE_READ", "Cache-Read"),
        "# Our contract\n" + TOML.replace("3.00", '"$3.00"').replace("1_000_000", '"1,000,000"'),
    ],
    ids=range(6),
)
def test_file_reads_the_same_however_it_was_saved(rates, tmp_path, text):
    (tmp_path / "card").write_bytes(text.encode())
    (card,) = cards(rates, f"sign openai:mine --from {tmp_path}/card --cache-write 4 --yes")
    assert card["context_window"] == 1_000_000
    assert [list(tier.values()) for tier in card["rates"]] == [
        [0, 3, 15, 0.3, 4, None],
        [200_000, 6, 22.5, 6, None, None],
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "gives nothing"),
        (b"inptu = 3", "Unknown key 'inptu'"),
        (b"input = 3\nInput = 4", "input twice"),
        (b'{"input": 3, "input": 4}', "input twice"),
        (b"input = 3,5", "line 1"),
        (b'{"input": NaN}', "amount of dollars"),
        (b"input = 1e999999999", "at most"),
        (b"input = 1e99999999999999999999", "as TOML"),
        (b"context_window = 200.000", "whole number"),
        (b"[[tiers]]\ninput = 1", "Add above_input_tokens and output to tier 1"),
        ("input = 3".encode("utf-16"), "Save it as UTF-8"),
        (b"input = " + b"[" * 50_000, "nested too deeply"),
        (b"#" * 1_000_001, "over the limit"),
    ],
    ids=range(13),
)
def test_bad_file_names_its_fault(rates, tmp_path, content, cause):
    (tmp_path / "card").write_bytes(content)
    assert cause in rates(f"sign openai:gpt-5 --from {tmp_path}/card --yes", code=2).err


def test_file_in_the_manual_signs(rates, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/rates.md").read_text()
    (tmp_path / "card.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    (card,) = cards(rates, f"sign anthropic:mine --from {tmp_path}/card.toml --yes")
    assert [tier["input"] for tier in card["rates"]] == [2.4, 4.8]


def test_list_gives_each_card_its_state(rates):
    assert cards(rates) == []
    for line in (LOCAL, LOCAL, LOCAL.replace("smol", "gone"), LOCAL.replace("smol", "edited").replace("2048", "4321")):
        rates(f"sign {line} --yes")
    later = datetime(2098, 1, 1, tzinfo=UTC)
    sign_card(find_home(), "ollama:later", input=0, output=0, context_window=9, valid_from=later)
    rates("revoke ollama:gone")
    path = find_home() / "rates.json"
    path.write_text(path.read_text().replace(": 4321", ": 9999"))
    assert [card["state"] for card in cards(rates)] == ["active", "revoked", "tampered", "not_yet_valid"]
    assert cards(rates, "list --all")[0]["state"] == "superseded"
    assert "ollama:smol (active, version 2," in rates("list").out


def test_revoke_takes_a_digest_an_endpoint_or_a_whole_model(rates):
    digests = [cards(rates, f"sign {LOCAL} --base-url http://127.0.0.1:{port} --yes")[0]["digest"] for port in "1234"]
    lines = (digests[0][:12], "ollama:smol --base-url http://127.0.0.1:2/v1/", "ollama:smol")
    revoked = [[card["digest"] for card in cards(rates, f"revoke {line}")] for line in lines]
    assert revoked == [digests[:1], digests[1:2], digests[2:]]
    assert "No active card" in rates("revoke ollama:smol", code=2).err


@pytest.mark.parametrize("form", ["file", "env", "json"])
def test_export_lets_a_machine_with_no_home_run_and_holds_no_secret(rates, monkeypatch, tmp_path, form):
    (card,) = cards(rates, f"sign {LOCAL} --yes")
    secrets = [(find_home() / name).read_text().strip()[-64:] for name in ("hmac.key", "signing.key")]
    if form == "file":
        printed, public_key = rates("export").out, rates("export --public-key").out
        (tmp_path / "exported.json").write_text("\ufeff" + printed, newline="\r\n", encoding="utf-8")
        variables = {"ORCHESTRATOR_RATES": str(tmp_path / "exported.json"), "ORCHESTRATOR_PUBLIC_KEY": public_key}
    elif form == "env":
        printed = rates("export --env").out
        variables = dict(shlex.split(line)[1].split("=", 1) for line in printed.splitlines())
    else:
        variables = json.loads(printed := rates("export --env --output-format json").out)
    assert not any(secret in printed + str(variables) for secret in secrets)
    for name, value in {**variables, "ORCHESTRATOR_HMAC_KEY": "k" * 32, "ORCHESTRATOR_HOME": f"{tmp_path}/no"}.items():
        monkeypatch.setenv(name, value)
    assert terms(resolve_route("ollama:smol")).card_digest == card["digest"]
    assert cards(rates) == [card]
    assert not find_home().exists()


def test_rates_variable_that_names_no_file_does_not_fall_back_to_the_home(rates, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_RATES", "missing.json")
    assert "Runs here read ORCHESTRATOR_RATES" in rates(f"sign {LOCAL} --yes").err
    with pytest.raises(NoVerifiedCard, match=r"missing\.json, which doesn't exist"):
        terms(resolve_route("ollama:smol"))


@pytest.mark.parametrize(("key", "file"), [("hmac", "hmac.key"), ("signing", "public.key")])
def test_rotate_retires_the_old_key_and_keeps_cards_active(rates, key, file):
    rates(f"sign {LOCAL} --yes")
    old = (find_home() / file).read_text().split()
    assert json.loads(rates(f"rotate {key} --yes --output-format json").out) == {"rotated": key}
    assert (find_home() / file).read_text().split()[1:] == old
    assert cards(rates)[0]["state"] == "active"


def test_several_models_are_signed_on_one_answer(rates, monkeypatch):
    terminal = io.StringIO("y\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    shown = rates("sign openai:gpt-5 openai-chat:gpt-4o OpenAI:gpt-5 --no-write-off-lost")
    assert (shown.out + shown.err).count("Sign these 2 models?") == 1
    assert [card["model"] for card in cards(rates)] == ["openai:gpt-5", "openai-chat:gpt-4o"]


def test_if_one_of_several_models_has_no_draft_none_is_signed(rates):
    error = rates("sign openai:nope openai:gpt-5 groq:nope --yes", 2).err
    assert all(words in error for words in ("No card was signed", "sign openai:nope --input", "sign groq:nope --input"))
    assert cards(rates) == []


def test_an_embedding_model_is_drafted_with_nothing_for_output(rates):
    rates("sign openai:text-embedding-3-small gemini:gemini-embedding-2 gemini:gemini-embedding-001 --yes")
    rates("sign mistral:mistral-embed openai:text-embedding-ada-002 --yes")
    rates("sign ollama:nomic-embed-text --input 0.01 --context-window 2048 --yes")
    signed = [terms(resolve_route(card["model"])).rates[0] for card in cards(rates)]
    assert [each.input_rate for each in signed] == [20_000, 200_000, 150_000, 100_000, 100_000, 10_000]
    assert {each.output_rate for each in signed} == {0}
    assert "text-embedding-ada-002-v2" in cards(rates)[4]["aliases"]  # OpenAI answers under that name.


def test_speed_and_region_have_cards_of_their_own(rates):
    for options in ("", "--option speed=fast", "--option Inference-Geo=US --option speed=fast"):
        rates(f"sign anthropic:claude-opus-5-6 {options} --yes")
    plain, fast, both = cards(rates)
    assert (fast["options"], both["options"]) == (["speed=fast"], ["inference_geo=us", "speed=fast"])
    outputs = [Decimal(str(card["rates"][0]["output"])) for card in (plain, fast, both)]
    assert [output / outputs[0] for output in outputs] == [1, 2, Decimal("2.2")]
    assert "service_tier=priority" in rates("sign openai:gpt-5 --option speed=fast --yes", 2).err
