"""Responses: no split changes the result, nothing raises, and every reply can be stored and sent back."""

import json
import random
import re
import zlib
from dataclasses import replace
from functools import cache
from itertools import pairwise

from actors.dispatch.endings import Metered, Rejected
from actors.messages import Prompt, ToolResult, ToolResults
from orchestrator.providers.decoders.events import EventSplitter
from orchestrator.providers.failures import refusal
from orchestrator.record.items import decode_item, encode_item
from tests.providers import wire

_encoder = cache(wire.encoder_for)


def pieces(data):
    chance = random.Random(zlib.crc32(data))
    cuts = {chance.randrange(len(data) + 1) for _ in range(12)} | {1, 2}
    cuts |= {found.end() for found in re.finditer(rb"\n\n|\r", data) if chance.random() < 0.7}
    edges = [0, *sorted(cuts), len(data) + 2]
    return [data[start:end] for start, end in pairwise(edges)]


def _events(chunks):
    splitter = EventSplitter()
    events = [event for chunk in chunks for event in splitter.feed(chunk)] + splitter.close()
    return [event.lstrip(b" ") for event in events]


def check_splitter(data):
    assert _events([data]) == _events(pieces(data))


def _without_made_up_ids(ending):
    return re.sub(r"call_[0-9a-f]{24}", "", repr(ending))


def check_decoders(data):
    protocol, model = list(wire.MODELS.items())[data[0] % 4 if data else 0]
    body, encoder = data[1:], _encoder(model)
    ending, shown = wire.decode(protocol, body, origin=encoder.origin)
    split_ending, split_shown = wire.decode(protocol, *pieces(body), origin=encoder.origin)
    assert _without_made_up_ids(ending) == _without_made_up_ids(split_ending)
    assert not isinstance(ending, Metered) or ending.usage.is_evidence
    refusal(protocol, 400, {}, body, "")
    if isinstance(ending, Rejected):
        assert shown == split_shown == ""
    elif reply := ending.reply:
        assert shown == split_shown
        # Thinking with no opening tag has been shown by the time that its end gives it away.
        assert reply.text == shown or ("</think>" in shown and shown.endswith(reply.text))
        assert decode_item(encode_item(reply)) == reply
        results = [ToolResults(tuple(ToolResult(call.id, call.name, "ok") for call in reply.calls))]
        for each in (reply, replace(reply, origin="elsewhere")):
            wire.body_of(encoder, Prompt("Go."), each, *(results if reply.calls else []), Prompt("On."), cache=True)


def seeds():
    call = {"id": "c1", "name": "find", "arguments": '{"a": 1}'}
    message = {"type": "message", "content": [{"type": "output_text", "text": "é😀"}]}
    output = [{"type": "reasoning", "id": "r", "encrypted_content": "x"}, message]
    output.append({"type": "function_call", "call_id": "c1", **call})
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "text", "text": "a", "citations": None},
        {"type": "tool_use", "id": "c1", "name": "find", "input": {}},
    ]
    deltas = [
        {"type": "thinking_delta", "thinking": "m"},
        {"type": "citations_delta", "citation": {"url": "u"}},
        {"type": "input_json_delta", "partial_json": '{"a": 1}'},
    ]
    delta = {
        "content": "é😀",
        "reasoning_content": "hm",
        "reasoning_details": [{"type": "reasoning.text", "text": "hm", "signature": "s"}],
        "tool_calls": [{"index": 0, "id": "c1", "function": call, "extra_content": {"google": 1}}],
    }
    parts = [
        {"text": "hm", "thought": True},
        {"functionCall": {"name": "f", "args": {"a": 1}}, "thoughtSignature": "s"},
    ]
    streamed = [event for index in range(3) for event in wire.anthropic_block(index, blocks[index], deltas[index])]
    events = [
        [wire.anthropic_start(cache_read_input_tokens=3), *streamed, *wire.anthropic_end("tool_use")],
        [*({"type": "response.output_item.done", "item": item} for item in output), wire.responses_end()],
        [wire.chat_chunk(**delta), wire.chat_chunk("tool_calls"), wire.chat_usage(total_tokens=20)],
        [wire.gemini_chunk(*parts, {"text": "é😀"}), wire.gemini_chunk(finish="STOP", thoughtsTokenCount=2)],
    ]
    plain = [
        {**wire.anthropic_start()["message"], "content": blocks, "stop_reason": "tool_use"},
        wire.responses_end(output=output)["response"],
        {**wire.chat_usage(), "choices": [{"message": delta, "finish_reason": "stop"}]},
        wire.gemini_chunk(*parts, finish="STOP"),
    ]
    error = b'event: error\r\ndata: {"message": "busy", "code": 503, "details": [{"retryDelay": "7s"}]}\r\n\r\n'
    for number, protocol in enumerate(wire.MODELS):
        start, end = wire.stream(protocol, "a\ud83d", "\ude00")
        thought = b"".join(wire.stream(protocol, " <thi", "nk>a</th", "ink>\n", "b"))
        for body in (
            start + end,
            thought,
            b"data: null\n\n" + start + end,
            error,
            start + error,
            wire.sse(*events[number]),
            json.dumps(plain[number]).encode(),
        ):
            yield bytes([(32, 9, 10, 239)[number]]) + body  # A byte that the splitter skips, and names the protocol.
