"""Writes a step's response: at its pace, and as far as its fault lets it go."""

import math
import threading
from itertools import cycle

import anyio
import orjson

from orchestrator.testing.cache import CacheUse
from orchestrator.testing.conversation import Conversation
from orchestrator.testing.loopback import Exchange
from orchestrator.testing.quirks import Quirks
from orchestrator.testing.received import ReceivedRequest
from orchestrator.testing.reply import Reply, compose
from orchestrator.testing.script import Fault, Reject, Say, ServerError, Stall
from orchestrator.testing.wire import bedrock_invoke, embeddings
from orchestrator.testing.wire.protocol import EVENT_STREAM, Mark, Wire, data_event

GATE_POLL_SECONDS = 0.005

_FILLERS = (b"data: null\n\n", b"data: : keepalive\n\n", b": ping\n\n", b"data:\n\n", b"data: {}\n\n")
_SERVER_ERROR = Reject(500, "The server had an error while processing the request.")
_LAST_MARKS = {"opening": Mark.AFTER_OPENING, "output": Mark.BEFORE_END}


class Streams:
    """The writer of the simulated provider's responses."""

    def __init__(self, quirks: Quirks) -> None:
        self._quirks = quirks
        self._gate_watchers: dict[threading.Event, anyio.Lock] = {}

    async def write_reply(
        self, exchange: Exchange, wire: Wire, request: ReceivedRequest, step: Say, reply: Reply
    ) -> None:
        if not request.streams:
            await self._write_whole(exchange, wire, request, step, reply)
            return
        if not isinstance(step, Fault):
            await self._stream(exchange, wire, request, step, reply, None)
            exchange.end()
            return
        if last := _LAST_MARKS.get(step.after):
            await self._stream(exchange, wire, request, step, reply, last)
        if isinstance(step, Stall):
            await _stall(exchange, wire.KEEP_ALIVE, step)
        elif isinstance(step, ServerError) and last:
            exchange.write(wire.error_events(reply, _SERVER_ERROR))
            exchange.end()
        elif isinstance(step, ServerError):
            await self.write_rejection(exchange, wire, request, _SERVER_ERROR)

    async def write_rejection(self, exchange: Exchange, wire: Wire, request: ReceivedRequest, step: Reject) -> None:
        if step.in_stream and request.streams:
            unsaid = compose(Say(), Conversation(request, self._quirks), CacheUse(), window_tokens=0)
            await self._stream(exchange, wire, request, Say(), unsaid, Mark.AFTER_OPENING)
            exchange.write(wire.error_events(unsaid, step))
            exchange.end()
            return
        headers = {wire.REQUEST_ID_HEADER: request.id}
        if step.retry_after_seconds is not None:
            headers["retry-after"] = f"{step.retry_after_seconds:g}"
        error = wire.error(step.status, step.message, step.code)
        if wire is bedrock_invoke:
            exchange.answer(
                step.status, headers | {"x-amzn-errortype": bedrock_invoke.exception_of(step.status)}, error
            )
            return
        if not (self._quirks.errors_in_stream and request.streams):
            exchange.answer(step.status, headers, error)
            return
        exchange.begin(200, headers | {"content-type": EVENT_STREAM})
        exchange.write(b"event: error\n" + data_event(error))
        exchange.end()

    async def _write_whole(
        self, exchange: Exchange, wire: Wire, request: ReceivedRequest, step: Say, reply: Reply
    ) -> None:
        """Write a reply that isn't streamed. A fault comes after the headers, or after half of the document."""
        if step.gate:
            await self._wait_at(step.gate)
        headers = {wire.REQUEST_ID_HEADER: request.id}
        document = embeddings.whole(request, reply) if request.embeds else wire.whole(reply)
        if not isinstance(step, Fault):
            exchange.answer(200, headers, document)
        elif isinstance(step, ServerError):
            await self.write_rejection(exchange, wire, request, _SERVER_ERROR)
        elif step.after != "nothing":
            exchange.begin(200, headers | {"content-type": "application/json"})
            if step.after == "output":
                data = orjson.dumps(document)
                exchange.write(data[: len(data) // 2])
        if isinstance(step, Stall):
            await _stall(exchange, b"\n", step)

    async def _stream(
        self, exchange: Exchange, wire: Wire, request: ReceivedRequest, step: Say, reply: Reply, last: Mark | None
    ) -> None:
        exchange.begin(200, {"content-type": wire.STREAM_TYPE, wire.REQUEST_ID_HEADER: request.id})
        gate, fillers = step.gate, cycle(_FILLERS if wire.STREAM_TYPE == EVENT_STREAM else [wire.KEEP_ALIVE])
        for event in wire.stream(reply):
            if isinstance(event, bytes):
                exchange.write(next(fillers) + event if self._quirks.filler else event)
                continue
            if gate and event in (Mark.AFTER_TEXT, Mark.BEFORE_END, last):
                await exchange.flush()
                await self._wait_at(gate)
                gate = None
            if event is last:
                return
            if step.chunk_seconds and event in (Mark.AFTER_REASONING, Mark.AFTER_TEXT, Mark.AFTER_ARGUMENTS):
                await exchange.flush()
                await anyio.sleep(step.chunk_seconds)

    async def _wait_at(self, gate: threading.Event) -> None:
        # One stream polls and the others queue behind it, so thousands can wait with no thread each.
        async with self._gate_watchers.setdefault(gate, anyio.Lock()):
            while not gate.is_set():
                await anyio.sleep(GATE_POLL_SECONDS)
        self._gate_watchers.pop(gate, None)


async def _stall(exchange: Exchange, keep_alive: bytes, step: Stall) -> None:
    while True:
        await exchange.flush()
        with anyio.move_on_after(step.keep_alive_seconds or math.inf):
            await exchange.wait_for_hang_up()
            return
        exchange.write(keep_alive)
