"""A run's events, as the stream of the answer that it writes.

Text comes from the events, as it arrives. Tool calls, and all that the events no longer have, come from the transcript.
"""

import json
from collections.abc import Mapping
from decimal import Decimal
from itertools import dropwhile
from typing import Any

import orjson

from actors.errors import OrchestratorError
from actors.messages import Reply, ToolResult
from orchestrator.record.run_rows import ChatRun, RunRow
from orchestrator.server import copies
from orchestrator.server.chat.chunks import ChunkWriter, Kind
from orchestrator.server.chat.conversation import Conversation, Step
from orchestrator.server.chat.endings import Ending
from orchestrator.server.chat.posts import PostedMessage
from orchestrator.server.event_stream import EventStream
from orchestrator.server.feed import Follower
from orchestrator.server.refusals import refusal_for
from orchestrator.server.request_context import RequestContext
from orchestrator.server.views import CostView

_CUT = "The stream was cut. Resume it to see the rest of the answer."
_SAYS: dict[str, Kind] = {"text_delta": "text", "reasoning_delta": "reasoning"}


class AnswerStream(EventStream):
    """A whole answer, from its first step, or from the `copy` that the page keeps.

    Every state changes after the waits that it needs, so a wait that is cancelled for a ping loses nothing.
    """

    def __init__(
        self,
        context: RequestContext,
        run: ChatRun,
        follower: Follower,
        conversation: Conversation,
        copy: PostedMessage | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(
            context.policy.limits.stall_seconds, {"X-Vercel-AI-UI-Message-Stream": "v1", **(headers or {})}
        )
        self._follower = follower
        self._context = context
        self._run = run
        self._conversation = conversation
        self._writer = ChunkWriter()
        self._steps: list[Step] = []  # As they were last read, which may be ahead of the events.
        self._after = 0
        self._is_patient = False
        self._has_begun = False
        self._closed_steps = 0  # How many steps with calls the events have reached.
        self._has_new_reply = False  # Whether the next call is the first of its step.
        self._may_be_rejected = False  # Whether the text shown is of a reply that has ended with no call.
        self._is_in_step = True  # False after a gap, until an event shows which step the events have reached.
        self._writer.add("start", messageId=run.turn.answer_id, messageMetadata=self._metadata(Ending(run.row), None))
        if copy:
            self._writer.go_on_from(copy)

    async def next_frames(self) -> bytes:
        try:
            if not self._has_begun:
                await self._begin()
            while not (self._is_over or self._writer.has_chunks):
                await self._follow()
        except OrchestratorError as error:  # The SDK would take a stream that only stops for a whole answer.
            refusal = refusal_for(error)
            self._writer.add("error", errorText=_CUT if refusal.status == 503 else refusal.problem.message)
            self._is_over = True
        return self._writer.take() + (b"data: [DONE]\n\n" if self._is_over else b"")

    async def _begin(self) -> None:
        """Show what the answer had before this run."""
        turn = self._run.turn
        if turn.begins_at > turn.prompt_index + 1:
            await self._read()
        steps = self._conversation.steps(turn.prompt_index, turn.begins_at)
        self._closed_steps = sum(bool(step.calls) for step in steps)
        last = self._conversation.messages.get(turn.begins_at - 1) if steps else None
        self._has_new_reply = not (isinstance(last, Reply) and last.calls)
        self._is_in_step = self._writer.closed_steps <= self._closed_steps
        self._writer.show(steps, self._conversation.approvals)
        self._may_be_rejected = bool(steps)
        self._has_begun = True

    async def _follow(self) -> None:
        progress = await self._follower.progress(self._after, patient=self._is_patient)
        events = [(number, orjson.loads(event)) for number, event in progress.events if number > self._after]
        is_quiet = not (self._is_patient or events)  # All of its events may have expired.
        newest = progress.ended.events if progress.ended else events[-1][0] if events else self._after
        has_gap, ending = newest - self._after > len(events), Ending.of(progress.ended) if progress.ended else None
        if is_quiet or has_gap or self._need_transcript([event["type"] for _, event in events], ending):
            await self._read()
        cost = await self._cost(ending.run) if ending else None
        self._is_patient = True
        for number, event in events:
            if number > self._after + 1:
                self._is_in_step = False
                self._writer.void()  # What is missing may have voided it.
            self._after = number
            self._hear(event)
        if ending:
            self._end(ending, cost)
        elif is_quiet or not self._is_in_step:
            self._catch_up()

    def _need_transcript(self, kinds: list[str], ending: Ending | None) -> bool:
        """Whether the transcript must be read. Only it has a step's calls and sources, and says whether a reply
        replaces or continues the one before."""
        if ending and (self._steps or not self._is_in_step or not ending.is_only_text):
            return True
        later = kinds if self._may_be_rejected else dropwhile(lambda kind: kind != "replied", kinds)
        return "tool_called" in kinds or not _SAYS.keys().isdisjoint(later)

    def _hear(self, event: dict[str, Any]) -> None:
        kind = event["type"]
        if not (self._is_in_step or (kind.startswith("tool_") and self._find_place(event["call_id"]))):
            return
        match kind:
            case "text_delta" | "reasoning_delta":
                if self._may_be_rejected and self._writer.text in self._conversation.rejected:
                    self._writer.void()
                self._may_be_rejected = False
                self._writer.say(_SAYS[kind], event["text"])
            case "retrying":
                self._writer.void()
            case "replied" | "request_lost":
                self._has_new_reply = True
                self._may_be_rejected |= kind == "replied"
            case "tool_called" if self._has_new_reply:
                self._closed_steps, self._has_new_reply = self._closed_steps + 1, False
                self._may_be_rejected = False
                self._show(self._closed_steps)
            case "tool_returned":
                for step in self._steps[: self._closed_steps][-1:]:
                    for call, progress in step.calls:
                        if call.id == event["call_id"] and not progress.result:  # It may not be stored yet.
                            progress.note(ToolResult(call.id, call.name, event["text"], event["is_error"]))
                self._show(self._closed_steps)

    def _find_place(self, call_id: str) -> bool:
        """Whether the call is of one step only, beyond which the page has nothing."""
        steps = enumerate(self._steps, 1)
        found = [number for number, step in steps if any(call.id == call_id for call, _ in step.calls)]
        if len(found) == 1 and found[0] >= self._writer.closed_steps:
            self._closed_steps, self._has_new_reply, self._is_in_step = found[0], False, True
            self._show(found[0])
        return self._is_in_step

    def _show(self, count: int) -> None:
        self._writer.show(self._steps[:count], self._conversation.approvals)

    def _catch_up(self) -> None:
        self._show(sum(bool(step.calls) for step in self._steps))
        self._is_in_step &= self._writer.closed_steps <= self._closed_steps

    def _end(self, ending: Ending, cost: CostView | None) -> None:
        writer = self._writer
        writer.end(ending.applied_to(self._steps), self._conversation.approvals)
        if ending.finish_reason:
            writer.add("finish", finishReason=ending.finish_reason, messageMetadata=self._metadata(ending, cost))
        else:
            writer.add("message-metadata", messageMetadata=self._metadata(ending, cost))
            writer.add("error", errorText=ending.message)
        self._is_over = True

    async def _read(self) -> None:
        await self._conversation.read()
        self._steps = self._conversation.steps(self._run.turn.prompt_index)
        await self._conversation.read_approvals(self._steps)

    async def _cost(self, run: RunRow) -> CostView:
        """The whole chat's cost. If a run of its first session has just ended here, that run's result has it."""
        is_fresh = self._follower.is_live and run.session_id == self._run.chat
        if is_fresh and run.ending and (result := json.loads(run.ending, parse_float=Decimal).get("result")):
            return CostView(*(result[name] for name in CostView.__match_args__))
        return CostView.of((await copies.statement_of(self._context.engine, self._run.chat)).cost)

    @staticmethod
    def _metadata(ending: Ending, cost: CostView | None) -> dict[str, Any]:
        return ending.metadata() | {"cost": cost}
