"""A session's stored items, and the pure fold from them to what the next request contains."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count, islice

from actors.context.briefing import Briefing
from actors.context.history import History, extend, newest_first
from actors.messages import (
    Citation,
    Message,
    Part,
    Prompt,
    Reply,
    Tier,
    ToolCall,
    ToolResult,
    ToolResults,
    label_of,
    lowest,
)

GO_ON = Prompt("Your reply was cut short. Go on from exactly where it stopped.", automatic=True)
WRAP_UP = Prompt(
    "Your budget is nearly spent. In this reply, call no tools. Give your best answer from what you have so far, in "
    "the form that was asked for.",
    automatic=True,
)
_UNBRIEFED = Briefing()


@dataclass(frozen=True, slots=True)
class Summary:
    """The result of a compaction.

    `text` stands in for all but the last `kept` messages. The last prompt's files go with it if `keeps_files`.
    """

    text: str
    kept: int
    tier: Tier
    keeps_files: bool = False


@dataclass(frozen=True, slots=True)
class LeftOut:
    """The files that the next request goes without. If a reply follows, a notice stands in for each from then on.

    Each is given by how many messages before the newest it is, its index among that message's files, and the reason.
    """

    files: tuple[tuple[int, int, str], ...]


@dataclass(frozen=True, slots=True)
class LastWord:
    """The answer that a model gave to `WRAP_UP`. The history gets both, but the task is not finished."""

    text: str
    tier: Tier


@dataclass(frozen=True, slots=True)
class Deferred:
    """A call that waits: for an approval, before it runs, or for what its tool asked for with `Suspend`.

    `approved_by` is the approval with which such a tool ran, if it needed one.
    """

    call_id: str
    wait_id: str
    approved_by: str = ""


@dataclass(frozen=True, slots=True)
class Postponed:
    """A call that the next run may start: it never began, or it only waits for its sub-agents' `wait_ids`."""

    call_id: str
    wait_ids: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Approved:
    """A deferred or postponed call that is about to run. `wait_id` is that of its approval, if it needed one."""

    call_id: str
    wait_id: str = ""


@dataclass(frozen=True, slots=True)
class Exposed:
    """A mark that the session draws on text which no item holds, such as a server's tool descriptions.

    `citations` are those of a sub-agent's answer.
    An erased transcript has only these. There, `notes` is what its briefing had, for the sessions that inherited that.
    """

    tier: Tier
    notes: tuple[str, str] | None = None
    citations: tuple[Citation, ...] = ()


CallState = ToolResult | Deferred | Postponed | Approved
TranscriptItem = Prompt | Reply | LastWord | Briefing | Summary | LeftOut | Exposed | CallState


