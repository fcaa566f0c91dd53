"""Opening connections to one server. Thousands at once share one lookup of its name."""

import os
import socket
from contextlib import suppress
from time import monotonic
from typing import Any

import anyio
from anyio.abc import SocketAttribute

from orchestrator.machine import NO_DESCRIPTORS

ADDRESS_SECONDS = 30.0


class Dialer:
    """The opener of connections to one server."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._family = socket.AF_INET
        self._address: Any = None
        self._address_until = 0.0
        self._lookup_ended: anyio.Event | None = None

    async def connect(self) -> socket.socket:
        # If the first fails, one more is shared. After that each goes alone, or failures would come one at a time.
        for _ in range(2):
            if self._lookup_ended:
                await self._lookup_ended.wait()
        if monotonic() < self._address_until:
            try:
                return await _dial(self._family, self._address)
            except OSError as error:
                if error.errno in NO_DESCRIPTORS:  # Until that passes, a lookup would say that the host is unknown.
                    self._address_until = monotonic() + ADDRESS_SECONDS
                    raise
                self._address_until = 0.0  # The server may have moved.
        ended = self._lookup_ended = anyio.Event()
        try:
            return await self._look_up_and_dial()
        finally:
            self._lookup_ended = None
            ended.set()

    async def _look_up_and_dial(self) -> socket.socket:
        """Connect by name. anyio resolves it and races its addresses, and only the winning socket is kept."""
        stream = await anyio.connect_tcp(self._host, self._port)
        try:
            winner = stream.extra(SocketAttribute.raw_socket)
            self._family, self._address = winner.family, winner.getpeername()
            self._address_until = monotonic() + ADDRESS_SECONDS
            connected = winner.dup()
        finally:
            with anyio.CancelScope(shield=True):
                await stream.aclose()
        connected.setblocking(False)
        return connected


async def _dial(family: socket.AddressFamily, address: Any) -> socket.socket:
    dialled = socket.socket(family)
    try:
        dialled.setblocking(False)
        dialled.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with suppress(BlockingIOError):
            dialled.connect(address)
        await anyio.wait_writable(dialled)
        if code := dialled.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
    except BaseException:
        dialled.close()
        raise
    return dialled
