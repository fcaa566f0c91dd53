"""The threads in which sources do their blocking work."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_MAX_THREADS = 4
_threads = anyio.lowlevel.RunVar[anyio.CapacityLimiter]("source_threads")


async def off_loop(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """A small pool of their own, so that a thousand new sessions neither starve the record nor read all at once."""
    try:
        limiter = _threads.get()
    except LookupError:
        _threads.set(limiter := anyio.CapacityLimiter(_MAX_THREADS))
    return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=limiter)
