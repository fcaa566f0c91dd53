import json
import re

import pytest

from actors.errors import UsageError
from actors.messages import Image, Prompt, Reply, ToolCall, ToolResult, ToolResults, ToolSpec
from tests.providers import sdk_types
from tests.providers.wire import (
    DONE,
    MODELS,
    anthropic_block,
    anthropic_end,
    anthropic_start,
    body_of,
    chat_chunk,
    chat_usage,
    decode,
    encoder_for,
    responses_end,
    sse,
)

every_protocol = pytest.mark.parametrize("protocol", MODELS)
TOOLS = [ToolSpec("find", "Find it.", {"type": "object", "properties": {"x": {"type": "integer"}}})]
FOREIGN_ID = "functions.find:0/" + "x" * 80
HISTORY = [
    Prompt("Look.", images=(Image("image/png", "aGk="),)),
    Prompt("Go \ud800 on."),
    Reply("On it.", (ToolCall(FOREIGN_ID, "find", '{"x":1}'), ToolCall("b", "no such", '{"x'))),
    ToolResults((ToolResult(FOREIGN_ID, "find", ""), ToolResult("b", "no such", "Bad", is_error=True))),
    Prompt("And?"),
    Reply("", stop="length"),
    Reply("Done.", native='[{"type":"theirs"}]', origin="another route"),
    Prompt("Thanks."),
]


@every_protocol
def test_a_request_with_every_part_fits_the_sdk_types(protocol):
    stop = () if protocol == "openai-responses" else ("END",)
    settings = {"temperature": 0, "top_p": 0.5, "reasoning_effort": "high", "tool_choice": "required", "stop": stop}
    body = body_of(encoder_for(MODELS[protocol], **settings), *HISTORY, system="Be kind.", tools=TOOLS, cache=True)
    sdk_types.check(protocol, body)
    text = json.dumps(body)
    assert all(part in text for part in ("aGk=", "Be kind.", "Find it.", "Done.", '"temperature": 0', "0.5", *stop))
    assert '"high"' in text.lower()
    assert "theirs" not in text
    with pytest.raises((AssertionError, ValueError)):
        sdk_types.check(protocol, json.loads(text.replace('"name"', '"nome"')))


@every_protocol
def test_only_the_tail_changes_with_the_cap(protocol):
    encoder = encoder_for(MODELS[protocol])
    head, message = encoder.head("Be kind.", TOOLS, True), encoder.message(Prompt("Hi"), False)
    for cap in (300, 8192):
        assert b"%d}" % cap in encoder.body(head, [message], cap).removeprefix(head + message)
        assert encoder.body(head, [message], cap).startswith(head + message)


@every_protocol
@pytest.mark.parametrize("message", [Reply(""), Reply(" \n", stop="length"), Prompt(" "), ToolResults(())])
def test_a_message_with_no_content_is_nothing(protocol, message):
    assert encoder_for(MODELS[protocol]).message(message, True) == b""


@pytest.mark.parametrize(
    ("model", "pattern"),
    [("anthropic:m", r"[\w-]+"), ("openai:m", ".{1,64}"), ("openai-chat:m", ".{1,40}"), ("mistral:m", "[a-z0-9]{9}")],
)
def test_foreign_call_ids_are_made_valid_and_still_match(model, pattern):
    ids = re.findall(r'"(?:\w+_)?id": "([^"]*)"', json.dumps(body_of(encoder_for(model), *HISTORY)))
    assert ids[:2] == ids[2:] and ids[0] != ids[1]
    assert all(re.fullmatch(pattern, call_id) for call_id in ids)


def test_gemini_gets_a_stand_in_signature_on_the_first_foreign_call():
    parts = body_of(encoder_for("gemini:m"), HISTORY[2])["contents"][0]["parts"]
    assert ["thoughtSignature" in part for part in parts] == [False, True, False]
    assert parts[2]["functionCall"]["args"] == {"malformed_arguments": '{"x'}


def test_mistral_never_sees_a_prompt_straight_after_a_tool():
    roles = [message["role"] for message in body_of(encoder_for("mistral:m"), *HISTORY[2:5])["messages"]]
    assert roles == ["assistant", "tool", "tool", "assistant", "user"]


def test_breakpoints_end_the_head_and_the_marked_message():
    encoder = encoder_for("anthropic:m")
    body = body_of(encoder, HISTORY[3], system="Be kind.", tools=TOOLS, cache=True)
    blocks = [*body["tools"], *body["system"], *body["messages"][0]["content"]]
    assert ["cache_control" in block for block in blocks] == [False, True, False, True]
    assert "cache_control" in body_of(encoder, tools=TOOLS, cache=True)["tools"][0]
    assert "cache_control" not in str(body_of(encoder, *HISTORY, system="Be kind."))
    assert "cache_control" not in str(body_of(encoder_for("anthropic:m", cache=False), *HISTORY, cache=True))


