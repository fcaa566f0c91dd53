"""Gemini's generateContent, from the server's side."""

import base64
import re
from collections import Counter
from typing import Any

import orjson

from orchestrator.testing import schemas
from orchestrator.testing.conversation import Conversation, Invalid, Media, document
from orchestrator.testing.received import ReceivedRequest, Role
from orchestrator.testing.reply import Reply
from orchestrator.testing.script import Reject
from orchestrator.testing.wire.protocol import (
    EVENT_STREAM,
    Events,
    Json,
    Mark,
    as_object,
    data_event,
    data_of,
    model_in,
)

NAME = "gemini"
REQUEST_ID_HEADER = "x-request-id"
STREAM_TYPE = EVENT_STREAM
KEEP_ALIVE = b"\r\n"

_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b")
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def read(body: Json, conversation: Conversation) -> None:
    request = conversation.request
    request.model = model_in(request.path)
    if request.path.startswith("/vertex/"):
        conversation.options = {"vertex_tier": request.headers.get("x-vertex-ai-llm-shared-request-type", "standard")}
    config = _field(body, "generationConfig") or {}
    request.max_output_tokens, request.choices = (
        _field(config, "maxOutputTokens"),
        _field(config, "candidateCount") or 1,
    )
    for tool in body.get("tools") or ():
        for function in _field(tool, "functionDeclarations") or ():
            schema = _field(function, "parametersJsonSchema") or function.get("parameters")
            conversation.add_tool(function["name"], function.get("description"), schema)
        if _field(tool, "googleSearch") is not None:
            conversation.offer_search()
    _read_schema(config, conversation)
    for part in (_field(body, "systemInstruction") or {}).get("parts", ()):
        conversation.add_system(part["text"])
    # Calls need no id: the nth response with a function's name answers its nth call.
    called: Counter[str] = Counter()
    answered: Counter[str] = Counter()
    for index, content in enumerate(body["contents"]):
        if content.get("role", "user") not in ("user", "model"):
            raise Invalid("Please use a valid role: user, model.")
        if all(part == {"text": ""} for part in content.get("parts") or ()):
            raise Invalid(f"* GenerateContentRequest.contents[{index}].parts: contents.parts must not be empty.")
        role: Role = "assistant" if content.get("role") == "model" else "user"
        for position, part in enumerate(content["parts"]):
            if call := _field(part, "functionCall"):
                if not isinstance(call.get("args", {}), dict):
                    raise Invalid(f"Invalid value at 'contents[{index}].parts[{position}].function_call.args'")
                arguments_json = orjson.dumps(call.get("args", {})).decode()
                conversation.add_call(_numbered(call["name"], called), call["name"], arguments_json)
            elif result := _field(part, "functionResponse"):
                if result.get("parts") and _BEFORE_GEMINI_3.match(request.model):
                    raise Invalid("Multimodal function responses are not supported for this model.")
                conversation.add_result(
                    _numbered(result["name"], answered),
                    _result_text(result["response"]),
                    is_error="error" in result["response"],
                    media=[_media(one) for one in result.get("parts", ())],
                )
            elif _field(part, "inlineData") or _field(part, "fileData"):
                conversation.add_media(role, _media(part), new_message=position == 0)
            elif part.get("thought") or "toolCall" in part or "toolResponse" in part:
                conversation.add_reasoning(part.get("text", ""))
            else:
                conversation.add_text(role, part["text"], new_message=position == 0)
    conversation.finish(
        unanswered="Please ensure that the number of function response parts is equal to the number of function "
        "call parts of the function call turn ({}).",
        unexpected="Please ensure that function response turn comes immediately after a function call turn ({}).",
    )


def _read_schema(config: Json, conversation: Conversation) -> None:
    request, schema = conversation.request, _field(config, "responseJsonSchema") or _field(config, "responseSchema")
    if schema and conversation.take_schema(schema):
        if _field(config, "responseMimeType") not in ("application/json", "text/x.enum"):
            raise Invalid("A response schema with a response mime type of 'text/plain' is unsupported.")
        if (request.tools or request.web_search) and _BEFORE_GEMINI_3.match(request.model):
            raise Invalid("Function calling with a response mime type: 'application/json' is unsupported")
        schemas.check_gemini(schema)


def _media(part: Json) -> Media:
    blob = _field(part, "inlineData") or _field(part, "fileData")
    if _field(blob, "mimeType") != "application/pdf":
        return "image"
    return document(_field(blob, "displayName"), blob.get("data"))


def _field(holder: Json, name: str) -> Any:
    """Read a field under either spelling of its name, as the API does."""
    return holder[name] if name in holder else holder.get(re.sub("(?=[A-Z])", "_", name).lower())


def _numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return f"{name}_{seen[name]}"


def _result_text(response: Json) -> str:
    match list(response.values()):
        case [str(text)]:
            return text
    return orjson.dumps(response).decode()


