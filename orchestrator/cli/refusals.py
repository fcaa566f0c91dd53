"""What the gateway has refused a child, and whether the child keeps on asking."""

import anyio

from orchestrator.gateway.refusal import Refusal

# A child is stopped once it has been refused in this many rounds and for this long, with nothing passed on between.
ROUNDS = 5
PATIENCE_SECONDS = 10.0
# Requests that were sent together, as a batch's are, make one round.
ROUND_SECONDS = 1.0

_MAX_MESSAGES = 8
# A client that tried a WebSocket goes on over HTTP, and one that is still there at the end is not the child.
_UNREMARKABLE = ("websocket", "shutting_down")


class Refusals:
    """The refusals so far. `messages` has those that no ceiling made, since a child may not show them."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}
        self.keeps_retrying = anyio.Event()
        self._passed = -1
        self._rounds = 0
        self._first_at = self._round_at = 0.0

    def add(self, refusal: Refusal, passed: int) -> None:
        """`passed` counts the requests that have been passed on."""
        if refusal.status == 402:
            self._count(passed, anyio.current_time())
        if not (refusal.ceiling or refusal.reason in _UNREMARKABLE) and len(self.messages) < _MAX_MESSAGES:
            self.messages[refusal.message] = None

    def _count(self, passed: int, now: float) -> None:
        if passed != self._passed:
            self._passed, self._rounds, self._first_at, self._round_at = passed, 1, now, now
        elif now - self._round_at >= ROUND_SECONDS:
            self._rounds, self._round_at = self._rounds + 1, now
        if self._rounds >= ROUNDS and now - self._first_at >= PATIENCE_SECONDS:
            self.keeps_retrying.set()
