"""Rule 24: the output cap, the tier and the request for usage change, and nothing else does."""

import json

import pytest

from tests.gateway.bodies.asking import (
    ALL,
    CHAT,
    GEMINI,
    LOOPBACK,
    MESSAGES,
    RESPONSES,
    Asked,
    body,
    capped,
    refusal,
)

OLD, NEW = "max_tokens", "max_completion_tokens"


@pytest.mark.parametrize("path", ALL)
def test_a_clients_cap_is_held_and_its_bytes_are_sent_as_they_came(path):
    asked = Asked(path, body(path, **capped(path, 200_000), unknown={"a": 1}), LOOPBACK, output_limit=64_000)
    assert (asked.cap, asked.sent()) == (200_000, asked.data)
    assert asked.changes(300) == capped(path, 300)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES, GEMINI])
@pytest.mark.parametrize("is_null", [False, True])
def test_a_request_with_no_cap_gets_the_default(path, is_null):
    asked = Asked(path, body(path, **capped(path, None) if is_null else {}), LOOPBACK, default_cap=700)
    assert asked.changes() == capped(path, 700)


@pytest.mark.parametrize(
    ("provider", "url", "model", "own", "added"),
    [
        ("openai", None, "gpt-5", {}, [NEW]),
        ("openai", None, "gpt-5", {OLD: 900}, []),
        ("openai", None, "gpt-5", {NEW: None}, [NEW]),
        ("openai", "https://proxy.example/v1", "gpt-5", {NEW: 900}, []),
        ("openai", "https://vllm.example/v1", "gpt-oss-120b", {NEW: 900}, [OLD]),
        ("openai", "https://api.deepseek.com", "gpt-5", {NEW: 900}, [OLD]),
        ("openai", LOOPBACK, "gpt-5", {}, [OLD, NEW]),
        ("groq", None, "m", {}, [NEW]),
        ("deepseek", None, "m", {NEW: 900}, [OLD]),
        ("mistral", None, "m", {}, [OLD]),
        ("openrouter", None, "m", {}, [OLD]),
        ("ollama", None, "m", {NEW: 900}, [OLD]),
        ("ollama", None, "m", {"n_predict": 900}, [OLD, NEW]),
        ("llamacpp", None, "m", {OLD: 900, "n_predict": -1}, ["n_predict"]),
        ("llamacpp", None, "m", {OLD: -1}, [OLD]),
    ],
)
def test_the_cap_goes_in_a_field_that_the_server_obeys(provider, url, model, own, added):
    path = f"/{provider}/v1/chat/completions"
    asked = Asked(path, body(path, model=model, service_tier="default", **own), url, default_cap=900)
    assert (asked.cap, asked.changes()) == (900, dict.fromkeys(added, 900))


@pytest.mark.parametrize(("path", "name"), [(CHAT, OLD), (RESPONSES, "max_output_tokens")])
def test_of_several_caps_the_largest_is_held_and_each_is_lowered(path, name):
    asked = Asked(path, body(path, n_predict=9_000, **{name: 500}), LOOPBACK)
    assert (asked.cap, asked.changes()) == (9_000, {})
    assert (asked.changes(600), asked.changes(300)) == ({"n_predict": 600}, {"n_predict": 300, name: 300})


@pytest.mark.parametrize("path", ALL)
@pytest.mark.parametrize("cap", [-2, 1.5, True, 2**31, 10**30, [5], {}, "many", "", "5_0", "٥"])  # noqa: RUF001
def test_a_cap_that_servers_would_read_differently_is_refused(path, cap):
    assert "must be a whole number" in refusal(path, body(path, **capped(path, cap)), "bad_body")


@pytest.mark.parametrize("path", ALL)
def test_only_gemini_takes_a_cap_as_text_and_only_anthropic_takes_zero(path):
    assert Asked(path, body(path, **capped(path, 500.0))).cap == 500
    for cap, taker in (("500", GEMINI), (0, MESSAGES)):
        if path == taker:
            asked = Asked(path, body(path, **capped(path, cap)), LOOPBACK)
            assert (asked.cap, asked.sent()) == (int(cap), asked.data)
        else:
            refusal(path, body(path, **capped(path, cap)), "bad_body")


def test_geminis_other_spelling_is_read_and_kept():
    asked = Asked(GEMINI, body(GEMINI, generation_config={"max_output_tokens": "900", "candidate_count": "2"}))
    assert (asked.cap, asked.body.choices) == (900, 2)
    assert asked.changes(300) == {"generation_config": {"max_output_tokens": 300, "candidate_count": "2"}}


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        ("gpt-4o", 16_384),
        ("gpt-4o-mini-2024-07-18", 16_384),
        ("openai/gpt-4o-2024-05-13", 4_096),
        ("gpt-4-turbo", 4_096),
        ("gpt-4.1-mini", 32_768),
        ("gpt-5.2-chat-latest", 16_384),
        ("gpt-5-mini", 50_000),
        ("anthropic/claude-opus-4.1", 32_000),
        ("claude-opus-4-5", 50_000),
        ("meta-llama/llama-4-scout-17b-16e-instruct", 8_192),
    ],
)
def test_the_default_cap_is_one_that_the_model_takes(model, limit):
    assert Asked(CHAT, body(CHAT, model=model), default_cap=50_000).cap == limit
    assert Asked(CHAT, body(CHAT, model=model), default_cap=50_000, output_limit=40_000).cap == 40_000


