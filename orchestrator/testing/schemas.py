"""The rules that each provider documents for a native output schema. One that breaks a rule is refused."""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

from orchestrator.testing.conversation import Invalid

Schema: TypeAlias = dict[str, Any]

_OPENAI_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_OPENAI_LACKS = {
    *("allOf", "oneOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas", "default"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems"),
}
_ANTHROPIC_LACKS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("maxItems", "uniqueItems", "contains", "prefixItems", "oneOf", "not"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
}
_TYPING_KEYWORDS = {"type", "$ref", "anyOf", "allOf", "enum", "const"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_OLD_CLAUDE = re.compile(r"claude-(3|(sonnet|opus)-4(-0|[-@]2025|$))")
_UNLIMITED_CLAUDE = re.compile(r"claude-(sonnet|opus)-(5-[6-9]|[6-9])\b")
_OLD_GPT = re.compile(r"gpt-(3\.5|4(-|$))")

MAX_OPENAI_DEPTH = 10
MAX_OPENAI_PROPERTIES = 5_000
MAX_OPENAI_ENUM_VALUES = 1_000
MAX_ANTHROPIC_OPTIONAL = 24
MAX_ANTHROPIC_UNIONS = 16


def check_anthropic(schema: Schema, model: str) -> None:
    if _OLD_CLAUDE.search(model):
        raise Invalid(f"'{model}' does not support output format.")
    if fault := next(_anthropic_faults(schema, model), None):
        raise Invalid(f"output_config.format.schema: {fault}")


def check_openai(given: Mapping[str, Any], model: str) -> None:
    """Check `given` (name, schema and `strict`) as OpenAI does. Without `strict`, any schema of an object passes."""
    name, schema = given["name"], given["schema"]
    if _OLD_GPT.match(model):
        raise Invalid("Invalid parameter: 'response_format' of type 'json_schema' is not supported with this model.")
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
        raise Invalid("Invalid 'name': string does not match pattern '^[a-zA-Z0-9_-]{1,64}$'.", code="invalid_value")
    if schema.get("type") != "object" or "anyOf" in schema:
        fault: str | None = "schema must be a JSON Schema of 'type: \"object\"'."
    else:
        fault = next(_strict_faults(schema), None) if given.get("strict") else None
    if fault:
        raise Invalid(f"Invalid schema for response_format '{name}': {fault}", code="invalid_json_schema")


def check_gemini(schema: Schema) -> None:
    """Check a schema as Gemini does. It passes over the keywords that it lacks."""
    for node, _ in _nodes(schema):
        if fault := _reference_fault(node, schema):
            raise Invalid(fault)


def _anthropic_faults(schema: Schema, model: str) -> Iterator[str]:
    optional = unions = 0
    for node, _ in _nodes(schema):
        yield from _common_faults(node, schema, _ANTHROPIC_LACKS, _OPENAI_FORMATS | {"uri"})
        if node.get("minItems", 0) > 1:
            yield "'minItems' values other than 0 or 1 are not supported."
        if any(isinstance(value, dict | list) for value in node.get("enum", ())):
            yield "'enum' takes only strings, numbers, booleans and null."
        for name, field in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += "anyOf" in field or isinstance(field.get("type"), list)
    if _is_recursive(schema):
        yield "Circular reference detected in schema definitions. Recursive schemas are not supported."
    if not _UNLIMITED_CLAUDE.search(model):
        if optional > MAX_ANTHROPIC_OPTIONAL:
            yield f"Schemas contain too many optional parameters ({optional}). The limit is {MAX_ANTHROPIC_OPTIONAL}."
        if unions > MAX_ANTHROPIC_UNIONS:
            yield f"Schemas contain too many parameters with unions ({unions}). The limit is {MAX_ANTHROPIC_UNIONS}."


def _strict_faults(schema: Schema) -> Iterator[str]:
    properties = enum_values = 0
    for node, depth in _nodes(schema):
        # A default of null is the one that passes.
        shown = {keyword: value for keyword, value in node.items() if (keyword, value) != ("default", None)}
        yield from _common_faults(shown, schema, _OPENAI_LACKS, _OPENAI_FORMATS)
        if "$ref" in node and len(node) > 1:
            yield f"$ref cannot have keywords {sorted(node.keys() - {'$ref'})}."
        if missing := node.get("properties", {}).keys() - set(node.get("required", ())):
            yield f"'required' must be an array including every key in properties. Missing '{min(missing)}'."
        if _has_type(node, "array") and "items" not in node:
            yield "array schema missing items."
        if depth > MAX_OPENAI_DEPTH:
            yield f"{depth} levels of nesting exceeds limit of {MAX_OPENAI_DEPTH}."
        properties += len(node.get("properties", ()))
        enum_values += len(node.get("enum", ()))
    if properties > MAX_OPENAI_PROPERTIES or enum_values > MAX_OPENAI_ENUM_VALUES:
        yield f"Expected at most {MAX_OPENAI_PROPERTIES} properties and {MAX_OPENAI_ENUM_VALUES} enum values."


def _common_faults(node: Schema, root: Schema, lacked: set[str], formats: set[str]) -> Iterator[str]:
    if keywords := node.keys() & lacked:
        yield f"'{min(keywords)}' is not supported."
    if not node.keys() & _TYPING_KEYWORDS:
        yield "schema must have a 'type' key."
    if _has_type(node, "object") and node.get("additionalProperties") is not False:
        yield "For 'object' type, 'additionalProperties' must be supplied and be false."
    if "format" in node and node["format"] not in formats:
        yield f"'{node['format']}' is not a valid format."
    if _LOOKAROUND.search(node.get("pattern", "")):
        yield "Regex lookaround is not supported."
    if fault := _reference_fault(node, root):
        yield fault


def _has_type(node: Schema, name: str) -> bool:
    given = node.get("type")
    return name in given if isinstance(given, list) else given == name


def _definitions(root: Schema) -> dict[str, Schema]:
    """A schema's definitions, keyed by the reference that names each."""
    named = {f"#/{key}/{name}": node for key in ("$defs", "definitions") for name, node in root.get(key, {}).items()}
    return {"#": root} | named


def _reference_fault(node: Schema, root: Schema) -> str | None:
    match node.get("$ref", "#").split("/"):
        case ["#"]:
            return None
        case ["#", "$defs" | "definitions" as key, name] if name in root.get(key, ()):
            return None
    return f"reference to component '{node['$ref']}' which was not found in the schema."


def _is_recursive(root: Schema) -> bool:
    graph = {
        reference: {node["$ref"] for node, _ in _within(definition, 0) if "$ref" in node}
        for reference, definition in _definitions(root).items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _nodes(root: Schema) -> Iterator[tuple[Schema, int]]:
    """Every schema in the document, with the number of objects that it lies in."""
    for definition in _definitions(root).values():
        yield from _within(definition, 0)


def _within(node: Schema | bool, depth: int) -> Iterator[tuple[Schema, int]]:
    if isinstance(node, bool):
        node = {}
    yield node, depth
    for field in node.get("properties", {}).values():
        yield from _within(field, depth + 1)
    others = [one for keyword in ("anyOf", "allOf", "oneOf", "prefixItems") for one in node.get(keyword, ())]
    for one in others + [node[key] for key in ("items", "additionalProperties") if isinstance(node.get(key), dict)]:
        yield from _within(one, depth)
