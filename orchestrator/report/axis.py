"""The time axis of the chart and the timeline. Long pauses are cut out, or a resumed session would be slivers."""

from bisect import bisect_right

from orchestrator.report.figures import Figures
from orchestrator.report.wording import duration, moment

_MAX_CUTS = 8
_MIN_CUT_MS = 5_000
_CUT_SHARE = 0.03
_END = 0.98  # The margin after it shows how things stood at last.
_DATES_ABOVE_MS = 3_600_000


class Axis:
    """A mapping from times to places on a chart. Places run from 0 to 1."""

    def __init__(self, report: Figures) -> None:
        self.start_ms = report.accounts[0].opened_at_ms
        self.end_ms = max(report.until_ms, self.start_ms + 1)
        self.cuts = sorted(self._long_pauses(report))
        kept_ms = max(1, self.end_ms - self.start_ms - sum(end - start for start, end in self.cuts))
        self._pattern = "%b %d %H:%M" if kept_ms > _DATES_ABOVE_MS else "%b %d %H:%M:%S"
        per_ms = (_END - _CUT_SHARE * len(self.cuts)) / kept_ms
        self._times, self._places = [self.start_ms], [0.0]
        for start, end in self.cuts:
            place = self._places[-1] + (start - self._times[-1]) * per_ms
            self._times += [start, end]
            self._places += [place, place + _CUT_SHARE]
        self._times.append(self.end_ms)
        self._places.append(_END)

    def place(self, at_ms: int) -> float:
        return _between(at_ms, self._times, self._places)

    def ticks(self) -> list[tuple[float, str]]:
        places = [_END * quarter / 4 for quarter in range(5)]
        return [(place, self._label(_between(place, self._places, self._times))) for place in places]

    def _label(self, at_ms: float) -> str:
        if self.end_ms - self.start_ms > _DATES_ABOVE_MS:
            return moment(int(at_ms), self._pattern)
        return duration(at_ms - self.start_ms) if at_ms > self.start_ms else "0"

    def _long_pauses(self, report: Figures) -> list[tuple[int, int]]:
        """Stretches with no request in flight, each at least half as long as all that would be left."""
        moments = [(each.started_at_ms, each.ended_at_ms or self.end_ms) for each in report.requests]
        moments += [(event.at_ms, event.at_ms) for event in report.events]
        pauses, busy_until = [], self.start_ms
        for start, end in sorted([*moments, (self.end_ms, self.end_ms)]):
            if start - busy_until >= _MIN_CUT_MS:
                pauses.append((busy_until, start))
            busy_until = max(busy_until, end)
        pauses.sort(key=lambda pause: pause[0] - pause[1])
        left_ms, cuts = self.end_ms - self.start_ms, 0
        for number, (start, end) in enumerate(pauses[:_MAX_CUTS], 1):
            left_ms -= end - start
            if 2 * (end - start) >= left_ms:
                cuts = number
        return pauses[:cuts]


def _between(value: float, scale: list[int] | list[float], onto: list[int] | list[float]) -> float:
    index = min(max(bisect_right(scale, value), 1), len(scale) - 1)
    low, high = scale[index - 1], scale[index]
    part = min(1, max(0, (value - low) / (high - low))) if high > low else 1
    return onto[index - 1] + part * (onto[index] - onto[index - 1])
