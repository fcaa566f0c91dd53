"""Arguments that a model wrote as JSON text where the tool takes an object or a list. Some models always do."""

import json
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.serialise import Number, to_json

_LOOKS_QUOTED = re.compile(r'"(?:\s|\\[nrt])*+[\[{]')
_MAX_DEPTH = 6
_ANYTHING: dict[str, Any] = {}


def unquoted(arguments: str, schema: dict[str, Any]) -> str:
    """The arguments, with such text read as the value that it spells. Text stays text wherever the schema takes it."""
    if not _LOOKS_QUOTED.search(arguments):
        return arguments
    try:
        value = _load(arguments)
        read = _read(value, [schema], schema)
        return arguments if read == value else to_json(read).decode()
    except (ValueError, TypeError, RecursionError):
        return arguments


def _load(text: str) -> Any:
    """Parse JSON, keeping the spelling of numbers so that no digit of an amount or an id is lost."""
    return json.loads(text, parse_float=Number, parse_int=Number, parse_constant=Number)


def _read(value: Any, schemas: list[Any], root: dict[str, Any]) -> Any:
    """Decode JSON that came in a string where text isn't allowed. `schemas` are those that may apply to `value`."""
    options = list({id(option): option for schema in schemas for option in _options(schema, root, 0)}.values())
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")) and _takes_no_text(options):
        try:
            value = _load(value)
        except ValueError:
            return value
    if isinstance(value, dict):
        objects = [each for each in options if "object" in _types(each) or not _types(each)]
        return {name: _read(item, [_field(each, name) for each in objects], root) for name, item in value.items()}
    if isinstance(value, list):
        items = [each.get("items") for each in options if "array" in _types(each) or not _types(each)]
        return [_read(item, items, root) for item in value]
    return value


def _options(schema: Any, root: dict[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    """The schema's alternatives, with references followed. One that can't be read allows anything."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        yield _ANYTHING
    elif isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        yield from _options(target if reference.startswith("#") else None, root, depth + 1)
    elif not _types(schema) and (listed := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        for alternative in listed:
            yield from _options(alternative, root, depth + 1)
    else:
        yield schema


def _types(schema: dict[str, Any]) -> list[Any]:
    named = schema.get("type", [])
    return named if isinstance(named, list) else [named]


def _takes_no_text(options: list[dict[str, Any]]) -> bool:
    types = [_types(each) for each in options]
    return bool(types) and all(each and "string" not in each for each in types)


def _field(schema: dict[str, Any], name: str) -> Any:
    fields = schema.get("properties")
    return fields[name] if isinstance(fields, dict) and name in fields else schema.get("additionalProperties")
