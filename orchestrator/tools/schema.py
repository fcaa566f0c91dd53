"""Schemas and validation errors, worded for a model."""

from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from orchestrator.tools.tool import ToolError

_MAX_PROBLEMS = 50
_MAX_PROBLEM_CHARACTERS = 400
_PLAINER = {"missing_keyword_only_argument": "Required", "unexpected_keyword_argument": "No such parameter"}


class CompactSchema(GenerateJsonSchema):
    """A maker of schemas with no titles that only repeat a field's name, since each request pays for them."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def sendable(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with integers over 64 bits, such as JavaScript's 2**64, made floats, since requests can't hold
    them."""
    plain: dict[str, Any] = orjson.loads(to_json(schema, inf_nan_mode="null"))
    return plain


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse a call's arguments. Models write nothing, or null, for a call that has none."""
    try:
        arguments = orjson.loads(text.strip() or "null")
    except orjson.JSONDecodeError as error:
        raise ToolError(f"The arguments are not valid JSON: {error}.") from None
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise ToolError("The arguments must be one JSON object, keyed by parameter name.")
    return arguments


def describe_errors(error: ValidationError) -> str:
    errors = error.errors(include_url=False, include_input=False)
    return list_problems([(each["loc"], _PLAINER.get(each["type"], each["msg"])) for each in errors])


def list_problems(problems: Sequence[tuple[Sequence[str | int], str]]) -> str:
    """One line for each place and what is wrong there."""
    lines = []
    for place, message in problems[:_MAX_PROBLEMS]:
        line = f"- {'.'.join(map(str, place))}: {message}" if place else f"- {message}"
        half = _MAX_PROBLEM_CHARACTERS // 2
        lines.append(line if len(line) <= _MAX_PROBLEM_CHARACTERS else f"{line[:half]}...{line[-half:]}")
    if len(problems) > _MAX_PROBLEMS:
        lines.append(f"- and {len(problems) - _MAX_PROBLEMS} more")
    return "\n".join(lines)
