"""An answer of server-sent events, which lasts until its source ends or its client leaves."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from contextlib import suppress

import anyio
import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from actors.errors import OrchestratorError
from orchestrator.task_groups import ungrouped

PING_SECONDS = 15
END = "end"


async def disconnect(receive: Receive) -> None:
    """Returns once the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


def frame(event_id: int | str, event: bytes) -> bytes:
    return f"id: {event_id}\nevent: {orjson.loads(event)['type']}\ndata: ".encode() + event + b"\n\n"


class EventStream(Response, ABC):
    """A stream that pings an idle client, and drops one that has stopped reading for `stall_seconds`.

    The task that listens for the client's leaving also keeps the time, since a timer for each send would cost more than
    the send.
    """

    media_type = "text/event-stream"

    def __init__(self, stall_seconds: float, headers: Mapping[str, str] | None = None) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})})
        self._stall_seconds = stall_seconds
        self._is_over = False
        self._waiting: anyio.CancelScope | None = None  # None during a send.
        self._sent_at = time.monotonic()  # When the last send began.

    @abstractmethod
    async def next_frames(self) -> bytes:
        """Wait for the next frames, and set `_is_over` with the last. Each ping cancels this, which must lose
        nothing."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(OSError), ungrouped():  # The client has gone.
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch, receive, tasks.cancel_scope)
                await self._stream(send)
                tasks.cancel_scope.cancel()

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            while not self._is_over:
                await self._send(send, await self._until_ping(send))
        except OrchestratorError:  # To the client that is a cut, and it asks again.
            self._is_over = True
            await self._send(send, b"")

    async def _until_ping(self, send: Send) -> bytes:
        """Gives what is to be sent next. One scope serves for many sends, so none may begin once it is cancelled."""
        with anyio.CancelScope() as waiting:
            while True:
                self._waiting = waiting
                text = await self.next_frames()
                if self._is_over or waiting.cancel_called:
                    return text
                await self._send(send, text)
        return b": ping\n\n"

    def _send(self, send: Send, text: bytes) -> Awaitable[None]:
        self._waiting, self._sent_at = None, time.monotonic()
        return send({"type": "http.response.body", "body": text, "more_body": not self._is_over})

    async def _watch(self, receive: Receive, stream: anyio.CancelScope) -> None:
        quiet_seconds = 0.0
        while self._waiting or quiet_seconds < self._stall_seconds:
            if self._waiting and quiet_seconds >= PING_SECONDS:
                self._waiting.cancel()
            left = (
                each - quiet_seconds if each > quiet_seconds else each for each in (PING_SECONDS, self._stall_seconds)
            )
            with anyio.move_on_after(min(left)):
                await disconnect(receive)
                break
            quiet_seconds = time.monotonic() - self._sent_at
        stream.cancel()
