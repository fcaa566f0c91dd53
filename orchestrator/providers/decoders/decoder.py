"""What all decoders share: visible text, tool calls, and the choice between metered and lost."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from actors.dispatch.endings import Failure, Lost, Metered
from actors.messages import Reply, Stop, ToolCall, clean_text
from actors.usage import Usage
from orchestrator.providers.decoders.charges import reported_microusd
from orchestrator.providers.decoders.events import EventSplitter
from orchestrator.providers.decoders.limits import Limits, Oversize
from orchestrator.providers.failures import failure_in_reply
from orchestrator.providers.presets import STANDARD_TIERS
from orchestrator.providers.wire_json import Json, dump, is_shallow

MAX_CALLS = 1_000

# What reading JSON of the wrong shape raises.
_WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_CUT = Failure("stream_cut", "The reply ended before it was complete.", transient=True)
_NO_USAGE = Failure(
    "usage_missing",
    "The provider gave no final token counts for its reply, so the cost is unknown. Use a server that reports usage.",
)
_USAGE_CUT = Failure("usage_missing", "The stream broke off before its final token counts, so the cost is unknown.")
_TOO_MANY_CALLS = Failure(
    "provider_error", f"The reply had more than {MAX_CALLS:,} tool calls, so none was run. Ask for fewer at a time."
)

RawCall = tuple[Any, Any, Any]  # id, name and arguments, as they came


class Decoder(ABC):
    """Reads one successful response, streamed or plain. Neither `feed` nor `finish` raises, whatever the bytes."""

    def __init__(self, origin: str, max_output_tokens: int, from_openrouter: bool = False) -> None:
        self.concluded = False  # The outcome is known, or an error came: little more is worth waiting for.
        self.malformed: Failure | None = None
        self._origin = origin
        self._from_openrouter = from_openrouter
        self._limits = Limits(max_output_tokens)
        self._splitter = EventSplitter()
        self._began = False
        self._ended = False
        self._text: list[str] = []
        self._shown = 0
        self._half_pair = ""
        self._stop: Stop | None = None  # Set once the reply is whole.
        self._failure: Failure | None = None
        self._model: object = ""
        self._response_id: object = ""
        self._modifiers: set[str] = set()
        self._counts: Json = {}

    def feed(self, chunk: bytes) -> str:
        """The visible text that this chunk completes."""
        if self._ended:
            return ""
        try:
            self._limits.read(chunk)
            for data in self._splitter.feed(chunk):
                if not self._ended:
                    self._read(data)
            return self._new_text()
        except _WRONG_SHAPE as error:
            self._give_up(error)
            return ""

    def finish(self, interruption: Failure | None = None, request_id: str = "") -> tuple[str, Metered | Lost]:
        """The last of the visible text, and the ending. `interruption` is why the body didn't reach its end."""
        try:
            if not self._ended:
                self._read_rest(interruption)
            ending = self._ending(interruption, request_id or _name(self._response_id))
            return self._new_text() + clean_text(self._half_pair), ending
        except _WRONG_SHAPE as error:
            return "", Lost(self._give_up(error), None, request_id)

    @abstractmethod
    def _event(self, event: Json) -> None:
        """Take one event of a stream."""

    @abstractmethod
    def _whole(self, document: Any) -> None:
        """Take a reply that was not streamed."""

    @abstractmethod
    def _final_usage(self, interrupted: bool) -> Usage | None:
        """None if the counts are absent or provisional. Also notes the modifiers that come with them."""

    @abstractmethod
    def _content(self) -> tuple[Iterable[RawCall], object]:
        """The calls of a whole reply, and what else must be echoed, if anything."""

    def _done(self) -> None:
        """Take the [DONE] that ends some streams."""
        self._end()

    def _end(self) -> None:
        self._ended = self.concluded = True

    def _say(self, text: object) -> None:
        self._text.append(string(text))

    def _fail(self, error: object) -> None:
        self._failure = self._failure or failure_in_reply(error)
        self.concluded = True

    def _note_tier(self, tier: object) -> None:
        if tier and (name := _name(tier).lower()) not in STANDARD_TIERS:
            self._modifiers.add(f"service_tier={name}")

    def _read(self, data: bytes) -> None:
        if len(data) < 16 and (word := data.strip()) in (b"", b"[DONE]"):
            if word:
                self._done()
            return
        self._began = True
        self._event(self._limits.parse(data))

    def _read_rest(self, interruption: Failure | None) -> None:
        for data in self._splitter.close():
            if self._splitter.is_plain:
                self._began = True
            try:
                document = self._limits.parse(data)
            except Oversize:
                raise
            except ValueError:
                if data.strip() == b"[DONE]":
                    self._done()
                return
            self._began = True
            if not self._splitter.is_plain:
                self._event(document)
                continue
            self._whole(document)
            if self._stop is None and self._failure is None:
                raise TypeError
        if not self._began and interruption is None and self._splitter.is_plain is not None:
            raise TypeError

    def _new_text(self) -> str:
        if self._shown == len(self._text):
            return ""
        text = self._half_pair + "".join(self._text[self._shown :])
        self._shown = len(self._text)
        if text.isascii():
            return text
        self._half_pair = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
        return clean_text(text[:-1] if self._half_pair else text)

    def _give_up(self, error: Exception) -> Failure:
        self._end()
        cause = str(error) if isinstance(error, Oversize) else "it is not in this protocol's format"
        message = f"The reply was dropped because {cause}. Check that the base URL serves this provider's protocol."
        self.malformed = Failure("malformed_reply", message)
        return self.malformed

    def _ending(self, interruption: Failure | None, request_id: str) -> Metered | Lost:
        if self.malformed:
            return Lost(self._failure or self.malformed, None, request_id)
        try:
            usage = self._final_usage(interruption is not None)
        except _WRONG_SHAPE:
            usage = None
        if self._stop is None and self._failure is None:
            return Lost(interruption or _CUT, None, request_id)
        text = self._limits.keep_text(clean_text("".join(self._text)))
        reply = self._reply(text, "error" if self._failure or self._stop is None else self._stop)
        if len(reply.calls) > MAX_CALLS:
            self._failure, reply = _TOO_MANY_CALLS, self._reply(text, "error")
        if usage is None or not usage.is_evidence:
            if self._failure:
                return Lost(self._failure, None, request_id)
            return Lost(_USAGE_CUT if interruption and not self._ended else _NO_USAGE, reply, request_id)
        modifiers = tuple(sorted(map(_name, self._modifiers)))
        reported = reported_microusd(self._counts, self._from_openrouter)
        return Metered(usage, reply, _name(self._model), modifiers, self._failure, request_id, reported)

    def _reply(self, text: str, stop: Stop) -> Reply:
        if stop not in ("end", "paused"):
            # Half a call, or reasoning without its signature, would make every later request invalid.
            return Reply(text, (), stop, "", self._origin)
        raw_calls, native = self._content()
        calls = _calls(raw_calls) if stop == "end" else ()
        for call in calls:
            self._limits.keep_text(call.arguments)
        echoed = dump(native).decode() if native else ""
        return Reply(text, calls, stop, echoed if is_shallow(echoed) else "", self._origin)


