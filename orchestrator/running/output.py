"""Typed output: the schema that a final answer must fit, and the reading of that answer."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar, overload

import orjson

from actors.errors import OrchestratorError, UsageError
from actors.messages import Reply
from orchestrator.files.json_file import read_json
from orchestrator.home import PathArg

T = TypeVar("T")

INSTRUCTION_START = (
    "When you have finished, make your final answer one JSON value that fits this JSON Schema, with no other text:\n"
)
_FENCE = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)([^`]*+)")
_PARAGRAPH_OF_JSON = re.compile(r"\n\n(?=[{\[])")


class InvalidOutput(OrchestratorError):
    """An answer doesn't fit the output type. The message is read by the model, and at last by the user."""


@dataclass(frozen=True, slots=True, eq=False)
class OutputType(Generic[T]):
    """The type that a final answer must have: its schema, and its check."""

    schema: dict[str, Any]
    _validate: Callable[[str], T] = field(repr=False)
    schema_text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "schema_text", json.dumps(self.schema, ensure_ascii=False, separators=(",", ":")))

    @property
    def instruction(self) -> str:
        return INSTRUCTION_START + self.schema_text

    def parse(self, text: str) -> T:
        """Read an answer that is one JSON value, or has it as its one fenced block. Raises `InvalidOutput`.

        Nothing is picked out of prose, where a `[]` or a number may mean anything.
        """
        answer = text.lstrip("\ufeff").strip()
        if (problem := _syntax_problem(answer)) and (blocks := list(_fenced(answer))):
            if len(blocks) > 1:
                raise InvalidOutput("The answer holds more than one fenced block.")
            language, answer = blocks[0]
            if language not in ("", "json", "jsonc", "json5"):
                raise InvalidOutput("The answer's fenced block is not marked as JSON.")
            problem = _syntax_problem(answer)
        if problem:
            raise InvalidOutput(f"The answer is not valid JSON: {problem}.")
        return self._validate(answer)

    def read(self, answer: str, last: Reply) -> T:
        """Like `parse`, for a run's `answer`, which ends with its `last` reply and may have more before the value."""
        try:
            return self.parse(answer)
        except InvalidOutput:
            if _syntax_problem(answer) and (ending := _last_value(answer, last)):
                return self._validate(ending)
            raise


@overload
def output_type(kind: type[T]) -> OutputType[T]: ...
@overload
def output_type(kind: Mapping[str, Any]) -> OutputType[Any]: ...
def output_type(kind: Any) -> OutputType[Any]:
    """Make the `OutputType` for a type that pydantic can adapt, or for a JSON Schema, whose output is plain JSON
    data."""
    if isinstance(kind, Mapping):
        try:
            text = json.dumps(kind, allow_nan=False, default=dict)
        except (TypeError, ValueError, RecursionError):
            raise UsageError("The output schema holds something that isn't JSON.") from None
        return _from_schema(text)
    try:
        hash(kind)
    except TypeError:
        return _from_type.__wrapped__(kind)
    return _from_type(kind)


def read_schema(path: PathArg) -> dict[str, Any]:
    """The checked JSON Schema in a file."""
    schema = read_json(path, "output schema")
    if not isinstance(schema, dict):
        raise UsageError(f'{path} must hold a JSON Schema object, such as {{"type": "object"}}.')
    try:
        output_type(schema)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return schema


@functools.lru_cache(maxsize=256)
def _from_type(kind: Any) -> OutputType[Any]:
    import pydantic

    from orchestrator.tools.schema import CompactSchema, describe_errors

    try:
        adapter = pydantic.TypeAdapter[Any](kind) if _is_type(kind) else None
        schema = adapter and adapter.json_schema(schema_generator=CompactSchema)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise UsageError(f"A model can't write {kind!r} as JSON. {error.message.split('. ')[0]}") from None
    if adapter is None or schema is None:
        raise UsageError(f"output must be a type, such as a dataclass or a pydantic model, or a schema; not {kind!r}.")

    def validate(text: str) -> Any:
        try:
            value = adapter.validate_json(text)
        except pydantic.ValidationError as error:
            raise _misfit(describe_errors(error)) from None
        except Exception as error:  # Pydantic passes on what a type's own check raises, unless it is a ValueError.
            raise _misfit(f"- {type(error).__name__}: {error}") from None
        if problem := _misnamed(orjson.loads(text), schema):
            raise _misfit(problem)
        return value

    return OutputType(schema, validate)


def _is_type(kind: object) -> bool:
    return isinstance(kind, type) or type(kind).__module__ in ("typing", "types", "typing_extensions")


