"""Answers that last as long as a run: its server-sent events, or the run once it has ended."""

import re
from collections.abc import Mapping

import anyio
from starlette.types import Receive, Scope, Send

from orchestrator.record.run_rows import RunEvents, RunRow
from orchestrator.serialise import to_json
from orchestrator.server.event_stream import END, EventStream, disconnect, frame
from orchestrator.server.feed import Follower
from orchestrator.server.refusals import invalid
from orchestrator.server.relay import Relay
from orchestrator.server.views import Gap
from orchestrator.task_groups import alongside

EVENT_ID = rf"^([0-9]{{1,15}}|{END})?$"


def last_event_id(header: str) -> int | None:
    """Parse a Last-Event-ID header. Returns None if the client has had the last event."""
    if not re.fullmatch(EVENT_ID, header := header.strip()):
        raise invalid("Last-Event-ID must be the id of an event of this stream.")
    return None if header == END else int(header or 0)


async def wait_for_ending(follower: Follower, receive: Receive) -> RunRow | None:
    """Wait for the run to end, and return its row. Returns None if the client left first."""

    async def listen() -> None:
        await disconnect(receive)
        connected.cancel()

    ended = None
    with anyio.CancelScope() as connected:
        async with alongside(listen):
            ended = await follower.ended()
    return ended


class EventsResponse(EventStream):
    """A run's events, as server-sent events.

    A stream that stops before the event with the id `end` was cut, and the client should ask again.
    If the client leaves before that, the relay that `cancels` the run does so.
    """

    def __init__(
        self, follower: Follower, after: int, stall_seconds: float, headers: Mapping[str, str], cancels: Relay | None
    ) -> None:
        super().__init__(stall_seconds, headers)
        self._follower = follower
        self._after = after
        self._cancels = cancels
        self._is_patient = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._cancels and not self._is_over:
                await self._cancels.abandon(self._follower.run.id)

    async def next_frames(self) -> bytes:
        text = b""
        while not (text or self._is_over):
            progress = await self._follower.progress(self._after, patient=self._is_patient)
            self._is_patient = True
            text, self._is_over = self._render(progress), progress.ended is not None
        return text

    def _render(self, progress: RunEvents) -> bytes:
        frames = []
        for number, event in progress.events:
            if number > self._after:
                frames += [self._gap_up_to(number - 1), frame(number, event)]
                self._after = number
        if progress.ended and progress.ended.ending:
            frames += [self._gap_up_to(progress.ended.events), frame(END, progress.ended.ending)]
        return b"".join(frames)

    def _gap_up_to(self, number: int) -> bytes:
        if number <= self._after:
            return b""
        return frame(number, to_json(Gap(self._follower.run.session_id, self._after + 1, number)))
