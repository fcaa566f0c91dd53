"""Messages that a caller gives as a new session's history, put in an order that every provider takes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from actors.errors import UsageError
from actors.messages import Prompt, Reply, Tier, ToolCall, ToolResult, lowest
from orchestrator.record.items import encode_item
from orchestrator.running.given_content import brief_repr
from orchestrator.running.given_messages import GivenItem, read_message
from orchestrator.running.journal import Journal
from orchestrator.threads import in_source_thread
from orchestrator.tools.function import check_tier

MAX_MESSAGES = 100_000
MAX_BYTES = 200 * 1024 * 1024
NO_RESULT = "The history has no result for this call. It may or may not have taken effect, and it was not run here."
OPENING = "[The conversation begins.]"


@dataclass(frozen=True, slots=True)
class Given:
    """A history that is ready to store as the first items of one new session."""

    journal: Journal
    bodies: list[bytes]
    title: str


class _Numbered(NamedTuple):
    """An item, how it would be stored, and the index in the caller's list of the message that it came from."""

    number: int
    item: GivenItem
    body: bytes


@dataclass(slots=True)
class _Turn:
    """A prompt, or a reply and the results that have been found for its calls, by the call's index."""

    number: int
    message: Prompt | Reply
    results: dict[int, ToolResult] = field(default_factory=dict)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return self.message.calls if isinstance(self.message, Reply) else ()


async def read_history(history: object, trust: Tier, instructions: str) -> Given:
    """Read a `history=` list. `trust` is the highest tier a message can have; `instructions` are the new agent's."""
    check_tier(trust)
    if not isinstance(history, Iterable) or isinstance(history, Mapping | bytes) or hasattr(history, "model_dump"):
        raise UsageError(
            f"history= takes a session's id, such as session.id, or a list of messages. Got {brief_repr(history)}."
        )
    if len(messages := list(islice(history, MAX_MESSAGES + 1))) > MAX_MESSAGES:
        raise UsageError(f"A history has at most {MAX_MESSAGES:,} messages. Leave out the oldest.")
    return await in_source_thread(_given, messages, trust, instructions)


def _given(messages: Sequence[object], trust: Tier, instructions: str) -> Given:
    read = list(_read(messages, trust, instructions))
    items = list(_in_order(_paired(read)))
    unchanged = {id(each.item): each.body for each in read}
    journal = Journal(given_length=len(items))
    for position, item in enumerate(items):
        journal.absorb(position, item)
    first = journal.transcript.first_prompt
    return Given(
        journal, [unchanged.get(id(item)) or encode_item(item) for item in items], first.text[:80] if first else ""
    )


def _read(messages: Sequence[object], trust: Tier, instructions: str) -> Iterator[_Numbered]:
    size = 0
    for number, message in enumerate(messages):
        try:
            items = read_message(message, trust, instructions)
        except UsageError as error:
            raise UsageError(f"history[{number}]: {error}") from None
        for item in items:
            if (size := size + len(body := encode_item(item))) > MAX_BYTES:
                raise UsageError(
                    f"history[{number}]: A history has at most {MAX_BYTES // 2**20} MiB, with its files in base64. "
                    "Leave out the oldest messages, or some files."
                )
            yield _Numbered(number, item, body)


def _paired(items: Iterable[_Numbered]) -> list[_Turn]:
    """Pair results with calls. Ids may be empty or repeat, so each takes the nearest earlier open call with its id.

    With no such call, it goes to the nearest later one.
    """
    turns: list[_Turn] = []
    waiting: dict[str, list[tuple[_Turn, list[int]]]] = defaultdict(list)
    early: list[tuple[int, ToolResult]] = []
    for number, item, _ in items:
        if isinstance(item, ToolResult):
            if not _answer(waiting[item.call_id], item):
                early.append((number, item))
            continue
        turns.append(turn := _Turn(number, item))
        by_id: dict[str, list[int]] = defaultdict(list)
        for index, call in enumerate(turn.calls):
            by_id[call.id].append(index)
        for call_id, indexes in by_id.items():
            waiting[call_id].append((turn, indexes))
    for calls in waiting.values():
        calls.reverse()
    for number, result in early:
        calls = waiting[result.call_id]
        while calls and calls[-1][0].number < number:
            calls.pop()
        if not _answer(calls, result):
            raise UsageError(
                f"history[{number}]: It is a result for the call {result.call_id[:80]!r}, but no call with that id "
                "lacks one. Leave it out, or give the assistant's message that made the call."
            )
    return turns


def _answer(waiting: list[tuple[_Turn, list[int]]], result: ToolResult) -> bool:
    """Give the result to a call of the last turn in `waiting`: the first that has its name, or else the first."""
    if not waiting:
        return False
    turn, indexes = waiting[-1]
    named = (index for index in indexes if turn.calls[index].name == result.name) if result.name else iter(())
    indexes.remove(index := next(named, indexes[0]))
    turn.results[index] = result
    if not indexes:
        waiting.pop()
    return True


def _in_order(turns: list[_Turn]) -> Iterator[GivenItem]:
    """The user speaks first, and no reply follows another. Each call has an id of its own, and then its result."""
    if turns and isinstance(first := turns[0].message, Reply):
        yield Prompt(OPENING, tier=first.tier, automatic=True)
    taken: set[str] = set()
    said: list[Reply] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=False):
        if isinstance(turn.message, Prompt):
            yield turn.message
            continue
        said.append(turn.message)
        if not turn.calls and following and isinstance(following.message, Reply):
            continue
        calls = tuple(_distinct(call, f"call_{turn.number}_{index}", taken) for index, call in enumerate(turn.calls))
        reply, said = _joined(said), []
        yield reply if reply.calls == calls else replace(reply, calls=calls)
        for index, call in enumerate(calls):
            result = turn.results.get(index) or ToolResult("", "", NO_RESULT, is_error=True, tier=reply.tier)
            is_named = (result.call_id, result.name) == (call.id, call.name)
            yield result if is_named else replace(result, call_id=call.id, name=call.name)


def _distinct(call: ToolCall, spare_id: str, taken: set[str]) -> ToolCall:
    """The spare depends only on the call's place, so that a history which grows keeps its cached prefix."""
    call_id = call.id or spare_id
    while call_id in taken:
        call_id, spare_id = spare_id, f"{spare_id}_"
    taken.add(call_id)
    return ToolCall(call_id, call.name, call.arguments)


def _joined(replies: list[Reply]) -> Reply:
    if len(replies) == 1:
        return replies[0]
    return replace(
        replies[-1],
        text="\n\n".join(reply.text for reply in replies if reply.text),
        tier=lowest(*(reply.tier for reply in replies)),
        searches=tuple(search for reply in replies for search in reply.searches),
        citations=tuple(citation for reply in replies for citation in reply.citations),
    )
