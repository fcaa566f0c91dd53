"""JSON for people and programs outside: dollars are exact numbers."""

from decimal import Decimal

import orjson


def to_json(value: object) -> bytes:
    return orjson.dumps(value, default=_convert)


def _convert(value: object) -> object:
    if isinstance(value, Decimal) and value.is_finite():
        return orjson.Fragment(f"{value:f}")
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
