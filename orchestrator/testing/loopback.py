"""A small HTTP/1.1 keep-alive server on 127.0.0.1, whose handler decides when bytes are written."""

import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import h11
import orjson
from anyio.abc import SocketAttribute, SocketListener, SocketStream, TaskStatus

from orchestrator.testing.quirks import Quirks


@dataclass(slots=True)
class Exchange:
    """One request and its response. Nothing leaves before `flush`; a response with no `end` drops the connection."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    _stream: SocketStream
    _http: h11.Connection
    _gzip: "zlib._Compress | None"
    _unsent: list[bytes] = field(default_factory=list)

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        if self._gzip:
            headers = {**headers, "content-encoding": "gzip"}
        self._queue(h11.Response(status_code=status, headers=list(headers.items())))

    def write(self, data: bytes) -> None:
        self._queue(h11.Data(self._gzip.compress(data) + self._gzip.flush(zlib.Z_SYNC_FLUSH) if self._gzip else data))

    def end(self) -> None:
        if self._gzip and self.method != "HEAD":
            self._queue(h11.Data(self._gzip.flush()))
        self._queue(h11.EndOfMessage())

    def answer(self, status: int, headers: Mapping[str, str], document: object) -> None:
        """A whole response of one JSON document."""
        body = orjson.dumps(document)
        length = {} if self._gzip else {"content-length": str(len(body))}
        self.begin(status, {**headers, "content-type": "application/json", **length})
        if self.method != "HEAD":
            self.write(body)
        self.end()

    async def wait_for_hang_up(self) -> None:
        with suppress(anyio.BrokenResourceError, anyio.EndOfStream):
            await self._stream.receive()

    async def flush(self) -> None:
        data = b"".join(self._unsent)
        self._unsent.clear()
        if data:
            await self._stream.send(data)

    def _queue(self, event: h11.Event) -> None:
        self._unsent.append(self._http.send(event) or b"")


Handler = Callable[[Exchange], Awaitable[None]]


async def serve(handler: Handler, port: int, quirks: Quirks, *, task_status: TaskStatus[int]) -> None:
    """Serve until cancelled. Reports the port once it is listening."""
    listeners = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    async with listeners, anyio.create_task_group() as connections:
        (listener,) = listeners.listeners
        assert isinstance(listener, SocketListener)
        task_status.started(listener.extra(SocketAttribute.local_port))
        while True:
            try:
                connections.start_soon(_converse, await listener.accept(), handler, quirks)
            except OSError:
                await anyio.sleep(0.05)  # out of descriptors: the client waits in the backlog


async def _converse(stream: SocketStream, handler: Handler, quirks: Quirks) -> None:
    http = h11.Connection(h11.SERVER)
    with suppress(anyio.BrokenResourceError, anyio.EndOfStream, h11.RemoteProtocolError):
        async with stream:
            while True:
                exchange = await _receive(stream, http, quirks)
                await handler(exchange)
                await exchange.flush()
                if http.our_state is not h11.DONE:
                    return
                http.start_next_cycle()
                del exchange  # an idle connection keeps no body
                if quirks.idle_seconds is not None and not http.trailing_data[0]:
                    with anyio.move_on_after(quirks.idle_seconds) as idle:
                        http.receive_data(await stream.receive())
                    if idle.cancelled_caught:
                        return


async def _receive(stream: SocketStream, http: h11.Connection, quirks: Quirks) -> Exchange:
    body: list[bytes] = []
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body.append(event.data)
        else:
            http.receive_data(await stream.receive())
    headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
    gzip = zlib.compressobj(wbits=16 + zlib.MAX_WBITS) if quirks.gzip else None
    return Exchange(head.method.decode(), head.target.decode(), headers, b"".join(body), stream, http, gzip)
