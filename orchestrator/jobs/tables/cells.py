"""A workbook's cell as text: what saving the sheet as CSV would write, but with dates in ISO 8601."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

_DIGITS = Context(prec=400, rounding=ROUND_HALF_UP)  # Enough for any float.
_ESCAPED = re.compile(r"_x([0-9A-Fa-f]{4})_")
# In a number format: quoted text, an escaped sign, a currency, what shows nothing, and any other character.
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[A-Za-z]\w*\]|(.)')
_NUMBER = re.compile(r"(?P<whole>[#0]+(?:,[#0]+)*)(?:\.(?P<zeros>0*)(?P<more>#*))?")


def unescape(text: str) -> str:
    """The format writes a control character, such as a carriage return, as _x000D_."""
    if "_x" in text:
        text = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cell_text(value: object, number_format: str) -> str:
    """The text for a cell that holds a number, a date, a time or a duration."""
    match value:
        case int() | float():
            return _number(value, number_format)
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case datetime():
            return f"{value.date().isoformat()} {_time(value.time(), number_format)}"
        case date():
            return value.isoformat()
        case time():
            return _time(value, number_format)
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return ""


def _time(value: time, number_format: str) -> str:
    has_seconds = value.second or "s" in number_format.lower()
    return value.isoformat("milliseconds" if ".0" in number_format else "seconds" if has_seconds else "minutes")


def _number(value: float, number_format: str) -> str:
    # A spreadsheet shows 15 digits, so 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not number.is_finite() or number.adjusted() > 308:
        return "#NUM!"
    if (layout := _layout(number_format)) is None:
        return f"{number:f}"
    before, digits, after = layout
    sign, size = "-" * (number < 0), abs(number).scaleb(2 * ("%" in before + after))
    if not (form := _NUMBER.fullmatch(digits)):  # Digits in groups, as in a postal code or a telephone number.
        shown = f"{size:f}".zfill(places := len(re.findall("[#0]", digits)))
        if not shown.isdigit() or len(shown) > places:
            return f"{number:f}"
        return sign + before + re.sub("[#0]", "{}", digits).format(*shown) + after
    fixed, optional = len(form["zeros"] or ""), len(form["more"] or "")
    whole, _, part = f"{size.quantize(Decimal(10) ** -min(fixed + optional, 30), context=_DIGITS):f}".partition(".")
    whole = (f"{int(whole):,}" if "," in form["whole"] else whole).zfill(form["whole"].count("0"))
    return sign + before + f"{whole}.{part[:fixed]}{part[fixed:].rstrip('0')}".removesuffix(".") + after


@lru_cache(maxsize=256)
def _layout(number_format: str) -> tuple[str, str, str] | None:
    """The text before a format's digits, their pattern, and the text after. None where the plain number is better."""
    shown, places = "", []
    for quoted, escaped, currency, sign in _TOKEN.findall(number_format[:255]):
        if sign == ";":  # The other parts are for negative numbers, which get a minus sign here.
            break
        if sign and sign not in "#0.,%$€£¥-+() ":  # General, a fraction, an exponent, a condition.
            return None
        if sign in ("#", "0"):
            places.append(len(shown))
        shown += quoted + escaped + currency + sign
    if not places:
        return None
    before, digits, after = shown[: places[0]], shown[places[0] : places[-1] + 1], shown[places[-1] + 1 :]
    # A comma after the digits scales them by a thousand.
    is_plain = _NUMBER.fullmatch(digits) or re.fullmatch(r"[-#0() ]+", digits)
    return (before, digits, after) if is_plain and not after.startswith(",") and not before.endswith(".") else None
