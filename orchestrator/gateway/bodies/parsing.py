"""Reads a body as JSON that every server would read in the same way."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

import orjson

from orchestrator.gateway.bodies.refusals import ambiguous, malformed, quoted
from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.wire_json import Json, dump, dump_large, has_more_values

MAX_VALUES = 500_000  # An embeddings request may have 300,000 tokens, each as a number.
MAX_DEPTH = 254  # As deep as orjson writes.
_LARGE_BYTES = 8 * 2**20  # orjson is kept from larger bodies, for the memory that it asks for.


def parse(data: bytes) -> tuple[Json, bytes]:
    """The body, and its compact form, in which a character is written as itself wherever JSON allows."""
    if has_more_values(data, MAX_VALUES):
        message = f"The body has more than {MAX_VALUES:,} JSON keys and values. Send it as several requests."
        raise Refusal(413, "too_large", message)
    if len(data) > _LARGE_BYTES:
        document, compact = _parse_slowly(data, dump_large)
    else:
        document, compact = _parse_plain(data) or _parse_slowly(data, dump)
    if not isinstance(document, dict):
        raise malformed("The body is not a JSON object. Send one, as the provider's API describes.")
    return document, compact


def _parse_plain(data: bytes) -> tuple[Any, bytes] | None:
    """Parse a body the fast way. Returns None unless it is valid and certainly repeats no key."""
    try:
        document = orjson.loads(data)
        compact = orjson.dumps(document)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
    # Of a repeated key only the last is kept, and the colon of the other goes with it.
    is_plain = compact == data or (compact.count(b":") == data.count(b":") and not _has_escaped_colon(data))
    return (document, compact) if is_plain else None


def _has_escaped_colon(data: bytes) -> bool:
    return b"\\u003a" in data or b"\\u003A" in data


def _parse_slowly(data: bytes, write: Callable[[object], bytes]) -> tuple[Any, bytes]:
    """Parse with `json`, which names what is wrong and, unlike orjson, takes half of a surrogate pair from
    JavaScript."""
    try:
        document = json.loads(
            data.decode(), object_pairs_hook=_without_repeats, parse_constant=_no_constant, parse_int=_whole
        )
        return document, write(document)
    except UnicodeDecodeError:
        raise malformed("The body is not UTF-8. Send JSON in UTF-8, and don't compress it.") from None
    except json.JSONDecodeError as error:
        raise malformed(f"The body is not valid JSON ({error}). Correct it.") from None
    except (RecursionError, orjson.JSONEncodeError, ValueError):
        raise malformed(f"The body is nested more than {MAX_DEPTH} levels deep. Make it flatter.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for key, value in pairs:
        if key in found:
            raise ambiguous(f"the key {quoted(key)} twice in one object", "Keep one.")
        found[key] = value
    return found


def _no_constant(name: str) -> NoReturn:
    raise malformed(f"The body has {name}, which is not JSON. Send a number or null.")


def _whole(digits: str) -> int | float:
    """Read an integer as orjson does. The provider gets the client's own digits either way."""
    return int(digits) if len(digits) < 19 else float(digits)
