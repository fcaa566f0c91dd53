"""Input that fuzzing, or a trial just past a limit, once showed to be mishandled."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from decimal import Decimal

import pytest

from actors.budget.entries import Held, Opened
from actors.budget.ledger import Ledger
from actors.errors import UnverifiedRecord
from fuzz import cards
from fuzz.targets import TARGETS
from orchestrator import Agent, UsageError, tool
from orchestrator.jobs.lines import read_lines
from orchestrator.pricing.given import read_card_file
from orchestrator.pricing.keys import load_trust
from orchestrator.pricing.rates_file import RatesSource
from orchestrator.running.output import read_schema
from orchestrator.serialise import to_json
from orchestrator.testing import Call, Say, offline
from tests.providers import wire

pytestmark = pytest.mark.anyio

MODEL = wire.MODELS["anthropic"]


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("name", TARGETS)
def test_each_fuzz_target_holds_on_its_seeds_whole_and_cut(name):
    check, seeds = TARGETS[name]
    for seed in seeds():
        for length in (0, len(seed) // 2, len(seed) - 1, len(seed)):
            check(seed[:length])


@pytest.mark.parametrize(
    ("protocol", "events"),
    [
        ("anthropic", [wire.anthropic_start(), *wire.anthropic_block(0, {"type": None}), *wire.anthropic_end()]),
        ("openai-responses", [wire.responses_end(output=[{"type": None}])]),
    ],
)
def test_a_block_with_no_type_is_not_stored_to_break_every_later_request(protocol, events):
    ending, _ = wire.decode(protocol, wire.sse(*events))
    assert (ending.failure.kind, ending.reply) == ("malformed_reply", None)


@pytest.mark.parametrize("depth", range(248, 254))
def test_a_deeply_nested_part_of_a_reply_does_not_break_later_requests(depth):
    encoder, deep = wire.encoder_for(wire.MODELS["gemini"]), json.loads(nested(depth - 3))
    parts = ({"text": "Hello.", "extra": [deep]}, {"functionCall": {"name": "f", "args": {"a": [[deep]]}}})
    ending, _ = wire.decode("gemini", wire.sse(wire.gemini_chunk(*parts, finish="STOP")), origin=encoder.origin)
    assert wire.body_of(encoder, ending.reply)["contents"][0]["parts"][0] == {"text": "Hello."}


@pytest.mark.parametrize("at_ms", [10**20, -(10**20), 10**40])
def test_an_entry_whose_time_is_no_date_is_damage(at_ms):
    ledger = Ledger()
    ledger.apply(Opened(1, "root", None, 900, "month"))
    with pytest.raises(UnverifiedRecord, match="no date"):
        ledger.apply(Held(at_ms, "request", "root", "owner", "model", "card", 50))


def test_a_rates_file_too_deep_to_write_back_is_damaged():
    text = next(cards.rates_seeds()).decode().replace('"status"', f'"extra":{nested(300)},"status"')
    with pytest.raises(UsageError, match="is damaged"):
        RatesSource(None, text).read()


def test_one_endless_dotted_key_is_refused_unparsed(tmp_path):
    (tmp_path / "card.toml").write_text("a." * 2_001 + "a = 1")
    with pytest.raises(UsageError, match="2,000 dots"):
        read_card_file(tmp_path / "card.toml")


def test_keys_pasted_with_a_byte_order_mark_are_the_same_keys(tmp_path):
    clean = {"ORCHESTRATOR_HMAC_KEY": "k" * 32, "ORCHESTRATOR_PUBLIC_KEY": "public1-" + "0" * 64}
    trust = load_trust(tmp_path, {name: f"\ufeff{key}\r\n" for name, key in clean.items()})
    assert trust.seal(b"entry") == load_trust(tmp_path, clean).seal(b"entry")
    assert trust.public_keys == (clean["ORCHESTRATOR_PUBLIC_KEY"],)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(f'{{"maximum": {"9" * 5_000}}}', "number that is too long", id="long number"),
        pytest.param(f'{{"const": {nested(300)}}}', "200 levels", id="deep"),
        (f'{{"maximum": {2**64}}}', "64 bits"),
        ('{"type": "object", "title": "\\ud800"}', "whole characters"),
        ('{"$ref": "#/title", "title": "x"}', "not a schema"),
    ],
)
def test_a_schema_that_would_fail_later_is_refused_at_once(tmp_path, text, cause):
    (tmp_path / "schema.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_schema(tmp_path / "schema.json")


def test_items_can_be_abandoned_after_their_file_has_closed():
    with io.BufferedReader(io.BytesIO(b'"One"\n"Two"\n')) as file:
        items = read_lines(file, "items.jsonl", None, None)
        assert next(items)[1] == "One"
    items.close()


@dataclass
class Counts:
    by_line: dict[int, int]
    usd: Decimal


async def test_an_answer_with_huge_integers_and_number_keys_can_be_written_as_json():
    answer = f'{{"by_line":{{"7":{10**30}}},"usd":0.10}}'
    async with offline(answer.replace("0.10", '"0.10"')) as orch:
        result = await (await orch.start(Agent(MODEL))).run("Count.", output=Counts)
    assert to_json(result.output).decode() == answer
    assert json.loads(to_json(result)).keys() == json.loads(to_json(replace(result, output=None))).keys()


@pytest.mark.parametrize("output", [list, {"type": "array"}])
@pytest.mark.parametrize(("depth", "reason"), [(200, None), (260, "invalid_output")])
async def test_an_answer_is_accepted_only_as_deep_as_a_result_can_be_written(output, depth, reason):
    async with offline(nested(depth)) as orch:
        result = await (await orch.start(Agent(MODEL))).run("Nest.", output=output)
    assert json.loads(to_json(result))["reason"] == reason


@pytest.mark.parametrize("model", [MODEL, wire.MODELS["openai-responses"], wire.MODELS["openai-chat"]])
@pytest.mark.parametrize("depth", [260, 2_000])
async def test_arguments_nested_too_deep_go_back_to_the_model_as_an_error(model, depth):
    @tool
    def keep(value: list[object]) -> str:
        return "Kept."

    async with offline([Call.raw("keep", f'{{"value": {nested(depth)}}}'), "Sorry."]) as orch:
        result = await (await orch.start(Agent(model, tools=[keep]))).run("Nest.")
    assert result.text == "Sorry."
    assert "arguments" in orch.provider.requests[1].tool_results[0].text


@pytest.mark.parametrize(("count", "runs", "outcome"), [(1_000, 1_000, "completed"), (1_001, 0, "failed")])
async def test_a_reply_with_too_many_calls_is_booked_and_runs_none(count, runs, outcome):
    ran = []

    @tool
    async def step() -> None:
        ran.append(True)

    async with offline([Say(calls=[Call("step")] * count), "Done."]) as orch:
        result = await (await orch.start(Agent(MODEL, tools=[step]), max_usd=5)).run("Go.")
    assert (len(ran), result.outcome, result.cost_usd) == (runs, outcome, orch.provider.invoice_usd)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ({"retry": 3}, r"Retry\(attempts=1\)"),
        ({"fallback": None}, "a model's name"),
        ({"fallback": [Agent(MODEL)]}, "a model's name"),
        ({"sources": ["notes.md"]}, "must be a source"),
        ({"base_url": 8080}, "a string"),
        ({"max_turns": 10**20}, "at most"),
    ],
)
def test_an_agents_wrong_setting_is_refused_where_it_is_written(mistake, advice):
    with pytest.raises(UsageError, match=advice):
        Agent(MODEL, **mistake)


async def test_a_fan_out_refuses_a_model_for_an_agent_and_nothing_for_prompts():
    async with offline([]) as orch:
        session = await orch.start(Agent(MODEL))
        with pytest.raises(UsageError, match="Expected an Agent"):
            await session.fan_out(["Go."], agent=MODEL)
        with pytest.raises(UsageError, match="list of prompts"):
            await session.fan_out(None)


async def test_images_have_a_limit_together():
    async with offline("Seen.") as orch:
        with pytest.raises(UsageError, match="100 MiB in all"):
            await (await orch.start(Agent(MODEL))).run("Look.", images=[b"\x89PNG".ljust(20 * 2**20)] * 100)


DEEP_NUMBERS = """
import json, sys
from decimal import Decimal
from orchestrator.serialise import to_json
from orchestrator.tools.nested_json import unquoted

for digits in range(3_500, 4_200, 50):  # So that some number ends where orjson's buffer does.
    for number in ("9" * digits, "0." + "1" * digits):
        inner = "[" * 200 + number + "]" * 200
        assert to_json(json.loads(inner, parse_float=Decimal)).decode() == inner
        arguments = unquoted(json.dumps({"a": inner}), {"properties": {"a": {"type": "array"}}})
        assert arguments == '{"a":%s}' % inner
"""


def test_an_exact_number_deep_in_a_value_is_written_within_the_buffer():
    """Python's debugging allocator ends the process at any write past a buffer."""
    subprocess.run([sys.executable, "-c", DEEP_NUMBERS], env=os.environ | {"PYTHONMALLOC": "debug"}, check=True)
