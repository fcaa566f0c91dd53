"""Anthropic Messages, from the server's side."""

import re
from dataclasses import replace
from typing import Any

import orjson

from orchestrator.testing.cache import LIFE_SECONDS, MAX_BREAKPOINTS
from orchestrator.testing.conversation import Conversation, Invalid
from orchestrator.testing.received import ReceivedRequest, Role
from orchestrator.testing.reply import Reply
from orchestrator.testing.script import Reject
from orchestrator.testing.wire.protocol import Events, Json, Mark, as_object, data_of, named_event

NAME = "anthropic"
REQUEST_ID_HEADER = "request-id"
KEEP_ALIVE = named_event("ping")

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
    request.model, request.max_output_tokens = body["model"], body["max_tokens"]
    if "anthropic-version" not in request.headers:
        raise Invalid("anthropic-version: header is required")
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
        end_block("tools", tool)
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
            conversation.add_image(role, new_message=new_message)
        case "thinking" | "redacted_thinking", "assistant":
            if "cache_control" in block:
                raise Invalid("messages: thinking.cache_control: Extra inputs are not permitted")
            if not (block.get("signature") or block.get("data")):
                raise Invalid("messages: Invalid `signature` in `thinking` block")
            conversation.add_reasoning(block.get("thinking", ""))
        case "server_tool_use" | "web_search_tool_result", "assistant":
            conversation.add_reasoning("")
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
                images=sum(part["type"] == "image" for part in parts),
            )
        case kind, _:
            raise Invalid(f"messages: a `{kind}` block is not accepted in a message with the role `{role}`")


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
    if tokens > window_tokens:
        raise Invalid(f"prompt is too long: {tokens} tokens > {window_tokens} maximum")
    if tokens + cap > window_tokens:
        raise Invalid(
            f"input length and `max_tokens` exceed context limit: {tokens} + {cap} > {window_tokens}, "
            "decrease input length or `max_tokens` and try again"
        )


def stream(reply: Reply) -> Events:
    usage = reply.usage
    counts = {
        "input_tokens": usage.input_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
    }
    message: Json = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": reply.model}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None}
    if reply.reports_usage:
        message["usage"] = counts | {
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
    stop_reason = "max_tokens" if reply.capped else "tool_use" if reply.stops_for_calls else "end_turn"
    ending: Json = {"delta": {"stop_reason": stop_reason, "stop_sequence": None}}
    if reply.reports_usage:
        ending["usage"] = counts | {"output_tokens": usage.output_tokens, **reply.charge}
        if usage.reasoning_tokens:
            ending["usage"]["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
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
            case "content_block_delta":
                block, delta = message["content"][-1], event["delta"]
                block |= {name: block.get(name, "") + piece for name, piece in delta.items() if name != "type"}
            case "content_block_stop" if "partial_json" in (block := message["content"][-1]):
                block["input"] = as_object(block.pop("partial_json")) or {}
            case "message_delta":
                message |= event["delta"]
                message.get("usage", {}).update(event.get("usage", {}))
    return message


def _content(reply: Reply) -> list[tuple[Json, list[Json], Mark | None]]:
    content: list[tuple[Json, list[Json], Mark | None]] = []
    if reply.reasoning:
        deltas = [
            {"type": "thinking_delta", "thinking": reply.reasoning},
            {"type": "signature_delta", "signature": f"signature_{reply.id}"},
        ]
        content.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas, None))
    if reply.before_search is not None:
        search = f"srvtoolu_{reply.id}"
        content += [
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": reply.before_search}], None),
            ({"type": "server_tool_use", "id": search, "name": "web_search", "input": {"query": "news"}}, [], None),
            ({"type": "web_search_tool_result", "tool_use_id": search, "content": []}, [], None),
        ]
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in reply.pieces(reply.text)]
        content.append(({"type": "text", "text": ""}, deltas, Mark.AFTER_TEXT))
    for call in reply.calls:
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in reply.pieces(call.arguments_json)]
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        content.append((block, deltas, Mark.AFTER_ARGUMENTS))
    return content + content[-len(reply.calls) :] if reply.repeats_calls and reply.calls else content


def error(status: int, message: str, code: str | None) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_events(reply: Reply, step: Reject) -> bytes:
    return named_event("error", **error(step.status, step.message, step.code))