def string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def count(counts: Json | None, name: str) -> int:
    """A count that may be left out when it is zero."""
    value = counts.get(name) if counts else None
    if value is None:
        return 0
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise ValueError(name)
    return int(value)


def has_counts(counts: Json | None, *names: str) -> bool:
    return counts is not None and all(counts.get(name) is not None for name in names)


def inclusive_usage(prompt: int, read: int, written: int, output: int, total: int, reasoning: int) -> Usage:
    """Disjoint classes from OpenAI-style counts, whose prompt includes what the cache read and wrote."""
    # OpenRouter can count, and charge, the same tokens as both read and written.
    uncached = prompt - read - written if read + written <= prompt else prompt - max(read, written)
    # Some servers leave reasoning out of the output, and show it only in the total.
    hidden = max(0, total - prompt - output)
    output += hidden
    return Usage(uncached, read, written, 0, output, min(output, max(reasoning, hidden)))


def _calls(raw_calls: Iterable[RawCall]) -> tuple[ToolCall, ...]:
    calls: dict[str, ToolCall] = {}
    for given_id, name, arguments in raw_calls:
        call_id = clean_text(str(given_id or ""))
        if not call_id or call_id in calls:
            call_id = f"call_{os.urandom(12).hex()}"
        text = arguments if isinstance(arguments, str) else dump(arguments or {}).decode()
        calls[call_id] = ToolCall(call_id, clean_text(name or ""), clean_text(text) if text.strip() else "{}")
    return tuple(calls.values())


def _name(value: object) -> str:
    return clean_text(str(value)) if value else ""
