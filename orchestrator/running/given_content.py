"""The fields and the content of a message that a caller gave, checked. `given_history.py` says which message it was."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from actors.errors import UsageError
from actors.messages import File, Part, clean_text
from orchestrator.running.prompts import MAX_PROMPT_CHARACTERS
from orchestrator.tools.media import from_base64, read_file, within_limits

Fields = Mapping[str, Any]

_TEXT_TYPES = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def fields_of(value: object, what: str) -> Fields:
    """The fields of a dict, one of our dataclasses, or a pydantic model such as those of OpenAI's SDK."""
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, type):
        if is_dataclass(value):
            return {each.name: getattr(value, each.name) for each in fields(value)}
        if hasattr(value, "model_dump") and hasattr(value, "__iter__"):
            return dict(value)
    raise UsageError(f"{what} must be a dict. Got {brief_repr(value)}.")


def text_in(given: Fields, name: str) -> str:
    """The text in a field, or "" if the field is null or left out."""
    return _checked_text(given.get(name), f'"{name}"')


def list_in(given: Fields, name: str) -> Sequence[object]:
    """The list in a field, which is empty if the field is null or left out."""
    if (value := given.get(name)) is None:
        return ()
    if not isinstance(value, list | tuple):
        raise UsageError(f'"{name}" must be a list. Got {brief_repr(value)}.')
    return value


def parts_in(given: Fields, name: str) -> tuple[Part, ...]:
    """The content in a field that has text, null or a list of parts. Empty text is left out."""
    value = given.get(name)
    if not (value is None or isinstance(value, str | list | tuple)):
        advice = " To give data, use json.dumps." * (given.get("role") in ("tool", "function"))
        raise UsageError(f'"{name}" must be text, null or a list of parts. Got {brief_repr(value)}.{advice}')
    parts = [text_in(given, name)] if isinstance(value, str) else map(_part, value or ())
    return within_limits((part for part in parts if part != ""), "A message")


def brief_repr(value: object) -> str:
    """A short value, or else its type. Errors may be logged, so they quote only a few words of a conversation."""
    if value is None or (isinstance(value, str) and len(value) <= 40):
        return repr(value)
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def _checked_text(value: object, what: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UsageError(f"{what} must be text. Got {brief_repr(value)}.")
    if len(value) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"{what} has more than {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    return clean_text(value)


def _part(value: object) -> Part:
    if isinstance(value, str):
        return _checked_text(value, "A part")
    part = fields_of(value, "A part")
    match kind := part.get("type"):
        case None if "base64" in part:
            return _file(part["base64"], text_in(part, "name"))
        case str() if kind in _TEXT_TYPES:
            if _TEXT_TYPES[kind] not in part:
                raise UsageError(f'A part of type "{kind}" has no "{_TEXT_TYPES[kind]}". Give it one.')
            return text_in(part, _TEXT_TYPES[kind])
        case "thinking" | "redacted_thinking" | "reasoning":
            return ""
        case "image_url":
            image = part.get("image_url")
            url = image if isinstance(image, str) else fields_of(image, '"image_url"').get("url")
            return _file(url, "")
        case "file":
            file = fields_of(part.get("file"), '"file"')
            if not file.get("file_data"):
                raise UsageError('A file has no "file_data". A "file_id" is not fetched: give the content, in base64.')
            return _file(file["file_data"], text_in(file, "filename"))
    raise UsageError(
        f"A part has the type {brief_repr(kind)}. Only Chat Completions' text, refusal, image_url and file are taken."
    )


def _file(data: object, name: str) -> File:
    """Make a file from base64, bare or in a data URL. Its content decides its type, whatever the URL claims."""
    if not isinstance(data, str):
        raise UsageError(f"An image or a file must be a data URL or base64. Got {brief_repr(data)}.")
    head, comma, _ = data[:200].partition(",")
    if head.lstrip().lower().startswith("data:") and comma:
        data = data[len(head) + 1 :]
    elif ":" in head:
        raise UsageError("An image or a file is an address, which is not fetched. Give data:TYPE;base64,CONTENT.")
    return read_file(from_base64(data), name=name)