def test_the_default_cap_leaves_the_input_its_part_of_a_small_window():
    small = {"context_window": 8_192, "output_limit": 8_192}
    words = {"type": "text", "text": "Some plain words here. " * 800}  # About 4,000 tokens.
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab9Z" * 50_000}}
    assert 2_500 < Asked(CHAT, body(CHAT, words), **small).cap < 4_192
    assert 5_000 < Asked(CHAT, body(CHAT, image), **small).cap < 7_000
    assert Asked(CHAT, body(CHAT, *[words] * 3), **small).cap == 256
    assert Asked(RESPONSES, body(RESPONSES, words), **small).cap == 8_192  # OpenAI stops at the window by itself.


@pytest.mark.parametrize(
    ("path", "field", "budget"), [(MESSAGES, "thinking", "budget_tokens"), (CHAT, "reasoning", "max_tokens")]
)
def test_a_lowered_cap_keeps_the_thinking_budget_valid(path, field, budget):
    asked = Asked(path, body(path, max_tokens=20_000, **{field: {"type": "enabled", budget: 10_000}}), LOOPBACK)
    assert asked.changes(10_001) == {OLD: 10_001}
    assert asked.changes(8_000) == {OLD: 8_000, field: {"type": "enabled", budget: 6_000}}
    assert asked.changes(1_025)[field][budget] == 1_024
    assert asked.sent(1_024) is None
    assert Asked(path, body(path, **{field: {budget: 10_000}}), default_cap=500).cap == 1_025


def test_responses_gets_no_cap_under_its_minimum():
    asked = Asked(RESPONSES, body(RESPONSES), default_cap=5)
    assert (asked.cap, asked.sent(15)) == (16, None)


@pytest.mark.parametrize(
    ("path", "url", "unnamed", "auto"),
    [
        (MESSAGES, None, "standard_only", "standard_only"),
        (RESPONSES, None, "default", "default"),
        (CHAT, "https://eu.api.openai.com/v1", "default", "default"),
        ("/mistral/v1/chat/completions", None, "standard_only", "standard_only"),
        ("/groq/v1/chat/completions", None, None, "on_demand"),
        ("/deepseek/v1/chat/completions", None, None, None),
        (CHAT, LOOPBACK, None, None),
        (GEMINI, None, None, None),
    ],
)
def test_the_standard_tier_is_named_where_the_account_could_pick_a_dearer_one(path, url, unnamed, auto):
    for fields, named in (({}, unnamed), ({"service_tier": None}, unnamed), ({"service_tier": "auto"}, auto)):
        assert Asked(path, body(path, **fields), url).changes().get("service_tier") == named


@pytest.mark.parametrize(
    ("own", "sent"),
    [
        ({}, {"include_usage": True}),
        ({"stream_options": None}, {"include_usage": True}),
        ({"stream_options": {"include_usage": False, "other": 1}}, {"include_usage": True, "other": 1}),
        ({"stream_options": {"other": 1}}, {"other": 1, "include_usage": True}),
        ({"stream_options": {"include_usage": True}}, None),
        ({"stream": False}, None),
    ],
)
def test_a_chat_stream_is_asked_for_its_usage(own, sent):
    asked = Asked(CHAT, body(CHAT, **{"stream": True} | own))
    assert (asked.changes().get("stream_options"), asked.body.hides_usage) == (sent, sent is not None)


def test_mistral_is_not_sent_a_field_that_it_refuses():
    path = "/mistral/v1/chat/completions"
    assert "stream_options" not in Asked(path, body(path, stream=True)).changes()


def test_a_change_leaves_every_other_byte_alone():
    written = (
        '\n{ "x" : {"max_tokens": 9000, "s": "\\"max_tokens\\":9000}"},\t"big":%s,"f":[1.10,1E+2,-0.0,1e999],\r\n'
        '"é\\u00e9":"\\ud83d \\/ 🎉", "max\\u005ftokens"\n:  %d ,"model":"m"}\n'
    )
    asked = Asked(MESSAGES, (written % ("9" * 5_000, 9_000)).encode(), LOOPBACK)
    assert asked.sent(300) == (written % ("9" * 5_000, 300)).encode()


@pytest.mark.parametrize("config", ["{}", "{ }", "null", '{"topK":1}'])
def test_a_cap_is_added_inside_whatever_configuration_there_is(config):
    sent = Asked(GEMINI, b'{"generationConfig": %b, "contents": []}' % config.encode()).sent(300)
    assert json.loads(sent)["generationConfig"] == (json.loads(config) or {}) | {"maxOutputTokens": 300}
