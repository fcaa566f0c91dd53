import json
import random
import tracemalloc

import pytest

from actors.dispatch.endings import Failure, Lost, Metered
from actors.usage import Usage
from orchestrator.providers.decoders import limits
from orchestrator.providers.decoders.limits import MAX_EVENT_BYTES
from orchestrator.providers.protocols import DECODERS
from tests.providers.wire import (
    DONE,
    MODELS,
    anthropic_block,
    anthropic_end,
    anthropic_start,
    chat_chunk,
    chat_usage,
    decode,
    gemini_chunk,
    responses_end,
    sse,
    stream,
)

every_protocol = pytest.mark.parametrize("protocol", MODELS)
USAGE = Usage(input_tokens=10, output_tokens=5)


def anthropic_call(index, call_id, *pieces):
    deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
    return anthropic_block(index, {"type": "tool_use", "id": call_id, "name": "f", "input": {}}, *deltas)


def chat_call(arguments, name="f", **fields):
    return chat_chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def responses_call(call_id, arguments):
    item = {"type": "function_call", "call_id": call_id, "name": "f", "arguments": arguments}
    return {"type": "response.output_item.done", "item": item}


@every_protocol
def test_a_stream_without_its_end_is_lost_whatever_counts_it_gave(protocol):
    ending, shown = decode(protocol, stream(protocol, "Hel", "lo")[0])
    assert (type(ending), ending.failure.kind, ending.reply, shown) == (Lost, "stream_cut", None, "Hello")


@every_protocol
def test_surrogates_are_joined_across_events_or_replaced(protocol):
    ending, shown = decode(protocol, *stream(protocol, "a\ud83d", "\ude00 \udc00 é", "\ud800"))
    assert ending.reply.text == shown == "a😀 \ufffd é\ufffd"


@every_protocol
def test_bytes_that_are_not_utf8_are_replaced(protocol):
    text, end = stream(protocol, "a@b")
    assert decode(protocol, text.replace(b"@", b"\xff"), end)[0].reply.text == "a\ufffdb"


@every_protocol
def test_comments_and_data_over_several_lines_are_read(protocol):
    text, end = stream(protocol, "Hi")
    ending, _ = decode(protocol, b": ping\n\ndata:\n\n", text.replace(b"data: {", b"id: 1\ndata:{\ndata: "), end)
    assert (ending.usage, ending.reply.text, ending.served_model) == (USAGE, "Hi", "served")


@every_protocol
@pytest.mark.parametrize(
    "body",
    [b"<html>Sign in</html>", b"data: {no\n\n", b"data: [1]\n\n", b"{}", b"data: " + b"[" * 10**5 + b"\n\n"],
    ids=["html", "bad json", "array", "empty object", "deep"],
)
def test_another_format_is_malformed(protocol, body):
    ending, _ = decode(protocol, body)
    assert (type(ending), ending.failure.kind) == (Lost, "malformed_reply")