@functools.lru_cache(maxsize=256)
def _from_schema(schema_text: str) -> OutputType[Any]:
    import jsonschema
    import referencing
    from pydantic_core import from_json

    from orchestrator.tools.schema import list_problems

    try:
        orjson.dumps(schema := from_json(schema_text))
    except (TypeError, ValueError):
        raise UsageError(
            "The output schema can't be recorded. Keep it to 200 levels, integers of 64 bits and whole characters."
        ) from None
    try:
        dialect: Any = jsonschema.Draft202012Validator
        if isinstance(schema.get("$schema"), str):
            dialect = jsonschema.validators.validator_for(schema, default=dialect)
        dialect.check_schema(schema)
        _check_references(schema, dialect.META_SCHEMA["$schema"])
    except jsonschema.SchemaError as error:
        raise UsageError(f"The output schema is invalid at {error.json_path}: {error.message}.") from None
    except RecursionError:
        raise UsageError("The output schema is nested too deeply.") from None
    if schema and not (dialect.VALIDATORS.keys() - {"format"}) & schema.keys():
        raise UsageError('The output schema constrains nothing. It needs a keyword such as "type" at its top.')
    # The default registry would fetch a remote $ref.
    validator = dialect(schema, registry=referencing.Registry())

    def validate(text: str) -> Any:
        try:
            value = from_json(text)  # It stops at 200 levels, so the value can be written in a result.
        except ValueError:
            raise RecursionError from None
        problems = [(list(error.absolute_path), error.message) for error in validator.iter_errors(value)]
        if problems:
            raise _misfit(list_problems(problems))
        return value

    def validate_shallow(text: str) -> Any:
        try:
            return validate(text)
        except RecursionError:
            raise _misfit("- It is nested too deeply.") from None

    return OutputType(schema, validate_shallow)


def _check_references(schema: dict[str, Any], dialect: str) -> None:
    """Find a broken $ref now, before an answer has been paid for."""
    import referencing
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    root = specification_with(dialect).create_resource(schema)
    waiting = [(root, referencing.Registry[Any]().resolver_with_root(root))]
    while waiting:
        resource, resolver = waiting.pop()
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(resource.contents, dict) and isinstance(target := resource.contents.get(keyword), str):
                try:
                    if not isinstance(resolver.lookup(target).contents, dict | bool):
                        raise UsageError(f"The output schema refers to {target!r}, which is not a schema.")
                except Unresolvable:
                    raise UsageError(
                        f"The output schema refers to {target!r}, which is not inside it. "
                        "Nothing is fetched: put that definition under $defs."
                    ) from None
        waiting += [(each, resolver.in_subresource(each)) for each in resource.subresources()]


def _misfit(problems: str) -> InvalidOutput:
    return InvalidOutput(f"The answer doesn't fit the schema:\n{problems}")


def _syntax_problem(text: str) -> str | None:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return str(error)
    return None


def _last_value(answer: str, last: Reply) -> str | None:
    """The JSON that ends the answer. Under a schema, a model restarts a cut answer, and may write before a search."""
    endings = [last.text] if last.text != answer else []
    if last.searches:  # A blank line stands for each search.
        starts = islice(_PARAGRAPH_OF_JSON.finditer(last.text), len(last.searches) + 1)
        endings += [last.text[start.end() :] for start in starts]
    return next((each for each in endings if each.lstrip().startswith(("{", "[")) and not _syntax_problem(each)), None)


def _fenced(text: str) -> Iterator[tuple[str, str]]:
    """Each fenced block's language and text. As in Markdown, the end of the text closes an open block."""
    opening: re.Match[str] | None = None
    lines: list[str] = []
    for line in text.split("\n"):
        if opening is None:
            opening, lines = _FENCE.fullmatch(line), []
        elif (content := line.rstrip()).endswith(opening[1]):  # Models often close it on the value's last line.
            yield opening[2].strip().lower(), "\n".join([*lines, content.rstrip(opening[1][0])])
            opening = None
        else:
            lines.append(line)
    if opening:
        yield opening[2].strip().lower(), "\n".join(lines)


def _misnamed(value: object, schema: dict[str, Any]) -> str | None:
    """A field that the type would ignore, beside one that it would fill with a default: the answer may be in it."""
    fields = schema.get("properties")
    if not (isinstance(value, dict) and fields) or schema.get("additionalProperties"):
        return None
    unknown, missing = [name for name in value if name not in fields], [name for name in fields if name not in value]
    return f"- {unknown[0][:80]}: No such field. Left out: {', '.join(missing)}" if unknown and missing else None
