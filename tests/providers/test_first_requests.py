"""What hosted providers refuse, or report, on ordinary requests."""

import json
import threading

import pytest
from anthropic.types.beta import BetaThinkingConfigParam

from actors.messages import Prompt, Reply, ToolCall, ToolResult, ToolResults, ToolSpec
from orchestrator import Agent, Orchestrator, tool
from orchestrator.providers.failures import failure_in_reply
from orchestrator.providers.pool import Providers
from orchestrator.providers.routes import resolve_route
from orchestrator.settings import ModelSettings
from tests.providers import sdk_types
from tests.providers.loopback import Server, response
from tests.providers.wire import (
    DONE,
    MODELS,
    body_of,
    chat_chunk,
    chat_usage,
    decode,
    encoder_for,
    gemini_chunk,
    sse,
    stream,
)

STALE = "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def sent_schema(schema):
    return body_of(encoder_for("openai:m"), tools=[ToolSpec("t", "", schema)])["tools"][0]["parameters"]


@pytest.mark.anyio
async def test_thinking_bound_to_an_earlier_prefix_is_dropped_on_the_retry(server, tmp_path):
    refusal = json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": STALE}}).encode()
    server.scripts = [response(refusal, status=400), response(*stream("anthropic", "Hello"))]
    async with Orchestrator(home=tmp_path, providers=Providers({})) as orch:
        session = await orch.start(Agent("anthropic:claude-opus-5-5", base_url=server.url))
        assert (await session.run("Hi")).text == "Hello"
    (_, first_headers, first), (_, headers, second) = server.requests
    assert "anthropic-beta" not in first_headers
    assert headers["anthropic-beta"] == "thinking-binding-controls-2026-08-01"
    thinking = second.pop("thinking")
    assert thinking == {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert sdk_types.fits(thinking, BetaThinkingConfigParam)
    assert first == second


@pytest.mark.anyio
async def test_a_cap_spent_on_thinking_names_a_higher_one(server, tmp_path):
    server.scripts = [response(sse(gemini_chunk(finish="MAX_TOKENS", candidatesTokenCount=0, thoughtsTokenCount=8192)))]
    async with Orchestrator(home=tmp_path, providers=Providers({})) as orch:
        result = await (await orch.start(Agent("gemini:m", base_url=server.url))).run("Hi")
    assert result.message.endswith(f"resume {result.session_id} --max-output-tokens 16384")


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("anthropic:m", "messages.3.content.0: `tool_use` ids must be unique"),
        ("deepseek:m", "Duplicate value for 'tool_call_id' of call_0 in message[4]"),
        ("openai:m", "Duplicate call_id in input"),
    ],
)
def test_a_call_id_repeated_across_turns_is_renamed_once_a_server_refuses_it(model, complaint):
    turn = [Reply("", (ToolCall("call_0", "find", '{"id":"x"}'),)), ToolResults((ToolResult("call_0", "find", "ok"),))]
    encoder = encoder_for(model).corrected(complaint)

    def ids(value):
        if isinstance(value, list):
            return [found for each in value for found in ids(each)]
        pairs = value.items() if isinstance(value, dict) else ()
        return [found for name, each in pairs for found in ([each] if name.endswith("id") else ids(each))]

    shorter, longer = (
        [found for found in ids(body_of(encoder, Prompt("Hi"), *turn * turns)) if found != "x"] for turns in (2, 3)
    )
    assert longer[::2] == longer[1::2]
    assert len(set(longer)) == 3
    assert longer[:4] == shorter
    assert encoder.corrected(complaint) is None


@pytest.mark.parametrize("model", MODELS.values())
def test_the_schema_of_a_tuple_has_items(model):
    @tool
    def move(points: list[tuple[int, int]]) -> str:
        """Move."""
        return ""

    assert '"items": {}' in json.dumps(body_of(encoder_for(model), tools=[move.spec]))
    assert '"items": {}' not in json.dumps(move.spec.parameters)


def test_a_choice_of_shapes_at_the_top_becomes_one_object():
    text, number = {"type": "string"}, {"type": "integer"}
    shapes = [{"properties": {"key": text, "url": text}, "required": ["url"]}, {"$ref": "#/$defs/ById"}, True]
    kept = {"type": "object", "required": ["mode"], "$defs": {"ById": {"properties": {"key": number}}}}
    sent = sent_schema({**kept, "properties": {"mode": text}, "oneOf": shapes})
    assert sent == {**kept, "properties": {"mode": text, "url": text, "key": {"anyOf": [text, number]}}}


def test_names_and_defaults_that_look_like_keywords_are_left_alone():
    schema = {"type": "object", "properties": {"oneOf": {"type": "object", "default": {"type": "array"}}}}
    assert sent_schema(schema) == schema


@pytest.mark.parametrize("asked", [None, "standard"])
def test_mistral_is_asked_for_its_standard_tier_in_its_own_word(asked):
    assert body_of(encoder_for("mistral:m", service_tier=asked))["service_tier"] == "standard_only"


def test_mistral_gets_its_thinking_back_with_the_signature():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "c2ln"}
    encoder = encoder_for("mistral:m")
    body = sse(chat_chunk(content=[thought]), chat_chunk("stop", content="Yes."), chat_usage()) + DONE
    reply = decode("openai-chat", body, origin=encoder.origin)[0].reply
    assert body_of(encoder, reply)["messages"] == [
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Yes."}]}
    ]


@pytest.mark.parametrize(("usage", "modifiers"), [({"cost": 0.1}, ()), ({}, ("service_tier=provisioned",))])
def test_reserved_capacity_is_the_standard_tier_at_openrouter_alone(usage, modifiers):
    body = sse({**chat_chunk("stop", content="Hi"), "service_tier": "provisioned"}, chat_usage(**usage)) + DONE
    assert decode("openai-chat", body)[0].modifiers == modifiers


def test_the_fast_tier_takes_the_card_of_the_tier_that_replies_name():
    assert resolve_route("openai:m", settings=ModelSettings(service_tier="fast")).options == ("service_tier=priority",)


def test_a_gemini_reply_that_can_be_continued_is_cut_short_and_not_failed():
    ending, _ = decode("gemini", sse(gemini_chunk({"text": "Hi"}, finish="CONTINUATION")))
    assert (ending.reply.stop, ending.failure) == ("length", None)


def test_a_bad_call_at_groq_is_worth_another_attempt():
    assert failure_in_reply({"message": "Bad call", "code": "tool_use_failed", "status_code": 400}).transient


def test_base_urls_come_from_the_same_environment_as_keys(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://process.example/v1")
    given = Providers({"OPENAI_BASE_URL": "https://given.example/v1"})
    assert given.route("openai:m", None, ModelSettings()).endpoint == "https://given.example/v1"
    assert Providers({}).route("openai:m", None, ModelSettings()).endpoint == "https://api.openai.com/v1"