@dataclass(slots=True)
class Transcript:
    """What a session's items add up to: its history, its briefing and its open calls.

    `tier` is the lowest of all that the session has seen, compacted away or not. `reply` is the last message if that is
    a reply, and `answer` its text with that of the cut replies that it continues. `is_unanswered` says that no reply
    has followed the user's last prompt, and `is_wrapped_up` that the reply is a `LastWord`. These outlive compaction.
    """

    history: History | None = None
    briefing: Briefing = _UNBRIEFED
    tier: Tier = "operator"
    reply: Reply | None = None
    answer: str = ""
    is_unanswered: bool = False
    is_wrapped_up: bool = False
    first_prompt: Prompt | None = None
    last_prompt: Prompt | None = None
    last_metered: Reply | None = None
    compacted: Summary | None = None
    citations: tuple[Citation, ...] = ()  # Of the replies, and of sub-agents' answers, since the user's last prompt.
    pinned: tuple[ToolResult, ...] = ()
    # The files of a `LeftOut` that no reply has followed yet, and the history without them.
    leaving_out: tuple[tuple[int, int, str], ...] = ()
    shortened: History | None = None
    # The last reply's calls, until all have results, and the newest item about each.
    calls: tuple[ToolCall, ...] = ()
    call_states: dict[str, CallState] = field(default_factory=dict)

    @property
    def open_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if not isinstance(self.call_states.get(call.id), ToolResult)]

    @property
    def awaits_reply(self) -> bool:
        """Whether the last message is a prompt or tool results."""
        return self.history is not None and self.reply is None

    def apply(self, item: TranscriptItem) -> None:
        match item:
            case Reply():
                if self.shortened:
                    self._take_shortened()
                self.history = History(self.history, item)
                self.reply, self.answer, self.is_unanswered = item, self.answer + item.text, False
                self.calls, self.call_states = item.calls, {}
                self.tier = lowest(self.tier, item.tier)
                self._cite(item.citations)
                if item.usage:
                    self.last_metered = item
            case LastWord():
                self.apply(WRAP_UP)
                self.apply(Reply(item.text, tier=item.tier))
                self.is_wrapped_up = True
            case ToolResult() | Deferred() | Postponed() | Approved():
                self._note_call(item)
            case Prompt():
                self.leaving_out, self.shortened = (), None
                self.history = History(self.history, item)
                self.tier = lowest(self.tier, item.tier)
                self.reply, self.answer = None, self.answer if item == GO_ON else ""
                self.is_wrapped_up = False
                if not item.automatic:
                    self.first_prompt, self.last_prompt = self.first_prompt or item, item
                    self.is_unanswered, self.citations = True, ()
            case Briefing():
                self.briefing = item
                self.tier = lowest(self.tier, item.tier)
            case Exposed():
                self.tier = lowest(self.tier, item.tier)
                self._cite(item.citations)
            case Summary():
                self.leaving_out, self.shortened = (), None
                kept = [node.message for node in islice(newest_first(self.history), max(0, item.kept))]
                files = self.last_prompt.files if self.last_prompt and item.keeps_files else ()
                stand_in = Prompt((*files, item.text), tier=item.tier, automatic=True)
                self.history = extend(None, [stand_in, *reversed(kept)])
                self.compacted = item
                self.tier = lowest(self.tier, item.tier)
            case LeftOut():
                self.leaving_out, self.shortened = item.files, _shortened(self.history, item)

    def _cite(self, citations: tuple[Citation, ...]) -> None:
        if citations:
            self.citations = tuple(dict.fromkeys((*self.citations, *citations)))

    def _take_shortened(self) -> None:
        for old, new in zip(newest_first(self.history), newest_first(self.shortened), strict=False):
            if old.message is self.last_prompt and isinstance(new.message, Prompt):
                self.last_prompt = new.message
        self.history, self.leaving_out, self.shortened = self.shortened, (), None

    def _note_call(self, item: CallState) -> None:
        if not self.calls:
            return  # The history that held the call has been erased.
        self.call_states[item.call_id] = item
        if not isinstance(item, ToolResult):
            return
        self.tier = lowest(self.tier, item.tier)
        if item.pinned:
            self.pinned = (*(pinned for pinned in self.pinned if pinned.text != item.text), item)
        if len(self.call_states) >= len(self.calls):
            results = [state for call in self.calls if isinstance(state := self.call_states.get(call.id), ToolResult)]
            if len(results) == len(self.calls):
                self.history = History(self.history, ToolResults(tuple(results)))
                self.reply, self.answer = None, ""
                self.calls, self.call_states = (), {}


def _shortened(history: History | None, item: LeftOut) -> History | None:
    reasons: dict[int, dict[int, str]] = defaultdict(dict)
    for back, index, reason in item.files:
        reasons[back][index] = reason
    if not (nodes := list(islice(newest_first(history), max(0, max(reasons, default=-1) + 1)))):
        return None
    messages = [_without(node.message, reasons[back]) for back, node in enumerate(nodes)]
    return extend(nodes[-1].before, reversed(messages))


def _without(message: Message, reasons: dict[int, str]) -> Message:
    """The message with some files left out. `reasons` maps the index of each such file to the reason."""
    numbers = count()

    def shown(part: Part) -> Part:
        if isinstance(part, str) or (index := next(numbers)) not in reasons:
            return part
        return f"[Left out: {label_of(part)}. {reasons[index]}]"

    if not reasons or isinstance(message, Reply):
        return message
    if isinstance(message, Prompt):
        return message.with_parts(map(shown, message.parts))
    return ToolResults(
        tuple(each.with_parts(map(shown, each.parts)) if each.files else each for each in message.results)
    )
