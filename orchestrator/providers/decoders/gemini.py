"""Reads Gemini's generateContent."""

from itertools import groupby
from typing import Any, ClassVar

from actors.usage import Usage
from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.counts import count
from orchestrator.providers.decoders.decoder import ANY_SOURCE, Decoder, Source
from orchestrator.providers.decoders.findings import member, objects
from orchestrator.providers.wire_json import Json

_REFUSALS = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
# The model wrote a bad call, which it may not do on another attempt.
_SLIPS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "MALFORMED_RESPONSE")
_TEXT_FIELDS = frozenset({"text", "thought"})
_TOOL_PARTS = frozenset({"functionCall", "executableCode", "codeExecutionResult", "toolCall", "toolResponse"})


class GeminiDecoder(Decoder):
    """The decoder of one generateContent response."""

    __slots__ = ("_calls", "_counts_are_final", "_parts", "_queries", "_signed")

    _no_content: ClassVar[Json] = {"candidates": [{"finishReason": "STOP"}]}

    def __init__(self, origin: str, max_output_tokens: int, source: Source = ANY_SOURCE) -> None:
        super().__init__(origin, max_output_tokens, source)
        self._parts: list[Json] = []
        self._calls: list[RawCall] = []
        self._signed: dict[str, Json] = {}
        self._queries: set[str] = set()
        self._counts_are_final = False

    def _event(self, event: Json) -> None:
        self._model = event.get("modelVersion") or self._model
        self._response_id = event.get("responseId") or self._response_id
        if candidates := event.get("candidates"):
            self._candidate(candidates[0] or {})
        elif (event.get("promptFeedback") or {}).get("blockReason"):
            self._stop = "refusal"
        elif event.get("error"):
            self._take_error(event["error"])
        if (counts := event.get("usageMetadata")) is not None and counts.get("promptTokenCount") is not None:
            self._counts = counts
            self._counts_are_final = bool(self._stop or self._failure)

    def _whole(self, document: Any) -> None:
        for event in document if isinstance(document, list) else [document]:
            self._event(event)

    def _candidate(self, candidate: Json) -> None:
        for position, part in enumerate((candidate.get("content") or {}).get("parts") or ()):
            self._parts.append(self._limits.keep(part))
            if part.get("text") != "":
                self._counts_are_final = False
            if part.get("thought"):
                self._note_thinking()
                self._think(part.get("text"))
            elif "text" in part:
                self._say(part["text"])
            if not _TOOL_PARTS.isdisjoint(part):
                self._tool_part(part, position)
        if candidate.get("groundingMetadata"):
            self._note_server_tool("grounding")  # Its fee is by the query or by the request, as the model has it.
            self._take_grounding(member(candidate, "groundingMetadata"))
        if candidate.get("urlContextMetadata"):
            self._note_server_tool("url_context")
        if reason := candidate.get("finishReason"):
            self._stopped(reason)

    def _stopped(self, reason: str) -> None:
        # A whole call to a tool that doesn't exist is a turn like any other: the model can be told of its mistake.
        if reason == "STOP" or (reason == "UNEXPECTED_TOOL_CALL" and self._calls):
            self._stop = "end"
        elif reason in ("MAX_TOKENS", "CONTINUATION"):
            self._stop = "length"
        elif reason.removeprefix("IMAGE_") in _REFUSALS:
            self._stop = "refusal"
        elif reason != "FINISH_REASON_UNSPECIFIED":
            self._fail({"message": f"it stopped with {reason}", "code": 500 if reason in _SLIPS else 400})

    def _take_grounding(self, grounding: Json) -> None:
        """Read the searches from Gemini's grounding data, which doesn't say which query found which page."""
        queries = grounding.get("webSearchQueries")
        for query in queries if isinstance(queries, list) else ():
            if query and isinstance(query, str) and query not in self._queries:
                self._queries.add(self._limits.keep(query))
                self._searched(query)
        pages = (member(chunk, "web") for chunk in objects(grounding.get("groundingChunks")))
        self._cite([{"url": page.get("uri"), "title": page.get("title")} for page in pages])

    def _tool_part(self, part: Json, position: int) -> None:
        if call := part.get("functionCall"):
            # With no id, only a signature tells a call that comes again from a second one just like it.
            signed = self._signed.setdefault(str(part.get("thoughtSignature")), part)
            if not (part.get("thoughtSignature") and signed is not part and signed == part):
                place = position if call.get("id") else len(self._parts)
                self._calls.append(RawCall(call.get("id"), call.get("name"), place, source=part).add(call.get("args")))
        elif part.get("executableCode"):
            self._note_server_tool("code_execution")
        elif part.get("toolCall") or part.get("toolResponse"):
            self._has_outside_text = True
        self._is_parted |= any(map(part.get, _TOOL_PARTS))

    def _other_output(self) -> int:
        has_counted = any(map(self._counts.get, ("candidatesTokenCount", "thoughtsTokenCount")))
        return has_counted + len(self._modifiers) + sum(part != {"text": ""} for part in self._parts)

    def _content(self) -> tuple[list[RawCall], object]:
        calls = self._distinct(self._calls)
        kept = {id(call.source) for call in calls}
        echoed: list[Json] = []
        # A signature belongs to the very part that it came on, so only unsigned text is joined.
        for unsigned, run in groupby(self._parts, key=_unsigned_text):
            if unsigned:
                if text := "".join(part["text"] or "" for part in run):
                    echoed.append({"text": text, "thought": True} if unsigned == "thought" else {"text": text})
                continue
            for part in run:
                if id(part) in kept:
                    echoed.append({**part, "functionCall": {}})
                elif part and "functionCall" not in part:
                    echoed.append(part)
        is_plain = all(part.keys() <= {"text", "functionCall", "thought"} for part in echoed)
        return calls, None if is_plain else echoed

    def _final_usage(self, interrupted: bool) -> Usage | None:
        # There is no end marker, so only the end of the body shows that no later counts were on their way.
        if interrupted or not self._counts_are_final:
            return None
        counts = self._counts
        self._note_tier(counts.get("serviceTier"))
        self._note_tier((counts.get("trafficType") or "").removeprefix("TRAFFIC_TYPE_").removeprefix("ON_DEMAND_"))
        inputs, outputs = _modalities(counts, "promptTokensDetails"), _modalities(counts, "candidatesTokensDetails")
        if "AUDIO" in inputs | outputs:
            self._note_modifier("audio_tokens")
        if "IMAGE" in outputs:
            self._note_modifier("image_output_tokens")
        read, thoughts = count(counts, "cachedContentTokenCount"), count(counts, "thoughtsTokenCount")
        prompt = count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount")
        output = max(count(counts, "candidatesTokenCount") + thoughts, count(counts, "totalTokenCount") - prompt)
        return Usage(prompt - read, read, 0, 0, output, thoughts, len(self._queries))


def _unsigned_text(part: Json) -> str:
    if "text" not in part or not _TEXT_FIELDS.issuperset(part):
        return ""
    return "thought" if part.get("thought") else "text"


def _modalities(counts: Json, name: str) -> set[str]:
    return {detail.get("modality") for detail in counts.get(name) or () if detail.get("tokenCount")}
