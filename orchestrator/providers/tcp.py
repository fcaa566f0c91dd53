"""A TCP connection that is read only when its reader is ready to use what comes.

asyncio's own streams read every ready socket first. With thousands of replies at once, they would all sit in memory.
"""

import select
import socket
from collections.abc import Callable
from typing import TypeVar

import anyio
import sniffio

T = TypeVar("T")

_PIECE_BYTES = 65536


class Tcp:
    """One TCP connection."""

    __slots__ = ("_socket",)

    has_ended = False  # Unlike the end of TLS, that of TCP shows in `has_hung_up`.

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    def has_hung_up(self) -> bool:
        """An idle connection has something to read only if the server has closed it, or is about to."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    async def receive(self, max_bytes: int = _PIECE_BYTES) -> bytes:
        while True:
            await anyio.wait_readable(self._socket)
            if data := self._recv(max_bytes):
                return data

    async def feed(self, take: Callable[[bytes], T | None]) -> T:
        """Give `take` each piece that arrives, perhaps on no task, until it returns something true or raises."""
        if sniffio.current_async_library() == "asyncio":
            return await self._feed_from_loop(take)
        while not (result := take(await self.receive())):
            pass
        return result

    async def _feed_from_loop(self, take: Callable[[bytes], T | None]) -> T:
        """On asyncio, watching a socket anew and waking a task would nearly double the cost of a chunk."""
        import asyncio

        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        outcome: asyncio.Future[T] = loop.create_future()

        def read() -> None:
            if outcome.done():  # The task has been cancelled or answered, and has yet to run.
                return
            try:
                # `take` may cancel the task.
                if (data := self._recv(_PIECE_BYTES)) and (result := take(data)) and not outcome.done():
                    outcome.set_result(result)
            except BaseException as error:
                if not outcome.done():
                    outcome.set_exception(error)

        # The callback runs in a copy of this context, but on no task. anyio would not know its loop without this.
        token = sniffio.current_async_library_cvar.set("asyncio")
        loop.add_reader(descriptor, read)
        sniffio.current_async_library_cvar.reset(token)
        try:
            return await outcome
        finally:
            loop.remove_reader(descriptor)

    def _recv(self, max_bytes: int) -> bytes | None:
        try:
            data = self._socket.recv(max_bytes)
        except BlockingIOError:
            return None
        except OSError as error:
            raise anyio.BrokenResourceError from error
        if not data:
            raise anyio.EndOfStream
        return data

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
        self._socket.close()
