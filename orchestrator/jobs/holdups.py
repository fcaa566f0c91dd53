"""What a running item waits for, so that a worker can give its room to jobs that needn't wait for the same thing."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from orchestrator.agent import Agent
from orchestrator.events import Event, Retrying, Waiting
from orchestrator.running.run import Run

# A request that has given no text for this long is taken to be held up by its provider.
SILENT_SECONDS = 5.0


def providers_of(agent: Agent[Any, Any]) -> Hashable:
    """Equal for agents that the same outage would stop."""
    return tuple((model.name, model.base_url) for model in agent.models)


class Holdup:
    """The watcher of one item's run, which knows whether it waits for a ceiling's money or for its provider."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._ceiling: str | None = None
        self._is_retrying = False
        self._heard_at = anyio.current_time()

    @contextmanager
    def watching(self, run: Run) -> Iterator[None]:
        self._run, run.on_answering = run, self._goes_on
        try:
            yield
        finally:
            self._run = None

    def hear(self, event: Event) -> None:
        self._goes_on()
        if isinstance(event, Waiting):
            self._ceiling = event.ceiling
        self._is_retrying = isinstance(event, Retrying)

    def cause(self) -> Hashable | None:
        """The id of a ceiling that it shares, or `providers_of` its agent. None while the item gets on."""
        if (run := self._run) is None:
            return None
        in_request = run.activity.in_request
        if in_request and self._ceiling:
            return None if self._ceiling == run.id else self._ceiling
        is_silent = in_request and anyio.current_time() >= self._heard_at + SILENT_SECONDS
        return providers_of(run.agent) if self._is_retrying or is_silent else None

    def _goes_on(self) -> None:
        self._ceiling, self._is_retrying, self._heard_at = None, False, anyio.current_time()
