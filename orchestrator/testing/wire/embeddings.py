"""OpenAI's and Gemini's embeddings, from the server's side. A vector depends on its input alone."""

import base64
import hashlib
import struct
from typing import Any

import orjson

from orchestrator.testing.conversation import Conversation, Invalid
from orchestrator.testing.received import ReceivedRequest
from orchestrator.testing.reply import Reply
from orchestrator.testing.wire import gemini
from orchestrator.testing.wire.protocol import Json, model_in

DIMENSIONS = 8
MAX_DIMENSIONS = 4_096


def read(body: Json, conversation: Conversation, window_tokens: int) -> None:
    """Read an embeddings request. Each input becomes a user's message, and must fit the window by itself."""
    request = conversation.request
    request.model = model_in(request.path) if request.protocol == gemini.NAME else body["model"]
    for given, dimensions in _inputs(request, body):
        if not (given and 0 < dimensions <= MAX_DIMENSIONS):
            raise Invalid(f"An input may not be empty, and a vector has 1 to {MAX_DIMENSIONS} dimensions.")
        before = request.context_tokens
        conversation.add_text("user", given if isinstance(given, str) else "", new_message=True)
        request.context_tokens += 0 if isinstance(given, str) else len(given)
        if request.context_tokens - before > window_tokens:
            raise Invalid(f"This model's maximum context length is {window_tokens} tokens.")
    conversation.finish(unanswered="", unexpected="")


def whole(request: ReceivedRequest, reply: Reply) -> Json:
    body, tokens = request.json, reply.usage.input_tokens
    vectors = [_vector(given, dimensions) for given, dimensions in _inputs(request, body)]
    if request.protocol == gemini.NAME:
        embeddings = [{"values": vector} for vector in vectors]
        document: Json = {"embeddings": embeddings} if "requests" in body else {"embedding": embeddings[0]}
        return document | ({"usageMetadata": {"promptTokenCount": tokens}} if reply.reports_usage else {})
    encode = _base64 if body.get("encoding_format") == "base64" else list
    data = [{"object": "embedding", "index": index, "embedding": encode(one)} for index, one in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, **reply.charge}
    return {"object": "list", "data": data, "model": reply.model} | ({"usage": usage} if reply.reports_usage else {})


def _inputs(request: ReceivedRequest, body: Json) -> list[tuple[Any, int]]:
    """Each text or list of tokens, with the length of its vector."""
    if request.protocol == gemini.NAME:
        return [
            ("".join(part["text"] for part in one["content"]["parts"]), one.get("outputDimensionality", DIMENSIONS))
            for one in body.get("requests", [body])
        ]
    given = body["input"]
    is_one = isinstance(given, str) or all(isinstance(token, int) for token in given)
    return [(one, body.get("dimensions") or DIMENSIONS) for one in ([given] if is_one else given)]


def _vector(given: object, dimensions: int) -> list[float]:
    return [(byte - 128) / 128 for byte in hashlib.shake_128(orjson.dumps(given)).digest(dimensions)]


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
