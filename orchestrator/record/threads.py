"""The threads in which a record does its work, and the limits on waiting for a database that has stopped answering.

A thread that waits for a lock or a socket can't be stopped. So its caller leaves it behind, and if the database answers
after all, the thread rolls its transaction back. Only a commit that was already on its way may still take effect.
"""

import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import TypeVar, cast

import anyio
import anyio.lowlevel
import anyio.to_thread
import sniffio

from actors.errors import RecordError, ShuttingDown
from actors.runtime import Answer, Doorbell

T = TypeVar("T")
# What some work gave, or what it raised. The caller takes the error out of its list, since the error's frames refer to
# the list, and only the collector could otherwise free them.
_Outcome = tuple[object, list[BaseException]]

# A record that has left one statement unanswered for this long is stalled. Time spent on work is not counted.
STALL_SECONDS = 2.0
_TICK_SECONDS = 0.1


class Call:
    """One piece of work in a record's thread. `asked_at` is when it began to wait for the database, if it waits."""

    __slots__ = ("asked_at", "is_abandoned", "is_given_up")

    def __init__(self) -> None:
        self.asked_at = math.inf
        self.is_abandoned = False
        self.is_given_up = False

    def asking(self) -> None:
        self.asked_at = time.monotonic()

    def answered(self) -> None:
        self.asked_at = math.inf
        if self.is_abandoned:
            raise RecordError("No one waits for this transaction any more.")


class _Lane:
    """The calls on one connection, which take turns in a thread of their own. `lock` is held while it works on one.

    A trip to anyio's shared threads would take three more rounds of the event loop, and each turn makes two trips.
    `waiting` has the answers that callers wait for.
    """

    def __init__(self, name: str) -> None:
        self.lock = threading.Lock()
        self.current: Call | None = None
        self.waiting: set[Answer[_Outcome]] = set()
        self._name = name
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    @property
    def stalled_seconds(self) -> float:
        return max(0, time.monotonic() - call.asked_at) if (call := self.current) else 0

    def begin(self, work: Callable[[Call], object], call: Call, answer: Answer[_Outcome]) -> None:
        if self._jobs is None:
            jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
            threading.Thread(target=_serve, args=(jobs,), name=self._name, daemon=True).start()
            self._jobs = jobs
        context = copy_context()  # An application's trust adapter, logs and traces may read its variables.
        context.run(sniffio.current_async_library_cvar.set, None)
        self._jobs.put(partial(context.run, self._perform, work, call, answer, anyio.lowlevel.current_token()))

    def end(self) -> None:
        """The thread ends after the calls that it has been given. A later call starts another."""
        jobs, self._jobs = self._jobs, None
        if jobs:
            jobs.put(None)

    __del__ = end  # For a record that is never closed.

    def give_up(self, error: Callable[[], RecordError]) -> None:
        if call := self.current:
            call.is_abandoned = True
            if call.asked_at == math.inf:  # It has just had its answer, and may be at work on its caller's state.
                return
            call.is_given_up = True
        for answer in self.waiting:
            answer.fail(error())

    def _perform(
        self, work: Callable[[Call], object], call: Call, answer: Answer[_Outcome], loop: anyio.lowlevel.EventLoopToken
    ) -> None:
        outcome: _Outcome
        with self.lock:
            try:
                call.answered()
                call.asking()
                self.current = call
                outcome = work(call), []
            except BaseException as error:
                outcome = None, [error]
            self.current = None
        with suppress(anyio.RunFinishedError):
            loop.try_run_sync_soon(answer.send, outcome)


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It would keep the last transaction's data alive while the thread is idle.


