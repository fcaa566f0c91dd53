"""A JSON Lines file as items. A fault is reported with its line's number."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from actors.errors import UsageError
from orchestrator.jobs.fields import ItemMaker, KeyedPrompt, Number
from orchestrator.jobs.spec import Reading
from orchestrator.running.prompts import MAX_PROMPT_CHARACTERS


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Read a file as UTF-8, or UTF-16 if its first bytes say so. Bad bytes become surrogates, to be reported in
    place."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def is_undecoded(line: str) -> bool:
    try:
        line.encode()
    except UnicodeError:
        return True
    return False


def read_lines(
    file: io.BufferedReader,
    name: str,
    template: str | None,
    key_field: str | None,
    *,
    may_be_whole: bool = False,
    files_field: str | None = None,
) -> Iterator[KeyedPrompt]:
    """Each line's key and prompt. `name` is what messages call the file.

    If lines `may_be_whole`, and the first object has no prompt field, each line is its own prompt. `files_field` has
    the paths of a line's images and PDFs, from the folder of `name`.
    """
    lines = as_text(file)
    maker = ItemMaker(name, Reading(template, key_field, files_field), "line")
    number, are_whole = 0, None if may_be_whole and template is None else False
    try:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_PROMPT_CHARACTERS + 1), ""), 1):
            if (value := _parse(line)) is None:
                continue
            if are_whole is None and isinstance(value, dict):
                are_whole = not _has_prompt(value)
            if are_whole and isinstance(value, dict) and _has_prompt(value):
                raise UsageError("It has a prompt field, and the lines before it have none. Give one to all or none.")
            yield maker.make(number, value, is_whole=bool(are_whole), identity=value)
    except UsageError as error:
        raise UsageError(f"{name}, line {number}: {error} Nothing was submitted.") from None
    except RecursionError:
        raise UsageError(f"{name}, line {number}: It is nested too deeply. Nothing was submitted.") from None
    except UnicodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Can't read {name}: {error.strerror}.") from None
    finally:
        if not file.closed:  # A caller that gives up early closes the file first.
            lines.detach()
    if not maker.count:
        raise UsageError(f"{name} has no items. Write one JSON object on each line.")


def _parse(line: str) -> dict[str, Any] | str | None:
    """Parse one line as an item. Returns None for a blank line."""
    if len(line) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"It has more than {MAX_PROMPT_CHARACTERS:,} characters. Put one item on each line.")
    if is_undecoded(line):
        raise UsageError("It is not UTF-8 text. Save the file as UTF-8.")
    line = line.lstrip("\ufeff")  # Files that were joined keep each one's mark.
    if not (line := line.strip().removesuffix("\x1a")):
        return None
    if line.startswith("["):
        raise UsageError("It begins an array. Put one object on each line, as this does: jq -c '.[]' FILE.")
    try:
        value = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        advice = "Write each item as one JSON object, whole on its line."
        raise UsageError(f"It is not valid JSON ({error.msg}, column {error.colno}). {advice}") from None
    if not isinstance(value, dict | str):
        raise UsageError('It is neither an object nor a string. Write it like {"prompt": "..."}.')
    return value


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise UsageError(f"It has the field {name[:80]!r} twice. Keep one.")
    return fields


_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_fields
)


def _has_prompt(value: dict[str, Any]) -> bool:
    return any(field.strip().casefold() == "prompt" for field in value)
