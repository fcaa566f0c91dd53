"""What a run hears from one request while it waits and streams."""

import time
from dataclasses import dataclass

from orchestrator.events import CapLowered, TextDelta, Waiting
from orchestrator.running.run import Run


@dataclass(frozen=True, slots=True)
class Sent:
    """How a request was admitted, for its span."""

    at_ns: int
    waited_seconds: float
    max_output_tokens: int
    bound_microusd: int | None


class RunWatcher:
    """A request that is read on after its caller has gone must not speak into the caller's next run."""

    __slots__ = ("_asked_at", "_run", "_speaks", "sent")

    def __init__(self, run: Run, *, speaks: bool) -> None:
        self._run: Run | None = run
        self._speaks = speaks
        self._asked_at = time.monotonic()
        self.sent: Sent | None = None

    def fall_silent(self) -> None:
        self._run = None

    @property
    def is_silent(self) -> bool:
        return self._run is None

    def waiting(self, ceiling: str) -> None:
        if run := self._run:
            run.emit(Waiting(run.id, ceiling))

    def lowered(self, ceiling: str, max_output_tokens: int) -> None:
        if run := self._run:
            run.emit(CapLowered(run.id, ceiling, max_output_tokens))

    def admitted(self, max_output_tokens: int, bound_microusd: int | None) -> None:
        if (run := self._run) and run.engine.tracer:
            self.sent = Sent(time.time_ns(), time.monotonic() - self._asked_at, max_output_tokens, bound_microusd)

    def answering(self) -> None:
        if (run := self._run) and run.on_answering and self._speaks:
            run.on_answering()

    def text(self, delta: str) -> None:
        if (run := self._run) and self._speaks:
            run.streamed.append(delta)
            if run.is_watched:
                run.emit(TextDelta(run.id, delta))
