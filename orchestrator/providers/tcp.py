"""A TCP connection that is read only when its task runs.

asyncio's own streams read every ready socket first. With thousands of replies at once, they would all sit in memory.
"""

import select
import socket

import anyio
from anyio.abc import ByteStream


class Tcp(ByteStream):
    """One TCP connection."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    def has_hung_up(self) -> bool:
        """An idle connection has something to read only if the server has closed it, or is about to."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while True:
            await anyio.wait_readable(self._socket)
            try:
                data = self._socket.recv(max_bytes)
            except BlockingIOError:
                continue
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

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self._socket.close()
