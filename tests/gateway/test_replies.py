"""Replies that our own requests never get. Each reaches the client whole, and its usage is booked."""

import json

import pytest

from orchestrator import Usage
from orchestrator.providers import exchange
from tests.gateway.calling import ask
from tests.providers.loopback import chunk, head, response
from tests.providers.wire import DONE, chat_chunk, chat_usage, gemini_chunk, responses_end, sse, stream

pytestmark = pytest.mark.anyio
USAGE = Usage(input_tokens=10, output_tokens=5)
WITH_USAGE = {"stream_options": {"include_usage": True}}
CHAT_COUNTS, COUNTS = chat_usage()["usage"], {"input_tokens": 10, "output_tokens": 5}


async def check_passes(gateway, protocol, data, **fields):
    got = await ask(gateway, protocol, **fields, **(WITH_USAGE if protocol == "openai-chat" else {}))
    assert len(got.content) == len(data) and got.content == data
    assert ((await gateway.result()).usage, (await gateway.cost()).reason) == (USAGE, None)


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_twenty_logprobs_for_each_token(protocol, gateway, server):
    likely = {"token": " word", "logprob": -0.25, "bytes": list(b" word")}
    logprobs = [likely | {"top_logprobs": [likely] * 20}] * 2_500
    if protocol == "openai-chat":
        choice = {"message": {"content": "Hi"}, "logprobs": {"content": logprobs}, "finish_reason": "stop"}
        data = json.dumps({"choices": [choice], "usage": CHAT_COUNTS}).encode().replace(b", ", b",\n" + b" " * 40)
        assert len(data) > 16 * 2**20  # OpenAI indents a reply that isn't streamed.
    else:
        item = {"type": "message", "content": [{"type": "output_text", "text": "Hi", "logprobs": logprobs}]}
        data = sse({"type": "response.output_item.done", "item": item}, responses_end(output=[item]))
    server.scripts = [response(data)]
    await check_passes(gateway, protocol, data, cap=2_500)


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        ("anthropic", sse({"type": "content_block_delta", "index": 7, "delta": {"type": "new_delta"}})),
        ("anthropic", sse({"type": "a_new_event", "what": 1})),
        ("openai-chat", sse(chat_chunk(reasoning={"text": "Hm."}))),
        ("openai-chat", sse(chat_chunk(tool_calls=[{"index": 0, "type": "custom", "custom": {"input": "x"}}]))),
        ("openai-chat", b"data: {a note\n\n"),
        ("openai-responses", sse({"type": "response.output_item.added", "item": None})),
        ("gemini", sse([{"progress": 1}])),
    ],
)
async def test_an_event_that_we_cannot_read(protocol, event, gateway, server):
    text, end = stream(protocol, "Hi")
    server.scripts = [response(text, event, end)]
    await check_passes(gateway, protocol, text + event + end)


@pytest.mark.parametrize(
    "events",
    [
        sse(chat_chunk("stop") | {"usage": CHAT_COUNTS}, {"choices": 1, "usage": {"completion_tokens": 900}}) + DONE,
        sse(chat_chunk(reasoning={"text": "Hm."}), {"error": {"message": "Slow down.", "code": 429}}),
    ],
    ids=["later counts", "output before an error"],
)
async def test_an_event_that_we_cannot_read_hides_no_cost(events, gateway, server):
    server.scripts = [response(events)]
    assert (await ask(gateway, **WITH_USAGE)).content == events
    assert (await gateway.cost()).reason == "billing_evidence_missing"


@pytest.mark.parametrize(
    ("protocol", "document"),
    [
        ("openai-chat", {"choices": [{"index": 0, "finish_reason": "length"}], "usage": CHAT_COUNTS}),
        ("openai-chat", {"choices": [], "usage": CHAT_COUNTS}),
        ("openai-chat", {"choices": [{"message": {"content": [{"text": "Hi"}]}}], "usage": CHAT_COUNTS}),
        ("openai-chat", {"choices": [{"message": {"content": None, "refusal": "No."}}] * 3, "usage": CHAT_COUNTS}),
        ("anthropic", {"content": [{"text": "Hi"}], "usage": COUNTS}),
        ("anthropic", {"content": [], "stop_reason": "a_new_reason", "usage": COUNTS}),
        ("openai-responses", {"status": "completed", "output": [{"text": "Hi"}], "usage": COUNTS}),
        ("gemini", {"usageMetadata": gemini_chunk()["usageMetadata"]}),
        ("gemini", gemini_chunk({"text": "Hi"})),
        ("gemini", [gemini_chunk({"text": "Hi"}, candidatesTokenCount=1), gemini_chunk(finish="STOP")]),
    ],
)
async def test_a_whole_reply_with_usage_whatever_else_it_has(protocol, document, gateway, server):
    server.scripts = [response(data := json.dumps(document).encode())]
    await check_passes(gateway, protocol, data)


@pytest.mark.parametrize(
    ("protocol", "failed"),
    [("openai-chat", chat_chunk("repetition")), ("gemini", gemini_chunk(finish="OTHER", candidatesTokenCount=1))],
)
async def test_the_other_choices_go_on_after_one_has_failed(protocol, failed, gateway, server, monkeypatch):
    monkeypatch.setattr(exchange, "LINGER_SECONDS", 0.01)
    first, rest = sse(failed), b"".join(stream(protocol, "Hi"))
    server.scripts = [[head(), chunk(first), 0.15, chunk(rest) + chunk()]]
    await check_passes(gateway, protocol, first + rest)
