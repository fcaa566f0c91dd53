"""The threads in which tools and sources do their blocking work, apart from the application's own."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The session whose tool call this is or, for a child, the topmost session above it.
thread_owner: ContextVar[str] = ContextVar("thread_owner", default="")


class _Shares:
    """One event loop's threads of a pool, and the share of each owner that has work there."""

    def __init__(self, max_threads: int) -> None:
        self.limiter = anyio.CapacityLimiter(max_threads)
        self.shares: dict[Hashable, anyio.Semaphore] = {}
        self.calls: Counter[Hashable] = Counter()


class _Pool:
    """A bounded set of threads, of which one owner can take only a share. So its slow work holds up no other's.

    Each event loop has its own. A cancelled caller returns at once, and leaves its thread to finish.
    """

    def __init__(self, name: str, max_threads: int, share: int, owner_of: Callable[[object], Hashable]) -> None:
        self._of_loop = anyio.lowlevel.RunVar[_Shares](name)
        self._max_threads = max_threads
        self._share = share
        self._owner_of = owner_of

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if (pool := self._of_loop.get(None)) is None:
            self._of_loop.set(pool := _Shares(self._max_threads))
        if (owner := self._owner_of(work)) not in pool.shares:
            pool.shares[owner] = anyio.Semaphore(self._share, fast_acquire=True)
        pool.calls[owner] += 1
        try:
            async with pool.shares[owner]:
                return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=pool.limiter)
        finally:
            pool.calls[owner] -= 1
            if not pool.calls[owner]:
                del pool.calls[owner], pool.shares[owner]


def _function_name(work: object) -> str:
    return getattr(work, "__qualname__", "")


# For tools that are sync functions.
in_session_thread = _Pool("session_threads", 1_024, 256, lambda _: thread_owner.get()).run
# For our own work around a tool, such as surveying a workspace or starting an MCP server.
in_tool_thread = _Pool("tool_threads", 256, 64, _function_name).run
# Few for each kind of source, so that a thousand new sessions don't all read at once.
in_source_thread = _Pool("source_threads", 64, 4, _function_name).run
