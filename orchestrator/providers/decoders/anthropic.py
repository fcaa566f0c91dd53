"""Reads Anthropic Messages."""

from typing import Any, ClassVar

from actors.dispatch.endings import Failure
from actors.messages import Stop
from actors.usage import Usage
from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.counts import count, has_counts
from orchestrator.providers.decoders.decoder import ANY_SOURCE, Decoder, Source, string
from orchestrator.providers.decoders.findings import member
from orchestrator.providers.wire_json import Json, is_object, load

_MISSED_THE_SCHEMA = Failure(
    "provider_error", "The model's output didn't fit the schema.", transient=True, may_be_the_schemas=True
)

_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "end",
    "max_tokens": "length",
    "refusal": "refusal",
    "pause_turn": "paused",
}
_STREAMED_FIELDS = {"thinking_delta": "thinking", "signature_delta": "signature", "input_json_delta": "partial_json"}


class AnthropicDecoder(Decoder):
    """The decoder of one Messages response."""

    __slots__ = (
        "_blocks",
        "_calls",
        "_counts_are_final",
        "_has_later_counts",
        "_open_searches",
        "_pieces",
        "_positions",
        "_search_results",
    )

    _no_content: ClassVar[Json] = {"content": [], "stop_reason": None}

    def __init__(self, origin: str, max_output_tokens: int, source: Source = ANY_SOURCE) -> None:
        super().__init__(origin, max_output_tokens, source)
        self._blocks: list[Json] = []
        self._positions: dict[int, int] = {}  # The latest block with each index, in case a server reuses one.
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._calls: dict[int, RawCall] = {}  # By the position of the block.
        self._counts_are_final = self._has_later_counts = False
        self._open_searches: dict[str, int] = {}  # The positions of those that have no result yet, by their ids.
        self._search_results = 0

    def _event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._delta(event.get("index", 0), event["delta"])
        elif kind == "content_block_start":
            self._start_block(event.get("index", 0), event["content_block"])
        elif kind == "message_start":
            self._start(event["message"])
        elif kind == "message_delta":
            counts = self._limits.keep(event.get("usage") or {})
            # These counts are cumulative, so they replace the provisional ones.
            self._counts.update((name, value) for name, value in counts.items() if value is not None)
            self._has_later_counts |= bool(counts.get("output_tokens"))
            if reason := (event.get("delta") or {}).get("stop_reason"):
                self._stopped(reason)
            if has_counts(counts, "output_tokens"):
                self._counts_are_final = bool(self._stop or self._failure)
        elif kind == "message_stop":
            self._end()
        elif kind == "error" or event.get("error"):
            self._take_error(event.get("error") or event)

    def _whole(self, document: Any) -> None:
        if document.get("error"):
            self._take_error(document["error"])
            return
        self._start(document)
        self._stopped(document["stop_reason"] or "end_turn")
        self._counts_are_final = True

    def _start(self, message: Json) -> None:
        self._model, self._response_id = message.get("model"), message.get("id")
        self._counts = dict(message.get("usage") or {})
        for index, block in enumerate(message.get("content") or ()):
            self._start_block(index, block)

    def _start_block(self, index: int, block: Json) -> None:
        if not isinstance(block["type"], str):
            raise TypeError
        self._positions[index] = len(self._blocks)
        self._blocks.append(self._limits.keep(block))
        kind = block["type"]
        if kind == "text":  # Citations cut one sentence into several of these.
            self._say(block.get("text"))
            self._cite(block.get("citations"))
        elif kind in ("thinking", "redacted_thinking"):
            self._note_thinking()
            self._think(block.get("thinking"), is_new=True)
        else:
            self._is_parted = True
            self._has_outside_text |= kind.endswith("_tool_result") and not kind.startswith("tool_search")
        if kind == "tool_use":
            self._calls[self._positions[index]] = RawCall(block.get("id"), block.get("name"), index, source=block)
        elif kind == "server_tool_use" and block.get("name") == "web_search":
            self._has_outside_text = True
            self._open_searches[str(block.get("id"))] = self._positions[index]
        elif kind in ("server_tool_use", "mcp_tool_use"):
            self._note_server_tool("mcp" if kind == "mcp_tool_use" else block.get("name"))
        elif kind == "web_search_tool_result":
            self._take_results(block)

    def _take_results(self, block: Json) -> None:
        position = self._open_searches.pop(str(block.get("tool_use_id")), None)
        if isinstance(pages := block.get("content"), list):  # Otherwise it is an error, which is not billed.
            self._search_results += 1
            if position is not None:  # Otherwise the previous reply began this search, and reported it.
                self._searched(self._query(position), pages)

    def _query(self, position: int) -> object:
        written = self._limits.keep_text("".join(self._pieces.get((position, "partial_json"), ())))
        return (load(written.encode()) if is_object(written) else member(self._blocks[position], "input")).get("query")

    def _delta(self, index: int, delta: Json) -> None:
        kind = delta["type"]
        if kind == "text_delta" and index not in self._positions:  # Some proxies leave out the block's start.
            self._start_block(index, {"type": "text"})
        position = self._positions[index]
        if kind == "text_delta":
            self._say(delta["text"])
            self._pieces.setdefault((position, "text"), []).append(delta["text"] or "")
        elif field := _STREAMED_FIELDS.get(kind):
            self._pieces.setdefault((position, field), []).append(string(delta[field] or ""))
            if self._live and field == "thinking":
                self._think(delta[field])
        elif kind == "citations_delta":
            self._cite([delta["citation"]])
            block = self._blocks[position]
            block["citations"] = block.get("citations") or []
            block["citations"].append(self._limits.keep(delta["citation"]))

    def _stopped(self, reason: str) -> None:
        self._stop, self._owes_a_call = _STOPS.get(reason), reason == "tool_use"
        if reason == "schema_enforcement_failed":  # The reply is to be thrown away.
            self._failure = self._failure or _MISSED_THE_SCHEMA
        elif self._stop is None:
            self._fail({"message": f"it stopped with {reason}"})
        if reason in ("pause_turn", "tool_use"):  # The next request begins by running those that are open.
            for position in self._open_searches.values():
                self._searched(self._query(position))
            self._open_searches.clear()

    def _other_output(self) -> int:
        # The counts of `message_start` come before an overload too, and name a few tokens of output.
        return len(self._blocks) + sum(map(len, self._pieces.values())) + self._has_later_counts

    def _content(self) -> tuple[list[RawCall], object]:
        for (position, field), pieces in self._pieces.items():
            block = self._blocks[position]
            if field == "partial_json" and block["type"] in ("tool_use", "text"):
                call = self._calls.setdefault(position, RawCall())  # Under a text block, it has lost its name.
                call.pieces, call.is_streamed = list(filter(None, pieces)), True
            else:
                block[field] = (block.get(field) or "") + "".join(pieces)
        told = [call if call.pieces else call.add(call.source.get("input")) for call in self._calls.values()]
        calls, echoed = self._distinct(told), []
        kept = {id(call.source) for call in calls}
        for block in self._blocks:
            arguments = block.pop("partial_json", "")
            if block["type"] == "tool_use":
                if id(block) not in kept:
                    continue
                block = {name: value for name, value in block.items() if name not in ("id", "name", "input")}
            elif is_object(self._limits.keep_text(arguments)):
                block["input"] = load(arguments.encode())
            if block["type"] != "text" or (block.get("text") or "").strip():
                echoed.append({name: value for name, value in block.items() if value is not None})
        is_plain = all(block["type"] in ("text", "tool_use") for block in echoed)
        while echoed and echoed[-1]["type"] in ("thinking", "redacted_thinking"):  # It may not end a message.
            echoed.pop()
        return calls, None if is_plain else echoed

    def _final_usage(self, interrupted: bool) -> Usage | None:
        counts = self._counts
        if not (self._counts_are_final and has_counts(counts, "input_tokens", "output_tokens")):
            return None
        self._note_tier(counts.get("service_tier"))
        if counts.get("speed") not in (None, "", "standard"):
            self._note_modifier(f"speed={counts['speed']}")
        if counts.get("inference_geo") not in (None, "", "global", "not_available"):
            self._note_modifier(f"inference_geo={counts['inference_geo']}")
        uses = counts.get("server_tool_use") or {}
        searches = self._count_searches(uses)
        for iteration in counts.get("iterations") or ():
            if iteration.get("type") != "message":  # Other kinds are left out of the counts above them.
                self._note_modifier(f"iteration={iteration.get('type')}")
        output = count(counts, "output_tokens")
        return Usage(
            count(counts, "input_tokens"),
            count(counts, "cache_read_input_tokens"),
            count(counts, "cache_creation_input_tokens"),
            count(counts.get("cache_creation"), "ephemeral_1h_input_tokens"),
            output,
            min(output, count(counts.get("output_tokens_details"), "thinking_tokens")),
            searches if has_counts(uses, "web_search_requests") else self._search_results,
        )
