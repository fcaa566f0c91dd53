"""What one seed shares among all its parts: chance, time, the faults that are switched on, and the verdict."""

from collections import Counter
from random import Random

import trio

from simulation.checks import ENDS

# Every delay is a few of these, so that events often fall on the same instant and race.
TICK_SECONDS = 0.01
_END_OF_JANUARY_MS = 1_801_440_000_000
_MAX_CLOCK_READS_IN_AN_INSTANT = 50_000

# The chance of each fault at each opportunity: a request, a run, a commit, or a tenth of a second.
FAULTS = {
    "connection refused": 0.03,
    "slow connection": 0.1,
    "stream cut": 0.015,
    "reply without usage": 0.005,
    "stall": 0.01,
    "slow reply": 0.01,
    "endpoint stalls": 0.002,
    "outage": 0.002,
    "rejection 429": 0.03,
    "Retry-After of seconds": 0.002,
    "rejection 500": 0.005,
    "Retry-After of an hour": 0.002,
    "bill above the bound": 0.003,
    "cut above the bound": 0.002,
    "unpriced usage": 0.004,
    "pricing error": 0.003,
    "encoding error": 0.003,
    "count is slow": 0.1,
    "count fails": 0.05,
    "count raises": 0.05,
    "count hangs": 0.01,
    "count gives nonsense": 0.1,
    "look-up is slow": 0.3,
    "look-up fails": 0.1,
    "look-up raises": 0.05,
    "look-up hangs": 0.15,
    "look-up gives nonsense": 0.1,
    "look-up finds unpriced usage": 0.15,
    "card expiry": 0.05,
    "dispatch crash before sending": 0.005,
    "dispatch crash after sending": 0.005,
    "dispatch returns nonsense": 0.002,
    "cancel": 0.15,
    "stuck tool": 0.002,
    "listener raises": 0.03,
    "reply can't be stored": 0.01,
    "write raises": 0.03,
    "write is refused at the flush": 0.03,
    "quote makes no sense": 0.003,
    "card replaced": 0.005,
    "failed commit": 0.01,
    "commit lands but reports failure": 0.01,
    "context crash": 0.015,
    "metering crash": 0.015,
    "supervisor crash": 0.03,
    "process death": 0.03,
    "process paused": 0.015,
    "lost lock": 0.03,
    "drain": 0.03,
    "tightening": 0.3,
    "allowance change": 0.1,
    "on_loss switched": 0.3,
    "reconciliation": 0.9,
}
# In a crowd these are rare or absent, since they end a wait before it could be seen to be too long.
_SHARE_IN_A_CROWD = {
    **dict.fromkeys(("Retry-After of an hour", "bill above the bound", "cut above the bound", "unpriced usage"), 0),
    **dict.fromkeys(("pricing error", "tightening", "allowance change", "on_loss switched"), 0),
    **dict.fromkeys(("cancel", "failed commit", "commit lands but reports failure", "lost lock", "drain"), 0.05),
    **dict.fromkeys(("context crash", "metering crash", "supervisor crash", "process death"), 0.05),
}


class Crash(KeyboardInterrupt):
    """An actor's crash. Like Ctrl-C, it is no caller's fault, so no actor holds it back."""


class Stray(BaseException):
    """A caller's fault that `except Exception` misses, as it does a stray cancellation."""


class World:
    """The chance, the time and the verdict of one seed.

    Each seed leaves some faults out, since a run in which everything breaks never gets far. In one that `is_crowded`,
    callers keep one ceiling full for as long as anybody waits.
    """

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        share = self.random.choice((0.2, 0.5, 0.8, 1))
        self._chances = {name: chance * (self.random.random() < share) for name, chance in FAULTS.items()}
        self.is_crowded = seed % 4 == 3
        self.has_top_ups = seed % 4 == 0
        self.has_searches = seed % 4 == 2
        if self.is_crowded:
            self._chances = {name: chance * _SHARE_IN_A_CROWD.get(name, 1) for name, chance in self._chances.items()}
        self.has_short_replies = self.is_crowded and self.random.random() < 0.5
        self._start_ms = _END_OF_JANUARY_MS - self.random.randrange(5_000)
        self._instant = (0.0, 0)
        self.faults: Counter[str] = Counter()
        self.states: Counter[str] = Counter()
        self.violation: str | None = None
        self.scope = trio.CancelScope()

    def draws(self, fault: str) -> bool:
        """For a fault that may come to nothing. The caller counts it once it has happened."""
        return self.random.random() < self._chances[fault]

    def has(self, fault: str) -> bool:
        return self._chances[fault] > 0

    def injects(self, fault: str) -> bool:
        if drawn := self.draws(fault):
            self.faults[fault] += 1
        return drawn

    def fault(self) -> BaseException:
        return self.random.choice((KeyError, Stray))()

    def now_ms(self) -> int:
        now = trio.current_time()
        instant, reads = self._instant
        self._instant = (now, reads + 1 if now == instant else 0)
        if reads > _MAX_CLOCK_READS_IN_AN_INSTANT:
            self.fail(ENDS, "an actor spins while no time passes")
        return self._start_ms + round(now * 1000)

    def instant(self, at_ms: int) -> float:
        """The event loop's time at that date."""
        return (at_ms - self._start_ms) / 1000

    async def pause(self, *ticks: int) -> None:
        """For one of these numbers of ticks. With zero, it doesn't even yield."""
        if chosen := self.random.choice(ticks):
            await trio.sleep_until((round(trio.current_time() / TICK_SECONDS) + chosen) * TICK_SECONDS)

    def fail(self, check: str, detail: str) -> None:
        """Not an exception, which the actors under test could swallow."""
        self.violation = self.violation or f"{check}: {detail}, at {trio.current_time():.2f} s"
        self.scope.cancel()
