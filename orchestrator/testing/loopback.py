"""A small HTTP/1.1 keep-alive server on 127.0.0.1, whose handler decides when bytes are written."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import h11
from anyio.abc import SocketAttribute, SocketListener, SocketStream, TaskStatus


@dataclass(slots=True)
class Exchange:
    """One request and its response. Nothing leaves before `flush`; a response with no `end` drops the connection."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    _stream: SocketStream
    _http: h11.Connection
    _unsent: list[bytes] = field(default_factory=list)

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._queue(h11.Response(status_code=status, headers=list(headers.items())))

    def write(self, data: bytes) -> None:
        self._queue(h11.Data(data))

    def end(self) -> None:
        self._queue(h11.EndOfMessage())

    async def flush(self) -> None:
        data = b"".join(self._unsent)
        self._unsent.clear()
        if data:
            await self._stream.send(data)

    def _queue(self, event: h11.Event) -> None:
        self._unsent.append(self._http.send(event) or b"")


Handler = Callable[[Exchange], Awaitable[None]]


async def serve(handler: Handler, port: int, *, task_status: TaskStatus[int]) -> None:
    """Serve until cancelled. Reports the port once it is listening."""
    listeners = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    async with listeners, anyio.create_task_group() as connections:
        (listener,) = listeners.listeners
        assert isinstance(listener, SocketListener)
        task_status.started(listener.extra(SocketAttribute.local_port))
        while True:
            try:
                connections.start_soon(_converse, await listener.accept(), handler)
            except OSError:
                await anyio.sleep(0.05)  # out of descriptors: the client waits in the backlog


async def _converse(stream: SocketStream, handler: Handler) -> None:
    http = h11.Connection(h11.SERVER)
    with suppress(anyio.BrokenResourceError, anyio.EndOfStream, h11.RemoteProtocolError):
        async with stream:
            while True:
                exchange = await _receive(stream, http)
                await handler(exchange)
                await exchange.flush()
                if http.our_state is not h11.DONE:
                    return
                http.start_next_cycle()
                del exchange  # an idle connection keeps no body


async def _receive(stream: SocketStream, http: h11.Connection) -> Exchange:
    body: list[bytes] = []
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body.append(event.data)
        else:
            http.receive_data(await stream.receive())
    headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
    return Exchange(head.method.decode(), head.target.decode(), headers, b"".join(body), stream, http)
