"""A tool's JSON Schema, in a form that providers accept. One refused schema would fail every request of its agent."""

from typing import Any

from orchestrator.providers.wire_json import Json

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "enum", "const", "not")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = (*_COMBINATORS, "items", "prefixItems", "additionalProperties")


def acceptable(schema: Json) -> Json:
    """A schema that providers accept. It allows all that `schema` does and perhaps more; the tool still checks."""
    if any(keyword in schema for keyword in _REFUSED_AT_THE_TOP):
        schema = _one_object(schema)
    completed: Json = _with_items(schema)
    return completed


def _one_object(schema: Json) -> Json:
    """Merge a top-level choice of shapes into one object, since Anthropic and OpenAI take no such choice."""
    choices: dict[str, list[Any]] = {}
    for keyword in _COMBINATORS:
        for branch in schema[keyword] if isinstance(schema.get(keyword), list) else ():
            for name, choice in _properties(_followed(branch, schema)).items():
                if choice not in choices.setdefault(name, []):
                    choices[name].append(choice)
    merged = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in choices.items()}
    kept = {keyword: value for keyword, value in schema.items() if keyword not in _REFUSED_AT_THE_TOP}
    return {**kept, "type": "object", "properties": merged | _properties(schema)}


def _followed(branch: Any, root: Json) -> Any:
    reference = branch.get("$ref") if isinstance(branch, dict) else None
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return branch
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _properties(schema: Any) -> Json:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def _with_items(schema: Any) -> Any:
    """Add `items` to arrays that lack it, as a Python tuple's schema does. OpenAI refuses those."""
    if isinstance(schema, list):
        return [_with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _INNER_SCHEMAS:
            copy[keyword] = _with_items(value)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: _with_items(each) for name, each in value.items()}
    kinds = schema.get("type")
    if kinds == "array" or (isinstance(kinds, list) and "array" in kinds):
        copy.setdefault("items", {})
    return copy
