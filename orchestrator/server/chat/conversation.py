"""A session's conversation as a page shows it: prompts, and answers made of steps."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeGuard

from actors.context.transcript import GO_ON, CallState, Deferred, Postponed, Transcript
from actors.messages import Citation, Message, Prompt, Reply, ToolCall, ToolResult
from orchestrator.record import sessions, waits
from orchestrator.record.items import decode_item
from orchestrator.record.run_rows import ChatTurn
from orchestrator.record.sql import Sql
from orchestrator.record.waits import Status
from orchestrator.running.journal import messages_added
from orchestrator.running.output import INSTRUCTION_START
from orchestrator.server.request_context import RequestContext
from orchestrator.waits import kind_of

_INSTRUCTION = re.compile(f"(\n\n)?{re.escape(INSTRUCTION_START)}.*")  # The schema is one line.


@dataclass(slots=True)
class CallProgress:
    """What has become of a tool call. `has_begun` says that it was started after it had waited."""

    result: ToolResult | None = None
    approval_id: str | None = None
    sub_agents_approval_ids: tuple[str, ...] = ()
    has_begun: bool = False

    @property
    def approval_ids(self) -> tuple[str, ...]:
        return (*filter(None, [self.approval_id]), *self.sub_agents_approval_ids)

    def note(self, state: CallState) -> None:
        match state:
            case ToolResult():
                self.result = state
            case Deferred() if kind_of(state.wait_id) == "approval":
                self.approval_id, self.has_begun = state.wait_id, False
            case Postponed():
                asked = (each for each in state.wait_ids if kind_of(each) == "approval")
                self.sub_agents_approval_ids = tuple(dict.fromkeys((*self.sub_agents_approval_ids, *asked)))
            case _:
                self.has_begun = True


@dataclass(frozen=True, slots=True)
class Step:
    """What the model said up to its next tool calls. `text` includes that of the cut replies that it continues."""

    text: str
    citations: tuple[Citation, ...] = ()
    calls: tuple[tuple[ToolCall, CallProgress], ...] = ()


class Conversation:
    """The messages of one session, without their files' content. Each `read` takes only what is new.

    `messages` has them by their index, and `length` counts them. With a turn to `start` at, it has none before that
    turn's prompt, if the turn says where that is stored.
    `rejected` has the text of each answer that the model was told to give again, as when it didn't fit its type.
    """

    def __init__(self, context: RequestContext, session_id: str, start: ChatTurn | None = None) -> None:
        self.session_id = session_id
        self.messages: dict[int, Message] = {}
        self._position = start.prompt_position if start else None  # The next item's. None until it has inherited.
        self.length = start.prompt_index if start and self._position is not None else 0
        self._start = self.length, self._position
        self.approvals: dict[str, Status] = {}
        self.rejected: set[str] = set()
        self._context = context
        self._shows_notes = context.caller.may_approve
        self._transcript = Transcript()
        self._texts: dict[int, str] = {}
        self._progress: dict[int, dict[str, CallProgress]] = defaultdict(lambda: defaultdict(CallProgress))

    @property
    def next_prompt_index(self) -> int:
        """The index that the next prompt will have. It comes after the results that it gives to any open calls."""
        return self.length + bool(self._transcript.calls)

    def position_of(self, prompt_index: int) -> int | None:
        """Where that prompt is or will be stored, if that is known and nothing that follows rests on what is before."""
        if prompt_index == self.length and not self._transcript.calls:
            return self._position or 0
        return self._start[1] if prompt_index == self._start[0] else None

    def prompts(self) -> dict[int, Prompt]:
        """The user's, by their index among the messages."""
        return {index: as_written(each) for index, each in self.messages.items() if _is_users(each)}

    def open_wait_ids(self) -> list[str]:
        """The ids of the approvals and suspensions that the last calls wait for."""
        states = self._transcript.call_states.values()
        own = [state.wait_id for state in states if isinstance(state, Deferred)]
        return own + [each for state in states if isinstance(state, Postponed) for each in state.wait_ids]

    def steps(self, prompt_index: int, end: int | None = None) -> list[Step]:
        """The steps of the answer to that prompt, as far as the first `end` messages have it."""
        steps: list[Step] = []
        following = range(self.length)[prompt_index + 1 : end]
        for index in takewhile(lambda index: not _is_users(self.messages[index]), following):
            if isinstance(reply := self.messages[index], Reply):
                cited = steps.pop().citations if steps and not steps[-1].calls else ()
                calls = tuple((call, self._progress[index][call.id]) for call in reply.calls)
                steps.append(Step(self._texts.get(index, reply.text), (*cited, *reply.citations), calls))
        return steps

    async def read(self) -> None:
        self.take(await self._context.read(self.fetch))

    def fetch(self, sql: Sql) -> tuple[list[bytes], list[bytes]]:
        """The new items, inherited and own. Raises `NotFound` if the session has been erased."""
        sessions.erasures(sql, self.session_id)
        own = sessions.items(sql, self.session_id, self._position or 0, with_files=False)
        row = sessions.find(sql, self.session_id) if self._position is None else None
        return sessions.inherited_items(sql, row, with_files=False) if row else [], [body for _, body in own]

    def take(self, fetched: tuple[list[bytes], list[bytes]]) -> None:
        inherited, own = fetched
        self._position = (self._position or 0) + len(own)
        for body in (*inherited, *own):
            self._take(body)

    async def read_approvals(self, steps: Iterable[Step]) -> None:
        asked = [each for step in steps for _, progress in step.calls for each in progress.approval_ids]
        known, engine = self.approvals, self._context.engine
        if undecided := [each for each in asked if each not in known or known[each].wait.state == "waiting"]:
            found = await engine.record.read(
                lambda sql: [waits.look_up(sql, engine.adapters.trust, each) for each in undecided]
            )
            for status in (each.at(engine.clock.now_ms()) for each in found if each):
                known[status.wait.id] = status if self._shows_notes else replace(status, text="")

    def _take(self, body: bytes) -> None:
        item = decode_item(body)
        if isinstance(item, CallState):
            self._progress[self.length - 1][item.call_id].note(item)
        elif isinstance(item, Prompt) and item.automatic and item != GO_ON and self._transcript.answer:
            self.rejected.add(self._transcript.answer)
        for message in messages_added(self._transcript, item):
            self.messages[self.length] = message
            self.length += 1
        if isinstance(item, Reply):
            self._texts[self.length - 1] = self._transcript.answer


def as_written(prompt: Prompt) -> Prompt:
    """The prompt without the instruction that a typed agent adds to it."""
    if INSTRUCTION_START not in prompt.text:
        return prompt
    return prompt.with_parts(
        filter(None, (_INSTRUCTION.sub("", part) if isinstance(part, str) else part for part in prompt.parts))
    )


def _is_users(message: Message) -> TypeGuard[Prompt]:
    return isinstance(message, Prompt) and not message.automatic
