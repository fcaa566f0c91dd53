"""A job's progress as server-sent events. The function's docstring is its OpenAPI description."""

from functools import partial

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.record import ownership
from orchestrator.record.jobs.rows import UNFINISHED
from orchestrator.serialise import to_json
from orchestrator.server.event_stream import END, EventStream, frame
from orchestrator.server.following import last_event_id
from orchestrator.server.job_watcher import JobWatcher
from orchestrator.server.request_context import RequestContext
from orchestrator.server.views import JobEvent, JobView


async def follow_job(context: RequestContext) -> Response:
    """The job now and after each change, until it ends. The stream stays open while the job waits."""
    row = await context.read(partial(ownership.find_job, caller=context.caller.id, job_id=context.id))
    if (after := last_event_id(context.request.headers.get("last-event-id", ""))) is None:
        return Response(status_code=204)
    view = JobView.of(await context.orchestrator.jobs.get(row.id), context.policy.offers)
    return JobEvents(context.job_watcher, view, after, context.policy.limits.stall_seconds)


class JobEvents(EventStream):
    """One client's stream. Each event has the whole job, so a client that is slow or was cut off misses nothing."""

    def __init__(self, watcher: JobWatcher, view: JobView, after: int, stall_seconds: float) -> None:
        super().__init__(stall_seconds)
        self._watcher = watcher
        self._view = view
        self._read_at = anyio.current_time()
        self._shown: JobView | None = None
        self._number = after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._watcher.watching(self._view) as self._job:
            await super().__call__(scope, receive, send)

    async def next_frames(self) -> bytes:
        while self._view == self._shown:
            if self._job.read_at > self._read_at:  # An older reading would take the job backwards.
                self._view, self._read_at = self._job.view, self._job.read_at
            elif self._job.is_dropped:
                self._is_over = True
                return b""
            else:
                await self._job.was_read.wait()
        self._shown = view = self._view
        self._number += 1
        if _has_ended(view):
            self._is_over = True
            return frame(END, to_json(JobEvent(view, "job_ended")))
        return frame(self._number, to_json(JobEvent(view, "job_changed")))


def _has_ended(job: JobView) -> bool:
    """Whether a job's last event can go out. It has the cost of a cancelled job's last replies, so it waits for
    them."""
    is_at_rest = job.state not in ("queued", "running") and job.cost.cost_reason != "usage_pending"
    return is_at_rest and not job.counts.keys() & UNFINISHED
