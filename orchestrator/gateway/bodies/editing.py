"""Sets a few fields of a body, and leaves every other byte as the client wrote it."""

import json
import re
from collections.abc import Callable, Iterator

from orchestrator.providers.wire_json import Json, dump

_SPACE = re.compile(r"[ \t\r\n]*")
_BETWEEN = re.compile(r"[ \t\r\n]*[:,]?[ \t\r\n]*")
# It only finds where a value ends, so numbers are not worked out.
_skip = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode

Splice = tuple[int, int, bytes]


def edited(data: bytes, fields: Json, changes: Json, name_of: Callable[[str], str]) -> bytes:
    """Apply `changes` to `data`, a valid JSON object with these `fields`. An object is merged into the one there."""
    if not changes:
        return data
    if fields.keys().isdisjoint(changes):
        splices = [_added(data.rindex(b"}"), changes, bool(fields))]
    else:
        # In Latin-1 each byte is one character, so places in the text are places in the bytes.
        splices = list(_splices(data.decode("latin-1"), data.index(b"{"), changes, name_of))
    view, position = memoryview(data), 0
    pieces: list[bytes | memoryview] = []
    for start, end, new in splices:
        pieces += view[position:start], new
        position = end
    return b"".join((*pieces, view[position:]))


def _splices(text: str, opening: int, changes: Json, name_of: Callable[[str], str]) -> Iterator[Splice]:
    left, has_members = dict(changes), False
    position = _after(_SPACE, text, opening + 1)
    while left and text[position] != "}":
        key, position = _skip(text, position)
        start = _after(_BETWEEN, text, position)
        end = _skip(text, start)[1]
        if (name := name_of(key)) in left:
            change = left.pop(name)
            if isinstance(change, dict) and text[start] == "{":
                yield from _splices(text, start, change, name_of)
            else:
                yield start, end, dump(change)
        position, has_members = _after(_BETWEEN, text, end), True
    if left:
        yield _added(position, left, has_members)


def _added(closing: int, members: Json, has_members: bool) -> Splice:
    return closing, closing, (b"," if has_members else b"") + dump(members)[1:-1]


def _after(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position
