"""Reads Gemini's generateContent."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from actors.usage import Usage
from orchestrator.providers.decoders.decoder import Decoder, RawCall, count, has_counts
from orchestrator.providers.wire_json import Json

_REFUSALS = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
# The model wrote a bad call, which it may not do on another attempt.
_SLIPS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "MALFORMED_RESPONSE")


class GeminiDecoder(Decoder):
    def __init__(self, origin: str, max_output_tokens: int, from_openrouter: bool = False) -> None:
        super().__init__(origin, max_output_tokens, from_openrouter)
        self._parts: list[Json] = []
        self._has_call = False
        self._counts_are_final = False

    def _event(self, event: Json) -> None:
        self._model = event.get("modelVersion") or self._model
        self._response_id = event.get("responseId") or self._response_id
        if candidates := event.get("candidates"):
            self._candidate(candidates[0])
        elif (event.get("promptFeedback") or {}).get("blockReason"):
            self._stop = "refusal"
        elif event.get("error"):
            self._fail(event["error"])
        if has_counts(event.get("usageMetadata"), "promptTokenCount"):
            self._counts = event["usageMetadata"]
            self._counts_are_final = bool(self._stop or self._failure)

    def _whole(self, document: Any) -> None:
        for event in document if isinstance(document, list) else [document]:
            self._event(event)

    def _candidate(self, candidate: Json) -> None:
        for part in (candidate.get("content") or {}).get("parts") or ():
            self._parts.append(self._limits.keep(part))
            self._has_call = self._has_call or "functionCall" in part
            if part.get("text") != "":
                self._counts_are_final = False
            if "text" in part and not part.get("thought"):
                self._say(part["text"])
            elif "executableCode" in part:
                self._modifiers.add("server_tool=code_execution")
        if candidate.get("groundingMetadata"):
            self._modifiers.add("server_tool=grounding")
        if candidate.get("urlContextMetadata"):
            self._modifiers.add("server_tool=url_context")
        reason = candidate.get("finishReason")
        # A whole call to a tool that doesn't exist is a turn like any other: the model can be told of its mistake.
        if reason == "STOP" or (reason == "UNEXPECTED_TOOL_CALL" and self._has_call):
            self._stop = "end"
        elif reason in ("MAX_TOKENS", "CONTINUATION"):
            self._stop = "length"
        elif reason and reason.removeprefix("IMAGE_") in _REFUSALS:
            self._stop = "refusal"
        elif reason and reason != "FINISH_REASON_UNSPECIFIED":
            self._fail({"message": f"it stopped with {reason}", "code": 500 if reason in _SLIPS else 400})

    def _content(self) -> tuple[Iterable[RawCall], object]:
        calls: list[RawCall] = []
        echoed: list[Json] = []
        # A signature belongs to the very part that it came on, so only unsigned text is joined.
        for unsigned, run in groupby(self._parts, key=_unsigned_text):
            if unsigned:
                if text := "".join(part["text"] for part in run):
                    echoed.append({"text": text, "thought": True} if unsigned == "thought" else {"text": text})
                continue
            for part in run:
                if "functionCall" in part:
                    call = part["functionCall"]
                    calls.append((call.get("id"), call.get("name"), call.get("args")))
                    echoed.append({**part, "functionCall": {}})
                elif part:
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
            self._modifiers.add("audio_tokens")
        if "IMAGE" in outputs:
            self._modifiers.add("image_output_tokens")
        read, thoughts = count(counts, "cachedContentTokenCount"), count(counts, "thoughtsTokenCount")
        prompt = count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount")
        output = max(count(counts, "candidatesTokenCount") + thoughts, count(counts, "totalTokenCount") - prompt)
        return Usage(prompt - read, read, 0, 0, output, thoughts)


def _unsigned_text(part: Json) -> str:
    if "text" not in part or not part.keys() <= {"text", "thought"}:
        return ""
    return "thought" if part.get("thought") else "text"


def _modalities(counts: Json, name: str) -> set[str]:
    return {detail.get("modality") for detail in counts.get(name) or () if detail.get("tokenCount")}
