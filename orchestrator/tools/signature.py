"""A function's parameters as a JSON Schema, and the model's JSON as that function's arguments."""

import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from actors.errors import UsageError
from orchestrator.tools.schema import CompactSchema, describe_errors, parse_arguments
from orchestrator.tools.tool import RunContext, ToolContext, ToolError

_CONTEXTS = (ToolContext, RunContext)  # A tool may ask for the base class, as a function for instructions does.
_CONTEXT_ANNOTATION = re.compile(r"""['"]?(\w+\.)*(?:Tool|Run)Context(?:\[(.*)\])?['"]?""")
_ADMITS_NONE = re.compile(r"""(?:\w+\.)*(?:Any|object|Optional\[.*|Union\[.*\bNone\b.*)|(?:.*\|\s*)?None(?:\s*\|.*)?""")


class Signature:
    """A function's parameters, as a model sees and fills them."""

    def __init__(self, function: Callable[..., object], name: str, scope: Mapping[str, Any]) -> None:
        self._function = function
        self._name = name
        try:
            self._parameters = list(inspect.signature(function).parameters.values())
        except (ValueError, NameError) as error:
            raise UsageError(f"The parameters of tool {name} can't be read: {error}.") from None
        if isinstance(function, functools.partial):
            # What the program has bound is not the model's to see or to change.
            self._parameters = [each for each in self._parameters if each.name not in function.keywords]
        hints = {each.name: self._resolve(each, scope) for each in self._parameters}
        contexts = [key for key, hint in hints.items() if (typing.get_origin(hint) or hint) in _CONTEXTS]
        if contexts and contexts != [self._parameters[0].name]:
            raise UsageError(f"In tool {name}, only the first parameter may be a ToolContext.")
        self._context = contexts[0] if contexts else None
        self.deps_type = _needed_deps(self._parameters[0].annotation, function) if contexts else None
        self._positional = [each.name for each in self._parameters if each.kind is each.POSITIONAL_ONLY]
        self.names = tuple(key for key in hints if key != self._context)

        # Pydantic validates a call by making it, so it gets a stand-in that hands its arguments back.
        def collect(**arguments: Any) -> dict[str, Any]:
            return arguments

        collect.__annotations__ = {key: hints[key] for key in self.names}
        collect.__dict__["__signature__"] = inspect.Signature(
            [
                each.replace(kind=each.KEYWORD_ONLY, annotation=hints[each.name])
                for each in self._parameters
                if each.name != self._context
            ]
        )
        try:
            # NaN would pass any predicate such as `amount > 100`.
            self._adapter = pydantic.TypeAdapter[dict[str, Any]](
                typing.cast(Any, collect), config={"allow_inf_nan": False}
            )
            self.schema = self._adapter.json_schema(schema_generator=CompactSchema)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise UsageError(
                f"Tool {name} has a parameter that a model can't write as JSON. Use plain types, dataclasses or "
                f"pydantic models, and pass other objects through deps. {error.message.split('. ')[0]}"
            ) from None

    def parse(self, text: str) -> dict[str, Any]:
        try:
            # In JSON mode, strict types accept their JSON spellings.
            return self._adapter.validate_json(text if parse_arguments(text) else "{}")
        except pydantic.ValidationError as error:
            raise ToolError(f"Invalid arguments for {self._name}:\n{describe_errors(error)}") from None

    def bind(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Callable[[], object]:
        keywords = {**arguments, self._context: ctx} if self._context else dict(arguments)
        positional = [*map(keywords.pop, self._positional)]
        return functools.partial(self._function, *positional, **keywords)

    def _resolve(self, parameter: inspect.Parameter, scope: Mapping[str, Any]) -> Any:
        where = f"Parameter {parameter.name} of tool {self._name}"
        annotation = parameter.annotation
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise UsageError(f"{where} takes any number of arguments. Name each one, or take a list or a dict.")
        if annotation is parameter.empty:
            example = "ctx: ToolContext" if parameter.name == "ctx" else f"{parameter.name}: str"
            raise UsageError(f"{where} has no type. Give it one, such as `{example}`.")
        # The type of deps is never resolved, so it may be one that only the type checker imports.
        if typing.get_origin(annotation) in _CONTEXTS or (
            isinstance(annotation, str) and _CONTEXT_ANNOTATION.fullmatch(annotation)
        ):
            return ToolContext
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        try:
            return typing.get_type_hints(holder, _globals_of(self._function), dict(scope), include_extras=True)["hint"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise UsageError(
                f"{where} has the type {annotation!r}, which can't be resolved: {error}. "
                "Define or import it before the tool, outside `if TYPE_CHECKING`."
            ) from None


def _needed_deps(annotation: object, function: Callable[..., object]) -> str | None:
    """The name of the `Deps` in `ToolContext[Deps]`, unless None would do for it."""
    if isinstance(annotation, str) and (written := _CONTEXT_ANNOTATION.fullmatch(annotation)):
        deps = written[2]
    else:  # Any other text names an alias of the whole type.
        whole = _globals_of(function).get(annotation) if isinstance(annotation, str) else annotation
        deps = next(iter(typing.get_args(whole)), None)
    if isinstance(deps, str | typing.ForwardRef):
        name = (deps if isinstance(deps, str) else deps.__forward_arg__).strip("'\" ")
        if name not in _globals_of(function):
            return None if _ADMITS_NONE.fullmatch(name) else name
        deps = _globals_of(function)[name]
    is_union = typing.get_origin(deps) in (typing.Union, types.UnionType)
    options = typing.get_args(deps) if is_union else (deps,)
    if any(each in (None, type(None), Any, object) or isinstance(each, typing.TypeVar) for each in options):
        return None
    return deps.__name__ if isinstance(deps, type) else str(deps)


def _globals_of(function: Callable[..., object]) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    found: dict[str, Any] | None = getattr(function, "__globals__", None)
    return found or vars(sys.modules.get(function.__module__, sys.modules["builtins"]))
