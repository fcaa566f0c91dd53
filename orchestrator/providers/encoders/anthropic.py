"""Writes Anthropic Messages."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import orjson

from actors.messages import Image, Part, Reply, ToolCall, ToolResult, ToolResults, ToolSpec
from actors.ports import Route
from orchestrator.providers.encoders.encoder import (
    CACHE_MARKER,
    Counting,
    Encoder,
    pdf_name,
    result_parts,
    thinking_budget,
    valid_arguments,
    valid_id,
    valid_name,
    with_calls,
)
from orchestrator.providers.encoders.split_searches import THINKING, mended, search_id
from orchestrator.providers.wire_json import Json, present
from orchestrator.settings import ModelSettings

# The version that every compatible server speaks, and the last whose requests have sampling settings.
API_VERSION = "2023-06-01"
MIN_THINKING_TOKENS = 1024

_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_SHORT_QUESTION_CHARACTERS = 8_000
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_STALE_THINKING = re.compile("bound to a different conversation|prefix_mismatch_behavior")


class AnthropicEncoder(Encoder):
    """The encoder of Messages requests."""

    path = "/v1/messages"
    counting = Counting(
        "/v1/messages/count_tokens",
        ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config"),
        "input_tokens",
        ("request-id", "req_"),
    )
    _messages_field = "messages"
    _drops_stale_thinking = False
    _limits_searches = True

    def __init__(self, route: Route, settings: ModelSettings) -> None:
        super().__init__(route, settings)
        if 0 < (settings.thinking_tokens or 0) < MIN_THINKING_TOKENS:
            self._refuse(f"thinking_tokens under {MIN_THINKING_TOKENS}", "Raise it, or use 0 for no thinking.")

    def headers(self, key: str) -> dict[str, str]:
        beta = _BINDING_BETA if self._drops_stale_thinking else None
        return present(**{"anthropic-version": API_VERSION, "anthropic-beta": beta, "x-api-key": key})

    def corrected(self, complaint: str) -> Encoder | None:
        # Newer models bind thinking to all that came before it, which compaction or a fork's own tools will change.
        if self._drops_stale_thinking or not _STALE_THINKING.search(complaint):
            return super().corrected(complaint)
        corrected: AnthropicEncoder = copy.copy(self)
        corrected._drops_stale_thinking = True
        return corrected

    def body(self, head: bytes, messages: Sequence[bytes], max_output_tokens: int) -> bytes:
        may_search = self._settings.web_search or self._settings.provider_tools
        return super().body(head, mended(messages) if may_search else messages, max_output_tokens)

    def _head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> Json:
        settings = self._settings
        declared = [
            {"name": tool.name, **present(description=tool.description), "input_schema": tool.parameters}
            for tool in tools
        ] + [dict(tool) for tool in settings.provider_tools]
        if search := settings.web_search:
            # Later versions filter the results by running code, which has no limit.
            tool = {"type": "web_search_20250305", "name": "web_search", "max_uses": search.max_uses}
            if any(each.get("name") == "web_search" for each in declared):
                self._refuse("both WebSearch and a tool named web_search", "Rename that tool, or leave one out.")
            declared.append(tool | present(allowed_domains=search.allowed_domains))
        blocks: list[Json] = [{"type": "text", "text": system}] if system else []
        if cache and (prefix := blocks or declared):  # The cache reads tools first, then the system prompt.
            prefix[-1]["cache_control"] = CACHE_MARKER
        return present(
            model=self.route.model,
            stream=True,
            service_tier=self._tier(),
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop,
            tools=declared,
            tool_choice={"type": _TOOL_CHOICES[settings.tool_choice]} if declared and settings.tool_choice else None,
            system=blocks,
        )

    def _prompt(self, parts: Sequence[Part]) -> list[Json]:
        return [{"role": "user", "content": [_block(part) for part in parts]}]

    def _has_searches(self, native: Any) -> bool:
        return any(map(search_id, native))

    def _reply(self, reply: Reply, native: Any) -> list[Json]:
        blocks = list(with_calls(native or _text(reply.text), reply.calls, _is_call, _call))
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def _results(self, results: ToolResults) -> list[Json]:
        return [{"role": "user", "content": [_result(result) for result in results.results]}]

    def _mark(self, value: Json) -> None:
        for block in reversed(_up_to_last_file(value["content"])):
            if block["type"] not in THINKING:
                block["cache_control"] = CACHE_MARKER
                return

    def _tail(self, max_output_tokens: int) -> Json:
        thinking = self._thinking(max_output_tokens)
        if self._drops_stale_thinking and thinking.get("type") != "disabled":
            thinking = {"type": "adaptive", **thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        if self._settings.reasoning_summary and thinking.get("type") != "disabled":
            thinking = {"type": "adaptive", **thinking, "display": "summarized"}
        effort = None if self._settings.reasoning_effort == "none" else self._settings.reasoning_effort
        return present(output_config=present(effort=effort), thinking=thinking, max_tokens=max_output_tokens)

    def _add_schema(self, tail: Json, schema: orjson.Fragment) -> None:
        tail.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}

    def _thinking(self, max_output_tokens: int) -> Json:
        wanted = 0 if self._settings.reasoning_effort == "none" else self._settings.thinking_tokens
        if wanted is None:
            return {}
        budget = wanted and lowered_thinking_budget(wanted, max_output_tokens)
        return {"type": "enabled", "budget_tokens": budget} if budget else {"type": "disabled"}


def lowered_thinking_budget(wanted: int, max_output_tokens: int) -> int | None:
    """A budget that Claude takes with this cap. None if the cap is too low for any."""
    if max_output_tokens <= MIN_THINKING_TOKENS:
        return None
    return max(MIN_THINKING_TOKENS, thinking_budget(wanted, max_output_tokens))


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _up_to_last_file(blocks: list[Json]) -> list[Json]:
    """The blocks up to the last file, if a short question follows. A breakpoint there lets other questions about the
    same files read them from the cache."""
    characters = 0
    for index in reversed(range(len(blocks))):
        if blocks[index]["type"] in ("document", "image"):
            return blocks[: index + 1]
        characters += len(blocks[index].get("text", ""))
        if blocks[index]["type"] != "text" or characters > _SHORT_QUESTION_CHARACTERS:
            break
    return blocks


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.base64}
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": pdf_name(part)}


def _result(result: ToolResult) -> Json:
    block = {"type": "tool_result", "tool_use_id": valid_id(result.call_id, _ID)}
    if result.files:  # With `is_error`, a result may have only text.
        return {**block, "content": [_block(part) for part in result_parts(result)]}
    # A failed result may not be empty, and no text may be blank.
    content = result.text if result.text.strip() else "Error" if result.is_error else "(no output)"
    return present(**block, content=content, is_error=result.is_error or None)


def _is_call(block: Json) -> bool:
    return bool(block["type"] == "tool_use")


def _call(call: ToolCall) -> Json:
    arguments = orjson.Fragment(valid_arguments(call))
    return {"type": "tool_use", "id": valid_id(call.id, _ID), "name": valid_name(call.name), "input": arguments}
