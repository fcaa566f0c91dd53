"""What a running item waits for, so that a worker can give its room to jobs that needn't wait for the same thing."""

from collections.abc import Hashable
from time import monotonic
from typing import Any

from orchestrator.agent import Agent
from orchestrator.running.run import Run

# A request that has given no text for this long is taken to be held up by its provider.
SILENT_SECONDS = 5.0


def providers_of(agent: Agent[Any, Any]) -> Hashable:
    """A key that is equal for agents that the same outage would stop."""
    return tuple((model.name, model.base_url) for model in agent.models)


class Holdup:
    """What one item's `run` was last heard to wait for: a `ceiling`'s money, or another try at its provider."""

    __slots__ = ("_heard_at", "ceiling", "is_retrying", "run")

    def __init__(self) -> None:
        self.run: Run | None = None
        self.goes_on()

    def goes_on(self) -> None:
        self.ceiling: str | None = None
        self.is_retrying, self._heard_at = False, monotonic()

    def cause(self) -> Hashable | None:
        """The id of a ceiling that it shares, or `providers_of` its agent. None while the item gets on."""
        if (run := self.run) is None:
            return None
        in_request = run.activity.in_request
        if in_request and self.ceiling:
            return None if self.ceiling == run.id else self.ceiling
        is_silent = in_request and monotonic() >= self._heard_at + SILENT_SECONDS
        return providers_of(run.agent) if self.is_retrying or is_silent else None
