"""What all decoders share: visible text, tool calls, and the choice between metered, rejected and lost."""

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from actors.dispatch.endings import Failure, Lost, Metered, Rejected
from actors.messages import Reply, Stop, Tier, clean_text
from actors.usage import Usage
from orchestrator.providers import models
from orchestrator.providers.advice import Asked
from orchestrator.providers.decoders.calls import RawCall, distinct, tool_calls
from orchestrator.providers.decoders.charges import reported_microusd
from orchestrator.providers.decoders.counts import count
from orchestrator.providers.decoders.events import EventSplitter
from orchestrator.providers.decoders.findings import Findings
from orchestrator.providers.decoders.limits import Limits, Oversize
from orchestrator.providers.decoders.live import Live, whole_characters
from orchestrator.providers.decoders.thinking import Thinking, Unopened
from orchestrator.providers.failures import failure_in_reply, refusal_in_reply
from orchestrator.providers.presets import STANDARD_TIERS
from orchestrator.providers.wire_json import Json, dump, is_shallow

MAX_CALLS = 1_000

_BRACE = ord("{")
_LINE = re.compile(rb".+")
_COUNT = re.compile(rb'_tokens"|TokenCount"')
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
_DROPPED_CALL = Failure(
    "provider_error",
    "The model tried to call a tool, but the server passed on no call. "
    "If that goes on, check that the server's tool-call parser and chat template suit this model.",
    transient=True,
)


class Source(NamedTuple):
    """What is known of a reply before it comes."""

    is_openrouter: bool = False
    has_outside_text: bool = False  # The provider may search or fetch, and leave no trace of that in the reply.
    may_leave_calls_in_text: bool = False
    unopened: Unopened = "rarely"
    asked: Asked | None = None
    is_passed_on: bool = False  # Another program reads the reply, so only its usage and its stop matter here.


ANY_SOURCE = Source()


