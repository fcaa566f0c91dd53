"""The time before which a job does not start, as people write it."""

import re
from datetime import date, timedelta

from actors.errors import UsageError
from orchestrator.admin.selection import span_ms, unit_ms
from orchestrator.clock import moment

StartTime = date | timedelta | str

_FROM_NOW = re.compile(r"(?:in |\+ ?)?((?:\d{1,6}(?:\.\d{1,3})? ?(?![ap]m)[a-z]+,? ?)+?)(?:from now)?")
_AMOUNT = re.compile(r"([\d.]+) ?([a-z]+)")
_DAY_AND_TIME = re.compile(r"(?:([a-z]+),?)? ?(?:at )?(\d\d?(?::| ?[ap]m).*)?")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MAX_CHARACTERS = 64


def start_ms(given: StartTime, now_ms: int, name: str) -> int:
    """Parse a job's start time. A time with no zone is in UTC. A time of day or a weekday is the next one."""
    try:
        if isinstance(given, timedelta):
            at_ms = now_ms + given // timedelta(milliseconds=1)
        elif isinstance(given, date | str) and len(text := " ".join(str(given).lower().split())) <= _MAX_CHARACTERS:
            at_ms = _read(text, now_ms)
        else:
            raise ValueError
        moment(at_ms)
    except (UsageError, ValueError, OverflowError, OSError):
        raise UsageError(
            f"{name} must be a time (22:00, tomorrow 9am, monday, 2027-03-31 14:30), a span from now (90m, 2h, 3d), "
            f"or now. Times are in UTC unless they end with an offset, such as +02:00. Got {str(given)[:64]!r}."
        ) from None
    return at_ms


def starts_at(at_ms: int) -> str:
    return f"No item starts before {moment(at_ms):%Y-%m-%d %H:%M:%S} UTC."


def _read(text: str, now_ms: int) -> int:
    if text.endswith("ago"):
        raise ValueError
    if span := _FROM_NOW.fullmatch(text):
        return now_ms + sum(round(float(count) * _known_unit_ms(unit)) for count, unit in _AMOUNT.findall(span[1]))
    if text == "now" or not (text and (named := _DAY_AND_TIME.fullmatch(text))):
        return span_ms(text, "", now_ms)[0]
    day, time = named[1] or "", named[2] or ""
    # The day is that of the time's own zone, in which it may already be tomorrow.
    today = moment(now_ms + _on(date(2000, 1, 1), re.sub(r"[-+].*", "", time)) - _on(date(2000, 1, 1), time)).date()
    if day in ("today", "tomorrow"):
        return _on(today + timedelta(days=day == "tomorrow"), time)
    for each in (today + timedelta(days=days) for days in range(8)):
        is_named = not day or (len(day) >= 3 and _WEEKDAYS[each.weekday()].startswith(day))
        if is_named and (at_ms := _on(each, time)) > now_ms:
            return at_ms
    raise ValueError


def _on(day: date, time: str) -> int:
    return span_ms(f"{day} {time}", "", 0)[0]


def _known_unit_ms(unit: str) -> int:
    if (length_ms := unit_ms(unit)) is None:
        raise ValueError
    return length_ms