@pytest.mark.parametrize(
    "piece",
    [b"x" * 2**16, b"data: " + b"x" * 2**16 + b"\n", b": " + b"x" * 2**16 + b"\n\n", b"{" * 2**16],
    ids=["line", "event", "comments", "plain"],
)
def test_an_endless_body_is_given_up_at_the_limit(piece):
    decoder = DECODERS["openai-chat"]("", 100)
    for _ in range(MAX_EVENT_BYTES // 2**16 + 8):
        decoder.feed(piece)
    assert decoder.concluded
    assert "limit of 16 MiB" in decoder.finish()[1].failure.message


def peak_bytes(protocol, *chunks):
    """The ending, and the most memory that reaching it took."""
    tracemalloc.start()
    try:
        return decode(protocol, *chunks)[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@every_protocol
@pytest.mark.parametrize("frame", [b"data: %b\n\n", b"data: %b", b"%b"], ids=["event", "unfinished event", "plain"])
def test_an_event_of_countless_small_values_is_refused_unparsed(protocol, frame):
    body = frame % (b'{"a":"\\\\","b":[%b{}]}' % (b"{}," * 2**20))
    ending, peak = peak_bytes(protocol, body)
    assert "limit of 200,800 JSON values" in ending.failure.message
    assert peak < 8 * len(body)


def test_an_event_past_its_limit_is_refused_even_if_it_comes_in_one_piece():
    ending, _ = decode("openai-chat", sse(chat_chunk(content="a" * MAX_EVENT_BYTES)), cap=8192)
    assert "limit of 16 MiB" in ending.failure.message


MANY, MANY_AS_TEXT = [{}] * 100, "{}," * 50


def anthropic_delta(kind, **fields):
    return {"type": "content_block_delta", "delta": {"type": kind, **fields}}


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        ("anthropic", lambda n: anthropic_block(n, {"type": "other", "a": MANY})[0]),
        ("anthropic", lambda n: anthropic_delta("citations_delta", citation=MANY)),
        ("anthropic", lambda n: anthropic_delta("input_json_delta", partial_json=MANY_AS_TEXT)),
        ("anthropic", lambda n: {"type": "message_delta", "usage": {str(n): MANY}}),
        ("openai-responses", lambda n: {"type": "response.output_item.done", "item": {"type": "other", "a": MANY}}),
        ("openai-responses", lambda n: responses_call(str(n), MANY_AS_TEXT)),
        ("openai-chat", lambda n: chat_chunk(content=MANY_AS_TEXT)),
        ("openai-chat", lambda n: chat_call(MANY_AS_TEXT, index=0)),
        ("openai-chat", lambda n: chat_call("", index=n, id=MANY)),
        ("openai-chat", lambda n: chat_call("", index=n, extra_content=MANY)),
        ("openai-chat", lambda n: chat_chunk(tool_calls=[{"index": n * 100 + each} for each in range(100)])),
        ("openai-chat", lambda n: chat_chunk(reasoning_details=MANY)),
        ("openai-chat", lambda n: chat_chunk(reasoning_details=[{"type": "reasoning.text", str(n): MANY}])),
        ("openai-chat", lambda n: chat_chunk(executed_tools=MANY)),
        ("gemini", lambda n: gemini_chunk(*MANY)),
    ],
)
def test_small_values_are_limited_over_all_events_together(protocol, event, monkeypatch):
    monkeypatch.setattr(limits, "BASE_VALUES", 1_200)
    start, end = stream(protocol, "Hi")
    assert isinstance(decode(protocol, start, sse(*map(event, range(5))), end)[0], Metered)
    assert "limit of 2,000 JSON values" in decode(protocol, start, sse(*map(event, range(25))), end)[0].failure.message


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        ("anthropic", anthropic_delta("thinking_delta", thinking=MANY)),
        ("openai-chat", chat_chunk(reasoning=MANY)),
        ("openai-chat", chat_chunk(content=[{"type": "thinking", "thinking": [{"text": MANY}]}])),
        ("openai-chat", chat_call("", name=MANY)),
    ],
)
def test_what_should_be_text_and_is_not_is_refused_as_it_comes(protocol, event):
    decoder = DECODERS[protocol]("", 100)
    decoder.feed(stream(protocol, "Hi")[0] + sse(event))
    assert decoder.malformed


def test_punctuation_in_instructions_that_a_reply_repeats_counts_as_no_value():
    ending, _ = decode("openai-responses", sse(responses_end(instructions='{"a": "\\", "b": [1, 2]},' * 200_000)))
    assert ending.usage == USAGE


@every_protocol
def test_a_reply_of_a_comma_a_token_is_within_the_limits_at_any_cap(protocol, monkeypatch):
    monkeypatch.setattr(limits, "BASE_VALUES", 100)
    ending, _ = decode(protocol, *stream(protocol, *["[{,"] * 2_000), cap=2_000)
    assert (ending.usage, ending.reply.text) == (USAGE, "[{," * 2_000)


@every_protocol
def test_no_value_in_any_field_makes_a_decoder_raise(protocol):
    lines = b"".join(stream(protocol, "a", "b")).split(b"\n\n")
    chance = random.Random(1)
    for _ in range(600):
        events = [json.loads(line[6:]) for line in lines if b"{" in line]
        parent = chance.choice(events)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (parent[key] and isinstance(parent[key], dict | list)) or chance.random() < 0.3:
                break
            parent = parent[key]
        parent[key] = chance.choice([None, -1, 1.5, True, "\ud800", [], [1], {"a": 1}, 2**70, float("nan"), 1e999])
        ending, shown = decode(protocol, sse(*events))
        assert isinstance(ending, Lost) or (ending.usage.is_evidence and ending.reply.text == shown)


@pytest.mark.parametrize(
    ("protocol", "events"),
    [
        ("anthropic", [anthropic_start(), *anthropic_end(output_tokens=None)]),
        ("anthropic", [anthropic_start(input_tokens=None), *anthropic_end()]),
        ("openai-chat", [chat_chunk("stop")]),
        ("openai-chat", [chat_chunk("stop"), chat_usage(prompt_tokens=0, completion_tokens=0)]),
        ("openai-chat", [chat_chunk("stop"), chat_usage(completion_tokens=-5)]),
        ("openai-chat", [chat_chunk("stop"), chat_usage(completion_tokens=None)]),
        ("openai-chat", [chat_chunk("stop"), chat_usage(prompt_tokens_details={"cached_tokens": 11})]),
        ("openai-responses", [responses_end(usage=None)]),
        ("gemini", [gemini_chunk({"text": ""}), {"candidates": [{"finishReason": "STOP"}]}]),
    ],
)
def test_a_whole_reply_without_final_usage_is_lost_but_kept(protocol, events):
    ending, _ = decode(protocol, sse(*events))
    assert (type(ending), ending.failure.kind, ending.reply.stop) == (Lost, "usage_missing", "end")


