"""The one source of the date and time: for periods, cards, the record and the expiry of reserves."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from actors.errors import UsageError


class Clock:
    """The time since 1970, from `seconds` or else from the system. Timeouts use the event loop's own clock."""

    def __init__(self, seconds: Callable[[], float] | None = None) -> None:
        if not (seconds is None or (callable(seconds) and isinstance(seconds(), int | float))):
            raise UsageError("clock must be a function that gives the seconds since 1970, as time.time does.")
        self._seconds = seconds
        self._last_us = 0

    def now_ms(self) -> int:
        return self._now_us() // 1_000

    def unique_us(self) -> int:
        """The time in microseconds, never the same twice, so that rows list in the order in which they were made."""
        self._last_us = max(self._last_us + 1, self._now_us())
        return self._last_us

    def _now_us(self) -> int:
        return round(self._seconds() * 1_000_000) if self._seconds else time.time_ns() // 1_000


def moment(at_ms: int) -> datetime:
    """A stored time as callers see it: in UTC, to the second."""
    return datetime.fromtimestamp(at_ms // 1000, UTC)
