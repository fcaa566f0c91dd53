"""Telling an application that an allowance has passed a share of its limit, or that a ceiling has closed.

An alert is a difference between a ceiling before a ledger entry and after it. Only one process writes that entry, so
only one is told, and nothing needs to be stored. It is told once the entry is durable, on a task of its own.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

import anyio.to_thread

from actors.budget.accounts import CeilingState, ClosedReason, period_name
from actors.budget.watching import Written
from actors.errors import UsageError
from actors.runtime import Doorbell
from orchestrator import log
from orchestrator.clock import moment
from orchestrator.ids import ALLOWANCE_PREFIX, allowance_key, topped_up
from orchestrator.result import Ceiling
from orchestrator.task_groups import is_fault

DEFAULT_SHARES = (0.8, 0.95)
MAX_WAITING = 10_000
LAST_SECONDS = 5


@dataclass(frozen=True, slots=True)
class SharePassed:
    """The alert that what the allowance `key` has spent has reached `share` of its limit.

    `period` names the month or the day, as in 2027-03, and is None for an allowance that has none.
    """

    key: str
    share: float
    ceiling: Ceiling
    period: str | None
    at: datetime
    type: Literal["share_passed"] = "share_passed"


@dataclass(frozen=True, slots=True)
class CeilingClosed:
    """The alert that a ceiling now admits nothing, since a cost under it is unknown or has passed its bound.

    `key` is None unless it is an allowance. `request_id` is the request that closed it, and None if a setting did.
    """

    key: str | None
    reason: ClosedReason
    ceiling: Ceiling
    period: str | None
    at: datetime
    request_id: str | None
    type: Literal["ceiling_closed"] = "ceiling_closed"


Alert = SharePassed | CeilingClosed
OnAlert = Callable[[Alert], object]


def log_alert(alert: Alert) -> None:
    """The `on_alert` of the commands that are services."""
    ceiling = alert.ceiling
    facts = {"ceiling": ceiling.id, "period": alert.period, "spent_usd": ceiling.spent_usd, "max_usd": ceiling.max_usd}
    if isinstance(alert, SharePassed):
        log.warn(alert.type, share=alert.share, **facts)
    else:
        log.warn(alert.type, reason=alert.reason, request=alert.request_id, **facts)


def check_alerts(on_alert: object, shares: object) -> tuple[float, ...]:
    """Check the alert settings, and return the shares, lowest first."""
    if on_alert is None and shares is not None:
        raise UsageError("alert_at says when on_alert is called. Give that too.")
    if not (on_alert is None or callable(on_alert)):
        raise UsageError("on_alert must be a function, sync or async, that takes one alert.")
    shares = DEFAULT_SHARES if shares is None else shares
    given: list[Any] = list(shares) if isinstance(shares, Iterable) else [shares]
    if not all(isinstance(share, float) and 0 < share < 1 for share in given):
        raise UsageError(
            "alert_at takes shares of a limit, above 0 and below 1, such as [0.5, 0.9]. "
            f"Requests are refused before all of it is spent. Got {str(shares)[:80]}."
        )
    return tuple(sorted(set(given)))


class Alerts:
    """The alerts that wait for one `on_alert`, which gets them one at a time, in order."""

    def __init__(self, on_alert: OnAlert, shares: tuple[float, ...]) -> None:
        self._on_alert = on_alert
        # Read the shares as they were written, since the float 0.8 is a little more than four fifths.
        self._shares = [(share, *Decimal(str(share)).as_integer_ratio()) for share in shares]
        self._waiting: deque[Alert] = deque()
        self._dropped = 0
        self._doorbell = Doorbell()
        self._caught_up = Doorbell()
        self._scope = anyio.CancelScope(shield=True)
        self._thread = anyio.CapacityLimiter(1)
        self._patience_seconds: float = LAST_SECONDS

    def watch(self, written: Written) -> None:
        if written.before == written.after:
            return
        before = {state.account: state for state in written.before}
        for after in written.after:
            for alert in self._between(before.get(after.account), after, written):
                if len(self._waiting) < MAX_WAITING:
                    self._waiting.append(alert)
                    self._doorbell.ring()
                else:
                    self._dropped += 1

    async def run(self) -> None:
        with self._scope:
            while True:
                await self._doorbell.wait()
                while self._waiting:
                    await self._tell(self._waiting[0])
                    self._waiting.popleft()
                    self._log_dropped(0)
                self._caught_up.ring()

    async def catch_up(self) -> None:
        """Wait for pending alerts as the orchestrator closes. All such waits together last at most `LAST_SECONDS`."""
        began = anyio.current_time()
        with anyio.move_on_after(self._patience_seconds):
            while self._waiting:
                await self._caught_up.wait()
        self._patience_seconds -= anyio.current_time() - began

    def stop(self) -> None:
        self._scope.cancel()
        self._log_dropped(len(self._waiting))

    def _between(self, before: CeilingState | None, after: CeilingState, written: Written) -> Iterator[Alert]:
        key = allowance_key(after.account) if after.account.startswith(ALLOWANCE_PREFIX) else None

        def facts() -> tuple[Ceiling, str | None, datetime]:
            counted_at_ms = (written.hold or written.entry).at_ms
            period = after.period and period_name(after.period, counted_at_ms)
            return replace(Ceiling.of(after), id=topped_up(after.account)), period, moment(written.entry.at_ms)

        if key and before:
            for share, *ratio in self._shares:
                if _has_reached(after, *ratio) and not _has_reached(before, *ratio):
                    yield SharePassed(key, share, *facts())
        # A limit of 0 admitted nothing anyway, as for an API key that is revoked.
        if after.closed and after.max_microusd and not (before and before.closed and before.max_microusd):
            yield CeilingClosed(key, after.closed, *facts(), written.hold.request if written.hold else None)

    async def _tell(self, alert: Alert) -> None:
        try:
            # In a thread, a sync function can block nothing. An async one only makes its coroutine there, and trio
            # lets a thread give that back only inside something else.
            [told] = await anyio.to_thread.run_sync(
                lambda: [self._on_alert(alert)], abandon_on_cancel=True, limiter=self._thread
            )
            if inspect.isawaitable(told):
                await told
        except BaseException as error:
            if not is_fault(error):
                raise
            _warn("on_alert_failed", ceiling=alert.ceiling.id, error=type(error).__name__, at=log.place_of(error))

    def _log_dropped(self, also: int) -> None:
        if dropped := self._dropped + also:
            self._dropped = 0
            _warn("alerts_dropped", count=dropped, cause="on_alert is too slow")


def _has_reached(state: CeilingState, numerator: int, denominator: int) -> bool:
    return state.charged_microusd > 0 and state.charged_microusd * denominator >= state.max_microusd * numerator


def _warn(event: str, **fields: object) -> None:
    with suppress(Exception):  # It may reach an application's log filters.
        log.warn(event, **fields)
