"""What happens during a run, and the stream that delivers it."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

import anyio
import sniffio
from anyio.abc import TaskGroup

from actors.errors import UsageError
from actors.usage import Usage
from orchestrator.result import Output, Result

if TYPE_CHECKING:
    import asyncio

    import trio


@dataclass(frozen=True, slots=True)
class Started:
    """The event that a run has begun. `prompt` is None if it goes on with none."""

    session_id: str
    prompt: str | None
    type: Literal["started"] = "started"


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The event that has a piece of a reply's text."""

    session_id: str
    text: str
    type: Literal["text_delta"] = "text_delta"


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """The event that has a piece of the model's reasoning, or of the provider's summary of it."""

    session_id: str
    text: str
    type: Literal["reasoning_delta"] = "reasoning_delta"


@dataclass(frozen=True, slots=True)
class PartialOutput:
    """The event that has a typed answer as far as it is written, as plain JSON data that is not yet checked.

    Each `value` replaces the one before. None voids it: the reply is to be tried again or corrected, or called a tool.
    """

    session_id: str
    value: dict[str, Any] | list[Any] | None
    type: Literal["partial_output"] = "partial_output"


@dataclass(frozen=True, slots=True)
class Searched:
    """The event that the provider has run a web search. `urls` are the pages that it found, where it lists them."""

    session_id: str
    query: str
    urls: tuple[str, ...]
    type: Literal["searched"] = "searched"


@dataclass(frozen=True, slots=True)
class Replied:
    """The event that a request was metered. `cost_usd` is None if it could not be priced."""

    session_id: str
    model: str
    usage: Usage
    cost_usd: Decimal | None
    type: Literal["replied"] = "replied"


@dataclass(frozen=True, slots=True)
class ToolCalled:
    """The event that the model has called a tool. `arguments` is JSON text as the model wrote it."""

    session_id: str
    call_id: str
    name: str
    arguments: str
    type: Literal["tool_called"] = "tool_called"


@dataclass(frozen=True, slots=True)
class ToolReturned:
    """The event that has a tool call's result."""

    session_id: str
    call_id: str
    name: str
    text: str
    is_error: bool
    type: Literal["tool_returned"] = "tool_returned"


@dataclass(frozen=True, slots=True)
class Waiting:
    """The event that other requests hold the room that this one needs under `ceiling`."""

    session_id: str
    ceiling: str
    type: Literal["waiting"] = "waiting"


@dataclass(frozen=True, slots=True)
class CapLowered:
    """The event that a request goes out with a lower output cap, to fit what is left under `ceiling`."""

    session_id: str
    ceiling: str
    max_output_tokens: int
    type: Literal["cap_lowered"] = "cap_lowered"


@dataclass(frozen=True, slots=True)
class RequestLost:
    """The event that a request ended with no usage that can be priced. It cost at most `bound_usd`, if that is set.

    `reconcile` lists it under the same `request_id`, with the same `why`.
    """

    session_id: str
    request_id: str
    model: str
    why: str
    bound_usd: Decimal | None
    type: Literal["request_lost"] = "request_lost"


@dataclass(frozen=True, slots=True)
class Retrying:
    """The event that an attempt failed, which voids any text that it streamed. `model` is the one to be tried next."""

    session_id: str
    model: str
    attempt: int
    reason: str
    delay_seconds: float
    type: Literal["retrying"] = "retrying"


@dataclass(frozen=True, slots=True)
class Compacted:
    """The event that older messages were replaced by a lossy summary. The sizes are estimates."""

    session_id: str
    estimated_tokens_before: int
    estimated_tokens_after: int
    type: Literal["compacted"] = "compacted"


@dataclass(frozen=True, slots=True)
class HandedOver:
    """The event that another agent has taken over the conversation. `agent` is its name."""

    session_id: str
    agent: str
    type: Literal["handed_over"] = "handed_over"


@dataclass(frozen=True, slots=True)
class Finished(Generic[Output]):
    """A run's last event, which has its result."""

    session_id: str
    result: Result[Output]
    type: Literal["finished"] = "finished"


OwnEvent = (
    Started
    | TextDelta
    | ReasoningDelta
    | PartialOutput
    | Searched
    | Replied
    | ToolCalled
    | ToolReturned
    | Waiting
    | CapLowered
    | RequestLost
    | Retrying
    | Compacted
    | HandedOver
    | Finished[Any]
)


