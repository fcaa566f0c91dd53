"""How long a connection to one server may have been idle and still be used.

A request that crosses the server's close can't be told from a lost one, and no server promises when it will close.
"""

import math
import re
from collections.abc import Mapping

MAX_SECONDS = 4.0
# Trusted of any server, until it shows otherwise.
FIRST_SECONDS = 0.5
# A close is on its way for a round trip before it is seen.
MARGIN_SECONDS = 0.5
# One close may be a restart or a fault, so it is forgotten in time, and never ends the reuse of busy connections.
LESSON_SECONDS = 300.0
MIN_SECONDS = 0.1
MAX_DROPS_IN_A_ROW = 3

_ANNOUNCED = re.compile(r"\btimeout=([0-9]{1,9})", re.IGNORECASE)


class IdleLimit:
    """What one server's idle connections have shown. Each age is the time for which one had been idle."""

    def __init__(self) -> None:
        self._proven_seconds = FIRST_SECONDS
        self._lesson_seconds = math.inf
        self._lesson_until = 0.0
        self._drops_in_a_row = 0

    def seconds(self, now: float) -> float:
        return min(self._proven_seconds, self._lesson_seconds) if now < self._lesson_until else self._proven_seconds

    def saw_open(self, age: float) -> None:
        self._proven_seconds = min(MAX_SECONDS, max(self._proven_seconds, age - MARGIN_SECONDS))

    def saw_closed(self, age: float, now: float) -> None:
        """The server closed it at some time before that age."""
        self._learn(max(MIN_SECONDS, age / 2), now)

    def saw_dropped(self, age: float, now: float) -> None:
        """A request on a reused connection got no answer. Some servers close every one after a reply, unannounced."""
        self._drops_in_a_row += 1
        self._learn(0.0 if self._drops_in_a_row >= MAX_DROPS_IN_A_ROW else max(MIN_SECONDS, age / 2), now)

    def saw_reused(self) -> None:
        self._drops_in_a_row = 0

    def read(self, headers: Mapping[str, str], now: float) -> None:
        if "keep-alive" in headers and (announced := _ANNOUNCED.search(headers["keep-alive"])):
            self.saw_closed(int(announced[1]), now)

    def _learn(self, seconds: float, now: float) -> None:
        if now >= self._lesson_until or seconds <= self._lesson_seconds:
            self._lesson_seconds, self._lesson_until = seconds, now + LESSON_SECONDS
