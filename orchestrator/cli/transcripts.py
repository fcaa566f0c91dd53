"""Reading a session and those below it, as `show` gives them. Files are named, and their bytes are left out."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import unified_diff
from itertools import islice
from typing import Any, Literal

import orjson

from actors.context.transcript import Deferred, Postponed, Summary, Transcript, TranscriptItem
from actors.errors import UnverifiedRecord
from actors.messages import (
    Citation,
    Document,
    File,
    Message,
    Prompt,
    Reply,
    Search,
    Stop,
    ToolCall,
    ToolResult,
    ToolResults,
)
from orchestrator.ids import new_id
from orchestrator.record import sessions
from orchestrator.record.files import referred_bytes
from orchestrator.record.items import decode_item
from orchestrator.record.sessions import Listed, SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running import delegate
from orchestrator.running.journal import messages_added
from orchestrator.tools.function import TOOL_NAME
from orchestrator.tools.media import size_bytes
from orchestrator.waits import kind_of

CallState = Literal["returned", "failed", "awaiting_approval", "suspended", "open"]


@dataclass(frozen=True, slots=True)
class ShownFile:
    """A document or an image. Only a document has a name."""

    name: str | None
    media_type: str
    bytes: int


@dataclass(slots=True)
class ShownCall:
    """A tool call, with the ids of the sub-agents that it delegated to. An edit or a write has a `diff`."""

    id: str
    name: str
    arguments: str
    diff: str | None
    state: CallState = "open"
    sub_agents: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ShownResult:
    """What a call gave back."""

    call_id: str
    name: str
    text: str
    files: list[ShownFile]
    is_error: bool


@dataclass(frozen=True, slots=True)
class Entry:
    """A message, or a compaction, whose `text` is the summary.

    `number` is a message's place in `session.messages()`, from 1. A compaction has none, and nor do the results of a
    reply that still has open calls.
    """

    number: int | None
    role: Literal["user", "assistant", "tool", "compaction"]
    text: str = ""
    files: Iterable[ShownFile] = ()
    automatic: bool = False
    stop: Stop | None = None
    searches: tuple[Search, ...] = ()
    citations: tuple[Citation, ...] = ()
    calls: tuple[ShownCall, ...] = ()
    results: tuple[ShownResult, ...] = ()


@dataclass(slots=True)
class Shown:
    """One session. Its first `inherited` messages came from another, and only the top session's entries have them.

    `problem` says why its transcript can't be read. `is_cut` says that it lies past the depth that was asked for.
    """

    listed: Listed
    depth: int
    inherited: int = 0
    entries: list[Entry] = field(default_factory=list)
    children: list[str] = field(default_factory=list)
    problem: str | None = None
    is_cut: bool = False


def read_tree(sql: Sql, session_id: str, max_depth: int | None) -> dict[str, Shown]:
    """Read a session and its descendants, by id, parents first. Those just past `max_depth` are listed, not read."""
    found = [Shown(sessions.with_id(sql, session_id), 0)]
    bases: dict[tuple[str | None, int], _Numbering] = {}
    for shown in found:  # It grows, since a chain of forks may be too long for recursion.
        shown.is_cut = max_depth is not None and shown.depth > max_depth
        if shown.is_cut:
            continue
        children = sessions.listed(sql, shown.listed.row.id)
        shown.children = [each.row.id for each in children]
        found += [Shown(each, shown.depth + 1) for each in children]
        try:
            if shown.listed.state != "erased":
                _read(sql, shown, children, bases)
        except UnverifiedRecord as error:
            shown.problem = str(error)
    return {each.listed.row.id: each for each in found}


@dataclass(slots=True)
class _Numbering:
    """A fold from items to entries, which counts messages as `session.messages()` lists them."""

    transcript: Transcript = field(default_factory=Transcript)
    count: int = 0
    entries: list[Entry] = field(default_factory=list)
    calls: tuple[ShownCall, ...] = ()

    def fork(self) -> "_Numbering":
        return _Numbering(replace(self.transcript, call_states=dict(self.transcript.call_states)), self.count)

    def take(self, item: TranscriptItem) -> None:
        if isinstance(item, Summary):
            self.entries.append(Entry(None, "compaction", item.text))
        for message in messages_added(self.transcript, item):
            self.count += 1
            self.entries.append(self._entry(message))

    def end(self) -> None:
        """Show what is known of the last reply's calls, if some are still open."""
        states = self.transcript.call_states
        for call in self.calls:
            state = states.get(call.id)
            if isinstance(state, Deferred | Postponed):
                ids = (state.wait_id,) if isinstance(state, Deferred) else state.wait_ids
                if kinds := set(map(kind_of, ids)):
                    call.state = "awaiting_approval" if "approval" in kinds else "suspended"
        if results := [each for each in states.values() if isinstance(each, ToolResult)]:
            self.entries.append(Entry(None, "tool", results=self._results(results)))

    def _entry(self, message: Message) -> Entry:
        match message:
            case Prompt():
                return Entry(self.count, "user", message.text, _files(message.files), message.automatic)
            case Reply():
                self.calls = tuple(ShownCall(it.id, it.name, it.arguments, _diff(it)) for it in message.calls)
                found = (message.searches, message.citations)
                return Entry(self.count, "assistant", message.text, (), False, message.stop, *found, self.calls)
            case ToolResults():
                return Entry(self.count, "tool", results=self._results(message.results))

    def _results(self, results: Iterable[ToolResult]) -> tuple[ShownResult, ...]:
        shown = {it.call_id: ShownResult(it.call_id, it.name, it.text, _files(it.files), it.is_error) for it in results}
        for call in self.calls:
            if result := shown.get(call.id):
                call.state = "failed" if result.is_error else "returned"
        return tuple(shown.values())