@dataclass(frozen=True, slots=True)
class SubAgentEvent:
    """An event of a session below the one that is watched. `event` is never another `SubAgentEvent`.

    `session_id` is the sub-agent's, and `agent` is its agent's name or, with none, its model. `call_id` is the tool
    call that runs it. `depth` is 1 for a child of the watched session, and 2 for a grandchild.
    """

    session_id: str
    parent_id: str
    agent: str
    call_id: str
    depth: int
    event: OwnEvent
    type: Literal["sub_agent"] = "sub_agent"


Event = OwnEvent | SubAgentEvent
OnEvent = Callable[[Event], object]

_LEAVE_SECONDS = 5
_MAX_PIECES = 256
_DELTAS = (TextDelta, ReasoningDelta)


def check_listener(on_event: OnEvent | None) -> None:
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise UsageError("on_event takes a plain function, which is never awaited. To await, use `session.stream()`.")


@dataclass(frozen=True, slots=True)
class OwnListener:
    """A listener of the library's own. It may be called on an actor's task, which spares each delta a task switch."""

    hear: OnEvent
    hears_sub_agents: bool = False

    def __call__(self, event: Event) -> None:
        self.hear(event)


def unwrapped(event: Event) -> OwnEvent:
    return event.event if isinstance(event, SubAgentEvent) else event


def is_delta(event: Event) -> bool:
    return isinstance(unwrapped(event), (*_DELTAS, PartialOutput))


class Sleepers:
    """The tasks that wait for the next `wake`.

    A stream's reader waits once for each chunk, so it does that in its event loop's own way. An `anyio.Event` takes
    twice as long, and keeps five more objects alive.
    """

    __slots__ = ("_futures", "_tasks")

    def __init__(self) -> None:
        self._futures: tuple[asyncio.Future[None], ...] = ()
        self._tasks: tuple[trio.lowlevel.Task, ...] = ()

    def sleep(self) -> Awaitable[None]:
        """Wait until `wake` is called. Await the result at once."""
        if sniffio.current_async_library() == "trio":
            lowlevel = sys.modules["trio"].lowlevel
            self._tasks += (task := lowlevel.current_task(),)
            asleep: Awaitable[None] = lowlevel.wait_task_rescheduled(partial(self._cancel, task))
            return asleep
        future: asyncio.Future[None] = sys.modules["asyncio"].get_running_loop().create_future()
        if self._futures and self._futures[0].done():  # It was cancelled.
            self._futures = tuple(each for each in self._futures if not each.done())
        self._futures += (future,)
        return future

    def wake(self) -> bool:
        """Wake the sleeping tasks. Returns True only if one has begun to sleep since the last call."""
        futures, tasks = self._futures, self._tasks
        if not (futures or tasks):
            return False
        self._futures = self._tasks = ()
        for future in futures:
            if not future.done():
                future.set_result(None)
        for task in tasks:
            sys.modules["trio"].lowlevel.reschedule(task)
        return True

    def _cancel(self, task: "trio.lowlevel.Task", _: object) -> Any:
        self._tasks = tuple(each for each in self._tasks if each is not task)
        return sys.modules["trio"].lowlevel.Abort.SUCCEEDED


