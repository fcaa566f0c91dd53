"""A client's connection: its HTTP/1.1 requests, parsed by llhttp, and writes to it that never block.

The gateway runs under trio too, and has about a millisecond of CPU for a request. No ASGI server allows both.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio
import httptools
from anyio.abc import TaskGroup

from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.poller import Poller
from orchestrator.providers.tcp import Tcp

MAX_HEAD_BYTES = 256 * 1024
# Providers take up to 100 MB.
MAX_BODY_BYTES = 128 * 2**20
# Longer than clients and load balancers keep an idle connection, so that none is closed under a request.
IDLE_SECONDS = 125.0
# How long to wait for a client that neither sends the rest of its request, nor reads its reply.
STALL_SECONDS = 60.0
_LINGER_SECONDS = 5.0


class Gone(Exception):
    """The signal that a client has hung up, or has stalled for too long."""


class Request:
    """One request, as far as it has arrived. Header names are in lower case."""

    __slots__ = ("body", "has_head", "headers", "is_http_1_0", "is_whole", "keeps_alive", "method", "target")

    def __init__(self) -> None:
        self.method = self.target = ""
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self.has_head = self.is_whole = self.keeps_alive = self.is_http_1_0 = False


class Client:
    """One accepted connection. `backlog` has what was written and the client hasn't yet taken."""

    def __init__(self, connected: socket.socket, poller: Poller, tasks: TaskGroup) -> None:
        self.backlog = bytearray()
        self.is_gone = False
        self._socket = connected
        self._tcp = Tcp(connected, poller)
        self._tasks = tasks
        self._requests = _Requests()
        self._flushed: anyio.Event | None = None

    async def next_request(self) -> Request:
        """Wait for the next request's head. Raises `Gone` or `Refusal`."""
        arrived = self._requests.arrived
        if arrived and arrived[0].is_whole and arrived[0] is self._requests.given:
            arrived.popleft()
        if arrived:  # Thousands may come in one read, and be answered with no wait that lets other clients in.
            await anyio.lowlevel.checkpoint()
        with anyio.move_on_after(IDLE_SECONDS):
            while not (arrived and arrived[0].has_head):
                await self._read()
            self._requests.given = arrived[0]
            return arrived[0]
        raise Gone

    async def read_body(self, request: Request, on_growth: Callable[[int], None]) -> bytes:
        """Read the whole body. `on_growth` is told of each new byte count, and may refuse it. Raises `Gone` or
        `Refusal`."""
        _check_size(int(request.headers.get("content-length", 0)))
        if not request.is_whole and request.headers.get("expect", "").lower() == "100-continue":
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        on_growth(read_bytes := len(request.body))
        while not request.is_whole:
            with anyio.move_on_after(STALL_SECONDS) as stall:
                more_bytes = await self._read()  # Not the body's own growth, since the parser also keeps trailers.
            if stall.cancelled_caught:
                raise Gone
            _check_size(read_bytes := read_bytes + more_bytes)
            on_growth(more_bytes)
        body, request.body = bytes(request.body), bytearray()
        return body

    def has_hung_up(self) -> bool:
        try:
            return self.is_gone or not self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def write(self, data: bytes) -> None:
        """Send data to the client, or queue it. This does nothing if the client has gone."""
        if not (self.backlog or self.is_gone):
            data = data[self._send(data) :]
        if data and not self.is_gone:
            if not self.backlog:
                self._flushed = anyio.Event()
                self._tasks.start_soon(self._flush, self._flushed)
            self.backlog += data

    async def flushed(self) -> None:
        if self.backlog and self._flushed:
            await self._flushed.wait()

    def cut(self) -> None:
        """The client sees its response break off."""
        self.is_gone = True
        self.backlog.clear()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def linger(self) -> None:
        """Discard input before closing. Unread bytes reset the connection, and a client still sending would miss its
        answer."""
        with suppress(OSError, anyio.EndOfStream, anyio.BrokenResourceError), anyio.move_on_after(_LINGER_SECONDS):
            self._socket.shutdown(socket.SHUT_WR)
            await self._tcp.feed(lambda _: None)

    def close(self) -> None:
        self.is_gone = True
        self.backlog.clear()
        anyio.notify_closing(self._socket)
        self._tcp.close()
        self._requests.close()

    async def _read(self) -> int:
        try:
            data = await self._tcp.feed(bytes)
        except (anyio.EndOfStream, anyio.BrokenResourceError):
            raise Gone from None
        self._requests.feed(data)
        return len(data)

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            self.cut()
            return 0

    async def _flush(self, flushed: anyio.Event) -> None:
        try:
            while self.backlog:
                with anyio.fail_after(STALL_SECONDS):
                    await anyio.wait_writable(self._socket)
                del self.backlog[: self._send(self.backlog)]
        except (OSError, anyio.ClosedResourceError):
            self.cut()
        finally:
            flushed.set()


class _Requests:
    """The requests on one connection. The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.arrived: deque[Request] = deque()
        self.given: Request | None = None
        self._head_bytes = 0
        self._is_resuming = False
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            raise Refusal(400, "bad_request", "The request is not valid HTTP/1.1. The gateway has no TLS.") from None
        if self.arrived and not self.arrived[-1].has_head:
            self._head_bytes += len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            raise Refusal(431, "too_large", f"The request's headers pass {MAX_HEAD_BYTES // 1024} KiB. Send fewer.")

    def close(self) -> None:
        del self._parser  # It refers back to this object.

    def _decline_upgrade(self, rest: bytes) -> None:
        """Ignore an offer to upgrade, as Java's client makes for HTTP/2. llhttp stops at its head, but a body may
        follow."""
        request = self.arrived[-1]
        request.keeps_alive = False
        framing = [name for name in ("content-length", "transfer-encoding") if name in request.headers]
        if framing:
            request.is_whole, self._is_resuming = False, True
            self._parser = httptools.HttpRequestParser(self)
            head = "".join(f"{name}: {request.headers[name]}\r\n" for name in framing)
            with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._parser.feed_data(f"POST / HTTP/1.1\r\n{head}\r\n".encode("latin-1") + rest)

    def on_message_begin(self) -> None:
        if not self._is_resuming:
            self.arrived.append(Request())

    def on_url(self, piece: bytes) -> None:
        if not self._is_resuming:
            self.arrived[-1].target += piece.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not (request := self.arrived[-1]).has_head:  # After that, it is a trailer.
            field, text = name.decode("latin-1").lower(), value.decode("latin-1").strip(" \t")
            request.headers[field] = f"{request.headers[field]}, {text}" if field in request.headers else text

    def on_headers_complete(self) -> None:
        if not self._is_resuming:
            request, parser = self.arrived[-1], self._parser
            if self._head_bytes:  # It took several reads, and `feed` doesn't count the last, which may have a body too.
                fields_bytes = sum(len(name) + len(text) + 4 for name, text in request.headers.items())
                self._head_bytes = len(request.target) + fields_bytes
                if self._head_bytes > MAX_HEAD_BYTES:
                    return
            self._head_bytes = 0
            request.method, request.has_head = parser.get_method().decode(), True
            request.is_http_1_0 = parser.get_http_version() != "1.1"
            request.keeps_alive = parser.should_keep_alive() and not request.is_http_1_0

    def on_body(self, piece: bytes) -> None:
        self.arrived[-1].body += piece

    def on_message_complete(self) -> None:
        self.arrived[-1].is_whole, self._is_resuming = True, False


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        message = f"The request's body passes the gateway's limit of {MAX_BODY_BYTES // 2**20} MiB. Send less at once."
        raise Refusal(413, "too_large", message)
