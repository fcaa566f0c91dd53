"""Reads OpenAI Responses."""

from collections.abc import Iterable
from typing import Any

from actors.usage import Usage
from orchestrator.providers.decoders.decoder import Decoder, RawCall, count, has_counts, inclusive_usage
from orchestrator.providers.wire_json import Json, present

_TERMINAL = {"response.completed": "completed", "response.incomplete": "incomplete", "response.failed": "failed"}


class ResponsesDecoder(Decoder):
    def __init__(self, origin: str, max_output_tokens: int, from_openrouter: bool = False) -> None:
        super().__init__(origin, max_output_tokens, from_openrouter)
        self._max_output_tokens = max_output_tokens
        self._items: list[Json] = []
        self._response: Json = {}

    def _event(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._say(event["delta"])
        elif kind == "response.output_item.done":
            self._items.append(self._limits.keep(event["item"]))
        elif kind == "response.created":
            self._response_id = event["response"].get("id")
        elif kind in _TERMINAL:
            self._conclude(event["response"], event["response"].get("status") or _TERMINAL[kind])
        elif kind == "error" or event.get("error"):
            self._fail(event.get("error") or event)

    def _whole(self, document: Any) -> None:
        if "output" in document:
            self._conclude(document, document.get("status") or "completed")
        else:
            self._fail(document["error"])

    def _conclude(self, response: Json, status: str) -> None:
        self._end()
        self._model, self._response_id = response.get("model"), response.get("id")
        if status in ("queued", "in_progress"):
            self._fail({"message": f"it left the response {status}"})
            return
        self._response = response
        if len(output := response.get("output") or []) > len(self._items):
            self._items = output
        if not all(isinstance(item["type"], str) for item in self._items):
            raise TypeError
        parts = [part for item in self._items if item["type"] == "message" for part in item.get("content") or ()]
        if not any(self._text):
            for part in parts:
                self._say(part.get("text") or part.get("refusal") or "")
        if response.get("error") or status in ("failed", "cancelled"):
            self._fail(response.get("error") or {"message": f"it marked the response {status}"})
        elif status == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            self._stop = "refusal" if reason == "content_filter" else "length"
        elif any(part.get("type") == "refusal" for part in parts):
            self._stop = "refusal"
        else:
            # llama.cpp marks a reply "completed" even when the cap cut it.
            counts = response.get("usage")
            at_cap = isinstance(counts, dict) and counts.get("output_tokens") == self._max_output_tokens
            self._stop = "length" if at_cap and "incomplete_details" not in response else "end"

    def _content(self) -> tuple[Iterable[RawCall], object]:
        items = self._items
        calls = [
            (item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in items
            if item["type"] == "function_call"
        ]
        # Nothing is stored at the provider, so reasoning that carries no content can't be referred to.
        kept = [it for it in items if it["type"] != "reasoning" or it.get("encrypted_content") or it.get("content")]
        lacks_reasoning = len(kept) < len(items)
        while kept and kept[-1]["type"] == "reasoning":  # It is refused without the item that followed it.
            kept.pop()
        if all(item["type"] in ("message", "function_call") and not item.get("phase") for item in kept):
            return calls, None
        return calls, [_echo(item, lacks_reasoning) for item in kept]

    def _final_usage(self, interrupted: bool) -> Usage | None:
        counts = self._counts = self._response.get("usage") or {}
        if not has_counts(counts, "input_tokens", "output_tokens"):
            return None
        inputs, outputs = counts.get("input_tokens_details") or {}, counts.get("output_tokens_details")
        self._note_tier(self._response.get("service_tier"))
        if count(inputs.get("cache_write_tokens_details"), "ttl_12h_tokens"):
            self._modifiers.add("cache_write_ttl=12h")
        if count(inputs, "audio_tokens") or count(outputs, "audio_tokens"):
            self._modifiers.add("audio_tokens")
        for item in self._items:
            if item["type"] != "function_call" and item["type"].endswith("_call"):
                self._modifiers.add(f"server_tool={item['type'].removesuffix('_call')}")
        return inclusive_usage(
            prompt=count(counts, "input_tokens"),
            read=count(inputs, "cached_tokens"),
            written=count(inputs, "cache_write_tokens"),
            output=count(counts, "output_tokens"),
            total=count(counts, "total_tokens"),
            reasoning=count(outputs, "reasoning_tokens"),
        )


def _echo(item: Json, lacks_reasoning: bool) -> Json:
    """An item's id ties it to the reasoning before it, so the id goes when that reasoning can't be echoed."""
    if item["type"] == "function_call":
        item_id = None if lacks_reasoning else item.get("id")
        return present(type="function_call", id=item_id, namespace=item.get("namespace"))
    if item["type"] == "message" and lacks_reasoning:
        text = "".join(part.get("text") or "" for part in item.get("content") or ())
        return {"type": "message", "role": "assistant", "content": text, **present(phase=item.get("phase"))}
    echoed = {name: value for name, value in item.items() if value is not None}
    return {"summary": [], **echoed} if item["type"] == "reasoning" else echoed
