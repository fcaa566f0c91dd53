"""Writing one answer in the AI SDK's UI message stream.

The SDK can take back the newest step of an answer (`reset-step`) and nothing before it. So a step ends only with its
tool calls, which no retry voids.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.record.waits import Status
from orchestrator.serialise import to_json
from orchestrator.server.chat.conversation import Step
from orchestrator.server.chat.parts import Json, approval_field, source_parts, tool_parts
from orchestrator.server.chat.posts import PostedMessage

Kind = Literal["text", "reasoning"]

_OF_OUTPUT = {"output", "errorText"}


@dataclass(slots=True)
class _Shown:
    """What the page has of the newest step. `calls` are its tool parts, by id."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    sources: set[str] = field(default_factory=set)
    calls: dict[str, Json] = field(default_factory=dict)
    open_kind: Kind | None = None


class ChunkWriter:
    """The chunks that bring a page's copy of an answer up to date."""

    def __init__(self) -> None:
        self._chunks: list[Json] = []
        self._steps = 0
        self._shown = _Shown()
        self._unsent_from: int | None = None  # Where the step's content begins in `_chunks`, if none has been taken.

    @property
    def has_chunks(self) -> bool:
        return bool(self._chunks)

    @property
    def text(self) -> str:
        """The text of the newest step."""
        return "".join(self._shown.text)

    @property
    def closed_steps(self) -> int:
        """How many steps have been shown with their calls."""
        return self._steps if self._shown.calls else max(0, self._steps - 1)

    def take(self) -> bytes:
        """Take the pending chunks, encoded as server-sent events."""
        chunks, self._chunks, self._unsent_from = self._chunks, [], None
        joined = (chunk | {"delta": "".join(chunk["delta"])} if "delta" in chunk else chunk for chunk in chunks)
        return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in joined)

    def add(self, kind: str, **fields: object) -> None:
        self._chunks.append({"type": kind, **fields})

    def go_on_from(self, message: PostedMessage) -> None:
        """Continue from a message that the page already has, and to which it will add the stream."""
        for part in message.parts:
            if part.type == "step-start":
                self._steps, self._shown = self._steps + 1, _Shown()
            elif part.type == "source-url":
                self._shown.sources.add(part.url)
            elif part.call_id is not None:
                asked = part.approval and approval_field(part.approval.id, part.approval.approved, part.approval.reason)
                self._shown.calls[part.call_id] = {"state": part.state, "input": part.input, "approval": asked}
        if self._steps and not self._shown.calls:
            self.add("reset-step")
            self._shown = _Shown()

    def say(self, kind: Kind, delta: str) -> None:
        if self._shown.calls or not self._steps:
            self._begin_step()
        self._say(kind, delta)

    def void(self) -> None:
        """Take back all that was said since the last tool calls."""
        if not self._shown.calls:
            self._reset()

    def show(self, steps: Sequence[Step], approvals: Mapping[str, Status]) -> None:
        """The answer's steps from its first, as the record has them."""
        for number, step in enumerate(steps, 1):
            if number > self._steps:
                self._begin_step()
            if number == self._steps:
                self._show_step(step, tool_parts(step, approvals))

    def end(self, steps: Sequence[Step], approvals: Mapping[str, Status]) -> None:
        """Show the final steps as `show` does, and void any text that was streamed beyond them."""
        self.show(steps, approvals)
        if self._steps > len(steps) and self._shown.text:
            self.void()
        self._end_step()

    def _begin_step(self) -> None:
        self._end_step()
        self.add("start-step")
        self._steps, self._shown, self._unsent_from = self._steps + 1, _Shown(), len(self._chunks)

    def _end_step(self) -> None:
        self._end_part()
        if self._steps:
            self.add("finish-step")

    def _end_part(self) -> None:
        if kind := self._shown.open_kind:
            self.add(f"{kind}-end", id=kind)
            self._shown.open_kind = None

    def _say(self, kind: Kind, delta: str) -> None:
        if not delta:
            return
        if self._shown.open_kind != kind:
            self._end_part()
            self.add(f"{kind}-start", id=kind)
            self._shown.open_kind = kind
        (self._shown.text if kind == "text" else self._shown.reasoning).append(delta)
        if self._chunks and "delta" in self._chunks[-1]:
            self._chunks[-1]["delta"].append(delta)
        else:
            self.add(f"{kind}-delta", id=kind, delta=[delta])

    def _reset(self) -> None:
        if self._unsent_from is not None:
            del self._chunks[self._unsent_from :]
        elif self._shown != _Shown():
            self.add("reset-step")
            self._unsent_from = len(self._chunks)
        self._shown = _Shown()

    def _show_step(self, step: Step, calls: Sequence[Json]) -> None:
        said = step.text if self._shown.calls else self.text
        if not step.text.startswith(said) or self._shown.calls.keys() - {part["toolCallId"] for part in calls}:
            reasoning, said = "".join(self._shown.reasoning), ""
            self._reset()
            self._say("reasoning", reasoning)
        self._say("text", step.text[len(said) :])
        for source in source_parts(step):
            if source["url"] not in self._shown.sources:
                self._shown.sources.add(source["url"])
                self._chunks.append(source)
        for part in calls:
            self._end_part()
            self._show_call(part)

    def _show_call(self, part: Json) -> None:
        call_id, state, approval = part["toolCallId"], part["state"], part.get("approval")
        old, self._shown.calls[call_id] = self._shown.calls.get(call_id), part
        is_same_call = old is not None and (old["input"], old.get("approval")) == (part["input"], approval)
        if old and is_same_call and old["state"] == state:
            return
        # Announcing a call clears its output, and calls the page's `onToolCall` again.
        has_output = old is not None and old["state"].startswith("output-")
        if not old or old["input"] != part["input"] or has_output or state == "input-available":
            name = part["type"].removeprefix("tool-")
            self.add("tool-input-available", toolCallId=call_id, toolName=name, input=part["input"])
        if approval and not (is_same_call and state.startswith("output-")):
            self.add("tool-approval-request", approvalId=approval["id"], toolCallId=call_id)
            if "approved" in approval:
                decided = {name: value for name, value in approval.items() if name != "id"}
                self.add("tool-approval-response", approvalId=approval["id"], **decided)
        if state.startswith("output-"):
            self.add(f"tool-{state}", toolCallId=call_id, **{name: part[name] for name in part.keys() & _OF_OUTPUT})
