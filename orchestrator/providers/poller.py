"""Many sockets behind one descriptor, which is all that the event loop watches.

To have the loop watch each socket anew for each read, and wake a task for it, would nearly double the cost of a chunk.
anyio has no way to run a callback, so this is the one place that knows asyncio from trio.
"""

import selectors
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import Context
from time import monotonic
from typing import Any, Protocol

import sniffio

from orchestrator.forking import keep_from_forks

# When thousands of replies arrive together, the loop's other work gets a turn this often.
ROUND_SECONDS = 0.04


class Readable(Protocol):
    """A socket's owner."""

    def read(self) -> None:
        """Read what is ready. The poller calls this outside the owner's tasks, and it never raises."""


class Outcome(Protocol):
    """What one task waits for. It is `done` once it is set, or the task is cancelled."""

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def __await__(self) -> Generator[Any, None, Any]: ...


class Poller:
    """The watcher of a set of sockets. It has a descriptor from the first `hold` until the last `release`."""

    new_outcome: Callable[[], Outcome]
    _library: str
    _selector: selectors.DefaultSelector
    _stop: Callable[[], object]

    def __init__(self) -> None:
        self._holds = 0
        self._ready: deque[tuple[selectors.SelectorKey, int]] = deque()

    def hold(self) -> None:
        if not self._holds:
            self._library, self._selector = sniffio.current_async_library(), selectors.DefaultSelector()
            keep_from_forks(self._selector)  # A child shares it, and must not change what it watches.
            watch = _watch_on_trio if self._library == "trio" else _watch_on_asyncio
            self.new_outcome, self._stop = watch(self._selector.fileno(), self._read_round)
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._ready.clear()
            self._stop()
            self._selector.close()

    @contextmanager
    def held(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self.release()

    def watch(self, descriptor: int, owner: Readable) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, owner)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def _read_round(self) -> None:
        """Read the ready sockets for one round. Those left unread go first in the next."""
        if not (ready := self._ready):
            ready.extend(self._selector.select(0))
        until = monotonic() + ROUND_SECONDS
        # On no task, anyio would not know its loop without this.
        before, sniffio.thread_local.name = sniffio.thread_local.name, self._library
        try:
            while ready:
                ready.popleft()[0].data.read()
                if monotonic() > until:
                    return
        finally:
            sniffio.thread_local.name = before


# Each gives the loop's kind of outcome, and what ends the watching.
_Watching = tuple[Callable[[], Outcome], Callable[[], object]]


def _watch_on_asyncio(descriptor: int, read: Callable[[], None]) -> _Watching:
    import asyncio

    loop = asyncio.get_running_loop()
    Context().run(loop.add_reader, descriptor, read)  # Or it would keep the variables of the first request alive.
    return loop.create_future, lambda: loop.remove_reader(descriptor)


def _watch_on_trio(descriptor: int, read: Callable[[], None]) -> _Watching:
    import trio

    from orchestrator.providers.trio_outcome import TrioOutcome

    async def watch() -> None:
        with scope:
            while not scope.cancel_called:
                read()
                await trio.lowlevel.wait_readable(descriptor)

    scope = trio.CancelScope()
    trio.lowlevel.spawn_system_task(watch, name="orchestrator's sockets")
    return TrioOutcome, scope.cancel
