"""One HTTP/1.1 connection to a server, and a request on it.

A general client's work on each chunk would be over half of a turn's CPU.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

import anyio

from orchestrator.providers.dialer import Dialer
from orchestrator.providers.poller import Poller
from orchestrator.providers.post import Post
from orchestrator.providers.proxies import Proxy
from orchestrator.providers.response import Reader, Response
from orchestrator.providers.tcp import Tcp
from orchestrator.providers.time_limits import OutOfTime, TimeLimits
from orchestrator.providers.tls import Stream, Tls


class Listener(Reader, Protocol):
    """What a slot tells of a request as it goes out and is answered."""

    async def sending(self) -> None:
        """Comes after the connection, the tunnel and TLS, just before the first byte. If it raises, none is written."""


class Server(NamedTuple):
    """Where requests go. If there is a proxy, the dialer reaches that."""

    host: str
    port: int
    dialer: Dialer
    poller: Poller
    tls: ssl.SSLContext | None
    proxy: Proxy | None = None


class Slot:
    """A place for one request at a time.

    It has at most one connection, which is made when it is needed.
    """

    __slots__ = ("_server", "_stream", "_tcp")

    def __init__(self, server: Server) -> None:
        self._server = server
        self._tcp: Tcp | None = None
        self._stream: Stream | None = None

    @property
    def is_connected(self) -> bool:
        """Whether the last response left a connection that can be used again."""
        return self._tcp is not None

    def has_hung_up(self) -> bool:
        """Whether the server has closed that connection since. Nothing else gives an idle one something to read."""
        return self._tcp is not None and self._tcp.is_readable()

    async def post(self, post: Post, body: Callable[[], bytes], listener: Listener, limits: TimeLimits) -> None:
        """Send a request, never twice. Returns only if the response came whole, and raises `OutOfTime` at a limit.

        `body` makes the bytes when they are needed, so a request in flight need keep no copy of its conversation.
        """
        response, stream = Response(listener), None
        try:
            while True:
                with limits.alarm():
                    stream = stream or await self._send(post, body, listener)
                    await response.read(stream)
                    return
                if stream is None:  # A read can go on where it was cancelled, but a write can't.
                    raise OutOfTime
                if self._tcp and self._tcp.is_readable():  # Other connections have kept the poller busy.
                    limits.hear()
                limits.check()
        finally:
            response.close()
            if not (response.keeps_connection and stream) or stream.has_ended:
                self.close()

    def close(self) -> None:
        tcp, self._tcp, self._stream = self._tcp, None, None
        if tcp:
            tcp.close()

    async def _send(self, post: Post, body: Callable[[], bytes], listener: Listener) -> Stream:
        stream = self._stream = self._stream or await self._connect()
        proxy = self._server.proxy
        head = proxy.head_of(post) if proxy and not self._needs_tunnel(proxy) else post.head
        await listener.sending()
        # A server may refuse a request before it has read it all, and its answer is still worth reading.
        with suppress(anyio.BrokenResourceError, ssl.SSLError):
            await stream.send(_framed(head, body()))
        return stream

    async def _connect(self) -> Stream:
        host, port, dialer, poller, tls, proxy = self._server
        stream: Stream
        stream = self._tcp = Tcp(await dialer.connect(), poller)
        if proxy and proxy.tls:
            stream = await Tls.over(stream, proxy.tls, proxy.host)
        if proxy and self._needs_tunnel(proxy):
            await proxy.open_tunnel(stream, host, port)
        return await Tls.over(stream, tls, host) if tls else stream

    def _needs_tunnel(self, proxy: Proxy) -> bool:
        """Whether to tunnel. An HTTP proxy is handed a plain request itself, since many open tunnels only to port
        443."""
        return proxy.is_socks or self._server.tls is not None


def _framed(head: bytes, body: bytes) -> bytes:
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)
