"""The runs and fan-outs under way in one orchestrator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from orchestrator.errors import Overloaded, SessionBusy


@dataclass(slots=True, eq=False)
class Activity:
    """A run or a fan-out that is under way, and the means to cancel it.

    `lineage` is the session's account and those above it.
    """

    lineage: tuple[str, ...]
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    cancelled_because: str | None = None
    in_request: bool = False

    def cancel(self, reason: str) -> None:
        self.cancelled_because = self.cancelled_because or reason
        self.scope.cancel()


class ActiveRuns:
    """The activities of one orchestrator."""

    def __init__(self, max_runs: int) -> None:
        self._max_runs = max_runs
        self._running: dict[str, Activity] = {}
        self._activities: set[Activity] = set()
        self._none_left = anyio.Event()

    @property
    def room(self) -> int:
        return self._max_runs - len(self._running)

    def running(self, session_id: str) -> Activity | None:
        return self._running.get(session_id)

    def check_room(self) -> None:
        if self.room <= 0:
            raise Overloaded(f"{self._max_runs:,} runs are under way already. Try again later, or raise max_runs.")

    def claim(self, session_id: str, activity: Activity) -> None:
        if session_id in self._running:
            raise SessionBusy(f"Session {session_id} is already running. Wait for it, cancel it, or fork it.")
        self._running[session_id] = activity

    def release(self, session_id: str) -> None:
        del self._running[session_id]

    @contextmanager
    def tracking(self, activity: Activity) -> Iterator[None]:
        """Track an activity, so that closing waits for it and cancelling a session above it reaches it."""
        self._activities.add(activity)
        try:
            yield
        finally:
            self._activities.remove(activity)
            if not self._activities:
                self._none_left.set()

    def cancel_under(self, session_id: str | None, reason: str) -> None:
        for activity in self._activities:
            if session_id is None or session_id in activity.lineage:
                activity.cancel(reason)

    def cancel_between_requests(self, reason: str) -> None:
        for activity in self._activities:
            # A sub-agent runs inside its parent's tool call, whose cancellation would cost it a reply that is paid for.
            activity.scope.shield = activity.in_request
        for activity in self._activities:
            if not activity.in_request:
                activity.cancel(reason)

    async def wait_until_none(self) -> None:
        while self._activities:
            if self._none_left.is_set():
                self._none_left = anyio.Event()
            await self._none_left.wait()