@pytest.mark.parametrize(("cap", "budget"), [(8192, 4000), (4000, 3000), (1025, 1024), (1024, None)])
def test_a_thinking_budget_stays_under_a_lowered_cap(cap, budget):
    body = body_of(encoder_for("anthropic:m", thinking_tokens=4000), Prompt("Hi"), cap=cap)
    sdk_types.check("anthropic", body)
    assert body["thinking"].get("budget_tokens") == budget
    gemini = body_of(encoder_for("gemini:m", thinking_tokens=4000), cap=cap)["generationConfig"]
    assert gemini["thinkingConfig"]["thinkingBudget"] < cap
    assert body_of(encoder_for("openrouter:m", thinking_tokens=4000), cap=cap)["reasoning"]["max_tokens"] < cap


@pytest.mark.parametrize(
    ("model", "base_url", "fields"),
    [
        ("openai-chat:m", None, {"max_completion_tokens"}),
        ("openai-chat:m", "https://shop.openai.azure.com/openai/v1", {"max_completion_tokens"}),
        ("openai-chat:m", "https://api.deepseek.com/v1", {"max_tokens"}),
        ("openai-chat:m", "https://llm.example/v1", {"max_tokens", "max_completion_tokens"}),
        ("mistral:m", None, {"max_tokens"}),
        ("ollama:m", None, {"max_tokens", "max_completion_tokens"}),
    ],
)
def test_the_cap_goes_in_the_fields_that_the_server_obeys(model, base_url, fields):
    assert {name for name, value in body_of(encoder_for(model, base_url), cap=77).items() if value == 77} == fields


@pytest.mark.parametrize(
    ("model", "base_url", "asked", "sent"),
    [
        ("anthropic:m", None, None, "standard_only"),
        ("openai:m", "https://eu.api.openai.com/v1", None, "default"),
        ("openai-chat:m", None, None, "default"),
        ("openai:m", None, "flex", "flex"),
        ("openai:m", "https://llm.example/v1", None, None),
        ("groq:m", None, None, None),
    ],
)
def test_the_standard_tier_is_pinned_where_an_account_could_choose_another(model, base_url, asked, sent):
    assert body_of(encoder_for(model, base_url, service_tier=asked)).get("service_tier") == sent


def test_streamed_thinking_is_echoed_whole_and_never_ends_a_message():
    encoder = encoder_for("anthropic:m")
    deltas = [{"type": "thinking_delta", "thinking": piece} for piece in ("Hm", "m \ud800")]
    thinking = anthropic_block(0, {"type": "thinking"}, *deltas, {"type": "signature_delta", "signature": "s"})
    text = anthropic_block(1, {"type": "text", "text": "Hi"})
    answered, silent = (
        decode("anthropic", sse(anthropic_start(), *blocks, *anthropic_end()), origin=encoder.origin)[0].reply
        for blocks in (thinking + text, thinking)
    )
    assert body_of(encoder, answered)["messages"][0]["content"] == [
        {"type": "thinking", "thinking": "Hmm \ufffd", "signature": "s"},
        {"type": "text", "text": "Hi"},
    ]
    assert encoder.message(silent, True) == b""
    assert b"thinking" not in encoder_for("anthropic:another").message(answered, False)


def test_reasoning_with_no_item_after_it_is_not_echoed():
    encoder = encoder_for("openai:m")
    end = responses_end(output=[{"type": "reasoning", "id": "rs_1", "encrypted_content": "x"}])
    assert encoder.message(decode("openai-responses", sse(end), origin=encoder.origin)[0].reply, False) == b""


def test_chat_signatures_are_echoed_on_what_they_signed():
    encoder = encoder_for("openrouter:m")
    pieces = [{"text": "Hm", "signature": ""}, {"text": "m"}, {"signature": "s"}]
    details = [chat_chunk(reasoning="x", reasoning_details=[{"type": "reasoning.text", **piece}]) for piece in pieces]
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"google": "signed"}}
    body = sse(*details, chat_chunk("tool_calls", tool_calls=[call]), chat_usage()) + DONE
    (message,) = body_of(encoder, decode("openai-chat", body, origin=encoder.origin)[0].reply)["messages"]
    assert message["reasoning_details"] == [{"type": "reasoning.text", "text": "Hmm", "signature": "s"}]
    assert message["tool_calls"] == [{**call, "type": "function"}]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("anthropic:m", {"thinking_tokens": 500}),
        ("openai:m", {"stop": ("x",)}),
        ("openai:m", {"thinking_tokens": 2000}),
        ("groq:m", {"thinking_tokens": 2000}),
        ("gemini:m", {"thinking_tokens": 2000, "reasoning_effort": "low"}),
    ],
)
def test_a_setting_that_the_protocol_lacks_is_refused_not_dropped(model, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        encoder_for(model, **settings)
