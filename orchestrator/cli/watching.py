"""Showing a run's events as they come, without ever making the run wait for a slow reader."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import anyio

from orchestrator.cli.output import data_stream, end_line, note, one_line, say
from orchestrator.cli.running import cost_of, ending_of
from orchestrator.events import (
    CapLowered,
    Compacted,
    Event,
    EventBuffer,
    Finished,
    HandedOver,
    OnEvent,
    OwnEvent,
    ReasoningDelta,
    Retrying,
    Searched,
    Started,
    SubAgentEvent,
    TextDelta,
    ToolCalled,
    ToolReturned,
    Waiting,
)
from orchestrator.plurals import plural
from orchestrator.result import Result

T = TypeVar("T")


async def watched(work: Callable[[OnEvent], Awaitable[T]], show: OnEvent) -> T:
    """Run `work` while `show` shows its events in a thread. If that fails, as when the reader has gone, the work is
    cancelled and spends no more."""
    unshown, failures = EventBuffer(), list[Exception]()

    def show_all(events: Sequence[Event]) -> None:
        for event in events:
            show(event)

    async def keep_showing() -> None:
        try:
            with anyio.CancelScope(shield=True):
                while first := await unshown.next():
                    await anyio.to_thread.run_sync(show_all, [first, *unshown.take_all()])
        except Exception as error:
            failures.append(error)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_showing)
        try:
            outcome = await work(unshown.listener)
        except Exception as error:  # Raised as it is, not wrapped in a group.
            failures.append(error)
        finally:
            unshown.close()
    if failures:
        raise failures[0]
    return outcome


class Narrator:
    """One run in text mode.

    A terminal gets text as it comes. A pipe can't take back what a retry voids, so it gets only the final answer.
    """

    def __init__(self, *, typed: bool, interrupted: Callable[[], bool]) -> None:
        self._interrupted = interrupted
        self._live = data_stream().isatty() and not typed
        self._pieces: list[str] = []
        self._describer = Describer()
        self._says_reasoning = sys.stderr.isatty()
        self._is_reasoning = False
        self.streamed = False

    def __call__(self, event: Event) -> None:
        was_reasoning, self._is_reasoning = self._is_reasoning, isinstance(event, ReasoningDelta)
        if self._interrupted():
            self._pieces.clear()
        elif self._is_reasoning:
            if self._says_reasoning and not was_reasoning:
                end_line(then="… reasoning")
        elif isinstance(event, TextDelta):
            self._pieces.append(event.text)
            if self._live:
                say(event.text.removesuffix("\r"), end="")
                self.streamed = True
        elif line := self._describer.line(event):
            text = self.end_text()
            if text and self._live and isinstance(event, Retrying):
                line += "; the text above is void"
            if text.strip() and not self._live and isinstance(event, ToolCalled):
                note(text.strip())
            note(line)

    def end_text(self) -> str:
        """The text since the last line of narration."""
        text, self._pieces = "".join(self._pieces), []
        if text:
            end_line()
        return text


class Describer:
    """The maker of one run's lines of narration. It numbers the sub-agents, and leaves out their text."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def line(self, event: Event) -> str | None:
        if not isinstance(event, SubAgentEvent):
            return _describe(event)
        match own := event.event:
            case Started():
                task = (own.prompt or "").strip().partition("\n\n")[0]  # An output's schema may follow.
                line = "goes on" if own.prompt is None else f"started: {one_line(task, 100)}"
            case Finished():
                line = f"{one_line(ending_of(own.result), 100)}, cost {cost_of(own.result)}{_cause(own.result)}"
            case _:
                line = _describe(own) or ""
        if not line:
            return None
        number = self._numbers.setdefault(event.session_id, len(self._numbers) + 1)
        return f"{'  ' * event.depth}[{_name_for(event.agent)} {number}] {line}"


def _cause(result: Result[Any]) -> str:
    """Why a sub-agent stopped, without the advice that follows, since it goes on only through its caller."""
    if not result.message or result.outcome in ("awaiting_approval", "suspended", "cancelled"):
        return ""
    return f": {one_line(result.message.partition('. ')[0], 300)}"


def _name_for(label: str) -> str:
    """A sub-agent's name to show. An unnamed one is labelled by its model, which is long and the same for many."""
    return "sub-agent" if ":" in label else one_line(label, 32)


def describe_search(query: str, urls: Sequence[str]) -> str:
    found = f" ({plural(len(urls), 'page')})" if urls else ""
    return f"⌕ searched the web{': ' * bool(query)}{one_line(query, 100)}{found}"


def _describe(event: OwnEvent) -> str | None:
    match event:
        case Searched():
            return describe_search(event.query, event.urls)
        case ToolCalled():
            return f"→ {one_line(event.name, 64)} {one_line(event.arguments, 100)}"
        case ToolReturned(is_error=True):
            return f"✗ {one_line(event.name, 64)}: {one_line(event.text, 100)}"
        case HandedOver():
            return f"… {one_line(event.agent, 64)} takes over"
        case Waiting():
            return "… waiting for room under the ceiling"
        case CapLowered():
            return f"… output cap lowered to {event.max_output_tokens:,} tokens, to fit the ceiling"
        case Retrying():
            return f"… {event.reason}: attempt {event.attempt} with {event.model} in {event.delay_seconds:.1f} s"
        case Compacted():
            sizes = f"{event.estimated_tokens_before:,} to {event.estimated_tokens_after:,}"
            return f"… history compacted, with loss, from an estimated {sizes} tokens"
    return None
