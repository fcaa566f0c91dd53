"""Anthropic Messages, from the server's side."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import orjson

from actors.usage import Usage
from orchestrator.testing import schemas
from orchestrator.testing.cache import LIFE_SECONDS, MAX_BREAKPOINTS
from orchestrator.testing.conversation import Conversation, Invalid, Media, document
from orchestrator.testing.received import ReceivedRequest, Role
from orchestrator.testing.reply import Reply
from orchestrator.testing.script import Page, Reject
from orchestrator.testing.searching import ReplySearch
from orchestrator.testing.wire.protocol import (
    EVENT_STREAM,
    Events,
    Json,
    Mark,
    as_object,
    data_of,
    model_in,
    named_event,
)

NAME = "anthropic"
REQUEST_ID_HEADER = "request-id"
STREAM_TYPE = EVENT_STREAM
KEEP_ALIVE = named_event("ping")
CITED_CHARACTERS = 150

_Block: TypeAlias = tuple[Json, list[Json], Mark | None]  # as it starts, its deltas, and the mark after each

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def read(body: Json, conversation: Conversation) -> None:
    request = conversation.request
    if request.path.startswith("/vertex/"):
        named = model_in(request.path)
        if named != "count-tokens" and "model" in body:
            raise Invalid("model: Extra inputs are not permitted")
        read_at_cloud(body, conversation, body["model"] if named == "count-tokens" else named)
    elif "anthropic-version" in request.headers:
        _read(body, conversation, body["model"])
    else:
        raise Invalid("anthropic-version: header is required")


def read_at_cloud(body: Json, conversation: Conversation, model: str) -> None:
    """Read a request in a cloud's form, where the path names the model and the body names the version."""
    if "anthropic_version" not in body:
        raise Invalid("anthropic_version: Field required")
    _read(body, conversation, model)


def _read(body: Json, conversation: Conversation, model: str) -> None:
    request = conversation.request
    request.model, request.max_output_tokens = model, body["max_tokens"]
    conversation.options = {name: body[name] for name in ("speed", "inference_geo") if body.get(name)}
    last_kind = None

    def end_block(place: object, block: Json) -> None:
        nonlocal last_kind
        content = {key: value for key, value in block.items() if key != "cache_control"}
        kind = block.get("type")
        continues_run = kind == last_kind and kind in ("tool_use", "tool_result")
        conversation.add_block((place, content), ttl_of(block), continues_run=continues_run)
        last_kind = kind

    for tool in body.get("tools") or ():
        conversation.add_tool(tool.get("name") or tool["type"], tool.get("description"), tool.get("input_schema"))
        if tool.get("type", "").startswith("web_search_"):
            conversation.offer_search(tool.get("max_uses"), tool.get("allowed_domains"))
        end_block("tools", tool)
    if (form := (body.get("output_config") or {}).get("format")) and conversation.take_schema(form["schema"]):
        if extra := form.keys() - {"type", "schema"}:
            raise Invalid(f"output_config.format.{min(extra)}: Extra inputs are not permitted")
        schemas.check_anthropic(form["schema"], request.model)
        end_block("format", form)
    for block in _blocks(body.get("system")):
        conversation.add_system(_text(block))
        end_block("system", block)
    # A change to either setting leaves the tools and the system prompt cached, but no message.
    settings = (body.get("tool_choice"), body.get("thinking"))
    for index, message in enumerate(body["messages"]):
        role, blocks = message["role"], _blocks(message["content"])
        if role == "system" and index:  # A beta lets it come later in a conversation.
            for block in blocks:
                conversation.add_system(block.get("text", ""))
                end_block((role, settings), block)
            continue
        if role not in ("user", "assistant"):
            raise Invalid(f"messages.{index}.role: Input should be 'user' or 'assistant'")
        if not blocks and (role == "user" or index < len(body["messages"]) - 1):
            raise Invalid(
                f"messages.{index}: all messages must have non-empty content "
                "except for the optional final assistant message"
            )
        # A search may wait beside calls of the client's own tools, but not beyond their results.
        if role == "user" and conversation.open_searches and any(block["type"] != "tool_result" for block in blocks):
            raise Invalid(
                f"messages.{index - 1}: `web_search` tool use with id `{min(conversation.open_searches)}` was found "
                "without a corresponding `web_search_tool_result` block"
            )
        for position, block in enumerate(blocks):
            _read_block(conversation, role, block, new_message=position == 0)
            end_block((role, settings), block)
    conversation.finish(
        unanswered="messages: `tool_use` ids were found without `tool_result` blocks immediately after: {}.",
        unexpected="messages: unexpected `tool_use_id` found in `tool_result` blocks: {}.",
    )
    if ttl := ttl_of(body):
        conversation.blocks[-1] = replace(conversation.blocks[-1], ttl=ttl)
    check_breakpoints(conversation)


