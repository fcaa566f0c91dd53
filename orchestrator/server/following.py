"""Answers that last as long as a run: its server-sent events, or the run once it has ended."""

import re
from collections.abc import Awaitable, Callable

import anyio
import orjson
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from actors.errors import OrchestratorError
from orchestrator.record.run_rows import RunEvents, RunRow
from orchestrator.serialise import to_json
from orchestrator.server.refusals import invalid
from orchestrator.server.relay import Relay
from orchestrator.server.views import Gap
from orchestrator.task_groups import alongside

PING_SECONDS = 15
END = "end"
EVENT_ID = rf"^([0-9]{{1,15}}|{END})?$"

_PAST_EVERY_EVENT = 2**62


def last_event_id(header: str) -> int | None:
    """None if the client has had the last event."""
    if not re.fullmatch(EVENT_ID, header := header.strip()):
        raise invalid("Last-Event-ID must be the id of one of this run's events.")
    return None if header == END else int(header or 0)


async def until_disconnect(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        connected.cancel()

    with anyio.CancelScope() as connected:
        async with alongside(listen):
            await work()


async def wait_for_ending(relay: Relay, run: RunRow, receive: Receive) -> RunRow | None:
    """None if the client left first."""
    ended = None

    async def wait() -> None:
        nonlocal ended
        while not ended:
            ended = (await relay.progress(run, _PAST_EVERY_EVENT, patient=True)).ended

    await until_disconnect(receive, wait)
    return ended


class EventsResponse(Response):
    """A run's events, as server-sent events.

    A stream that stops before the event with the id `end` was cut, and the client should ask again.
    """

    media_type = "text/event-stream"

    def __init__(self, relay: Relay, run: RunRow, after: int, stall_seconds: float, *, cancel_if_left: bool) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._relay = relay
        self._run = run
        self._after = after
        self._stall_seconds = stall_seconds
        self._cancel_if_left = cancel_if_left
        self._needs_run = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with anyio.fail_after(self._stall_seconds):
                await send(message)

        try:
            await until_disconnect(receive, lambda: self._stream(send_in_time))
        except OSError:
            pass  # The client has gone, or has stopped reading.
        finally:
            if self._cancel_if_left and self._needs_run:
                await self._relay.abandon(self._run.id)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        progress, patient = RunEvents(()), False
        while not progress.ended:
            text = b""
            try:
                with anyio.move_on_after(PING_SECONDS):
                    while not text:
                        progress = await self._relay.progress(self._run, self._after, patient=patient)
                        text, patient = self._render(progress), True
            except OrchestratorError:
                break
            await send({"type": "http.response.body", "body": text or b": ping\n\n", "more_body": True})
        self._needs_run = False
        await send({"type": "http.response.body", "body": b""})

    def _render(self, progress: RunEvents) -> bytes:
        frames = []
        for number, event in progress.events:
            if number > self._after:
                frames += [self._gap_up_to(number - 1), _frame(number, event)]
                self._after = number
        if progress.ended and progress.ended.ending:
            frames += [self._gap_up_to(progress.ended.events), _frame(END, progress.ended.ending)]
        return b"".join(frames)

    def _gap_up_to(self, number: int) -> bytes:
        if number <= self._after:
            return b""
        return _frame(number, to_json(Gap(self._run.session_id, self._after + 1, number)))


def _frame(event_id: int | str, event: bytes) -> bytes:
    return f"id: {event_id}\nevent: {orjson.loads(event)['type']}\ndata: ".encode() + event + b"\n\n"
