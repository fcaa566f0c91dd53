"""JSON for people and programs outside: dollars are exact numbers."""

import os
from dataclasses import fields, is_dataclass
from decimal import Decimal

import orjson

from actors.messages import clean_text

# It stands where a number will go. It never leaves this module, so no text can contain it.
_PLACE = os.urandom(16).hex()
_WRITTEN_PLACE = orjson.dumps(_PLACE)


class Number:
    """A number that is written as it is spelled.

    `orjson.Fragment` would do, but orjson 3.13 writes past its buffer if one is nested more than about 64 deep. So
    that is only for a depth that our own code fixes.
    """

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def to_json(value: object) -> bytes:
    try:
        return _written(value)
    except TypeError:
        return _written(_writable(value))


def _written(value: object) -> bytes:
    numbers: list[str] = []

    def convert(each: object) -> object:
        if not isinstance(converted := _convert(each), Number):
            return converted
        numbers.append(converted.spelling)
        return _PLACE

    written = orjson.dumps(value, default=convert, option=orjson.OPT_UTC_Z)
    if not numbers:
        return written
    first, *rest = written.split(_WRITTEN_PLACE)
    return first + b"".join(number.encode() + after for number, after in zip(numbers, rest, strict=True))


def _writable(value: object) -> object:
    """Convert what orjson refuses in a typed answer: an integer past 64 bits, or a key that is not a string."""
    if value is None or isinstance(value, bool | float | Number | orjson.Fragment):
        return value
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, int):
        return Number(str(int(value)))
    if isinstance(value, list | tuple):
        return [_writable(each) for each in value]
    if isinstance(value, dict):
        return {_key(key): _writable(each) for key, each in value.items()}
    if is_dataclass(value):
        return {each.name: _writable(getattr(value, each.name)) for each in fields(value) if each.name[0] != "_"}
    return _writable(_convert(value))


def _key(key: object) -> str:
    written = _writable(key)
    return written if isinstance(written, str) else _written(written).decode()


def _convert(value: object) -> object:
    if isinstance(value, Number):
        return value
    if isinstance(value, Decimal) and value.is_finite():
        return Number(f"{value:f}")
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
