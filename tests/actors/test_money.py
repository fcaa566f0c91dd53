from decimal import Decimal, localcontext

import pytest

from actors.errors import UsageError
from actors.money import format_usd, parse_usd, round_up, to_usd


@pytest.mark.parametrize(
    ("amount", "microusd"),
    [
        ("$1.50", 1_500_000),
        (" 1.50 USD\r\n", 1_500_000),
        ("US$ 2", 2_000_000),
        (".5", 500_000),
        ("5.", 5_000_000),
        ("0", 0),
        ("0.000001", 1),
        ("1.5000000000", 1_500_000),
        ("1,500.00", 1_500_000_000),
        ("1,500,000", 1_500_000_000_000),
        (3, 3_000_000),
        (0.1 + 0.2, 300_000),
        (1e-6, 1),
        (-0.0, 0),
        (Decimal("1E+3"), 1_000_000_000),
        (Decimal("0E+999999999"), 0),
        (Decimal("0E-999999999"), 0),
        (Decimal("999999999.999999"), 999_999_999_999_999),
    ],
)
def test_dollars_are_read_as_people_type_them(amount, microusd):
    with localcontext(prec=2):
        assert parse_usd(amount) == microusd


@pytest.mark.parametrize(
    ("amounts", "cause"),
    [
        (["1,500", "1,50", "1.500,00", "0,500.00"], "ambiguous"),
        (["nan", "inf", "-1", "", "$", "1e3", "1.2.3", "1_000", "9" * 100_000], "must be an amount"),
        ([float("nan"), float("inf"), Decimal("sNaN"), -1, -1e-9, -(10**5_000), True, None, b"1"], "must be an amount"),
        (["1000000001", 1e300, 10**5_000, Decimal("1E+999999999")], "at most \\$1,000,000,000"),
        (["0.0000001", 5e-324, 1 / 3, Decimal("1E-999999999")], "finer than a millionth"),
    ],
    ids=["commas", "other text", "other values", "too large", "too fine"],
)
def test_what_is_not_clearly_an_amount_is_refused_by_name(amounts, cause):
    for amount in amounts:
        with pytest.raises(UsageError, match=f"^--max-usd .*{cause}"):
            parse_usd(amount, "--max-usd")


def test_dollars_are_written_exactly_in_any_decimal_context():
    with localcontext(prec=2):
        assert [format_usd(each) for each in (0, 1, 1_500_000)] == ["$0.00", "$0.000001", "$1.50"]
        assert to_usd(123_456_789_012_345) == Decimal("123456789.012345")


def test_a_price_is_rounded_up():
    assert [round_up(each) for each in (0, 1, 1_000_000, 1_000_001)] == [0, 1, 1, 2]
