"""The threads in which tools and sources do their blocking work, apart from the application's own."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import TypeVar, TypeVarTuple, cast

import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The session whose tool call this is or, for a child, the topmost session above it.
thread_owner: ContextVar[str] = ContextVar("thread_owner", default="")


class _Threads:
    """One event loop's threads of a pool, and the share of each owner that has work there."""

    def __init__(self, max_threads: int, share: int) -> None:
        self.limiter = anyio.CapacityLimiter(max_threads)
        self.shares: defaultdict[Hashable, anyio.CapacityLimiter] = defaultdict(partial(anyio.CapacityLimiter, share))
        self.calls: Counter[Hashable] = Counter()


class _Turn:
    """The limiter of one call. anyio releases it when the thread ends, which may be long after a cancel."""

    def __init__(self, threads: _Threads, owner: Hashable) -> None:
        self._threads = threads
        self._owner = owner
        self._held = ExitStack()

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        self._threads.calls[self._owner] += 1
        with ExitStack() as held:
            held.callback(self._leave)
            for limiter in (self._threads.shares[self._owner], self._threads.limiter):
                await limiter.acquire_on_behalf_of(borrower)
                held.callback(limiter.release_on_behalf_of, borrower)
            self._held = held.pop_all()

    def release_on_behalf_of(self, _: object) -> None:
        self._held.close()

    def _leave(self) -> None:
        threads, owner = self._threads, self._owner
        threads.calls[owner] -= 1
        if not threads.calls[owner]:
            del threads.calls[owner], threads.shares[owner]


class _Pool:
    """A bounded set of threads, of which one owner can take only a share. So its slow work holds up no other's.

    Each event loop has its own. A cancelled caller returns at once, and leaves its thread to finish.
    Work that one of the threads waits for gets another such set, since it would never get a thread from a full one.
    """

    def __init__(self, name: str, max_threads: int, share: int, owner_of: Callable[[object], Hashable]) -> None:
        self._of_loop = anyio.lowlevel.RunVar[defaultdict[int, _Threads]](name)
        self._depth = ContextVar(name, default=0)
        self._new_threads = partial(_Threads, max_threads, share)
        self._owner_of = owner_of

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if (by_depth := self._of_loop.get(None)) is None:
            self._of_loop.set(by_depth := defaultdict(self._new_threads))
        depth = self._depth.get()

        def one_deeper() -> T:
            self._depth.set(depth + 1)  # In the thread's own context, which `anyio.from_thread.run` passes on.
            return work(*arguments)

        turn = cast(anyio.CapacityLimiter, _Turn(by_depth[depth], self._owner_of(work)))
        return await anyio.to_thread.run_sync(one_deeper, abandon_on_cancel=True, limiter=turn)


def _function_name(work: object) -> str:
    return getattr(work, "__qualname__", "")


# For tools that are sync functions.
in_session_thread = _Pool("session_threads", 1_024, 256, lambda _: thread_owner.get()).run
# For our own work around a tool, such as surveying a workspace or starting an MCP server.
in_tool_thread = _Pool("tool_threads", 256, 64, _function_name).run
# Few for each kind of source, so that a thousand new sessions don't all read at once.
in_source_thread = _Pool("source_threads", 64, 4, _function_name).run
