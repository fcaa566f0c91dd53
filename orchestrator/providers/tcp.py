"""A TCP connection that is read only when its reader is ready to use what comes.

asyncio's own streams read every ready socket first. With thousands of replies at once, they would all sit in memory.
"""

import select
import socket
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TypeVar

import anyio

from orchestrator.providers.poller import Outcome, Poller

T = TypeVar("T")

_PIECE_BYTES = 65536


class Tcp:
    """One TCP connection. It owns its socket, even if it can't be made."""

    __slots__ = ("_context", "_error", "_is_watched", "_outcome", "_poller", "_socket", "_take")

    has_ended = False  # Unlike the end of TLS, that of TCP shows in `is_readable`.
    _context: Context
    _take: Callable[[bytes], object]

    def __init__(self, connected: socket.socket, poller: Poller) -> None:
        try:
            poller.hold()
        except OSError:
            connected.close()
            raise
        self._socket = connected
        self._poller = poller
        self._is_watched = False
        self._outcome: Outcome | None = None
        self._error: BaseException | None = None

    def is_readable(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    async def feed(self, take: Callable[[bytes], T | None]) -> T:
        """Give `take` each piece that arrives, on no task, until it returns something true or raises."""
        if not self._is_watched:
            self._poller.watch(self._socket.fileno(), self)
            self._is_watched = True
        self._take, self._context, self._outcome = take, copy_context(), self._poller.new_outcome()
        try:
            result: T = await self._outcome
            if self._error is not None:
                raise self._error
            return result
        finally:
            self._outcome = self._error = None
            del self._take, self._context

    def read(self) -> None:
        """Read from the socket. The poller calls this when it is ready."""
        if (outcome := self._outcome) is None or outcome.done():
            self._unwatch()
            return
        try:
            try:
                data = self._socket.recv(_PIECE_BYTES)
            except BlockingIOError:
                return
            except OSError as error:
                raise anyio.BrokenResourceError from error
            if not data:
                raise anyio.EndOfStream
            if (result := self._context.run(self._take, data)) and not outcome.done():  # `take` may cancel the task.
                outcome.set_result(result)
        except BaseException as error:
            if not outcome.done():
                self._error = error  # A future would refuse `StopIteration`, and the task would wait on.
                outcome.set_result(None)

    async def send(self, item: bytes) -> None:
        unsent = memoryview(item)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    def close(self) -> None:
        """Call it once, while no task reads."""
        self._unwatch()
        self._socket.close()
        self._poller.release()

    def _unwatch(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._poller.unwatch(self._socket.fileno())
