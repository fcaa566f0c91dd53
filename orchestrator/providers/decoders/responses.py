"""Reads OpenAI Responses."""

from typing import Any, ClassVar

from actors.usage import Usage
from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.counts import count, has_counts, inclusive_usage
from orchestrator.providers.decoders.decoder import ANY_SOURCE, Decoder, Source, string
from orchestrator.providers.decoders.findings import member, objects
from orchestrator.providers.wire_json import Json, present

_TERMINAL = {"response.completed": "completed", "response.incomplete": "incomplete", "response.failed": "failed"}
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta", "response.reasoning.delta")
_CLIENTS_CALLS = frozenset({"custom_tool_call", "local_shell_call", "apply_patch_call", "computer_call"})


class ResponsesDecoder(Decoder):
    """The decoder of one Responses response."""

    __slots__ = (
        "_done_at",
        "_done_calls",
        "_item_events",
        "_items",
        "_max_output_tokens",
        "_response",
        "_searches_told",
        "_streams_thoughts",
        "_thought_place",
        "_writing",
        "_written",
    )

    _no_content: ClassVar[Json] = {"output": []}

    def __init__(self, origin: str, max_output_tokens: int, source: Source = ANY_SOURCE) -> None:
        super().__init__(origin, max_output_tokens, source)
        self._max_output_tokens = max_output_tokens
        self._items: list[Json] = []
        self._item_events = 0
        self._response: Json = {}
        # A call is told up to three times: as it is written, when it is done, and in the whole response.
        self._written: list[RawCall] = []
        self._writing: dict[object, RawCall] = {}
        self._done_calls: list[RawCall] = []
        self._done_at: dict[object, Json] = {}
        self._thought_place: object = None  # The item, and the part of it, that the last piece of reasoning was in.
        self._streams_thoughts = False
        self._searches_told: set[str] = set()

    def _event(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._say(event["delta"])
        elif kind == "response.function_call_arguments.delta":
            self._item_events += 1
            if call := self._writing.get(event.get("output_index")):
                call.add(string(event["delta"] or ""))
        elif kind == "response.function_call_arguments.done":
            if (call := self._writing.get(event.get("output_index"))) and event.get("arguments"):
                call.pieces = [string(event["arguments"])]
        elif kind == "response.output_item.added":
            self._item_added(event["item"], event.get("output_index"))
        elif kind == "response.output_item.done":
            self._item_done(self._limits.keep(event["item"]), event.get("output_index"))
        elif kind == "response.output_text.annotation.added":
            self._cite([event.get("annotation")])
        elif kind == "response.created":
            self._response_id = event["response"].get("id")
        elif kind in _TERMINAL:
            self._conclude(event["response"], event["response"].get("status") or _TERMINAL[kind])
        elif kind == "error" or event.get("error"):
            self._take_error(event.get("error") or event)
        elif "output_index" in event or str(kind).endswith(".delta"):
            self._item_events += 1
            if self._live and kind in _THOUGHTS:
                place = (event.get("output_index"), event.get("summary_index"), event.get("content_index"))
                self._think(event.get("delta"), is_new=place != self._thought_place)
                self._thought_place, self._streams_thoughts = place, True

    def _whole(self, document: Any) -> None:
        if "output" in document:
            self._items = []
            self._conclude(document, document.get("status") or "completed")
        else:
            self._take_error(document["error"])

    def _item_added(self, item: Json, index: object) -> None:
        self._note_item(item)
        if item.get("type") == "function_call":
            self._writing[index] = _call(self._limits.keep(item), index)
            self._written.append(self._writing[index])

    def _item_done(self, item: Json, index: object) -> None:
        self._note_item(item)
        self._items.append(item)
        self._tell_of(item)
        if item.get("type") == "function_call":
            place = item.get("id", len(self._items)) if index is None else index
            if index is None or self._done_at.get(index) != item:  # A repeat may have no id to be known by.
                self._done_calls.append(_call(item, place, "{}"))
            self._done_at[index] = item

    def _tell_of(self, item: Json) -> None:
        """Take what a finished item shows that no delta has."""
        if item["type"] == "reasoning" and self._live and not self._streams_thoughts:
            for part in objects(item.get("summary") or item.get("content")):
                self._think(part.get("text"), is_new=True)
        elif _is_search(item) and (name := str(item.get("id") or id(item))) not in self._searches_told:
            self._searches_told.add(name)
            action = member(item, "action")
            queries = action.get("queries") if isinstance(action.get("queries"), list) else None
            self._searched(action.get("query") or "; ".join(map(str, queries or ())), action.get("sources"))

    def _note_item(self, item: Json) -> None:
        self._item_events += 1
        kind = string(item.get("type"))
        if kind == "reasoning":
            self._note_thinking()
            return
        self._is_parted = True
        if kind == "message":
            for part in item.get("content") or ():
                self._cite(part.get("annotations"))
        elif kind == "web_search_call":
            self._has_outside_text = True
        elif kind != "function_call" and kind.endswith("_call"):
            if not (self._source.is_passed_on and _is_run_by_client(item)):
                self._note_server_tool(kind.removesuffix("_call"))
        else:
            self._has_outside_text |= kind.startswith(("mcp_", "openrouter:"))

    def _conclude(self, response: Json, status: str) -> None:
        self._end()
        self._model, self._response_id = response.get("model"), response.get("id")
        if status in ("queued", "in_progress"):
            self._fail({"message": f"it left the response {status}"})
            return
        self._response = response
        told = len(self._items)
        if len(output := response.get("output") or []) > told:
            self._items = output
        is_unsaid = not self._text
        for position, item in enumerate(self._items):
            self._note_item(item)
            if position >= told or item["type"] == "web_search_call":
                self._tell_of(item)
            for part in (item.get("content") or ()) if is_unsaid and item["type"] == "message" else ():
                self._say(part.get("text") or part.get("refusal"))
        parts = [part for item in self._items if item["type"] == "message" for part in item.get("content") or ()]
        if response.get("error") or status in ("failed", "cancelled"):
            self._take_error(response.get("error") or {"message": f"it marked the response {status}"})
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

    def _other_output(self) -> int:
        counts = self._counts if isinstance(self._counts, dict) else {}
        return self._item_events + any(map(counts.get, ("input_tokens", "output_tokens", "total_tokens")))

    def _calls(self) -> list[RawCall]:
        """The fullest of the three tellings. They are not added up, since a proxy may give each its own ids."""
        output = enumerate(self._response.get("output") or ())
        final = [_call(item, index, "{}") for index, item in output if item.get("type") == "function_call"]
        written, done, final = map(self._distinct, (self._written, self._done_calls, final))
        calls = max(done, final, written, key=len)
        latest = {str(call.id): call.pieces for call in written + done + final if call.arguments not in ("", "{}")}
        if all(call.id for call in calls) and len({str(call.id) for call in calls}) == len(calls):
            for call in calls:
                call.pieces = latest.get(str(call.id), call.pieces)
        # A call that was only announced may or may not have arguments.
        self._owes_a_call = not all(call.pieces for call in calls)
        return [] if self._owes_a_call else calls

    def _content(self) -> tuple[list[RawCall], object]:
        calls = self._calls()
        sources = iter([call.source for call in calls])
        items = list(filter(None, (next(sources, None) if it["type"] == "function_call" else it for it in self._items)))
        # Nothing is stored at the provider, so reasoning that carries no content can't be referred to.
        kept = [it for it in items if it["type"] != "reasoning" or it.get("encrypted_content") or it.get("content")]
        lacks_reasoning = len(kept) < len(items)
        while kept and kept[-1]["type"] == "reasoning":  # The provider refuses reasoning with no item after it.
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
            self._note_modifier("cache_write_ttl=12h")
        if count(inputs, "audio_tokens") or count(outputs, "audio_tokens"):
            self._note_modifier("audio_tokens")
        return inclusive_usage(
            prompt=count(counts, "input_tokens"),
            read=count(inputs, "cached_tokens"),
            written=count(inputs, "cache_write_tokens"),
            output=count(counts, "output_tokens"),
            total=count(counts, "total_tokens"),
            reasoning=count(outputs, "reasoning_tokens"),
            searches=self._billed_searches(),
        )

    def _billed_searches(self) -> int:
        billed = member(self._response.get("tool_usage"), "web_search")
        if has_counts(billed, "num_requests"):
            searches = count(billed, "num_requests")
        elif not self._has_outside_text:
            return 0
        else:
            searches = sum(map(_is_search, objects(self._response.get("output")))) or len(self._searches_told)
        self._has_outside_text |= searches > 0
        if searches and any("search_preview" in str(tool.get("type")) for tool in objects(self._response.get("tools"))):
            self._note_server_tool("web_search")  # The older tool has other fees.
        return searches


def _is_search(item: Json) -> bool:
    """Whether an item is a billed search. Opening a page, or looking in one, uses the same tool but has no fee."""
    if item.get("type") != "web_search_call" or item.get("status") == "failed":
        return False
    return member(item, "action").get("type") not in ("open_page", "find_in_page", "find")


def _is_run_by_client(call: Json) -> bool:
    if call["type"] == "shell_call":
        return (call.get("environment") or {"type": "local"}).get("type") == "local"
    return call["type"] in _CLIENTS_CALLS or call.get("execution") == "client"


def _call(item: Json, place: object, if_empty: str = "") -> RawCall:
    return RawCall(item.get("call_id"), item.get("name"), place, source=item).add(item.get("arguments") or if_empty)


def _echo(item: Json, lacks_reasoning: bool) -> Json:
    """An item in the form to send back. Its id ties it to the reasoning before it, so is dropped if that can't be
    sent."""
    if item["type"] == "function_call":
        item_id = None if lacks_reasoning else item.get("id")
        return present(type="function_call", id=item_id, namespace=item.get("namespace"))
    if item["type"] == "message" and lacks_reasoning:
        text = "".join(part.get("text") or "" for part in item.get("content") or ())
        return {"type": "message", "role": "assistant", "content": text, **present(phase=item.get("phase"))}
    echoed = {name: value for name, value in item.items() if value is not None}
    return {"summary": [], **echoed} if item["type"] == "reasoning" else echoed
