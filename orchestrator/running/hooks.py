"""Calling a run's hooks.

A fault in one that decides stops the run, since a broken guard must let nothing through. A fault in one that only
watches is logged, since it must not end a run that is being paid for.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from actors.errors import CallerFault
from orchestrator import log
from orchestrator.hooks import METHODS, SentRequest, Veto
from orchestrator.result import Result
from orchestrator.task_groups import first_cause, is_fault
from orchestrator.tools.tool import RunContext

T = TypeVar("T")


class Hooks:
    """The methods of some hooks, by name and in the hooks' order."""

    __slots__ = ("_methods",)

    def __init__(self, hooks: Sequence[object]) -> None:
        self._methods: dict[str, list[Callable[..., Any]]] = {
            name: methods for name in METHODS if (methods := [getattr(it, name) for it in hooks if hasattr(it, name)])
        }

    @property
    def see_tools(self) -> bool:
        return self.has("around_tool") or self.has("before_tool") or self.has("after_tool")

    def has(self, name: str) -> bool:
        return name in self._methods

    async def decide(self, name: str, *arguments: Any) -> Any:
        """The last argument, as each hook in turn leaves it. Raises `Veto` or `CallerFault`."""
        *given, value = arguments
        for method in self._methods.get(name, ()):
            changed = await call_own(f"The hook {_name_of(method)}", method, *given, value)
            if not isinstance(changed, type(value) | None):
                raise CallerFault(
                    f"The hook {_name_of(method)} returned a {type(changed).__name__}. "
                    f"It must return a {type(value).__name__} or None, or raise Veto."
                )
            value = value if changed is None else changed
        return value

    def after_request(self, ctx: RunContext[Any], request: SentRequest) -> None:
        for method in self._methods.get("after_request", ()):
            with _logged(method):
                method(ctx, request)

    async def after_run(self, ctx: RunContext[Any], result: Result[Any]) -> None:
        for method in self._methods.get("after_run", ()):
            with _logged(method):
                if inspect.isawaitable(returned := method(ctx, result)):
                    await returned

    async def around(self, name: str, work: Callable[[], Awaitable[T]], *arguments: object) -> T:
        """Await `work` inside the hooks' context managers. They see its error, and can't swallow or replace it."""
        with ExitStack() as stack:
            for method in self._methods.get(name, ()):
                with _logged(method):
                    stack.push(_entered(method, method(*arguments)))
            return await work()


def hooks_of(shared: Sequence[object], own: Sequence[object]) -> Hooks | None:
    """Combine the agent's hooks with the orchestrator's, which come after them and so have the last word."""
    return Hooks((*own, *shared)) if shared or own else None


async def call_own(what: str, function: Callable[..., object], *arguments: object) -> object:
    """Call a function of the application's, plain or async. Raises `Veto` or `CallerFault`."""
    try:
        value = function(*arguments)
        return await value if inspect.isawaitable(value) else value
    except BaseException as error:
        if not is_fault(error):
            raise
        cause = first_cause(error)
        try:
            if isinstance(cause, Veto):
                raise cause from cause.__cause__
            raise CallerFault.of(what, cause) from cause.__cause__ or cause
        finally:
            del cause  # Its traceback has this frame, so the run would wait for the collector.


def _entered(method: object, manager: Any) -> Callable[..., None]:
    manager.__enter__()

    def leave(*error: object) -> None:
        with _logged(method):
            manager.__exit__(*error)

    return leave


@contextmanager
def _logged(method: object) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not is_fault(error):
            raise
        log.warn("hook_failed", hook=_name_of(method), error=type(error).__name__, at=log.place_of(error))


def _name_of(method: object) -> str:
    return getattr(method, "__qualname__", type(method).__name__).rpartition("<locals>.")[2]
