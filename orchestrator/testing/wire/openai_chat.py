"""OpenAI Chat Completions, from the server's side."""

import time

from orchestrator.testing import schemas
from orchestrator.testing.conversation import Conversation, Invalid, Media, document
from orchestrator.testing.received import ReceivedDocument, ReceivedRequest
from orchestrator.testing.reply import Reply
from orchestrator.testing.script import Reject
from orchestrator.testing.wire.anthropic import check_breakpoints, ttl_of
from orchestrator.testing.wire.protocol import EVENT_STREAM, Events, Json, Mark, data_event

NAME = "openai-chat"
REQUEST_ID_HEADER = "x-request-id"
STREAM_TYPE = EVENT_STREAM
KEEP_ALIVE = b": PROCESSING\n\n"

_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"} | dict.fromkeys((503, 529), "server_is_overloaded")
_ERROR_TYPES = {429: "requests"} | dict.fromkeys((503, 529), "service_unavailable_error")


def read(body: Json, conversation: Conversation) -> None:
    request = conversation.request
    request.model = body["model"]
    request.max_output_tokens = next((body[name] for name in _cap_fields(request) if body.get(name) is not None), None)
    request.choices = body.get("n") or 1
    # Mistral takes no stream_options, and reports usage unasked.
    conversation.wants_usage = (
        not request.streams
        or request.path.startswith("/mistral/")
        or bool((body.get("stream_options") or {}).get("include_usage"))
    )
    if body.get("stream_options") and not request.streams:
        raise Invalid("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
    # OpenRouter passes markers on to Claude, which caches nothing without them.
    caches = request.is_for_openrouter and "claude" in request.model
    _read_schema(body.get("response_format") or {}, conversation)
    if "web_search_options" in body or request.model.endswith(":online"):
        conversation.offer_search()
    for tool in body.get("tools") or ():
        if tool.get("type") == "openrouter:web_search":
            limits = tool.get("parameters") or {}
            conversation.offer_search(limits.get("max_uses"), limits.get("allowed_domains"))
        if "function" not in tool:  # One that the provider runs.
            continue
        function = tool["function"]
        conversation.add_tool(function["name"], function.get("description"), function.get("parameters"))
        if caches:
            conversation.add_block(function, ttl_of(tool))
    for index, message in enumerate(body["messages"]):
        if message.get("content") in (None, []) and not message.get("tool_calls"):
            raise Invalid(f"Invalid value for 'messages[{index}].content': expected a string or a non-empty array.")
        _read_message(conversation, message)
        if caches:
            _add_block(conversation, message)
    check_breakpoints(conversation)
    conversation.finish(
        unanswered="An assistant message with 'tool_calls' must be followed by tool messages responding to each "
        "'tool_call_id'. The following tool_call_ids did not have response messages: {}",
        unexpected="Invalid parameter: messages with role 'tool' must be a response to a preceding message with "
        "'tool_calls'; '{}' is not.",
    )


def _read_schema(form: Json, conversation: Conversation) -> None:
    request = conversation.request
    if form.get("type") != "json_schema":
        return
    if request.path.startswith("/deepseek/"):
        raise Invalid("This response_format type is unavailable now")
    # A local server turns any schema into a grammar.
    is_local = request.path.startswith(("/ollama/", "/llamacpp/"))
    if conversation.take_schema(form["json_schema"]["schema"]) and not is_local:
        schemas.check_openai(form["json_schema"], request.model)


def file_of(given: Json) -> ReceivedDocument:
    """A file as both of OpenAI's protocols carry it."""
    if "file_data" not in given:
        return document(given.get("filename"), None)
    head, _, encoded = given["file_data"].partition(";base64,")
    if not (head.startswith("data:") and encoded):
        raise Invalid("Invalid 'file_data': expected a base64-encoded data URL.", code="invalid_value")
    return document(given["filename"], encoded)


def _cap_fields(request: ReceivedRequest) -> tuple[str, ...]:
    """The fields that this server reads an output cap from, in order of precedence."""
    if request.path.startswith(("/deepseek/", "/ollama/")):
        return ("max_tokens",)
    return ("n_predict",) * request.path.startswith("/llamacpp/") + ("max_completion_tokens", "max_tokens")


def _read_message(conversation: Conversation, message: Json) -> None:
    role, content = message["role"], message.get("content") or ""
    parts: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if role in ("system", "developer"):
        conversation.add_system("".join(part["text"] for part in parts))
    elif role == "tool":
        conversation.add_result(message["tool_call_id"], "".join(part["text"] for part in parts))
    elif role in ("user", "assistant"):
        for position, part in enumerate(parts):
            if part["type"] in ("image_url", "file"):
                media: Media = file_of(part["file"]) if part["type"] == "file" else "image"
                conversation.add_media(role, media, new_message=position == 0)
            else:
                conversation.add_text(role, part["text"], new_message=position == 0)
        if reasoning := message.get("reasoning_content"):
            conversation.add_reasoning(reasoning)
        for call in message.get("tool_calls") or ():
            conversation.add_call(call["id"], call["function"]["name"], call["function"]["arguments"])
    else:
        raise Invalid(f"Invalid value: '{role}' is not a role.", code="invalid_value")


def _add_block(conversation: Conversation, message: Json) -> None:
    content = message.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    identity = [
        message["role"],
        [part.get("text") or part.get("image_url") or part.get("file") for part in parts],
        message.get("tool_calls"),
    ]
    is_run = message["role"] == "tool" and len(conversation.request.messages[-1].results) > 1
    conversation.add_block(identity, ttl_of(parts[-1]), continues_run=is_run)


def check_window(request: ReceivedRequest, window_tokens: int) -> None:
    tokens, cap = request.context_tokens, request.max_output_tokens or 0
    if tokens + cap > window_tokens:
        raise Invalid(
            f"This model's maximum context length is {window_tokens} tokens. However, you requested {tokens + cap} "
            f"tokens ({tokens} in the messages, {cap} in the completion).",
            code="context_length_exceeded",
        )


def _envelope(reply: Reply) -> Json:
    return {
        "id": f"{'gen' if reply.is_openrouters else 'chatcmpl'}-{reply.id}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": reply.model,
        "service_tier": reply.service_tier or "default",
    }


def stream(reply: Reply) -> Events:
    envelope = _envelope(reply)

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        choices = ({"index": index, "delta": delta, "finish_reason": finish_reason} for index in range(reply.choices))
        return b"".join(data_event(envelope | {"choices": [choice], "usage": None}) for choice in choices)

    yield chunk({"role": "assistant", "content": "" if reply.text else None})
    yield Mark.AFTER_OPENING
    for piece in reply.pieces(reply.reasoning):
        yield chunk({"reasoning_content": piece})
        yield Mark.AFTER_REASONING
    if reply.before_search:
        yield chunk({"content": reply.before_search})
    if traces := _search_traces(reply):
        yield chunk(traces)
    for piece in reply.pieces(reply.text):
        yield chunk({"content": piece})
        yield Mark.AFTER_TEXT
    for index, call in enumerate(reply.calls):
        function = {"name": call.name, "arguments": ""}
        yield chunk({"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]})
        for piece in reply.pieces(call.arguments_json):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
            yield Mark.AFTER_ARGUMENTS
    for index, call in enumerate(reply.calls if reply.repeats_calls else ()):
        function = {"name": call.name, "arguments": call.arguments_json}
        yield chunk({"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]})
    yield Mark.BEFORE_END
    yield chunk({}, _finish_reason(reply))
    if reply.reports_usage:
        yield data_event(envelope | {"choices": [], "usage": _counts(reply)})
    yield b"data: [DONE]\n\n"


def whole(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.before_search + reply.text or None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    message |= _search_traces(reply)
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in reply.calls
        ]
    choice = {"message": message, "finish_reason": _finish_reason(reply)}
    choices = [{"index": index, **choice} for index in range(reply.choices)]
    usage = {"usage": _counts(reply)} if reply.reports_usage else {}
    return _envelope(reply) | {"object": "chat.completion", "choices": choices, **usage}


def _search_traces(reply: Reply) -> Json:
    """The fields that show searches. OpenAI and OpenRouter give only cited pages; Groq alone shows where a search
    fell."""
    traces: Json = {}
    if reply.before_search and reply.searches:
        traces["executed_tools"] = [{"index": 0, "type": "search", "arguments": "{}"}]
    for page in reply.cited:
        citation = {"url": page.url, "title": page.title, "start_index": 0, "end_index": 0}
        citation |= {"content": page.text} if reply.is_openrouters else {}
        traces.setdefault("annotations", []).append({"type": "url_citation", "url_citation": citation})
    return traces


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.capped else "tool_calls" if reply.stops_for_calls else "stop"


def _counts(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.all_input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.all_input_tokens + usage.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        **({"server_tool_use_details": {"web_search_requests": usage.web_searches}} if usage.web_searches else {}),
        **reply.charge,
    }


def error(status: int, message: str, code: str | None) -> Json:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code or _ERROR_CODES.get(status)}}


def error_events(reply: Reply, step: Reject) -> bytes:
    if not reply.is_openrouters:
        return data_event(error(step.status, step.message, step.code))
    choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
    return data_event(_envelope(reply) | {"error": {"code": step.status, "message": step.message}, "choices": [choice]})
