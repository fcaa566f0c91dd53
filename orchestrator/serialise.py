"""JSON for people and programs outside: dollars are exact numbers."""

from dataclasses import fields, is_dataclass
from decimal import Decimal

import orjson

from actors.messages import clean_text


def to_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, default=_convert, option=orjson.OPT_UTC_Z)
    except TypeError:
        return orjson.dumps(_writable(value))


def _writable(value: object) -> object:
    """orjson refuses what a typed answer may hold: an integer past 64 bits, or a key that is not a string."""
    if value is None or isinstance(value, bool | float | orjson.Fragment):
        return value
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, int):
        return orjson.Fragment(str(int(value)))
    if isinstance(value, list | tuple):
        return [_writable(each) for each in value]
    if isinstance(value, dict):
        return {_key(key): _writable(each) for key, each in value.items()}
    if is_dataclass(value):
        return {each.name: _writable(getattr(value, each.name)) for each in fields(value) if each.name[0] != "_"}
    return _writable(_convert(value))


def _key(key: object) -> str:
    written = _writable(key)
    return written if isinstance(written, str) else orjson.dumps(written).decode()


def _convert(value: object) -> object:
    if isinstance(value, Decimal) and value.is_finite():
        return orjson.Fragment(f"{value:f}")
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