class Decoder(ABC):
    """The reader of one successful response, streamed or plain.

    Neither `feed` nor `finish` raises, whatever the bytes.
    """

    __slots__ = (
        "_began",
        "_counts",
        "_error",
        "_failure",
        "_findings",
        "_half_pair",
        "_has_outside_text",
        "_is_parted",
        "_limits",
        "_live",
        "_model",
        "_modifiers",
        "_origin",
        "_owes_a_call",
        "_response_id",
        "_shown",
        "_source",
        "_splitter",
        "_stop",
        "_text",
        "concluded",
        "has_ended",
        "malformed",
        "thinking",
    )

    # Setting these fields removes a whole reply's content, and keeps its usage, model and tier.
    _no_content: ClassVar[Json] = {}

    def __init__(self, origin: str, max_output_tokens: int, source: Source = ANY_SOURCE) -> None:
        self.concluded = False  # The outcome is known, or an error came: little more is worth waiting for.
        self.malformed: Failure | None = None
        self._origin = origin
        self._source = source
        self._limits = Limits(max_output_tokens, is_passed_on=source.is_passed_on)
        self._splitter = EventSplitter(self._limits.max_event_bytes)
        self._began = False
        self.has_ended = False
        self._text: list[str] = []
        self.thinking = Thinking(self._text, source.unopened)
        self._is_parted = False  # Something other than text has come since the last text.
        self._owes_a_call = False
        self._has_outside_text = source.has_outside_text
        self._shown = 0
        self._half_pair = ""
        self._stop: Stop | None = None  # Set once the reply is whole.
        self._failure: Failure | None = None
        self._error: object = None  # The provider's own, if the failure is that.
        self._model: object = ""
        self._response_id: object = ""
        self._modifiers: dict[str, None] = {}  # Unlike a set, it costs the garbage collector nothing.
        self._counts: Json = {}
        self._findings: Findings | None = None
        self._live: Live | None = None

    def watch(self) -> Live:
        """Start collecting reasoning and searches in the `Live` returned. They come before the text that `feed`
        gives."""
        self._live = Live()
        self.thinking.live = self._live
        return self._live

    def feed(self, chunk: bytes) -> str:
        """The visible text that this chunk completes."""
        if self.has_ended:
            return ""
        try:
            self._limits.read(chunk)
            for data in self._splitter.feed(chunk):
                try:
                    if not self.has_ended:
                        self._read(data)
                except _WRONG_SHAPE as error:
                    self._pass_over(error)
                    if _COUNT.search(data):  # It may have had later counts than those that we have.
                        self._counts = {}
            return "" if self._source.is_passed_on else self._new_text()
        except _WRONG_SHAPE as error:
            self._give_up(error)
            return ""

    def output_so_far(self) -> int:
        """A number that grows as the model works, and not with keep-alives."""
        return len(self._text) + self._other_output()

    @property
    def response_id(self) -> str:
        return _name(self._response_id)

    def finish(
        self, interruption: Failure | None = None, request_id: str = ""
    ) -> tuple[str, Metered | Rejected | Lost]:
        """The last of the visible text, and the ending. `interruption` is why the body didn't reach its end."""
        try:
            if not self.has_ended:
                self._read_rest(interruption)
            if self._source.is_passed_on:
                return "", self._ending(interruption, request_id or self.response_id)
            if self._stop == "paused" and self._is_parted:  # The next reply's text goes on from this one's.
                self._text.append(self._gap(""))
            text = self._new_text() + clean_text(self._half_pair + self.thinking.finish(self._stop == "end"))
            return text, self._ending(interruption, request_id or self.response_id)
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
        """The final usage, or None if the counts are absent or provisional. Also notes the modifiers that come with
        them."""

    @abstractmethod
    def _content(self) -> tuple[list[RawCall], object]:
        """The calls of a whole reply, and what else must be echoed, if anything."""

    @abstractmethod
    def _other_output(self) -> int:
        """A number that grows with all but text that shows the model at work: thinking, calls, tools and counts."""

    def _done(self) -> None:
        """Take the [DONE] that ends some streams."""
        self._end()

    def _end(self) -> None:
        self.has_ended = self.concluded = True

    def _say(self, text: object) -> None:
        if not text:
            return
        if not isinstance(text, str):
            raise TypeError
        if self._is_parted:
            self._is_parted = False
            text = self._gap(text) + text
        self._text.append(text)

    def _gap(self, text: str) -> str:
        """What it takes to have a blank line between the text so far and `text`."""
        if not self._text:
            return ""
        before, after = "".join(self._text[-2:])[-2:], text[:2]
        return "\n" * (2 - (len(before) - len(before.rstrip("\n"))) - (len(after) - len(after.lstrip("\n"))))

    def _note_thinking(self) -> None:
        """The server sends thinking apart from the text, so the text doesn't begin inside it."""
        self.thinking.unopened = "never"

    def _think(self, text: object, *, is_new: bool = False) -> None:
        """Report a piece of reasoning. `is_new` says that a block of reasoning begins."""
        if live := self._live:
            if is_new:
                live.part_thoughts()
            if text and isinstance(text, str):
                live.add(self._new_text())
                live.think(text)

    def _searched(self, query: object, pages: object = None) -> None:
        self._has_outside_text = True
        if self._source.is_passed_on:
            return
        search = self._found().add_search(query, pages)
        if live := self._live:
            live.add(self._new_text())
            live.add(search)

    def _cite(self, sources: object) -> None:
        if sources:
            self._has_outside_text = True
            if not self._source.is_passed_on:
                self._found().cite_all(sources)

    def _found(self) -> Findings:
        self._findings = self._findings or Findings(self._limits)
        return self._findings

    def _count_searches(self, uses: Json) -> int:
        """The searches among the uses of each of the provider's tools. Any other tool is a modifier."""
        searches = count(uses, "web_search_requests")
        self._has_outside_text |= searches > 0
        for name, number in uses.items():
            # OpenRouter also gives totals over all tools.
            is_total = name.startswith("tool_calls_") and 0 < count(uses, "tool_calls_executed") <= searches
            if number and name != "web_search_requests" and not is_total:
                self._note_server_tool(name.removesuffix("_requests"))
        return searches

    def _note_modifier(self, name: str) -> None:
        self._modifiers[name] = None

    def _note_server_tool(self, name: object) -> None:
        self._note_modifier(f"server_tool={name}")
        # A search among the request's own tools is the one kind that brings nothing in.
        self._has_outside_text |= not str(name).startswith("tool_search")

    def _note_aside(self, aside: object) -> None:
        """Take what is no part of the protocol. It is filler, unless it is a refusal in words that we know."""
        if isinstance(aside, dict):
            aside = aside.get("message") or aside.get("msg") or aside.get("detail") or aside.get("status_msg")
        if isinstance(aside, str) and not self._text and failure_in_reply(aside).kind != "provider_error":
            self._fail(aside)

    def _take_error(self, error: object) -> None:
        """Take the protocol's own error. Unlike a bad stop reason, it may be a refusal."""
        if self._failure is None:
            self._error = error
        self._fail(error)
        self.concluded = True

    def _fail(self, error: object) -> None:
        self._failure = self._failure or failure_in_reply(error)
        self.concluded |= not self._source.is_passed_on  # Another program may have asked for several choices.

    def _pass_over(self, error: Exception) -> None:
        """What we can't read in another program's reply is no reason to drop it. It counts as output."""
        if isinstance(error, Oversize) or not self._source.is_passed_on:
            raise error
        self._text.append("")

    def _note_tier(self, tier: object) -> None:
        if tier and (name := _name(tier).lower()) not in STANDARD_TIERS:
            self._note_modifier(f"service_tier={name}")

    def _read(self, data: bytes) -> None:
        if _BRACE not in data:
            if (words := data.strip()).endswith(b"[DONE]"):
                self._done()
            elif b" " in words:
                self._note_aside(words.decode("utf-8", "replace"))
            return
        try:
            event = self._limits.parse(data)
        except Oversize:
            raise
        except ValueError:
            if b"\n" not in data:
                raise  # It is no filler: a damaged event may have held a part of the reply.
            for line in _LINE.finditer(data):  # The server left out the blank lines between its events.
                if not self.has_ended:
                    self._read(line[0])
            return
        self._began = True
        self._event(event)

    def _read_rest(self, interruption: Failure | None) -> None:
        for data in self._splitter.close():
            try:
                if self._splitter.is_plain:
                    self._read_plain(data)
                else:
                    self._read(data)
            except Oversize:
                raise
            except ValueError:  # It was cut.
                return
        if not (self._began or self._failure) and interruption is None and self._splitter.is_plain is not None:
            raise TypeError

    def _read_plain(self, data: bytes) -> None:
        self._began = True
        document = self._limits.parse(data)
        self._note_aside(document)
        try:
            if self._failure is None:
                self._whole(document)
            if self._stop is None and self._failure is None:
                raise TypeError
        except _WRONG_SHAPE as error:
            self._pass_over(error)
            self._whole(document | self._no_content)

    def _new_text(self) -> str:
        if not (new := len(self._text) - self._shown):
            return ""
        text = self._half_pair + (self._text[-1] if new == 1 else "".join(self._text[-new:]))
        self._shown += new
        if not self.thinking.is_over:
            text = self.thinking.feed(text)
        if not text.isascii():
            text, self._half_pair = whole_characters(text)
        return text

    def _give_up(self, error: Exception) -> Failure:
        self._end()
        cause = str(error) if isinstance(error, Oversize) else "it is not in this protocol's format"
        message = f"The reply was dropped because {cause}. Check that the base URL serves this provider's protocol."
        self.malformed = Failure("malformed_reply", message)
        return self.malformed

    def _ending(self, interruption: Failure | None, request_id: str) -> Metered | Rejected | Lost:
        if self.malformed:
            return Lost(self._failure or self.malformed, None, request_id)
        try:
            usage = self._final_usage(interruption is not None)
        except _WRONG_SHAPE:
            usage = None
        if self._stop is None and self._failure is None:
            return Lost(interruption or _CUT, None, request_id)
        stop = "error" if self._failure or self._stop is None else self._stop
        reply = Reply("", (), stop) if self._source.is_passed_on else self._checked_reply(stop)
        if usage is None or not usage.is_evidence:
            if self._failure:
                return self._refusal(request_id) or Lost(self._failure, None, request_id)
            return Lost(_USAGE_CUT if interruption and not self.has_ended else _NO_USAGE, reply, request_id)
        modifiers = tuple(sorted(map(_name, self._modifiers)))
        reported = reported_microusd(self._counts, self._source.is_openrouter)
        return Metered(usage, reply, _name(self._model), modifiers, self._failure, request_id, reported)

    def _checked_reply(self, stop: Stop) -> Reply:
        text = self._limits.keep_text(clean_text("".join(self._text)[self.thinking.length :]))
        reply = self._reply(text, stop)
        if reply.stop == "end" and not reply.calls and (self._owes_a_call or self._is_a_call(text)):
            self._failure, reply = _DROPPED_CALL, self._reply(text, "error")
        if len(reply.calls) > MAX_CALLS:
            self._failure, reply = _TOO_MANY_CALLS, self._reply(text, "error")
        if found := self._findings:
            return replace(reply, searches=tuple(found.searches), citations=tuple(found.citations))
        return reply

    def _refusal(self, request_id: str) -> Rejected | None:
        if self._stop or self.output_so_far():
            return None
        return refusal_in_reply(self._error, request_id, self._source.asked)

    def _is_a_call(self, text: str) -> bool:
        """Whether the text is a tool call in the model's own markup. A sentence may end by naming such a tag."""
        if not self._source.may_leave_calls_in_text:
            return False
        text = text.strip()
        closing = next(filter(text.endswith, models.CALL_CLOSINGS), "")
        is_named = text.removesuffix(closing).endswith((" ", "...", "…"))
        return text.startswith(models.CALL_OPENINGS) or bool(closing and not is_named)

    def _reply(self, text: str, stop: Stop) -> Reply:
        has_searched = self._has_outside_text or _runs_own_tools(_name(self._model)[:512])  # A router may pick one.
        tier: Tier = "untrusted" if has_searched else "operator"
        if stop not in ("end", "paused"):
            # Half a call, or reasoning without its signature, would make every later request invalid.
            return Reply(text, (), stop, "", self._origin, tier=tier)
        raw_calls, native = self._content()
        calls = tool_calls(raw_calls) if stop == "end" else ()
        echoed = dump(native).decode() if native else ""
        return Reply(text, calls, stop, echoed if is_shallow(echoed) else "", self._origin, tier=tier)

    def _distinct(self, told: list[RawCall]) -> list[RawCall]:
        for call in told:
            self._limits.keep_text("".join(call.pieces))
        return distinct(told, self._limits)


def string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


@lru_cache(256)
def _runs_own_tools(model: str) -> bool:
    return models.is_of(models.RUNS_OWN_TOOLS, model)


def _name(value: object) -> str:
    return clean_text(str(value)) if value else ""
