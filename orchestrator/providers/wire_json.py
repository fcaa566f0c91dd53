"""JSON as it crosses the wire, where text may hold what UTF-8 can't."""

import re
from itertools import islice
from typing import Any

import orjson

from actors.messages import clean_text

Json = dict[str, Any]

_MAX_DEPTH = 200
_KEY_OR_VALUE = re.compile(rb'"[^"]*"?|[{\[]|[^\s"{}\[\],:]+')


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return orjson.dumps(_cleaned(value))


def dump_large(value: object) -> bytes:
    """A slower `dump`. orjson asks the system for up to 16 times a string's size, and crashes if that is refused."""
    from pydantic_core import to_json

    try:
        return to_json(value, inf_nan_mode="null")
    except ValueError:
        return to_json(_cleaned(value), inf_nan_mode="null")


def load(data: bytes | bytearray) -> Any:
    """Parse JSON. Lone surrogates are kept, since the other half of the pair may come in the next event."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        import json

        return json.loads(data.decode("utf-8", "replace"))


def has_more_values(data: bytes, most: int) -> bool:
    """Whether JSON has more than `most` keys and values, found without parsing it."""
    # Each but the first follows one of these.
    if len(data) <= most or sum(map(data.count, b",:[{")) < most:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    return any(islice(_KEY_OR_VALUE.finditer(unescaped), most, None))


def is_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict) and is_shallow(text)
    except orjson.JSONDecodeError:
        return False


def is_shallow(text: str) -> bool:
    """Whether valid JSON can go inside a request: orjson reads 1,024 levels, but writes only 254."""
    if text.count("[") + text.count("{") <= _MAX_DEPTH:
        return True
    from pydantic_core import from_json  # It stops at that depth.

    try:
        from_json(text)
    except ValueError:
        return False
    return True


def present(**fields: object) -> Json:
    """An object of the fields that are set. Zero and False are set."""
    return {name: value for name, value in fields.items() if value not in (None, "", (), [], {})}


def _cleaned(value: object) -> object:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item) for item in value]
    return value
