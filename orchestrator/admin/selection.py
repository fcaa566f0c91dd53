"""Which requests or sessions the operator means: by time, model, cause and so on, as people write them."""

import calendar
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from actors.budget.entries import Held
from actors.budget.stored_ledger import DAY_MS
from actors.errors import UsageError
from orchestrator.clock import moment
from orchestrator.pricing.given import moment_ms
from orchestrator.record.sessions import Scope
from orchestrator.running.allowance import find_named
from orchestrator.running.engine import Engine
from orchestrator.tags import check_tags

When = date | str
Names = str | Sequence[str]

_UNITS_MS = {"seconds": 1_000, "minutes": 60_000, "hours": 3_600_000, "days": DAY_MS, "weeks": 7 * DAY_MS}
_SHORT_UNITS = {"secs": "sec", "mins": "min", "hr": "h", "hrs": "h"}
_AGO = re.compile(r"(\d{1,6}) ?([a-z]+)(?: ago)?")
_NAMED_DAY = re.compile(r"(today|yesterday|(?=\d\d?(?::| ?[ap]m)))(.*)")
_MONTH = re.compile(r"([1-9]\d{3})[-/](0?[1-9]|1[0-2])")
_HAS_TIME = re.compile(r":|\dt\d|\d ?[ap]m|^\d{4}-?\d\d-?\d\d.\d")
_DAY_WITH_OFFSET = re.compile(r"\d{4}-?\d\d-?\d\d[-+]")  # Python would read the offset as a time of day.


@dataclass(frozen=True, slots=True)
class Selection:
    """The filters on lost requests. Both times are included, and an empty filter takes every request."""

    since_ms: int | None = None
    until_ms: int | None = None
    models: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self != Selection()

    def takes_hold(self, hold: Held) -> bool:
        """Whether a hold is selected. A model is named whole, by its provider, or without its provider."""
        names = {hold.model.lower(), *hold.model.lower().split(":", 1)}
        return (
            (self.since_ms is None or self.since_ms <= hold.at_ms)
            and (self.until_ms is None or hold.at_ms <= self.until_ms)
            and not (self.models and names.isdisjoint(self.models))
        )

    def takes_cause(self, cause: str) -> bool:
        return not self.causes or cause.lower() in self.causes


def select(now_ms: int, since: When | None, until: When | None, model: Names | None, why: Names | None) -> Selection:
    """Build a `Selection`. A time with no zone is in UTC. `until` includes all of the month, day or second it names."""
    since_ms = None if since is None else span_ms(since, "since", now_ms)[0]
    until_ms = None if until is None else span_ms(until, "until", now_ms)[1]
    if since_ms is not None and until_ms is not None and until_ms < since_ms:
        raise UsageError("since is later than until, so nothing lies between them. Swap them.")
    causes = (re.sub(r"^(?:http_?)?(\d{3})$", r"http_\1", re.sub(r"[-\s]", "_", each)) for each in _names(why, "why"))
    return Selection(since_ms, until_ms, _names(model, "model"), tuple(causes))


async def find_scope(engine: Engine, allowance: object, tags: object) -> Scope:
    return Scope(None if allowance is None else (await find_named(engine, allowance)).id, check_tags(tags))


def _names(given: Names | None, what: str) -> tuple[str, ...]:
    """Parse a filter's names. An empty one is refused, since an unset variable must not widen what is signed."""
    if given is None:
        return ()
    listed = given if isinstance(given, list | tuple) else [given]
    names = tuple(name.strip().lower() for each in listed if isinstance(each, str) for name in each.split(","))
    if len(names) < len(listed) or not (names and all(names)):
        raise UsageError(f"{what} takes one or more names, as the list of lost requests has them. Got {given!r}.")
    return names


def unit_ms(word: str) -> int | None:
    """The length of a unit of time, from its name or a short form. None if the word is neither."""
    start = _SHORT_UNITS.get(word, word)
    return next((length_ms for name, length_ms in _UNITS_MS.items() if name.startswith(start)), None)


def span_ms(value: When, name: str, now_ms: int) -> tuple[int, int]:
    """The first and the last millisecond that it names."""
    text = " ".join(str(value).lower().split())
    if text == "now":
        return now_ms, now_ms
    if (ago := _AGO.fullmatch(text)) and (each_ms := unit_ms(ago[2])):
        return (at_ms := max(0, now_ms - int(ago[1]) * each_ms)), at_ms
    if month := _MONTH.fullmatch(text):
        _, days = calendar.monthrange(int(month[1]), int(month[2]))
        return (first_ms := moment_ms(f"{month[1]}-{int(month[2]):02}-01", name)), first_ms + days * DAY_MS - 1
    if day := _NAMED_DAY.fullmatch(text):
        text = f"{moment(now_ms - DAY_MS * (day[1] == 'yesterday')).date()} {day[2]}"
    try:
        if _DAY_WITH_OFFSET.match(text):
            raise ValueError
        first_ms = moment_ms(text, name)
        moment(first_ms), moment(first_ms + DAY_MS)
    except (ValueError, OverflowError, UsageError):
        raise UsageError(
            f"{name} must be a date written year first (2027-03-31), a month (2027-03), a time (2027-03-31 14:30, or "
            f"14:30 for today), yesterday, or a span back from now (90m, 2h, 3d). Times are in UTC unless they end "
            f"with an offset, such as +02:00. Got {str(value)[:64]!r}."
        ) from None
    length_ms = DAY_MS if not _HAS_TIME.search(text) else 1 if first_ms % 1_000 else 1_000
    return first_ms, first_ms + length_ms - 1