def test_a_running_total_that_more_output_follows_is_not_final():
    ending, _ = decode("openai-chat", sse(chat_usage(), chat_chunk(content="more"), chat_chunk("stop")), DONE)
    assert ending.failure.kind == "usage_missing"


def test_a_running_total_is_not_final_if_the_stream_is_cut_at_its_last_choice():
    def running(chunk, tokens):
        return {**chunk, "usage": chat_usage(completion_tokens=tokens)["usage"]}

    cut = Failure("stream_cut", "")
    choices = sse(running(chat_chunk(content="Hi"), 1), running(chat_chunk("stop"), 40))
    assert isinstance(decode("openai-chat", choices, interruption=cut)[0], Lost)
    assert decode("openai-chat", choices, DONE)[0].usage.output_tokens == 40
    closing = sse(chat_usage(completion_tokens=90))
    assert decode("openai-chat", choices, closing, interruption=cut)[0].usage.output_tokens == 90


def test_gemini_counts_are_final_only_once_the_body_ends():
    ending, _ = decode("gemini", *stream("gemini", "Hi"), interruption=Failure("stream_cut", ""))
    assert (type(ending), ending.reply.text) == (Lost, "Hi")
    assert "broke off" in ending.failure.message


def test_anthropic_blocks_that_share_an_index_stay_apart():
    blocks = [*anthropic_call(0, "a", '{"x":1}'), *anthropic_call(0, "b", '{"x":2}')]
    calls = decode("anthropic", sse(anthropic_start(), *blocks, *anthropic_end("tool_use")))[0].reply.calls
    assert [call.arguments for call in calls] == ['{"x":1}', '{"x":2}']


def test_usage_only_under_x_groq_is_read():
    last = {**chat_chunk("stop"), "x_groq": {"usage": chat_usage()["usage"]}}
    assert decode("openai-chat", sse(last), DONE)[0].usage == USAGE


def test_streamed_anthropic_cache_counts_keep_the_one_hour_split():
    start = anthropic_start(
        cache_read_input_tokens=7, cache_creation_input_tokens=30, cache_creation={"ephemeral_1h_input_tokens": 20}
    )
    ending, _ = decode("anthropic", sse(start, *anthropic_end(input_tokens=12, cache_read_input_tokens=None)))
    assert (ending.usage, ending.modifiers) == (Usage(12, 7, 30, 20, 5), ())


TWELVE_HOURS = {"cache_write_tokens": 4, "cache_write_tokens_details": {"ttl_12h_tokens": 4}}


@pytest.mark.parametrize(
    ("protocol", "events", "modifier"),
    [
        ("anthropic", [anthropic_start(speed="fast"), *anthropic_end()], "speed=fast"),
        ("anthropic", [anthropic_start(inference_geo="us"), *anthropic_end()], "inference_geo=us"),
        ("anthropic", [anthropic_start(service_tier="priority"), *anthropic_end()], "service_tier=priority"),
        ("anthropic", [anthropic_start(), *anthropic_end(iterations=[{"type": "compaction"}])], "iteration=compaction"),
        ("openai-responses", [responses_end(service_tier="flex")], "service_tier=flex"),
        (
            "openai-responses",
            [responses_end(usage={"input_tokens": 9, "output_tokens": 1, "input_tokens_details": TWELVE_HOURS})],
            "cache_write_ttl=12h",
        ),
        ("openai-chat", [chat_chunk("stop"), chat_usage(prompt_tokens_details={"audio_tokens": 2})], "audio_tokens"),
        ("gemini", [gemini_chunk(finish="STOP", serviceTier="PRIORITY")], "service_tier=priority"),
    ],
)
def test_what_changes_a_price_is_named(protocol, events, modifier):
    assert decode(protocol, sse(*events))[0].modifiers == (modifier,)


