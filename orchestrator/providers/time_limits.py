"""The time limits after which a request is given up."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Literal

import anyio

# Keep-alives with no output between them are waited through for this many times the limit on silence.
KEEP_ALIVE_FACTOR = 6
# A paused process wakes past its limit, perhaps with the whole reply in its socket. It reads on in short rounds, until
# a few of them have brought nothing.
ROUND_SECONDS = 0.005
MAX_ROUNDS = 200
MAX_QUIET_ROUNDS = 5

Limit = Literal["total", "stage", "silence", "keep_alives"]


class OutOfTime(Exception):
    """A time limit has passed, or the reader wants no more."""


class TimeLimits:
    """The limits on one request: on its total time, on its present stage, such as connecting, and on silence.

    A slot waits inside `alarm()`, and calls `check()` when that rings. So a chunk need set no timer.
    `output` measures how much of the reply has come.
    """

    __slots__ = (
        "_alarm",
        "_checked_at",
        "_end",
        "_grew_at",
        "_heard_at",
        "_is_stopped",
        "_output",
        "_output_seen",
        "_quiet_rounds",
        "_rounds",
        "_silence_seconds",
        "_stage_end",
    )

    def __init__(
        self, total_seconds: float, silence_seconds: float = math.inf, output: Callable[[], int] = int
    ) -> None:
        self._heard_at = self._grew_at = self._checked_at = monotonic()
        self._end, self._stage_end = self._heard_at + total_seconds, math.inf
        self._silence_seconds = silence_seconds
        self._output, self._output_seen = output, 0
        self._rounds = self._quiet_rounds = 0
        self._is_stopped = False
        self._alarm: anyio.CancelScope | None = None

    def hear(self) -> None:
        self._heard_at = monotonic()

    def begin_stage(self, seconds: float = math.inf) -> None:
        before, self._stage_end = self._stage_end, monotonic() + seconds
        if self._alarm and self._stage_end != before:
            self._alarm.deadline = self._deadline()

    def stop(self) -> None:
        self._is_stopped = True
        if self._alarm:
            self._alarm.cancel()

    def alarm(self) -> anyio.CancelScope:
        self._alarm = anyio.CancelScope(deadline=-math.inf if self._is_stopped else self._deadline())
        return self._alarm

    def check(self) -> None:
        """Raises `OutOfTime`, unless the slot should read on."""
        now = monotonic()
        if (output := self._output()) != self._output_seen:
            self._output_seen, self._grew_at = output, now
        if now < self._earliest()[0]:
            self._rounds = self._quiet_rounds = 0
        else:
            self._quiet_rounds += self._rounds > 0 and self._heard_at <= self._checked_at
            self._rounds += 1
        self._checked_at = now
        if self._is_stopped or self._rounds > MAX_ROUNDS or self._quiet_rounds >= MAX_QUIET_ROUNDS:
            raise OutOfTime

    @property
    def nearest(self) -> Limit:
        return self._earliest()[1]

    def _earliest(self) -> tuple[float, Limit]:
        ends: tuple[tuple[float, Limit], ...] = (
            (self._end, "total"),
            (self._stage_end, "stage"),
            (self._heard_at + self._silence_seconds, "silence"),
            (self._grew_at + KEEP_ALIVE_FACTOR * self._silence_seconds, "keep_alives"),
        )
        return min(ends)

    def _deadline(self) -> float:
        return anyio.current_time() + max(self._earliest()[0] - monotonic(), ROUND_SECONDS)