class EventBuffer(Sleepers):
    """A queue of events for one reader. Adding never blocks.

    A session's unread deltas of one kind are merged, even if other sessions' events came between them. Among
    them, only the newest partial output is kept. A reader may `sleep` only while it is empty.
    """

    __slots__ = ("_merging", "_partials", "_taken", "_unread", "is_closed")

    def __init__(self) -> None:
        super().__init__()
        # Two lists, since even an empty deque takes 760 bytes for each of thousands of runs. `_taken` is reversed.
        self._taken: list[Event] = []
        self._unread: list[Event] = []
        # For each session whose last unread event is a delta: its place in `_unread`, its type, and the text so far,
        # as long stretches and then short pieces.
        self._merging: dict[str, tuple[int, str, list[str], list[str]]] = {}
        self._partials: dict[str, int] | None = None  # The place in `_unread` of each that a newer one may take.
        self.is_closed = False

    @property
    def listener(self) -> OwnListener:
        return OwnListener(self.add, hears_sub_agents=True)

    def close(self) -> None:
        self.is_closed = True
        self.wake()

    async def next(self) -> Event | None:
        """Wait for the next event. Returns None once the buffer is closed and empty."""
        while not (event := self.take()) and not self.is_closed:
            await self.sleep()
        return event

    def take(self) -> Event | None:
        if self._unread and not self._taken:
            self._taken = self.take_all()[::-1]
        return self._taken.pop() if self._taken else None

    def take_all(self) -> list[Event]:
        while self._merging:
            self._merge(*self._merging.popitem()[1])
        events = self._taken[::-1] + self._unread
        self._taken, self._unread, self._partials = [], [], None
        return events

    def add(self, event: Event) -> None:
        if self.wake():  # The reader has kept up, so there is nothing to merge this with.
            self._taken.append(event)
            return
        own, merging = unwrapped(event), self._merging.get(event.session_id)
        if isinstance(own, PartialOutput) and own.value is not None:
            self._add_partial(event)
            return
        if self._partials and not (merging and merging[1] == own.type):
            self._partials.pop(event.session_id, None)
        if merging and merging[1] != own.type:
            self._merge(*self._merging.pop(event.session_id))
            merging = None
        if not isinstance(own, _DELTAS):
            self._unread.append(event)
        elif merging:
            _, _, stretches, pieces = merging
            pieces.append(own.text)
            if len(pieces) == _MAX_PIECES:  # A short string takes several times the room of its text.
                stretches.append("".join(pieces))
                pieces.clear()
        else:
            self._merging[event.session_id] = (len(self._unread), own.type, [], [own.text])
            self._unread.append(event)

    def _add_partial(self, event: Event) -> None:
        self._partials = self._partials or {}
        place = self._partials.setdefault(event.session_id, len(self._unread))
        self._unread[place : place + 1] = [event]

    def _merge(self, place: int, _: str, stretches: list[str], pieces: list[str]) -> None:
        if not stretches and len(pieces) == 1:
            return
        first = self._unread[place]
        own = unwrapped(first)
        assert isinstance(own, _DELTAS)
        if (text := "".join(stretches + pieces)) != own.text:
            merged = replace(own, text=text)
            self._unread[place] = replace(first, event=merged) if isinstance(first, SubAgentEvent) else merged


class EventStream(Generic[Output]):
    """The events of one run, which goes on whether or not they are read; unread text is merged.

    The run belongs to the orchestrator's tasks, so the block may be entered and left anywhere. Leaving cancels it.
    """

    __slots__ = ("__weakref__", "_events", "_outcome", "_run", "_task", "_tasks")

    def __init__(self, tasks: Callable[[], TaskGroup], run: Callable[[OnEvent], Awaitable[Result[Output]]]) -> None:
        self._tasks = tasks
        self._run = run
        self._events = EventBuffer()
        self._task: anyio.TaskHandle[None] | None = None
        self._outcome: Result[Output] | Exception | None = None

    async def __aenter__(self) -> Self:
        if self._task:
            raise UsageError("A stream runs once. Call `session.stream()` again.")
        self._task = self._tasks().start_soon(self._produce)
        try:
            await self._events.sleep()  # Until the run has begun, `session.cancel()` would miss it.
        except BaseException:
            self._task.cancel()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._events.is_closed:
            self._producer().cancel()
            with anyio.move_on_after(_LEAVE_SECONDS, shield=True):
                await self._producer().wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        events = self._events
        while not (event := events.take()):
            if events.is_closed:
                raise self._outcome if isinstance(self._outcome, Exception) else StopAsyncIteration
            self._producer()
            await events.sleep()
        return event

    async def result(self) -> Result[Output]:
        """Wait for the run to end."""
        await self._producer().wait()
        if isinstance(self._outcome, Result):
            return self._outcome
        raise self._outcome or UsageError("The stream was left or cancelled before its run ended, so it has no result.")

    def _producer(self) -> "anyio.TaskHandle[None]":
        if not self._task:
            raise UsageError("Open the stream first: `async with session.stream(...) as events:`.")
        return self._task

    async def _produce(self) -> None:
        self._events.wake()
        try:
            running = self._run(self._events.listener)
            del self._run, self._tasks  # The collector would visit them for as long as the run lasts.
            self._outcome = await running
        except Exception as error:
            self._outcome = error
        except anyio.get_cancelled_exc_class():
            pass  # The task ends here anyway. A tool that cancelled its own task would otherwise cancel every other.
        finally:
            self._events.close()