def _read(sql: Sql, shown: Shown, children: list[Listed], bases: dict[tuple[str | None, int], _Numbering]) -> None:
    row = shown.listed.row
    if (base := bases.get((row.base, row.base_length))) is None:  # Thousands of forks may share it.
        base = _Numbering()
        for body in sessions.inherited_items(sql, row, with_files=False):
            base.take(decode_item(body))
        if shown.depth:
            base.entries.clear()
            bases[row.base, row.base_length] = base
    numbering = base.fork() if shown.depth else base
    shown.inherited, shown.entries = numbering.count, numbering.entries
    replies = {-1: numbering.calls}  # By position. Calls that came with the history have none of their own.
    forked_at = {each.row.base_length for each in children if each.row.base == row.id}
    for position, body in sessions.items(sql, row.id, 0, with_files=False):
        numbering.take(item := decode_item(body))
        if position + 1 in forked_at:  # Or each fork in a chain would read all that is above it again.
            bases[row.id, position + 1] = numbering.fork()
        if isinstance(item, Reply):
            replies[position if position >= row.given_length else -1] = numbering.calls
    numbering.end()
    _place(row, replies, children)


def _place(row: SessionRow, replies: dict[int, tuple[ShownCall, ...]], children: list[Listed]) -> None:
    """Give each call of `delegate` its sub-agents. Their ids are made from the call's place, so nothing is stored."""
    labels = {each.row.agent for each in children}
    groups = [
        (delegate.group_of(row.id, position, index, name), call)
        for position, calls in replies.items()
        for index, call in enumerate(calls)
        if call.name == delegate.TOOL
        for name in (None, *_specialists_in(call, labels))
    ]
    last = 0
    for child in (each.row for each in children if each.row.key):
        # Children and calls are both in order of time, so the search seldom goes far.
        for place in _outwards(last, len(groups)):
            if new_id("s_", groups[place][0], child.key) == child.id:
                groups[last := place][1].sub_agents.append(child.id)
                break


def _outwards(start: int, length: int) -> Iterator[int]:
    for step in range(length):
        yield from (place for place in dict.fromkeys((start + step, start - step)) if 0 <= place < length)


def _specialists_in(call: ShownCall, labels: set[str]) -> set[str]:
    """The specialists that a call may have meant. It needn't name a sole one, and its tasks may be JSON in a string."""
    named = set()
    with suppress(LookupError, TypeError):
        named = {task["agent"] for task in _arguments(call.arguments)["tasks"]}
    return {name for name in named or labels if isinstance(name, str) and TOOL_NAME.fullmatch(name)}


def _arguments(written: str) -> dict[str, Any]:
    with suppress(orjson.JSONDecodeError):
        if isinstance(arguments := orjson.loads(written), dict):
            return arguments
    return {}


def _diff(call: ToolCall) -> str | None:
    """An edit or write call as a diff. The record lacks the file, so there are no line numbers and a write only
    adds."""
    if call.name not in ("edit", "write"):
        return None
    match call.name, _arguments(call.arguments):
        case "edit", {"path": str(path), "old": str(old), "new": str(new), **rest}:
            heading = f"{path} (every occurrence)" if rest.get("replace_all") else path
            lines = islice(unified_diff(old.split("\n"), new.split("\n"), lineterm=""), 3, None)
            changes = ["@@" if line.startswith("@@") else line for line in lines]
        case "write", {"path": str(path), "content": str(content)}:
            heading = f"{path} (the whole file)"
            changes = [f"+{line}" for line in content.removesuffix("\n").split("\n")]
        case _:
            return None
    return "\n".join([heading.replace("\n", "\\n"), *changes])


def _files(files: Iterable[File]) -> list[ShownFile]:
    return [
        ShownFile(
            each.name if isinstance(each, Document) else None,
            each.media_type,
            referred_bytes(each.base64) or size_bytes(each),
        )
        for each in files
    ]