@pytest.mark.parametrize(
    ("protocol", "events", "stop"),
    [
        ("anthropic", [anthropic_start(), *anthropic_call(0, "a", '{"x'), *anthropic_end("max_tokens")], "length"),
        ("anthropic", [anthropic_start(), *anthropic_call(0, "a", "{}"), *anthropic_end("refusal")], "refusal"),
        ("anthropic", [anthropic_start(), *anthropic_end("pause_turn")], "paused"),
        ("openai-chat", [chat_call('{"x', index=0), chat_chunk("length"), chat_usage()], "length"),
        ("openai-chat", [chat_chunk(refusal="No."), chat_chunk("stop"), chat_usage()], "refusal"),
        ("openai-chat", [chat_chunk("content_filter"), chat_usage()], "refusal"),
        ("openai-responses", [responses_call("a", '{"x'), responses_end("incomplete")], "length"),
        (
            "openai-responses",
            [responses_end(output=[{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}])],
            "refusal",
        ),
        ("gemini", [gemini_chunk({"functionCall": {"name": "f"}}, finish="MAX_TOKENS")], "length"),
    ],
)
def test_a_reply_that_did_not_end_is_metered_and_has_no_calls(protocol, events, stop):
    ending, _ = decode(protocol, sse(*events))
    assert (ending.usage, ending.reply.stop, ending.reply.calls, ending.reply.native) == (USAGE, stop, (), "")


@pytest.mark.parametrize(
    ("protocol", "events"),
    [
        (
            "anthropic",
            [
                anthropic_start(),
                *anthropic_call(0, "a", '{"x"', ":1}"),
                *anthropic_call(1, "b"),
                *anthropic_end("tool_use"),
            ],
        ),
        ("openai-responses", [responses_call("a", '{"x":1}'), responses_call("a", ""), responses_end()]),
        (
            "gemini",
            [
                gemini_chunk({"functionCall": {"name": "f", "args": {"x": 1}}}),
                gemini_chunk({"functionCall": {"name": "f"}}, finish="STOP"),
            ],
        ),
        ("openai-chat", [chat_call('{"x"', index=0), chat_call("{}", index=1), chat_call(":1}", None, index=0)]),
        ("openai-chat", [chat_call('{"x"', id="a"), chat_call(":1}", None), chat_call("", id="b")]),
        ("openai-chat", [chat_call('{"x":1}', index=0, id=""), chat_call("{}", index=0, id="")]),
        (
            "openai-chat",
            [chat_call('{"x"', index=0, id="a"), chat_call(":1}", index=0, id="a"), chat_call("", index=1)],
        ),
        ("openai-chat", [chat_call({"x": 1}, index=0), chat_call({}, index=1)]),
    ],
)
def test_parallel_calls_stay_apart_and_get_their_own_ids(protocol, events):
    end = [chat_chunk("tool_calls"), chat_usage()] if protocol == "openai-chat" else []
    first, second = decode(protocol, sse(*events, *end))[0].reply.calls
    assert (first.name, first.arguments, second.name, second.arguments) == ("f", '{"x":1}', "f", "{}")
    assert first.id and second.id and first.id != second.id


@pytest.mark.parametrize(
    ("protocol", "error", "kind", "transient"),
    [
        ("anthropic", sse({"type": "error", "error": {"type": "overloaded_error"}}), "provider_error", True),
        ("openai-responses", sse({"type": "error", "code": "rate_limit_exceeded"}), "rate_limited", True),
        (
            "openai-responses",
            sse({"type": "error", "error": {"code": "context_length_exceeded"}}),
            "context_overflow",
            False,
        ),
        (
            "openai-responses",
            sse(responses_end("failed", usage=None, error={"code": "server_error"})),
            "provider_error",
            True,
        ),
        (
            "openai-chat",
            sse({"error": {"code": 500, "message": "Context size has been exceeded."}}),
            "context_overflow",
            False,
        ),
        ("openai-chat", b'event: error\ndata: {"message": "Busy", "code": 503}\n\n', "provider_error", True),
        ("gemini", sse({"error": {"code": 503, "message": "Busy"}}), "provider_error", True),
    ],
)
def test_an_error_in_mid_stream_is_lost_and_classified(protocol, error, kind, transient):
    ending, _ = decode(protocol, stream(protocol, "Hi")[0], error)
    assert (type(ending), ending.reply, ending.failure.kind, ending.failure.transient) == (Lost, None, kind, transient)


@pytest.mark.parametrize(
    ("protocol", "events", "kind"),
    [
        ("anthropic", [anthropic_start(), *anthropic_end("model_context_window_exceeded")], "context_overflow"),
        ("openai-responses", [{"type": "error", "code": "server_error"}, responses_end("failed")], "provider_error"),
        ("gemini", [gemini_chunk(finish="MALFORMED_FUNCTION_CALL")], "provider_error"),
    ],
)
def test_a_failure_that_comes_with_usage_is_metered(protocol, events, kind):
    ending, _ = decode(protocol, sse(*events))
    assert (type(ending), ending.usage, ending.failure.kind, ending.reply.stop) == (Metered, USAGE, kind, "error")
