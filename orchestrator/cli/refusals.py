"""What the gateway has refused a child, and whether the child keeps on asking."""

import shlex
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import anyio

from actors.ports import Route
from orchestrator.gateway.refusal import Refusal
from orchestrator.pricing.refusals import sign_command
from orchestrator.result import Result

# A child is stopped once it has been refused in this many rounds and for this long, with nothing passed on between.
ROUNDS = 5
PATIENCE_SECONDS = 10.0
# Requests that were sent together, as a batch's are, make one round.
ROUND_SECONDS = 1.0

_MAX_MESSAGES = 5
_MAX_CARDS = 100
# A client that tried a WebSocket goes on over HTTP, and one that is still there at the end is not the child.
_UNREMARKABLE = ("websocket", "shutting_down")


class Refusals:
    """The refusals so far. Those that no ceiling made are kept for the end, since a child may not show them."""

    def __init__(self) -> None:
        self.keeps_retrying = anyio.Event()
        self._kept: dict[str, Route | None] = {}
        self._passed = -1
        self._rounds = 0
        self._first_at = self._round_at = 0.0

    def add(self, refusal: Refusal, passed: int) -> None:
        """Note a refusal. `passed` counts the requests that have been passed on."""
        if refusal.status == 402 or refusal.reason == "unpriced_usage":  # Those that decide the exit code.
            self._count(passed, anyio.current_time())
        room = _MAX_CARDS if refusal.route else _MAX_MESSAGES
        if not (refusal.ceiling or refusal.reason in _UNREMARKABLE) and len(self._kept) < room:
            self._kept[refusal.message] = refusal.route

    def told_in(self, result: Result[Any]) -> Result[Any]:
        """The result with each as a warning, but with one message for all the cards that only need signing."""
        messages, message = list(self._kept), result.message
        unsigned = {
            text: route for text, route in self._kept.items() if route and text.endswith(f"Run: {sign_command(route)}")
        }
        if len(unsigned) > 1:
            together = _sign_them_all(dict.fromkeys(unsigned.values()))
            messages = [together, *(text for text in messages if text not in unsigned)]
            message = together if message in unsigned else message
        warnings = (*result.warnings, *(text for text in messages if text != message))
        return replace(result, message=message, warnings=warnings)

    def _count(self, passed: int, now: float) -> None:
        if passed != self._passed:
            self._passed, self._rounds, self._first_at, self._round_at = passed, 1, now, now
        elif now - self._round_at >= ROUND_SECONDS:
            self._rounds, self._round_at = self._rounds + 1, now
        if self._rounds >= ROUNDS and now - self._first_at >= PATIENCE_SECONDS:
            self.keeps_retrying.set()


def _sign_them_all(routes: Collection[Route]) -> str:
    """The commands that sign cards for these routes. Models that need different flags get separate commands."""
    by_flags: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for route in routes:
        _, _, _, name, *flags = shlex.split(sign_command(route))
        by_flags[tuple(flags)].append(name)
    commands = (shlex.join(["orchestrator", "rates", "sign", *names, *flags]) for flags, names in by_flags.items())
    names = ", ".join(dict.fromkeys(route.name for route in routes))
    return f"No verified rate cards for {names}. Run: {' && '.join(commands)}"
