"""Builds responses in each protocol, and runs decoders and encoders on them."""

import json

from orchestrator.providers.protocols import DECODERS, ENCODERS
from orchestrator.providers.routes import resolve_route
from orchestrator.settings import ModelSettings

MODELS = {
    "anthropic": "anthropic:claude-sonnet-4-5",
    "openai-responses": "openai:gpt-5",
    "openai-chat": "openai-chat:gpt-5",
    "gemini": "gemini:gemini-3-pro",
}
DONE = b"data: [DONE]\n\n"


class Watcher:
    def __init__(self):
        self.seen, self.arrivals = [], 0

    def sending(self):
        self.seen.append("sending")

    def answering(self, provider_request_id):
        self.seen.append(f"answering {provider_request_id}")

    def receiving(self):
        self.arrivals += 1

    def text(self, delta):
        self.seen.append(delta)


def sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def anthropic_start(**usage):
    message = {"id": "msg_1", "model": "served", "usage": {"input_tokens": 10, "output_tokens": 1, **usage}}
    return {"type": "message_start", "message": message}


def anthropic_block(index, block, *deltas):
    start = {"type": "content_block_start", "index": index, "content_block": block}
    return [start, *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)]


def anthropic_end(reason="end_turn", **usage):
    delta = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5, **usage}}
    return [delta, {"type": "message_stop"}]


def chat_chunk(finish=None, **delta):
    return {"model": "served", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat_usage(**usage):
    return {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, **usage}}


def responses_end(status="completed", **fields):
    response = {"status": status, "model": "served", "usage": {"input_tokens": 10, "output_tokens": 5}, **fields}
    return {"type": f"response.{status}", "response": response}


def gemini_chunk(*parts, finish=None, **usage):
    return {
        "modelVersion": "served",
        "candidates": [{"content": {"parts": list(parts)}, "finishReason": finish}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5, **usage},
    }


def stream(protocol, *texts):
    """The two halves of a reply of 10 tokens in and 5 out: its text, then its end."""
    if protocol == "anthropic":
        deltas = ({"type": "text_delta", "text": text} for text in texts)
        return sse(anthropic_start(), *anthropic_block(0, {"type": "text", "text": ""}, *deltas)), sse(*anthropic_end())
    if protocol == "openai-chat":
        return sse(*(chat_chunk(content=text) for text in texts)), sse(chat_chunk("stop"), chat_usage()) + DONE
    if protocol == "openai-responses":
        return sse(*({"type": "response.output_text.delta", "delta": text} for text in texts)), sse(responses_end())
    return sse(*(gemini_chunk({"text": text}) for text in texts)), sse(gemini_chunk(finish="STOP"))


def decode(protocol, *chunks, origin="here", interruption=None, cap=100):
    """The ending, and the text that was shown on the way."""
    decoder = DECODERS[protocol](origin, cap)
    shown = [decoder.feed(chunk) for chunk in chunks]
    last, ending = decoder.finish(interruption)
    return ending, "".join([*shown, last])


def encoder_for(model, base_url=None, **settings):
    route = resolve_route(model, base_url)
    return ENCODERS[route.protocol](route, ModelSettings(**settings))


def body_of(encoder, *messages, system="", tools=(), cap=100, cache=False):
    encoded = [encoder.message(message, cache) for message in messages]
    return json.loads(encoder.body(encoder.head(system, tools, cache), list(filter(None, encoded)), cap))
