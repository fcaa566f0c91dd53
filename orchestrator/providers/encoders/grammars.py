"""An output's JSON Schema, cut down to what a provider can hold its model to.

The whole schema is in the prompt, and every answer is checked against it. So a description, or a limit that a provider
lacks, can be left out here. What may not happen is that a good answer becomes impossible to write.
"""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import orjson

from orchestrator.providers.wire_json import Json

# These say which shapes are allowed in ways that no provider follows.
_CONDITIONS = frozenset(
    {"not", "if", "contains", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties", "minProperties", "maxProperties"}
    | {"$dynamicRef", "$recursiveRef", "extends"}
)
_SHAPES = frozenset({"properties", "required", "additionalProperties", "items", "prefixItems"})
_CHOICES = ("$ref", "anyOf", "oneOf", "allOf")
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# Not date-time or time: a grammar would add a time zone, which a naive datetime refuses.
_FORMATS = ("date", "uuid")
# A grammar spells out each repeat, and llama.cpp fails in mid-reply on one that has too many.
_MAX_COUNTED_ITEMS = 100
_ITEM_LIMITS: tuple[str, ...] = ("minItems", "maxItems")
_MAX_DEPTH = 10
_MAX_PROPERTIES = 5_000
_MAX_ENUM_VALUES = 1_000


class Abilities(NamedTuple):
    """What one kind of server can enforce. `most_optional` and `most_unions` count over a whole schema."""

    any_root: bool = True
    recursion: bool = True
    open_objects: bool = True
    ranges: bool = True
    requires_all: bool = False
    most_optional: int = _MAX_PROPERTIES
    most_unions: int = _MAX_PROPERTIES


class _Unenforceable(Exception):
    """The schema has something that the server can't be given."""


@lru_cache(256)
def enforceable(schema_text: str, abilities: Abilities) -> bytes | None:
    """The schema to send, as compact JSON. None if there is none that keeps its meaning."""
    try:
        return orjson.dumps(_Rewriter(orjson.loads(schema_text), abilities).whole())
    except (_Unenforceable, RecursionError, orjson.JSONDecodeError, TypeError, AttributeError):
        # The last two come from a $ref to a part of the document that was never checked as a schema.
        return None


def _need(condition: object) -> None:
    if not condition:
        raise _Unenforceable


class _Rewriter:
    """One pass over a schema. Each definition that it refers to is rewritten once, under `$defs`."""

    def __init__(self, root: Any, abilities: Abilities) -> None:
        self._root = root
        self._can = abilities
        self._names: dict[str, str] = {}
        self._definitions: dict[str, Json] = {}
        self._counts: Counter[str] = Counter()

    def whole(self) -> Json:
        root = self._root
        _need(isinstance(root, dict))
        if "$ref" in root and not root.keys() & (_SHAPES | _CONDITIONS):  # As pydantic writes a recursive type.
            root = self._target(root["$ref"])
        schema, counts = self._node(root, 0), self._counts
        _need(self._can.any_root or schema.get("type") == "object")
        _need(counts["optional"] <= self._can.most_optional and counts["unions"] <= self._can.most_unions)
        _need(counts["properties"] <= _MAX_PROPERTIES and counts["values"] <= _MAX_ENUM_VALUES)
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def _node(self, schema: Any, depth: int) -> Json:
        _need(isinstance(schema, dict) and not schema.keys() & _CONDITIONS)
        _need(schema is self._root or not schema.keys() & {"$id", "id"})  # It would change what a $ref means.
        if choices := [keyword for keyword in _CHOICES if keyword in schema]:
            _need(len(choices) == 1 and not schema.keys() & _SHAPES)
            if "$ref" in schema:
                return {"$ref": f"#/$defs/{self._definition(schema['$ref'])}"}
            _need("allOf" not in schema or len(schema["allOf"]) == 1)
            return self._any_of([self._node(each, depth) for each in schema[choices[0]]])
        if "const" in schema or "enum" in schema:
            return self._enum([schema["const"]] if "const" in schema else schema["enum"])
        # With no type, anything is allowed. Providers refuse that, and llama.cpp takes it for an object.
        kinds = schema.get("type", "object" if "properties" in schema else [])
        return self._any_of([self._typed(kind, schema, depth) for kind in ([kinds] if type(kinds) is str else kinds)])

    def _any_of(self, options: list[Json]) -> Json:
        _need(options)
        flat = (each for option in options for each in option.get("anyOf", [option]))
        distinct = list({orjson.dumps(option): option for option in flat}.values())
        self._counts["unions"] += len(distinct) > 1
        return {"anyOf": distinct} if len(distinct) > 1 else distinct[0]

    def _enum(self, values: list[Any]) -> Json:
        self._counts["values"] += len(values)
        by_kind: dict[str, list[Any]] = {}
        for value in values:
            _need(type(value) in _SCALARS)
            by_kind.setdefault(_SCALARS[type(value)], []).append(value)
        unlisted = ("boolean", "null")  # Gemini lists only strings and numbers.
        return self._any_of(
            [{"type": kind} if kind in unlisted else {"type": kind, "enum": some} for kind, some in by_kind.items()]
        )

    def _typed(self, kind: str, schema: Json, depth: int) -> Json:
        if kind == "object":
            return self._object(schema, depth + 1)
        if kind == "array":
            return self._array(schema, depth)
        _need(kind in _SCALARS.values())
        if kind == "string" and schema.get("format") in _FORMATS:
            return {"type": kind, "format": schema["format"]}
        return {"type": kind, **(_range(schema) if kind == "integer" and self._can.ranges else {})}

    def _object(self, schema: Json, depth: int) -> Json:
        given, required = schema.get("properties", {}), schema.get("required", [])
        _need(depth <= _MAX_DEPTH and set(required) <= given.keys())
        properties = {name: self._node(each, depth) for name, each in given.items()}
        # An object that names its fields is closed to others, unless it asks for them.
        others = schema.get("additionalProperties", not given)
        if others is not False:
            _need(self._can.open_objects)
            others = True if others in (True, {}) else self._node(others, depth)
        if self._can.requires_all:
            _need(all(self._can_say_nothing(given[name], properties[name]) for name in given.keys() - set(required)))
            required = list(given)
        self._counts.update(properties=len(given), optional=len(given) - len(required))
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}

    def _can_say_nothing(self, given: Json, rewritten: Json) -> bool:
        """Whether a model that must write an optional field has a value which is as good as leaving it out."""
        if "default" not in given:
            return rewritten.get("type") == "array" and not given.get("minItems")
        return given["default"] is not None or {"type": "null"} in rewritten.get("anyOf", [rewritten])

    def _array(self, schema: Json, depth: int) -> Json:
        """Convert an array's schema. A tuple becomes a list of any of its members' types."""
        items = schema.get("items")
        members = items if isinstance(items, list) else schema.get("prefixItems", [])
        rest = schema.get("additionalItems") if isinstance(items, list) else items
        has_rest = rest is not False and schema.get("maxItems", len(members) + 1) > len(members)
        options = [self._node(each, depth) for each in (*members, *([rest] if has_rest else ()))]
        limits = [name for name in _ITEM_LIMITS if name in schema and self._can.ranges]
        counts = {name: int(schema[name]) for name in limits if schema[name] <= _MAX_COUNTED_ITEMS}
        return {"type": "array", "items": self._any_of(options), **counts}

    def _definition(self, reference: str) -> str:
        if name := self._names.get(reference):
            _need(self._can.recursion or name in self._definitions)
            return name
        name = self._names[reference] = f"d{len(self._names)}"
        self._definitions[name] = self._node(self._target(reference), 0)
        return name

    def _target(self, reference: str) -> Any:
        _need(reference == "#" or reference.startswith("#/"))
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            _need(isinstance(target, dict) and (target is self._root or "$id" not in target))
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _range(schema: Json) -> Json:
    """An integer's limits, in the inclusive form that all take."""
    limits = {}
    for name, exclusive, step in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        limit = schema[exclusive] + step if type(schema.get(exclusive)) is int else schema.get(name)
        if type(limit) is int and abs(limit) < 2**31:
            limits[name] = limit
    return limits
