"""Writes Chat Completions, in the dialect of the server at the other end."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import orjson

from actors.messages import Image, Part, Reply, ToolCall, ToolResult, ToolResults, ToolSpec
from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.advice import TOOLS_NEED_NO_THINKING
from orchestrator.providers.encoders.dialects import NEW_CAP, OLD_CAP, dialect_of
from orchestrator.providers.encoders.encoder import (
    CACHE_MARKER,
    Encoder,
    data_url,
    files_after,
    has_tools,
    pdf_name,
    result_text,
    text_before_files,
    thinking_budget,
    valid_arguments,
    valid_id,
    valid_name,
)
from orchestrator.providers.wire_json import Json, dump, present
from orchestrator.settings import ModelSettings

_REFUSED_FIELD = re.compile(
    r"same time|\bboth\b|simultaneous|mutually|unsupported|unrecognized|unknown|not (supported|permitted|allowed)",
    re.IGNORECASE,
)
_IDS = {"openai": (re.compile(r".{1,40}"), 24), "mistral": (re.compile(r"[a-zA-Z0-9]{9}"), 9)}
_ANY_ID = (re.compile(r".+"), 24)


class ChatEncoder(Encoder):
    """The encoder of Chat Completions requests."""

    path = "/chat/completions"
    _messages_field = "messages"

    def __init__(self, route: Route, settings: ModelSettings) -> None:
        super().__init__(route, settings)
        dialect = dialect_of(route)
        self._dialect, self._cap_fields = dialect.name, dialect.cap_fields
        self._has_markers = self._dialect == "openrouter" and models.is_of(models.CACHES_ONLY_AT_MARKERS, route.model)
        # A server of open models may be given any name for one, such as a hosted model's.
        self._alternates = not (self._dialect == "openai" or self._has_markers)
        self._can_stop_thinking = settings.reasoning_effort is None and models.least_thinking(route.model) is None
        self._tools_stop_thinking = (
            self._can_stop_thinking
            and self._dialect == "openai"
            and models.is_of(models.NO_CHAT_TOOLS_WHILE_THINKING, route.model)
        )
        if settings.thinking_tokens is not None and self._dialect != "openrouter":
            self._refuse("thinking_tokens", "Use reasoning_effort.")
        if settings.thinking_tokens is not None and settings.reasoning_effort is not None:
            self._refuse("both thinking_tokens and reasoning_effort", "Leave one out.")

    def corrected(self, complaint: str) -> Encoder | None:
        corrected: ChatEncoder = copy.copy(self)
        if len(self._cap_fields) > 1 and NEW_CAP in complaint and _REFUSED_FIELD.search(complaint):
            # A server that names both knows the newer field, which covers reasoning too.
            corrected._cap_fields = (NEW_CAP if OLD_CAP in complaint else OLD_CAP,)
        elif self._can_stop_thinking and not self._tools_stop_thinking and TOOLS_NEED_NO_THINKING.search(complaint):
            corrected._tools_stop_thinking = True
        else:
            return super().corrected(complaint)
        return corrected

    def body(self, head: bytes, messages: Sequence[bytes], max_output_tokens: int) -> bytes:
        body = super().body(head, messages, max_output_tokens)
        more: Json = {"reasoning_effort": "none"} if self._tools_stop_thinking and has_tools(head) else {}
        if self._dialect == "openrouter" and b'{"type":"file"' in body:
            # Left to choose, it has the pages read for a fee that no card prices.
            engine = "native" if models.is_of(models.READS_DOCUMENTS, self.route.model) else "cloudflare-ai"
            more["plugins"] = [{"id": "file-parser", "pdf": {"engine": engine}}]
        return b"%b,%b" % (body[:-1], dump(more)[1:]) if more else body

    def _head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> Json:
        settings = self._settings
        declared: list[Json] = [
            {
                "type": "function",
                "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
            }
            for tool in tools
        ] + [dict(tool) for tool in settings.provider_tools]
        if cache and self._has_markers and tools and not system:
            declared[len(tools) - 1]["cache_control"] = CACHE_MARKER
        return present(
            model=self.route.model,
            stream=True,
            stream_options={"include_usage": True} if dialect_of(self.route).takes_stream_options else None,
            service_tier=self._tier(),
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop=settings.stop,
            reasoning_effort=None if self._dialect == "openrouter" else settings.reasoning_effort,
            tools=declared,
            tool_choice=settings.tool_choice if declared else None,
            prompt_cache_key=self._cache_key(system, declared, cache),
        )

    def _system_message(self, system: str, cache: bool) -> Json:
        if not self._has_markers:
            return {"role": "system", "content": self._system_part(system, cache)}
        message = {"role": "system", "content": self._text(system)}
        if cache:
            self._mark(message)
        return message

    def _text(self, text: str) -> str | list[Json]:
        """A text as content. Cache markers go on parts, so where they are used it is a part whether marked or not."""
        return [{"type": "text", "text": text if text.strip() else "(no output)"}] if self._has_markers else text

    def _mark(self, value: Json) -> None:
        if self._has_markers and (texts := [part for part in value["content"] or () if part["type"] == "text"]):
            texts[-1]["cache_control"] = CACHE_MARKER

    def _prompt(self, parts: Sequence[Part]) -> list[Json]:
        texts = [part for part in parts if isinstance(part, str)]
        is_text = len(texts) == len(parts)  # Servers of text models may take no list.
        return [{"role": "user", "content": self._text("\n\n".join(texts)) if is_text else [*map(self._part, parts)]}]

    def _part(self, part: Part) -> Json:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, Image):
            return {"type": "image_url", "image_url": {"url": data_url(part)}}
        if not dialect_of(self.route).reads_documents:
            self._refuse("a PDF", f"Give its text or images of its pages, or use a model such as {models.EXAMPLE}.")
        if self._dialect == "mistral":
            return {"type": "document_url", "document_url": data_url(part), "document_name": pdf_name(part)}
        return {"type": "file", "file": {"filename": pdf_name(part), "file_data": data_url(part)}}

    def _reply(self, reply: Reply, native: Any) -> list[Json]:
        if not (reply.calls or reply.text.strip()):
            return []
        message: Json = {"role": "assistant", "content": reply.text if reply.text.strip() else None, **(native or {})}
        if isinstance(message["content"], str):
            message["content"] = self._text(message["content"])
        thinking, signature = message.pop("thinking", ""), message.pop("thinking_signature", None)
        if thinking or signature:
            thought = present(type="thinking", thinking=[{"type": "text", "text": thinking}], signature=signature)
            message["content"] = [thought, *([{"type": "text", "text": reply.text}] if reply.text else [])]
        extras = message.pop("call_extras", ())
        if reply.calls:
            message["tool_calls"] = [self._call(call) for call in reply.calls]
            for call, extra in zip(message["tool_calls"], extras, strict=False):
                call.update(present(extra_content=extra))
        if self._dialect == "deepseek":  # In thinking mode it requires the field, even on another model's turn.
            message.setdefault("reasoning_content", "")
        return [message]

    def _call(self, call: ToolCall) -> Json:
        function = {"name": valid_name(call.name), "arguments": valid_arguments(call)}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        return valid_id(call_id, *_IDS.get(self._dialect, _ANY_ID))

    def _results(self, results: ToolResults) -> list[Json]:
        after = files_after(results.results)
        return [*map(self._result, results.results), *(self._prompt(after) if after else ())]

    def _result(self, result: ToolResult) -> Json:
        text = text_before_files(result_text(result)) if result.files else result_text(result)
        return {"role": "tool", "tool_call_id": self._id(result.call_id), "content": self._text(text)}

    def _tail(self, max_output_tokens: int) -> Json:
        tail: Json = dict.fromkeys(self._cap_fields, max_output_tokens)
        tokens, effort = self._settings.thinking_tokens, self._settings.reasoning_effort
        if self._dialect != "openrouter" or (tokens is None and effort is None):
            return tail
        reasoning = (
            {"max_tokens": thinking_budget(tokens, max_output_tokens)} if tokens else {"effort": effort or "none"}
        )
        return {"reasoning": reasoning, **tail}

    def _add_schema(self, tail: Json, schema: orjson.Fragment) -> None:
        tail["response_format"] = {"type": "json_schema", "json_schema": self._json_schema(schema)}