class RecordThreads:
    """A record's writing thread and its reading thread. A cancelled caller returns at once.

    `unless_stalled` and `give_up` take effect while some task runs `watch`.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._pid = os.getpid()
        self._writer, self._reader = self._lanes = _Lane("writing the record"), _Lane("reading the record")
        self._limits: dict[anyio.CancelScope, Callable[[], bool]] = {}
        self._give_up_at: dict[float, float] = {}
        self._doorbell = Doorbell()
        self._is_asleep = False
        self._is_ending = False

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the record open."""
        return os.getpid() != self._pid

    @property
    def is_busy(self) -> bool:
        return any(lane.current for lane in self._lanes)

    def write(self, work: Callable[[Call], T]) -> Awaitable[T]:
        return self._run(self._writer, work)

    def read(self, work: Callable[[Call], T]) -> Awaitable[T]:
        return self._run(self._reader, work)

    async def close(self, work: Callable[[], None], seconds: float) -> None:
        """Run `work` once both threads are free, and wait up to `seconds` for it. A stalled thread delays only that."""

        def close() -> None:
            with self._writer.lock, self._reader.lock:
                work()

        if self.is_inherited:
            return
        if self.is_busy:
            seconds = max(0, STALL_SECONDS - self._stalled_seconds())
        self._give_up_at, self._is_ending = {}, False
        for lane in self._lanes:
            lane.end()
        (closer := threading.Thread(target=close, name="closing the record", daemon=True)).start()
        await anyio.to_thread.run_sync(closer.join, seconds, limiter=anyio.CapacityLimiter(1))

    @contextmanager
    def unless_stalled(self, is_due: Callable[[], bool] = lambda: True) -> Iterator[anyio.CancelScope]:
        """A scope that is cancelled once the record is stalled and `is_due()`."""
        with anyio.CancelScope() as scope:
            self._limits[scope] = is_due
            if self._is_asleep:
                self._doorbell.ring()
            try:
                yield scope
            finally:
                del self._limits[scope]

    @contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Shield the last write of a caller that may be cancelled. A failed or stalled record is left as it is."""
        with anyio.CancelScope(shield=True), self.unless_stalled(), suppress(RecordError, ShuttingDown):
            yield

    def give_up(self, at: float, stalled_seconds: float = 0) -> None:
        """From loop time `at`, a stalled call raises `RecordError`, as do those behind it.

        It must also have had no answer for `stalled_seconds`.
        """
        self._give_up_at[stalled_seconds] = min(at, self._give_up_at.get(stalled_seconds, math.inf))
        self._doorbell.ring()

    def stall_error(self) -> RecordError:
        return RecordError(
            f"The record at {self._location} doesn't answer. "
            "Check that it can be reached, and that no other program keeps it locked, then resume."
        )

    async def watch(self) -> None:
        """Watch for stalled calls until `stop_watching`, and after that for as long as a caller waits."""
        was_stalled = was_woken = False
        while not self._is_ending or any(lane.waiting for lane in self._lanes):
            self._is_asleep = not (self._limits or self._give_up_at or self._is_ending or was_woken)
            await self._doorbell.wait(math.inf if self._is_asleep else _TICK_SECONDS)
            was_woken = self._is_asleep  # It stays up for a tick, so that quick runs don't each wake it.
            is_stalled = self._stalled_seconds() >= STALL_SECONDS
            if is_stalled and was_stalled:  # Twice, since it may be this process that was paused.
                self._end_waits()
            was_stalled = is_stalled

    def stop_watching(self) -> None:
        self._is_ending = True
        self._doorbell.ring()

    def _stalled_seconds(self) -> float:
        return max(lane.stalled_seconds for lane in self._lanes)

    def _end_waits(self) -> None:
        for scope, is_due in self._limits.items():
            if is_due():
                scope.cancel()
        now = anyio.current_time()
        patience = min((seconds for seconds, at in self._give_up_at.items() if at <= now), default=math.inf)
        for lane in self._lanes:
            if lane.stalled_seconds >= max(patience, STALL_SECONDS):
                lane.give_up(self.stall_error)

    async def _run(self, lane: _Lane, work: Callable[[Call], T]) -> T:
        if self.is_inherited:
            raise RecordError("A forked process can't use its parent's orchestrator. Open another in that process.")
        if (current := lane.current) and current.is_given_up:
            await anyio.lowlevel.checkpoint()
            raise self.stall_error()
        await anyio.lowlevel.checkpoint_if_cancelled()
        call = Call()
        answer: Answer[_Outcome] = Answer()
        lane.waiting.add(answer)
        try:
            lane.begin(work, call, answer)
            value, errors = await answer.receive()
        finally:
            call.is_abandoned = True
            lane.waiting.remove(answer)
        if errors:
            raise errors.pop()
        return cast(T, value)
