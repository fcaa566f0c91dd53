"""Reads Chat Completions, from OpenAI and from every server that imitates it."""

from collections.abc import Sequence
from typing import Any, ClassVar

from actors.messages import Stop
from actors.usage import Usage
from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.counts import count, has_counts, inclusive_usage
from orchestrator.providers.decoders.decoder import ANY_SOURCE, Decoder, Source, string
from orchestrator.providers.decoders.findings import member, objects
from orchestrator.providers.decoders.fragments import Fragments
from orchestrator.providers.wire_json import Json, is_object, load, present

_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
    "sensitive": "refusal",
    "refusal": "refusal",
    "safety": "refusal",
    "recitation": "refusal",
}
_FAILED = frozenset({"error", "abort", "network_error", "insufficient_system_resource", "repetition"})
_CALLING = frozenset({"tool_calls", "tool_call", "tool_use", "function_call"})
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_ANY_THOUGHT_FIELD = frozenset(_THOUGHT_FIELDS)
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatDecoder(Decoder):
    """The decoder of one Chat Completions response."""

    __slots__ = (
        "_counts_are_final",
        "_counts_may_lag",
        "_details",
        "_extra_content",
        "_fragments",
        "_has_deltas",
        "_has_running_totals",
        "_other_deltas",
        "_reasoning",
        "_refused",
        "_summed_up",
        "_thought_field",
        "_tier",
    )

    _no_content: ClassVar[Json] = {"choices": [{"message": {}}]}

    def __init__(self, origin: str, max_output_tokens: int, source: Source = ANY_SOURCE) -> None:
        super().__init__(origin, max_output_tokens, source)
        self._fragments: dict[str, Fragments] = {}  # Of `tool_calls`, and of the older `function_call`.
        self._summed_up: Sequence[Json] = ()
        self._has_deltas = False
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[tuple[Json, list[str]]] = []
        self._thought_field = ""
        self._extra_content: Any = None
        self._refused = False
        self._other_deltas = 0
        self._tier: object = None
        self._counts_are_final = self._has_running_totals = self._counts_may_lag = False

    def _event(self, event: Json) -> None:
        self._model = event.get("model") or self._model
        self._response_id = self._response_id or event.get("id")
        self._tier = event.get("service_tier") or self._tier
        if event.get("error"):  # First, since the stop reason that OpenRouter sends beside it says less.
            self._take_error(event["error"])
        if choices := event.get("choices"):
            choice = choices[0] or {}
            if delta := choice.get("delta"):
                self._has_deltas = True
                self._delta(delta)
            if "message" in choice:
                self._message(choice["message"] or {})
            if choice.get("error"):
                self._take_error(choice["error"])
            if reason := choice.get("finish_reason"):
                self._stopped(string(reason).lower(), choice.get("native_finish_reason"))
                self._note_sources(event)
        elif event.get("object") == "error":
            self._take_error(event)
        elif not event.get("error"):
            self._note_aside(event.get("base_resp") or event)
            self._note_sources(event)
        if counts := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
            if self._counts_are_final and self._counts and not counts.get("prompt_tokens"):
                return  # Some proxies close with empty counts after the real ones.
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

    def _stopped(self, reason: str, upstream_reason: object) -> None:
        self._owes_a_call |= reason in _CALLING or "malformed_function_call" in f"{reason} {upstream_reason}".lower()
        if reason in _FAILED or "context_window" in reason or "context_length" in reason:
            self._fail({"message": f"it stopped with {reason}", "code": 500})
        elif self._stop in (None, "end"):
            self._stop = "refusal" if self._refused else _STOPS.get(reason, "end")

    def _note_sources(self, event: Json) -> None:
        """Note the sources that Perplexity and Z.ai list beside the choices, by the last event at the latest."""
        if "citations" in event or "search_results" in event or "web_search" in event:
            self._cite(event.get("search_results") or event.get("citations") or event.get("web_search"))

    def _message(self, message: Json) -> None:
        """Read a whole message. After deltas it repeats them, so only what they lacked is taken."""
        if not self._has_deltas:
            self._delta(message)
            return
        self._summed_up = message.get("tool_calls") or self._summed_up
        self._cite(message.get("annotations"))
        if not self._text:
            self._delta({"content": message.get("content")})

    def _delta(self, delta: Json) -> None:
        # First, since the content may be written before the reasoning that led to it.
        if self._live and not _ANY_THOUGHT_FIELD.isdisjoint(delta):
            self._tell_thoughts(delta)
        for name, value in delta.items():
            if not value:
                continue
            if name == "content":
                if not isinstance(value, str):
                    self._parts(value)
                elif self._is_parted:
                    self._say(value)
                else:
                    self._text.append(value)
            elif name in ("reasoning_content", "reasoning"):
                self._reasoning.setdefault(name, []).append(string(value))
                self._note_thinking()
            elif name == "tool_calls":
                self._other_deltas += 1
                self._add_fragments(name, value)
            elif name == "refusal":
                self._refused = True
                self._say(value)
            else:
                self._annotation(name, value)
                continue
            if self._counts:  # Counts that came before more output were a running total.
                self._counts = {}

    def _add_fragments(self, field: str, fragments: list[Json | None]) -> None:
        if field not in self._fragments:
            self._fragments[field] = Fragments(self._limits)
        self._fragments[field].add(fragments)

    def _tell_thoughts(self, delta: Json) -> None:
        """Report a delta's reasoning. Some servers repeat it in two fields, so only the first that has any is
        followed."""
        for name in (self._thought_field,) if self._thought_field else _THOUGHT_FIELDS:
            value = delta.get(name)
            if name == "reasoning_details":
                texts = (detail.get("text") or detail.get("summary") for detail in objects(value))
                value = "".join(text for text in texts if isinstance(text, str))
            if value:
                self._thought_field = name
                self._think(value)
                return

    def _annotation(self, name: str, value: Any) -> None:
        self._other_deltas += name != "role"
        if name == "reasoning_details":
            for detail in value:
                self._detail(detail)
            self._note_thinking()
        elif name == "function_call":
            self._add_fragments(name, [{"function": value}])
        elif name in ("annotations", "citations"):
            self._cite(value)
        elif name == "extra_content":
            self._extra_content = value
        elif name == "executed_tools":
            self._is_parted = True
            for tool in self._limits.keep(value):
                self._note_server_tool(tool.get("type"))
                if tool.get("type") == "search" and (pages := member(tool, "search_results").get("results")):
                    written = self._limits.keep_text(str(tool.get("arguments")))
                    self._searched(load(written.encode()).get("query") if is_object(written) else "", pages)

    def _parts(self, parts: list[Json]) -> None:
        for part in parts:
            if part["type"] == "text":
                self._say(part["text"])
            elif part["type"] == "thinking":
                self._note_thinking()
                thoughts = part["thinking"]
                pieces = [thoughts] if isinstance(thoughts, str) else [piece.get("text", "") for piece in thoughts]
                self._reasoning.setdefault("thinking", []).extend(map(string, filter(None, pieces)))
                self._think("".join(filter(None, pieces)))
                if part.get("signature"):
                    self._reasoning["thinking_signature"] = [string(part["signature"])]

    def _detail(self, detail: Json) -> None:
        """Join the streamed pieces of a block of reasoning, since its signature covers the whole block."""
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

    def _other_output(self) -> int:
        has_counted = isinstance(self._counts, dict) and any(map(self._counts.get, ("completion_tokens", "cost")))
        return self._other_deltas + sum(map(len, self._reasoning.values())) + bool(self._summed_up) + has_counted

    def _calls(self) -> list[RawCall]:
        calls = self._calls_in("tool_calls")
        if self._summed_up and len(self._summed_up) >= len(calls):
            summary = Fragments(self._limits)
            summary.add([{**call, "index": index} for index, call in enumerate(self._summed_up)])
            calls = self._distinct(summary.calls)
        return calls or self._calls_in("function_call")

    def _calls_in(self, field: str) -> list[RawCall]:
        return self._distinct(self._fragments[field].calls) if field in self._fragments else []

    def _content(self) -> tuple[list[RawCall], object]:
        native: Json = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            native.pop("reasoning", None)  # The details hold the same text.
            native["reasoning_details"] = [
                {**fields, name: "".join(pieces)} if (name := _DETAIL_TEXT.get(fields.get("type", ""))) else fields
                for fields, pieces in self._details
            ]
        if self._extra_content:
            native["extra_content"] = self._extra_content
        calls = self._calls()
        if any(call.source for call in calls):
            native["call_extras"] = [call.source.get("extra_content") for call in calls]
        if calls and self.thinking.length and not self.thinking.was_unopened:
            native["content"] = "".join(self._text)  # Models that think between calls go on from that thinking.
        return calls, native

    def _final_usage(self, interrupted: bool) -> Usage | None:
        counts = self._counts
        if self._counts_may_lag and interrupted and not self.has_ended:
            return None
        if not (self._counts_are_final and has_counts(counts, "prompt_tokens", "completion_tokens")):
            return None
        inputs, outputs = counts.get("prompt_tokens_details"), counts.get("completion_tokens_details")
        # OpenRouter names its own reserved capacity "provisioned", and charges the standard price for it.
        if not (self._tier == "provisioned" and "cost" in counts):
            self._note_tier(self._tier or counts.get("service_tier"))
        if count(inputs, "audio_tokens") or count(outputs, "audio_tokens") or counts.get("prompt_audio_seconds"):
            self._note_modifier("audio_tokens")
        if count(outputs, "image_tokens"):
            self._note_modifier("image_output_tokens")
        searches = self._count_searches(counts.get("server_tool_use_details") or counts.get("server_tool_use") or {})
        if counts.get("num_sources_used") or counts.get("num_search_queries"):
            self._note_server_tool("web_search")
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
            searches=searches,
        )
