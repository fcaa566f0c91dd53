"""One ceiling through a replay: what stood against it after each entry, and what changed it."""

from datetime import timedelta

from actors.budget.accounts import Account
from actors.budget.ledger import Ledger
from orchestrator.clock import moment
from orchestrator.report.figures import CeilingEvent, Level


class Gauge:
    """The history of one ceiling's levels and events."""

    def __init__(self, account: str) -> None:
        self.account = account
        self.levels: list[Level] = []
        self.events: list[CeilingEvent] = []
        self._newest: tuple[str, int | None] | None = None

    def read(self, ledger: Ledger, at_ms: int) -> None:
        account = ledger.whole(self.account)
        if account.period and self.levels and (turn_ms := _next_period_ms(account, self.levels[-1].at_ms)) <= at_ms:
            self._add(Level(turn_ms, self.levels[-1].max_microusd, 0, 0, 0, 0, None))
        totals = account.under_ceiling(at_ms)
        written_off = totals.written_off_microusd
        amounts = (totals.spent_microusd, written_off, totals.lost_microusd - written_off, totals.held_microusd)
        closed = None if account.max_microusd is None else account.closed(at_ms)
        if account.replaced_by:  # The whole also moves as the replaced ceilings' holds end, which is no event.
            newest = ledger.with_top_ups(self.account)[-1]
            before, self._newest = self._newest, (newest.id, newest.max_microusd)
            if before != self._newest:
                is_lowered = before and before[0] == newest.id
                self.events.append(
                    CeilingEvent(at_ms, "tightened" if is_lowered else "topped_up", account.max_microusd)
                )
        self._add(Level(at_ms, account.max_microusd, *amounts, closed))

    def _add(self, level: Level) -> None:
        before = self.levels[-1] if self.levels else level
        self.levels.append(level)
        at_ms, old, new = level.at_ms, before.max_microusd, level.max_microusd
        if new is not None and new != old and self._newest is None:
            self.events.append(
                CeilingEvent(at_ms, "set" if old is None else "tightened" if new < old else "raised", new)
            )
        if (written_off := level.written_off_microusd - before.written_off_microusd) > 0:
            self.events.append(CeilingEvent(at_ms, "written_off", written_off))
        if bool(level.closed) != bool(before.closed):
            self.events.append(CeilingEvent(at_ms, "closed" if level.closed else "reopened", None, level.closed))


def _next_period_ms(account: Account, at_ms: int) -> int:
    day = moment(at_ms).replace(hour=0, minute=0, second=0)
    if account.period == "day":
        return int((day + timedelta(days=1)).timestamp()) * 1000
    return int((day.replace(day=1) + timedelta(days=32)).replace(day=1).timestamp()) * 1000
