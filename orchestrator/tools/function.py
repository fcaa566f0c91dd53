"""The `tool` decorator, which turns a typed function into a `Tool`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Protocol, overload

from actors.errors import UsageError
from actors.messages import TIERS, Tier, ToolSpec, clean_text
from orchestrator.threads import in_session_thread
from orchestrator.tools.results import as_output, with_checked_files
from orchestrator.tools.tool import Deps, Tool, ToolContext, ToolOutput
from orchestrator.waits import check_seconds

Approval = bool | Callable[..., object]

# The names that every provider accepts.
TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolDecorator(Protocol):
    """What `tool(...)` gives when it is called with options alone."""

    @overload
    def __call__(self, function: Callable[Concatenate[ToolContext[Deps], ...], object], /) -> Tool[Deps]: ...
    @overload
    def __call__(self, function: Callable[..., object], /) -> Tool[object]: ...


@overload
def tool(
    function: Callable[Concatenate[ToolContext[Deps], ...], object],
    /,
    *,
    approval: Approval = False,
    approval_seconds: float | None = None,
    idempotent: bool = False,
    trust: Tier = "workspace",
    name: str | None = None,
) -> Tool[Deps]: ...
@overload
def tool(
    function: Callable[..., object],
    /,
    *,
    approval: Approval = False,
    approval_seconds: float | None = None,
    idempotent: bool = False,
    trust: Tier = "workspace",
    name: str | None = None,
) -> Tool[object]: ...
@overload
def tool(
    *,
    approval: Approval = False,
    approval_seconds: float | None = None,
    idempotent: bool = False,
    trust: Tier = "workspace",
    name: str | None = None,
) -> ToolDecorator: ...
def tool(
    function: Callable[..., object] | None = None,
    /,
    *,
    approval: Approval = False,
    approval_seconds: float | None = None,
    idempotent: bool = False,
    trust: Tier = "workspace",
    name: str | None = None,
) -> Tool[Any] | ToolDecorator:
    """Make a tool of a typed function, sync or async. Its docstring tells the model what it does.

    A first parameter of type `ToolContext` gets the call's context. `approval` is True, or a predicate that names the
    arguments it wants, and `ctx` if it wants that. A call that no one decides within `approval_seconds` is not run.
    An `idempotent` tool may run again after a crash. `trust` is the tier of its results.
    """
    check_tier(trust)
    if approval_seconds is not None:
        check_seconds("approval_seconds", approval_seconds)
        if approval is False:
            raise UsageError("approval_seconds limits the wait for an approval. Give approval=True too.")
    if not isinstance(idempotent, bool):
        raise UsageError(f"idempotent must be True or False, not {idempotent!r}.")

    def build(function: Callable[..., object], scope: Mapping[str, Any]) -> Tool[Any]:
        from orchestrator.tools.schema import sendable
        from orchestrator.tools.signature import Signature

        tool_name = _name_of(function, name)
        signature = Signature(function, tool_name, scope)
        return Tool(
            ToolSpec(tool_name, _description_of(function), sendable(signature.schema)),
            signature.parse,
            functools.partial(_run, _is_async(function), signature.bind),
            approval_check(approval, tool_name, signature.names),
            idempotent,
            trust,
            function=function,
            deps_type=signature.deps_type,
            approval_seconds=approval_seconds,
        )

    # Postponed annotations may name a class that is local to the caller.
    def decorate(function: Callable[..., object], /) -> Tool[Any]:
        return build(function, _callers_names())

    return decorate if function is None else build(function, _callers_names())


def check_tier(trust: object) -> None:
    if trust not in TIERS:
        raise UsageError(f"trust must be one of {', '.join(TIERS)}, not {trust!r}.")


def approval_check(
    approval: Approval, tool_name: str, names: tuple[str, ...]
) -> Callable[[ToolContext[Any], dict[str, Any]], bool]:
    if isinstance(approval, bool):
        return lambda ctx, arguments: approval
    if not callable(approval) or _is_async(approval):
        raise UsageError(f"approval of tool {tool_name} must be True, False or a plain (not async) function.")
    wanted: list[str] = []
    for parameter in inspect.signature(approval).parameters.values():
        by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted += names
        elif by_keyword and parameter.name in (*names, "ctx"):
            wanted.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise UsageError(
                f"The approval predicate of tool {tool_name} takes {parameter}, which the tool can't give it. "
                f"It may take these by keyword: {', '.join((*names, 'ctx'))}."
            )

    def needs_approval(ctx: ToolContext[Any], arguments: dict[str, Any]) -> bool:
        known = {"ctx": ctx, **arguments}
        return bool(approval(**{name: known[name] for name in wanted}))

    return needs_approval


def _name_of(function: object, name: str | None) -> str:
    if isinstance(function, Tool):
        raise UsageError(f"{function.spec.name} is already a tool. Apply @tool once.")
    if type(function).__name__ == "Agent":  # By name, since that class lies a layer above.
        raise UsageError('An Agent is not a tool. Offer it with delegate(agents={"name": agent}), or with handoff.')
    if not callable(function) or inspect.isclass(function):
        raise UsageError(f"@tool takes a function, not {function!r}. Give options by keyword: @tool(name=...).")
    if name is None:
        name = getattr(_unwrapped(function), "__name__", type(function).__name__)
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} can't name a tool. Pass name= with up to 64 ASCII letters, digits, _ or -, "
            "starting with a letter or _."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"Tool {name} is a generator. Return its result instead of yielding it.")
    return name


def _unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _description_of(function: Callable[..., object]) -> str:
    return clean_text(inspect.getdoc(_unwrapped(function)) or "")


def _is_async(function: Callable[..., object]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def _run(
    is_async: bool,
    bind: Callable[[ToolContext[Any], dict[str, Any]], Callable[[], object]],
    ctx: ToolContext[Any],
    arguments: dict[str, Any],
) -> ToolOutput:
    call = bind(ctx, arguments)
    value = call() if is_async else await in_session_thread(call)
    if inspect.isawaitable(value):
        value = await value
    output = as_output(value)
    return await in_session_thread(functools.partial(with_checked_files, output)) if output.files else output


def _callers_names() -> dict[str, Any]:
    """The local names of the code that called our caller."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    return caller.f_locals if caller else {}