def check_window(request: ReceivedRequest, window_tokens: int) -> None:
    if request.context_tokens > window_tokens:
        raise Invalid(
            f"The input token count ({request.context_tokens}) exceeds the maximum number of tokens allowed "
            f"({window_tokens})."
        )


def stream(reply: Reply) -> Events:
    usage = reply.usage
    # Searches' input is told apart from the prompt's. All that was read from the cache counts as the prompt's.
    searched = usage.input_tokens - reply.first_call.input_tokens
    prompt = usage.all_input_tokens - searched
    provisional: Json = {"promptTokenCount": prompt, "totalTokenCount": prompt}
    final = provisional | {
        "toolUsePromptTokenCount": searched,
        "cachedContentTokenCount": usage.cache_read_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.all_input_tokens + usage.output_tokens,
    }
    if asked := reply.options.get("vertex_tier"):
        tier = reply.service_tier or asked
        final["trafficType"] = "ON_DEMAND" if tier == "standard" else f"ON_DEMAND_{tier}".upper()
    else:
        final["serviceTier"] = reply.service_tier

    def chunk(part: Json, counts: Json = provisional, **ending: object) -> bytes:
        content = {"role": "model", "parts": [part]}
        candidates = [{"content": content, "index": index, **ending} for index in range(reply.choices)]
        data: Json = {"candidates": candidates, "modelVersion": reply.model, "responseId": f"req_{reply.id}"}
        if reply.reports_usage:
            data["usageMetadata"] = {name: value for name, value in counts.items() if value}
        return data_event(data, b"\r\n")

    yield Mark.AFTER_OPENING
    signature = {}
    if reply.reasoning:
        signature["thoughtSignature"] = base64.b64encode(f"signature_{reply.id}".encode()).decode()
    for piece in reply.pieces(reply.reasoning):
        yield chunk({"text": piece, "thought": True})
        yield Mark.AFTER_REASONING
    if reply.before_search:  # Only then does a stream show where the search fell.
        yield chunk({"text": reply.before_search})
        for side in ("toolCall", "toolResponse") if reply.searches else ():
            yield chunk({side: {"id": reply.id, "toolType": "GOOGLE_SEARCH_WEB"}})
    for piece in reply.pieces(reply.text):
        yield chunk({"text": piece})
        yield Mark.AFTER_TEXT
    finish_reason = "MALFORMED_FUNCTION_CALL" if reply.stops_for_calls and not reply.calls else "STOP"
    for call in reply.calls:
        arguments = as_object(call.arguments_json)
        if arguments is None:  # calls arrive whole or not at all
            finish_reason = "MALFORMED_FUNCTION_CALL"
            break
        function = {"name": call.name, "args": arguments}
        yield chunk({"functionCall": function | ({"id": call.id} if reply.repeats_calls else {}), **signature})
        if reply.repeats_calls:
            yield chunk({"functionCall": function | {"id": call.id}})
        yield Mark.AFTER_ARGUMENTS
        signature = {}
    yield Mark.BEFORE_END
    ending = {"groundingMetadata": _grounding(reply)} if reply.searches else {}
    yield chunk(
        {"text": "", **signature}, final, finishReason="MAX_TOKENS" if reply.capped else finish_reason, **ending
    )


def _grounding(reply: Reply) -> Json:
    grounding: Json = {"webSearchQueries": [search.query for search in reply.searches]}
    if pages := [page for search in reply.searches for page in search.pages]:
        grounding["groundingChunks"] = [{"web": {"uri": page.url, "title": page.title}} for page in pages]
    if reply.text and reply.cited:
        start = len(reply.before_search.encode())
        segment = {"startIndex": start, "endIndex": start + len(reply.text.encode()), "text": reply.text}
        indices = [index for index, page in enumerate(pages) if page.cited]
        grounding["groundingSupports"] = [{"segment": segment, "groundingChunkIndices": indices}]
    return grounding


def whole(reply: Reply) -> Json:
    chunks = data_of(stream(reply))
    candidate: Json = {}
    parts: list[Json] = []
    for chunk in chunks:
        candidate |= chunk["candidates"][0]
        (part,) = candidate["content"]["parts"]
        if parts and "text" in part and parts[-1].keys() == part.keys() - {"thoughtSignature"}:
            parts[-1] = part | {"text": parts[-1]["text"] + part["text"]}
        elif part != {"text": ""}:
            parts.append(part)
    candidate["content"]["parts"] = parts
    return chunks[-1] | {"candidates": [candidate | {"index": index} for index in range(reply.choices)]}


def error(status: int, message: str, code: str | None) -> Json:
    name = _STATUSES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
    return {"error": {"code": status, "message": message, "status": name}}


def error_events(reply: Reply, step: Reject) -> bytes:
    return data_event(error(step.status, step.message, step.code), b"\r\n")
