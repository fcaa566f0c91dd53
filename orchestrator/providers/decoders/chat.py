"""Reads Chat Completions, from OpenAI and from every server that imitates it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from actors.messages import Stop
from actors.usage import Usage
from orchestrator.providers.decoders.decoder import Decoder, RawCall, count, has_counts, inclusive_usage, string
from orchestrator.providers.decoders.limits import Limits
from orchestrator.providers.wire_json import Json, dump, is_object, present

_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
    "sensitive": "refusal",
    "refusal": "refusal",
}
_FAILED = frozenset({"error", "abort", "network_error", "insufficient_system_resource"})
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass(slots=True)
class _Call:
    id: Any = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None

    def is_followed_by(self, call_id: Any, name: str, arguments: str, limits: Limits) -> bool:
        """Whether a fragment starts another call. Some servers give every call the same index, or none."""
        if not (name and self.name):
            return False
        if name != self.name or (call_id and self.id and call_id != self.id):
            return True
        # Servers that give no id either send each call whole.
        return arguments.startswith("{") and len(self.arguments) == 1 and is_object(limits.keep_text(self.arguments[0]))


class ChatDecoder(Decoder):
    def __init__(self, origin: str, max_output_tokens: int, from_openrouter: bool = False) -> None:
        super().__init__(origin, max_output_tokens, from_openrouter)
        self._calls: list[_Call] = []
        self._open_calls: dict[object, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[tuple[Json, list[str]]] = []
        self._extra_content: Any = None
        self._refused = False
        self._tier: object = None
        self._counts_are_final = self._has_running_totals = self._counts_may_lag = False

    def _event(self, event: Json) -> None:
        self._model = event.get("model") or self._model
        self._response_id = self._response_id or event.get("id")
        self._tier = event.get("service_tier") or self._tier
        if choices := event.get("choices"):
            choice = choices[0]
            if delta := choice.get("delta") or choice.get("message"):
                self._delta(delta)
            if choice.get("error"):
                self._fail(choice["error"])
            if reason := choice.get("finish_reason"):
                self._stopped(reason)
        elif event.get("object") == "error":
            self._fail(event)
        if event.get("error"):
            self._fail(event["error"])
        if counts := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
            self._counts = counts
            has_stopped = bool(self._stop or self._failure)
            self._has_running_totals |= not has_stopped
            # A total that runs with the choices may lag, until counts come alone or the stream ends.
            self._counts_may_lag = self._has_running_totals and bool(choices)
            self._counts_are_final = has_stopped

    def _whole(self, document: Any) -> None:
        for choice in document.get("choices") or ():
            for index, call in enumerate(choice["message"].get("tool_calls") or ()):
                call["index"] = index
        self._event(document)
        if document.get("choices"):
            self._done()

    def _done(self) -> None:
        if self._failure is None and self._began:
            self._stop = self._stop or ("refusal" if self._refused else "end")
            self._counts_are_final = True
        self._end()

    def _stopped(self, reason: str) -> None:
        if reason in _FAILED:
            self._fail({"message": f"it stopped with {reason}", "code": 500})
        elif self._stop in (None, "end"):
            self._stop = "refusal" if self._refused else _STOPS.get(reason, "end")

    def _delta(self, delta: Json) -> None:
        for name, value in delta.items():
            if not value:
                continue
            if name == "content":
                if isinstance(value, str):
                    self._text.append(value)
                else:
                    self._parts(value)
            elif name in ("reasoning_content", "reasoning"):
                self._reasoning.setdefault(name, []).append(string(value))
            elif name == "tool_calls":
                for fragment in value:
                    self._call_fragment(fragment)
            elif name == "refusal":
                self._refused = True
                self._say(value)
            else:
                self._annotation(name, value)
                continue
            self._counts = {}  # Counts that came before more output were a running total.

    def _annotation(self, name: str, value: Any) -> None:
        if name == "reasoning_details":
            for detail in value:
                self._detail(detail)
        elif name == "extra_content":
            self._extra_content = value
        elif name == "executed_tools":
            self._modifiers.update(f"server_tool={tool.get('type')}" for tool in self._limits.keep(value))

    def _parts(self, parts: list[Json]) -> None:
        for part in parts:
            if part["type"] == "text":
                self._say(part["text"])
            elif part["type"] == "thinking":
                thoughts = part["thinking"]
                pieces = [thoughts] if isinstance(thoughts, str) else [piece.get("text", "") for piece in thoughts]
                self._reasoning.setdefault("thinking", []).extend(map(string, filter(None, pieces)))
                if part.get("signature"):
                    self._reasoning["thinking_signature"] = [string(part["signature"])]

    def _call_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id, name, arguments = fragment.get("id"), function.get("name") or "", function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = dump(arguments).decode()
        call = self._open_calls.get(fragment.get("index"))
        if call is None or call.is_followed_by(call_id, name, arguments, self._limits):
            call = self._open_calls[fragment.get("index")] = _Call()
            self._calls.append(self._limits.keep(call))
        if call_id and not call.id:
            call.id = self._limits.keep(call_id)
        call.name = call.name or string(name)
        if extra_content := fragment.get("extra_content"):
            call.extra_content = self._limits.keep(extra_content)
        if arguments:
            call.arguments.append(arguments)

    def _detail(self, detail: Json) -> None:
        """A signature covers a whole block of reasoning, so the block's streamed pieces are put together again."""
        name = _DETAIL_TEXT.get(detail.get("type", ""), "")
        last = self._details[-1][0] if self._details else {}
        continues = all(last.get(key) == detail.get(key) for key in ("type", "index")) and not last.get("signature")
        if not (name and continues):
            self._details.append((self._limits.keep({}), []))
        fields, pieces = self._details[-1]
        for key, value in present(**detail).items():
            if fields.get(key) != value:
                fields[key] = self._limits.keep(value)
        pieces.append(string(detail.get(name) or ""))

    def _content(self) -> tuple[Iterable[RawCall], object]:
        native: Json = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            native.pop("reasoning", None)  # The details hold the same text.
            native["reasoning_details"] = [
                {**fields, name: "".join(pieces)} if (name := _DETAIL_TEXT.get(fields.get("type", ""))) else fields
                for fields, pieces in self._details
            ]
        if self._extra_content:
            native["extra_content"] = self._extra_content
        if any(call.extra_content for call in self._calls):
            native["call_extras"] = [call.extra_content for call in self._calls]
        return [(call.id, call.name, "".join(call.arguments)) for call in self._calls], native

    def _final_usage(self, interrupted: bool) -> Usage | None:
        counts = self._counts
        if self._counts_may_lag and interrupted and not self._ended:
            return None
        if not (self._counts_are_final and has_counts(counts, "prompt_tokens", "completion_tokens")):
            return None
        inputs, outputs = counts.get("prompt_tokens_details"), counts.get("completion_tokens_details")
        # OpenRouter names its own reserved capacity "provisioned", and charges the standard price for it.
        if not (self._tier == "provisioned" and "cost" in counts):
            self._note_tier(self._tier or counts.get("service_tier"))
        if count(inputs, "audio_tokens") or count(outputs, "audio_tokens") or counts.get("prompt_audio_seconds"):
            self._modifiers.add("audio_tokens")
        if count(outputs, "image_tokens"):
            self._modifiers.add("image_output_tokens")
        for name, uses in (counts.get("server_tool_use_details") or counts.get("server_tool_use") or {}).items():
            if uses:
                self._modifiers.add(f"server_tool={name.removesuffix('_requests')}")
        if counts.get("num_sources_used") or counts.get("num_search_queries"):
            self._modifiers.add("server_tool=web_search")
        other_reads = (
            count(counts, name) for name in ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
        )
        return inclusive_usage(
            prompt=count(counts, "prompt_tokens"),
            read=count(inputs, "cached_tokens") or max(other_reads),
            written=count(inputs, "cache_write_tokens") or count(counts, "cache_creation_input_tokens"),
            output=count(counts, "completion_tokens"),
            total=count(counts, "total_tokens"),
            reasoning=count(outputs, "reasoning_tokens"),
        )
