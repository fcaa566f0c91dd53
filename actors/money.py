"""Money: integer micro-USD inside, `Decimal` dollars outside."""

import re
from decimal import Decimal

from actors.errors import UsageError

MICROUSD_PER_USD = 1_000_000
MAX_USD = 1_000_000_000

Dollars = str | int | float | Decimal

_AMOUNT = re.compile(r"(?:(?:us)?\$|usd)?\s*(?P<number>[0-9.,]+)\s*(?:\$|usd)?", re.IGNORECASE)
_PLAIN = re.compile(r"\d+\.?\d*|\.\d+")
# One comma alone may be a decimal comma; a second comma or a decimal point settles it.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,})")


def parse_usd(amount: Dollars, name: str = "max_usd") -> int:
    """Read dollars as people type them, into micro-USD. `name` is what the error calls the value."""
    dollars = _read_text(amount, name) if isinstance(amount, str) else _read_number(amount, name)
    if dollars > MAX_USD:
        raise UsageError(f"{name} can be at most ${MAX_USD:,}. Give a lower amount.")
    numerator, denominator = dollars.as_integer_ratio() if dollars.adjusted() > -40 else (int(dollars != 0), 10**40)
    microusd, remainder = divmod(numerator * MICROUSD_PER_USD, denominator)
    if remainder:
        raise UsageError(f"{name} is finer than a millionth of a dollar: {amount}. Give at most six decimal places.")
    return microusd


def optional_usd(amount: Dollars | None, name: str = "max_usd") -> int | None:
    return None if amount is None else parse_usd(amount, name)


def _read_text(text: str, name: str) -> Decimal:
    match = _AMOUNT.fullmatch(text.strip()) if len(text) <= 64 else None
    number = match["number"] if match else ""
    if _PLAIN.fullmatch(number) or _GROUPED.fullmatch(number):
        return Decimal(number.replace(",", ""))
    if "," in number:
        raise UsageError(
            f"{name} is ambiguous: the comma in {text!r} could mark thousands or decimals. "
            "Write it with no comma, as in 1500 or 1.50."
        )
    raise UsageError(f"{name} must be an amount of dollars, zero or more, such as 1.50. Got {text[:64]!r}.")


def _read_number(number: object, name: str) -> Decimal:
    if isinstance(number, bool) or not isinstance(number, int | float | Decimal):
        raise UsageError(f"{name} must be an amount of dollars, such as '1.50'. Got a {type(number).__name__}.")
    # Fifteen digits are what a float really carries, so 0.1 + 0.2 reads as 0.3.
    dollars = Decimal(f"{number:.15g}" if isinstance(number, float) else number)
    if not dollars.is_finite() or dollars < 0:
        raise UsageError(f"{name} must be an amount of dollars, zero or more, such as 1.50. Got {dollars:.15g}.")
    return dollars


def to_usd(microusd: int) -> Decimal:
    """Exact dollars, with two to six decimal places, whatever the caller's decimal context."""
    whole, fraction = divmod(abs(microusd), MICROUSD_PER_USD)
    digits = f"{fraction:06d}".rstrip("0").ljust(2, "0")
    return Decimal(f"{'-' if microusd < 0 else ''}{whole}.{digits}")


def format_usd(microusd: int) -> str:
    return f"${to_usd(microusd)}"


def round_up(picousd: int) -> int:
    """Round pico-USD (tokens times micro-USD per million) up to micro-USD. This is the only rounding of a price."""
    return -(-picousd // 1_000_000)
