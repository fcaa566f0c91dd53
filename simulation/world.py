"""What one seed shares among all its parts: chance, time, the faults that are switched on, and the verdict."""

from collections import Counter
from random import Random

import trio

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
    "rejection 429": 0.03,
    "rejection 500": 0.005,
    "Retry-After of an hour": 0.002,
    "bill above the bound": 0.003,
    "unpriced usage": 0.004,
    "pricing error": 0.003,
    "encoding error": 0.003,
    "card expiry": 0.05,
    "dispatch crash before sending": 0.005,
    "dispatch crash after sending": 0.005,
    "dispatch returns nonsense": 0.002,
    "cancel": 0.15,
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
    "lost lock": 0.03,
    "drain": 0.03,
    "tightening": 0.3,
    "allowance change": 0.1,
    "reconciliation": 0.9,
}


class Crash(KeyboardInterrupt):
    """An actor's crash. Like Ctrl-C, it is no caller's fault, so no actor holds it back."""


class Stray(BaseException):
    """A caller's fault that `except Exception` misses, as it does a stray cancellation."""


class World:
    """The chance, the time and the verdict of one seed.

    Each seed leaves some faults out, since a run in which everything breaks never gets far.
    """

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        share = self.random.choice((0.2, 0.5, 0.8, 1))
        self._chances = {name: chance * (self.random.random() < share) for name, chance in FAULTS.items()}
        self._start_ms = _END_OF_JANUARY_MS - self.random.randrange(5_000)
        self._instant = (0.0, 0)
        self.faults: Counter[str] = Counter()
        self.states: Counter[str] = Counter()
        self.violation: str | None = None
        self.scope = trio.CancelScope()

    def draws(self, fault: str) -> bool:
        """For a fault that may come to nothing. The caller counts it once it has happened."""
        return self.random.random() < self._chances[fault]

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
            self.fail("every waiter ends", "an actor spins while no time passes")
        return self._start_ms + round(now * 1000)

    async def pause(self, *ticks: int) -> None:
        """For one of these numbers of ticks. With zero, it doesn't even yield."""
        if chosen := self.random.choice(ticks):
            await trio.sleep_until((round(trio.current_time() / TICK_SECONDS) + chosen) * TICK_SECONDS)

    def fail(self, check: str, detail: str) -> None:
        """Not an exception, which the actors under test could swallow."""
        self.violation = self.violation or f"{check}: {detail}, at {trio.current_time():.2f} s"
        self.scope.cancel()
