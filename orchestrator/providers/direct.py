"""HTTP/1.1 straight to the server: a socket, TLS, and llhttp's parser.

A general client's work on each chunk was over half of a turn's CPU. Proxies stay with httpx2.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress

import anyio
import httptools

from orchestrator.providers.dialer import Dialer
from orchestrator.providers.slot import Listener, Pause, Post
from orchestrator.providers.tcp import Tcp
from orchestrator.providers.time_limits import OutOfTime, TimeLimits
from orchestrator.providers.tls import Tls

# Headers, trailers and chunk sizes: all that comes between two pieces of a body.
MAX_FRAMING_BYTES = 128 * 1024


class BadResponse(Exception):
    """What came is not one whole HTTP response."""


class DirectSlot:
    """A `Slot` whose connection goes straight to the server."""

    __slots__ = ("_dialer", "_stream", "_tcp", "_tls")

    def __init__(self, dialer: Dialer, tls: ssl.SSLContext | None) -> None:
        self._dialer = dialer
        self._tls = tls
        self._tcp: Tcp | None = None
        self._stream: Tcp | Tls | None = None

    @property
    def is_connected(self) -> bool:
        return self._tcp is not None

    def has_hung_up(self) -> bool:
        return self._tcp is not None and self._tcp.has_hung_up()

    async def post(self, post: Post, body: Callable[[], bytes], listener: Listener, limits: TimeLimits) -> None:
        if self.has_hung_up():
            await self.aclose()
        response, stream = _Response(listener), None
        try:
            while True:
                with limits.alarm():
                    stream = stream or await self._send(post, body, listener)
                    await response.read(stream)
                    return
                if stream is None:  # A read can go on where it was cancelled, but a write can't.
                    raise OutOfTime
                limits.check()
        finally:
            response.close()
            if not response.keeps_connection or (isinstance(stream, Tls) and stream.has_ended):
                await self.aclose()

    async def aclose(self) -> None:
        tcp, self._tcp, self._stream = self._tcp, None, None
        if tcp:
            await tcp.aclose()

    async def _send(self, post: Post, body: Callable[[], bytes], listener: Listener) -> Tcp | Tls:
        stream = self._stream or await self._connect()
        await listener.sending()
        # A server may refuse a request before it has read it all, and its answer is still worth reading.
        with suppress(anyio.BrokenResourceError, ssl.SSLError):
            await stream.send(_framed(post.head, body()))
        return stream

    async def _connect(self) -> Tcp | Tls:
        self._stream = self._tcp = Tcp(await self._dialer.connect())
        if self._tls:
            self._stream = Tls(self._tcp)
            await self._stream.shake_hands(self._tls, self._dialer.host.removesuffix("."))
        return self._stream


def _framed(head: bytes, body: bytes) -> bytes:
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)


class _Response:
    """The parser calls the `on_` methods. The listener is called outside them, so its errors pass unchanged."""

    def __init__(self, listener: Listener) -> None:
        self.is_whole = self.keeps_connection = False
        self._listener = listener
        self._status = 0
        self._announced = False
        self._headers: dict[str, str] = {}
        self._pieces: list[bytes] = []
        self._framing_bytes = 0
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        # Slips of small servers that other clients forgive. They endanger only a proxy, which would pass them on.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    async def read(self, stream: Tcp | Tls) -> None:
        try:
            while not self.is_whole:
                if callable(pause := await stream.feed(self._feed)):
                    await pause()
        except anyio.EndOfStream:
            self._hang_up()

    def _feed(self, data: bytes) -> Pause | bool:
        """The listener's pause, or else whether the response is whole."""
        fault = pause = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            fault, self.keeps_connection = f"the response is not valid HTTP: {error}", False
        if self._status and not self._announced:
            self._announced = True
            self._listener.responding(self._status, self._headers)
        if self._pieces:
            chunk, self._framing_bytes = b"".join(self._pieces), 0
            self._pieces.clear()
            pause = self._listener.received(chunk)
        else:
            self._framing_bytes += len(data)
            if self._framing_bytes > MAX_FRAMING_BYTES:
                fault = f"the response's headers passed {MAX_FRAMING_BYTES // 1024} KiB"
        if fault and not self.is_whole:
            raise BadResponse(fault)
        return pause or self.is_whole

    def _hang_up(self) -> None:
        """Only a body of no stated length ends this way."""
        if not self._status or "content-length" in self._headers or "transfer-encoding" in self._headers:
            raise BadResponse("the server hung up")

    def close(self) -> None:
        del self._parser  # It refers back to this object, and a cycle would keep the reply until the collector ran.

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise BadResponse("a second response came unasked")
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # A lower one is provisional, and another follows.
            self._status = status

    def on_message_complete(self) -> None:
        if self._status:
            self.is_whole, self.keeps_connection = True, self._parser.should_keep_alive()
