"""Writes OpenAI Responses. Nothing is stored at the provider: every request carries its whole history."""

import re
from collections.abc import Sequence
from typing import Any

from actors.messages import Prompt, Reply, ToolCall, ToolResults, ToolSpec
from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.encoders.encoder import (
    Counting,
    Encoder,
    data_url,
    result_text,
    valid_arguments,
    valid_id,
    valid_name,
    with_calls,
)
from orchestrator.providers.wire_json import Json, present
from orchestrator.settings import ModelSettings

_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class ResponsesEncoder(Encoder):
    """The encoder of Responses requests."""

    path = "/responses"
    counting = Counting(
        "/responses/input_tokens",
        ("model", "instructions", "input", "tools", "tool_choice", "reasoning"),
        "input_tokens",
        ("openai-version", "20"),
    )
    _messages_field = "input"
    _text_type = "input_text"

    def __init__(self, route: Route, settings: ModelSettings) -> None:
        super().__init__(route, settings)
        self._has_developer_message = models.is_of(models.CACHES_BY_KEY, route.model)
        if settings.stop:
            self._refuse("stop", f"Leave it out, or use openai-chat:{route.model}.")
        if settings.thinking_tokens is not None:
            self._refuse("thinking_tokens", "Use reasoning_effort.")

    def _head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> Json:
        settings = self._settings
        # Strict is the default here, and would make every optional parameter required.
        declared = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,
            }
            for tool in tools
        ] + [dict(tool) for tool in settings.provider_tools]
        # Models that don't reason have refused to be asked for encrypted reasoning.
        reasons = settings.reasoning_effort or models.is_of(models.ENCRYPTS_REASONING, self.route.model)
        return present(
            model=self.route.model,
            stream=True,
            store=False,
            include=["reasoning.encrypted_content"] if reasons else None,
            service_tier=self._tier(),
            temperature=settings.temperature,
            top_p=settings.top_p,
            reasoning=present(effort=settings.reasoning_effort),
            tools=declared,
            tool_choice=settings.tool_choice if declared else None,
            prompt_cache_key=self._cache_key(system, declared, cache),
            instructions=None if self._has_developer_message else system,
        )

    def _system_message(self, system: str, cache: bool) -> Json | None:
        return (
            {"role": "developer", "content": self._system_part(system, cache)} if self._has_developer_message else None
        )

    def _prompt(self, prompt: Prompt) -> list[Json]:
        if not prompt.images:
            return [{"role": "user", "content": prompt.text}]
        parts = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in prompt.images]
        if prompt.text.strip():
            parts.append({"type": "input_text", "text": prompt.text})
        return [{"role": "user", "content": parts}]

    def _reply(self, reply: Reply, native: Any) -> list[Json]:
        text = [{"type": "message", "role": "assistant", "content": reply.text}] if reply.text.strip() else []
        return list(with_calls(native or text, reply.calls, _is_call, _call))

    def _results(self, results: ToolResults) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": valid_id(result.call_id, _ID), "output": result_text(result)}
            for result in results.results
        ]

    def _tail(self, max_output_tokens: int) -> Json:
        return {"max_output_tokens": max_output_tokens}


def _is_call(item: Json) -> bool:
    return bool(item["type"] == "function_call")


def _call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": valid_id(call.id, _ID),
        "name": valid_name(call.name),
        "arguments": valid_arguments(call),
    }