def _read_block(conversation: Conversation, role: Role, block: Json, *, new_message: bool) -> None:
    match block["type"], role:
        case "text", _:
            conversation.add_text(role, _text(block), new_message=new_message)
        case "image" | "document", "user":
            conversation.add_media(role, _media(block), new_message=new_message)
        case "thinking" | "redacted_thinking", "assistant":
            if "cache_control" in block:
                raise Invalid("messages: thinking.cache_control: Extra inputs are not permitted")
            if not (block.get("signature") or block.get("data")):
                raise Invalid("messages: Invalid `signature` in `thinking` block")
            conversation.add_reasoning(block.get("thinking", ""))
        case "server_tool_use", "assistant":
            conversation.add_reasoning(query := block["input"].get("query", ""))
            if block["name"] == "web_search":
                conversation.open_searches[block["id"]] = query
        case "web_search_tool_result", "assistant":
            _read_search_result(conversation, block)
        case "tool_use", "assistant":
            if not isinstance(block["input"], dict):
                raise Invalid("messages: tool_use.input: Input should be a valid dictionary")
            if not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
                raise Invalid("messages: tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
            conversation.add_call(block["id"], block["name"], orjson.dumps(block["input"]).decode())
        case "tool_result", "user":
            parts = _blocks(block.get("content"))
            if block.get("is_error") and not parts:
                raise Invalid("messages: tool_result: content cannot be empty if `is_error` is true")
            conversation.add_result(
                block["tool_use_id"],
                "".join(part.get("text", "") for part in parts),
                is_error=bool(block.get("is_error")),
                media=[_media(part) for part in parts if part["type"] in ("image", "document")],
            )
        case kind, _:
            raise Invalid(f"messages: a `{kind}` block is not accepted in a message with the role `{role}`")


def _media(block: Json) -> Media:
    if block["type"] == "image":
        return "image"
    source = block["source"]
    if source["type"] == "base64" and source["media_type"] != "application/pdf":
        raise Invalid("messages: document.source.base64.media_type: Input should be 'application/pdf'")
    return document(block.get("title"), source["data"] if source["type"] == "base64" else None)


def _read_search_result(conversation: Conversation, block: Json) -> None:
    if conversation.open_searches.pop(block["tool_use_id"], None) is None:
        raise Invalid(
            f"messages: unexpected `tool_use_id` found in `web_search_tool_result` blocks: {block['tool_use_id']}."
        )
    for page in block["content"] if isinstance(block["content"], list) else ():
        try:
            text = base64.b64decode(page["encrypted_content"], validate=True).decode()
        except ValueError:
            raise Invalid("messages: Invalid `encrypted_content` in `search_result` block") from None
        conversation.add_reasoning(page["title"] + page["url"] + text)


def _blocks(content: Any) -> list[Json]:
    if not content:
        return []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _text(block: Json) -> str:
    text: str = block["text"]
    if not text.strip():
        raise Invalid(f"text content blocks must {'contain non-whitespace text' if text else 'be non-empty'}")
    return text


def ttl_of(holder: Json) -> str | None:
    control = holder.get("cache_control")
    if control is None:
        return None
    ttl: str = control.get("ttl", "5m")
    if control["type"] != "ephemeral" or ttl not in LIFE_SECONDS:
        raise Invalid("cache_control: type should be 'ephemeral', and ttl '5m' or '1h'")
    return ttl


def check_breakpoints(conversation: Conversation) -> None:
    ttls = [block.ttl for block in conversation.blocks if block.ttl]
    if len(ttls) > MAX_BREAKPOINTS:
        raise Invalid(f"A maximum of {MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(ttls)}.")
    if ttls != sorted(ttls, key=LIFE_SECONDS.__getitem__, reverse=True):
        raise Invalid("a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block")


def check_window(request: ReceivedRequest, window_tokens: int) -> None:
    tokens, cap = request.context_tokens, request.max_output_tokens or 0
    if sum(one.pages for one in request.documents) > (max_pages := 600 if window_tokens > 200_000 else 100):
        raise Invalid(f"A maximum of {max_pages} PDF pages may be provided.")
    if tokens > window_tokens:
        raise Invalid(f"prompt is too long: {tokens} tokens > {window_tokens} maximum")
    if tokens + cap > window_tokens:
        raise Invalid(
            f"input length and `max_tokens` exceed context limit: {tokens} + {cap} > {window_tokens}, "
            "decrease input length or `max_tokens` and try again"
        )


def _input_counts(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
    }


def stream(reply: Reply) -> Events:
    usage = reply.usage
    message: Json = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": reply.model}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None}
    if reply.reports_usage:
        message["usage"] = _input_counts(reply.first_call) | {
            "cache_creation": {
                "ephemeral_5m_input_tokens": usage.cache_write_tokens - usage.cache_write_1h_tokens,
                "ephemeral_1h_input_tokens": usage.cache_write_1h_tokens,
            },
            "output_tokens": min(usage.output_tokens, 1),
            "service_tier": reply.service_tier or "standard",
            **reply.options,
        }
    yield named_event("message_start", message=message)
    yield KEEP_ALIVE
    yield Mark.AFTER_OPENING
    for index, (block, deltas, mark) in enumerate(_content(reply)):
        yield named_event("content_block_start", index=index, content_block=block)
        for delta in deltas:
            yield named_event("content_block_delta", index=index, delta=delta)
            if mark:
                yield mark
        yield named_event("content_block_stop", index=index)
    yield Mark.BEFORE_END
    stops = {"max_tokens": reply.capped, "tool_use": reply.stops_for_calls, "pause_turn": reply.paused}
    stop_reason = next((reason for reason, holds in stops.items() if holds), "end_turn")
    ending: Json = {"delta": {"stop_reason": stop_reason, "stop_sequence": None}}
    if reply.reports_usage:
        ending["usage"] = _input_counts(usage) | {"output_tokens": usage.output_tokens, **reply.charge}
        if usage.reasoning_tokens:
            ending["usage"]["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
        if reply.searches:
            ending["usage"]["server_tool_use"] = {"web_search_requests": usage.web_searches, "web_fetch_requests": 0}
    yield named_event("message_delta", **ending)
    yield named_event("message_stop")


def whole(reply: Reply) -> Json:
    message: Json = {}
    for event in data_of(stream(reply)):
        match event["type"]:
            case "message_start":
                message = event["message"]
            case "content_block_start":
                message["content"].append(event["content_block"])
            case "content_block_delta" if "citation" in event["delta"]:
                message["content"][-1]["citations"].append(event["delta"]["citation"])
            case "content_block_delta":
                block, delta = message["content"][-1], event["delta"]
                block |= {name: block.get(name, "") + piece for name, piece in delta.items() if name != "type"}
            case "content_block_stop" if "partial_json" in (block := message["content"][-1]):
                block["input"] = as_object(block.pop("partial_json")) or {}
            case "message_delta":
                message |= event["delta"]
                message.get("usage", {}).update(event.get("usage", {}))
    return message


def _content(reply: Reply) -> list[_Block]:
    content = [block for search in reply.searches if search.is_resumed for block in _search(reply, search)]
    if reply.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in reply.pieces(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": f"signature_{reply.id}"})
        content.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas, Mark.AFTER_REASONING))
    if reply.before_search:
        content.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": reply.before_search}], None))
    content += [block for search in reply.searches if not search.is_resumed for block in _search(reply, search)]
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in reply.pieces(reply.text)]
        citations = [{"type": "citations_delta", "citation": _citation(page)} for page in reply.cited]
        block: Json = {"type": "text", "text": ""} | ({"citations": []} if citations else {})
        content.append((block, citations + deltas, Mark.AFTER_TEXT))
    for call in reply.calls:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        content.append((block, _input_deltas(reply, call.arguments_json), Mark.AFTER_ARGUMENTS))
    return content + content[-len(reply.calls) :] if reply.repeats_calls and reply.calls else content


