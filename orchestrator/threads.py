"""The threads in which tools and sources do their blocking work, apart from the application's own."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class _Pool:
    """A bounded set of threads.

    Each event loop has its own. A cancelled caller returns at once, and leaves its thread to finish.
    """

    def __init__(self, name: str, max_threads: int) -> None:
        self._limiter = anyio.lowlevel.RunVar[anyio.CapacityLimiter](name)
        self._max_threads = max_threads

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if (limiter := self._limiter.get(None)) is None:
            self._limiter.set(limiter := anyio.CapacityLimiter(self._max_threads))
        return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=limiter)


in_tool_thread = _Pool("tool_threads", 256).run
# Few, so that a thousand new sessions don't all read at once.
in_source_thread = _Pool("source_threads", 4).run
