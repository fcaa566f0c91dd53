"""The protocol's own error under HTTP 200 is a rejection, but only before the model has shown any work."""

import pytest

from actors.dispatch.endings import Lost, Metered, Rejected
from tests.providers.wire import (
    DONE,
    anthropic_block,
    anthropic_start,
    chat_chunk,
    chat_usage,
    decode,
    gemini_chunk,
    responses_end,
    sse,
)

CREATED = {"type": "response.created", "response": {"id": "resp_1", "output": []}}


def failed(code, message="No", **fields):
    return responses_end("failed", **{"usage": None, "error": {"code": code, "message": message}, **fields})


def anthropic_error(kind, message="No"):
    return {"type": "error", "error": {"type": kind, "message": message}}


def coded(code, message="No", **fields):
    return {"error": {"code": code, "message": message, **fields}}


def added(kind):
    return {"type": "response.output_item.added", "output_index": 0, "item": {"type": kind}}


OPENINGS = {
    "anthropic": [anthropic_start(), {"type": "ping"}],
    "openai-responses": [CREATED, {"type": "response.in_progress"}],
    "openai-chat": [chat_chunk(role="assistant", content="")],
    "gemini": [gemini_chunk({"text": ""}, candidatesTokenCount=0)],
}
OVERLOADED = {
    "anthropic": anthropic_error("overloaded_error"),
    "openai-responses": failed("server_is_overloaded"),
    "openai-chat": coded(503),
    "gemini": coded(503, status="UNAVAILABLE"),
}
TOO_LONG = "prompt is too long: 9 tokens > 8 maximum"


@pytest.mark.parametrize(
    ("protocol", "error", "status", "kind", "transient"),
    [
        ("openai-responses", failed("context_length_exceeded"), 400, "context_overflow", False),
        ("openai-responses", failed("insufficient_quota"), 429, "no_credit", False),
        ("openai-responses", failed("rate_limit_exceeded"), 429, "rate_limited", True),
        ("openai-responses", failed("server_is_overloaded"), 503, "provider_error", True),
        ("openai-responses", failed("slow_down", usage={"input_tokens": 0}), 503, "provider_error", True),
        ("openai-responses", failed("server_error"), 500, "provider_error", True),
        ("openai-responses", {"type": "error", "code": "rate_limit_exceeded"}, 429, "rate_limited", True),
        ("anthropic", anthropic_error("overloaded_error"), 529, "provider_error", True),
        ("anthropic", anthropic_error("invalid_request_error", TOO_LONG), 400, "context_overflow", False),
        ("anthropic", anthropic_error("billing_error"), 402, "no_credit", False),
        ("anthropic", anthropic_error("api_error"), 500, "provider_error", True),
        ("openai-chat", coded(None, type="server_error"), 500, "provider_error", True),
        ("openai-chat", chat_chunk("error", content="") | coded(429), 429, "rate_limited", True),
        ("openai-chat", {"object": "error", "code": 400, "message": TOO_LONG}, 400, "context_overflow", False),
        ("gemini", coded(429, status="RESOURCE_EXHAUSTED"), 429, "rate_limited", True),
    ],
)
def test_an_error_before_any_output_has_its_code_s_usual_status(protocol, error, status, kind, transient):
    for body in (sse(error), sse(*OPENINGS[protocol], error) + DONE):
        ending, _ = decode(protocol, body)
        assert isinstance(ending, Rejected)
        assert (ending.status, ending.failure.kind, ending.failure.transient) == (status, kind, transient)


@pytest.mark.parametrize(
    ("protocol", "work"),
    [
        *(("anthropic", anthropic_block(0, {"type": kind})[0]) for kind in ("text", "thinking", "server_tool_use")),
        ("anthropic", {"type": "message_delta", "usage": {"output_tokens": 9}}),
        *(("openai-responses", added(kind)) for kind in ("reasoning", "function_call", "web_search_call")),
        ("openai-responses", {"type": "response.output_text.delta", "delta": "a"}),
        ("openai-responses", {"type": "response.reasoning_text.delta", "delta": "a"}),
        ("openai-chat", chat_chunk(content="<think>")),
        ("openai-chat", chat_chunk(reasoning="a")),
        ("openai-chat", chat_chunk(reasoning_details=[{"type": "reasoning.encrypted"}])),
        ("openai-chat", chat_chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "f"}}])),
        ("openai-chat", chat_chunk(executed_tools=[{"type": "search"}])),
        ("openai-chat", chat_usage()),
        ("gemini", gemini_chunk({"text": "a", "thought": True}, candidatesTokenCount=0)),
        ("gemini", gemini_chunk({"functionCall": {"name": "f"}}, candidatesTokenCount=0)),
        ("gemini", gemini_chunk(candidatesTokenCount=0, thoughtsTokenCount=9)),
    ],
)
def test_an_error_after_any_work_is_no_rejection(protocol, work):
    opening, error = OPENINGS[protocol], OVERLOADED[protocol]
    assert isinstance(decode(protocol, sse(*opening, error))[0], Rejected)
    assert isinstance(decode(protocol, sse(*opening, work, error))[0], Lost)


@pytest.mark.parametrize(
    ("protocol", "error"),
    [
        ("openai-responses", failed("never_seen")),
        ("openai-responses", failed("server_is_overloaded", output=[{"type": "reasoning"}])),
        ("openai-responses", failed("server_is_overloaded", usage={"input_tokens": 9})),
        ("anthropic", anthropic_error("never_seen")),
        ("openai-chat", coded("tool_use_failed", type="invalid_request_error", status_code=400)),
        ("openai-chat", coded("400", 'GroqException - {"error":{"code":"tool_use_failed"}}')),
        ("openai-chat", coded("400", "Failed to call a function. See 'failed_generation' for more details.")),
        ("openai-chat", coded(None, type="invalid_request_error", failed_generation="<function=f{")),
        ("openai-chat", coded(None, TOO_LONG)),
        ("openai-chat", coded(200)),
        ("openai-chat", chat_chunk("error")),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
    ],
)
def test_an_unknown_code_a_stop_reason_or_a_sign_of_work_stays_lost(protocol, error):
    assert isinstance(decode(protocol, sse(error))[0], Lost)


def test_usage_that_follows_the_error_is_booked():
    error = {"type": "error", "code": "server_is_overloaded"}
    ending, _ = decode("openai-responses", sse(error, responses_end("failed")))
    assert (type(ending), ending.usage.input_tokens) == (Metered, 10)


@pytest.mark.parametrize(("words", "seconds"), [("11.054s.", 11.054), ("250ms.", 0.25), ("a while.", None)])
def test_a_rate_limit_names_its_wait_in_words(words, seconds):
    ending, _ = decode("openai-responses", sse(failed("rate_limit_exceeded", f"Please try again in {words}")))
    assert ending.failure.retry_after_seconds == seconds