def _input_deltas(reply: Reply, arguments_json: str) -> list[Json]:
    return [{"type": "input_json_delta", "partial_json": piece} for piece in reply.pieces(arguments_json)]


def _search(reply: Reply, search: ReplySearch) -> Iterator[_Block]:
    if not search.is_resumed:
        block = {"type": "server_tool_use", "id": search.id, "name": "web_search", "input": {}}
        yield block, _input_deltas(reply, orjson.dumps({"query": search.query}).decode()), None
    if not search.is_pending:
        refusal = {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}
        pages = [
            {"type": "web_search_result", "title": page.title, "url": page.url, "page_age": None}
            | {"encrypted_content": _sealed(page.text)}
            for page in search.pages
        ]
        content = refusal if search.is_refused else pages
        yield {"type": "web_search_tool_result", "tool_use_id": search.id, "content": content}, [], None


def _citation(page: Page) -> Json:
    place = {"type": "web_search_result_location", "url": page.url, "title": page.title}
    return place | {"cited_text": page.text[:CITED_CHARACTERS], "encrypted_index": _sealed(page.url)}


def _sealed(text: str) -> str:
    """Encode a text so that it is opaque to a client, and readable when it is echoed."""
    return base64.b64encode(text.encode()).decode()


def error(status: int, message: str, code: str | None) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_events(reply: Reply, step: Reject) -> bytes:
    return named_event("error", **error(step.status, step.message, step.code))
