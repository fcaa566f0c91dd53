"""A tool call as hooks see it."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from actors.errors import CallerFault
from actors.messages import ToolCall, lowest
from orchestrator.hooks import ToolUse, Veto
from orchestrator.running.hooks import Hooks
from orchestrator.running.specialists import Handoff
from orchestrator.serialise import Number, to_json
from orchestrator.tools.nested_json import unquoted
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput


class _ReturnedError(ToolError):
    """An error that a tool gave as its result. It is raised, so that `around_tool` sees every failure alike."""

    def __init__(self, output: ToolOutput) -> None:
        self.output = output


class HookedCall:
    """One call's way through the hooks.

    They get arguments parsed for them alone, so that none can use up or change the tool's without that being checked.
    """

    def __init__(self, hooks: Hooks, ctx: ToolContext[Any], call: ToolCall, tool: Tool[Any] | None) -> None:
        self._hooks = hooks
        self._ctx = ctx
        arguments: dict[str, Any] = {}
        with suppress(Exception):  # The call itself will report it.
            arguments = tool.parse(unquoted(call.arguments, tool.spec.parameters)) if tool else {}
        self._use = ToolUse(name=call.name, arguments=arguments, tool=tool)

    async def around(self, work: Callable[[], Awaitable[ToolOutput]]) -> ToolOutput:
        try:
            return await self._hooks.around("around_tool", partial(_raising, work), self._ctx, self._use)
        except _ReturnedError as error:
            return error.output

    async def changed_arguments(self, written: str) -> str | None:
        """The JSON of the arguments that the hooks want, if those differ. Raises `Veto` or `CallerFault`."""
        if not self._hooks.has("before_tool"):
            return None
        given = {
            name: _copy_of(value) for name, value in self._use.arguments.items()
        }  # A hook may change them in place.
        use: ToolUse = await self._hooks.decide("before_tool", self._ctx, self._use)
        if (use.name, use.tool) != (self._use.name, self._use.tool):
            raise CallerFault("A before_tool hook changed the tool. It can change only the arguments, or raise Veto.")
        self._use = use
        try:
            return None if use.arguments == given else _rewritten(written, given, use.arguments)
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise CallerFault("A before_tool hook gave arguments that can't be written as JSON.") from None

    async def changed_output(self, output: ToolOutput) -> ToolOutput:
        """Run the `after_tool` hooks. A new result derives from the old, so its tier is no higher. Raises
        `CallerFault`."""
        try:
            changed: ToolOutput = await self._hooks.decide("after_tool", self._ctx, self._use, output)
        except Veto as veto:
            changed = ToolOutput(f"The call's result was withheld. {veto}".strip(), is_error=True)
        if isinstance(self._use.tool, Handoff) and not changed.is_error:
            return output  # It is our own text, and the record of who is in charge.
        if changed is output or output.tier is None:
            return changed
        return replace(changed, tier=lowest(output.tier, changed.tier or "operator"))


def _copy_of(value: object) -> object:
    try:
        return deepcopy(value)
    except (TypeError, RecursionError):  # Such as the iterator that an `Iterable` parameter gets.
        return value


def _rewritten(written: str, given: dict[str, Any], wanted: dict[str, Any]) -> str:
    """A call's arguments with a hook's changes. The rest stay as written, since a trip through JSON can alter them."""
    old = json.loads(written, parse_float=Number) if written.strip() else None
    kept = {name: value for name, value in (old or {}).items() if name in wanted or name not in given}
    changed = {name: value for name, value in wanted.items() if name not in given or value != given[name]}
    return to_json(kept | changed).decode()


async def _raising(work: Callable[[], Awaitable[ToolOutput]]) -> ToolOutput:
    if (output := await work()).is_error:
        raise _ReturnedError(output)
    return output
