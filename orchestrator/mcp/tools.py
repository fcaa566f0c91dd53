"""An MCP server's tools, in the form that an agent uses."""

import hashlib
import re
from typing import Any

from mcp import types

from actors.errors import UsageError
from actors.messages import ToolSpec, clean_text
from orchestrator.mcp.connection import Connection
from orchestrator.mcp.description import ServerDescription
from orchestrator.mcp.results import has_binary, parts_of
from orchestrator.threads import in_tool_thread
from orchestrator.tools.function import TOOL_NAME
from orchestrator.tools.schema import parse_arguments, sendable
from orchestrator.tools.tool import Tool, ToolContext, ToolOutput

_MAX_DESCRIPTION_CHARACTERS = 8192


def as_tools(server: ServerDescription, connection: Connection) -> list[Tool[Any]]:
    """The server's tools, in a list that is kept up to date."""
    names = [each.name for each in connection.tools]
    # A misspelt name would leave the tool that was meant unguarded.
    if not isinstance(server.approval, bool) and (unknown := sorted({*server.approval} - {*names})):
        raise UsageError(f"approval names {unknown}, but the tools of the MCP server {server.name} are {names}.")
    tools: list[Tool[Any]] = []

    def update() -> None:
        offered = (each for each in connection.tools if each.name not in server.exclude_tools)
        only = server.include_tools
        tools[:] = [_as_tool(server, connection, each) for each in offered if only is None or each.name in only]

    update()
    connection.on_change = update
    return tools


def _as_tool(server: ServerDescription, connection: Connection, listed: types.Tool) -> Tool[Any]:
    async def run(ctx: ToolContext[Any], arguments: dict[str, Any]) -> ToolOutput:
        result = await connection.call(listed.name, arguments)
        parts = await in_tool_thread(parts_of, result) if has_binary(result) else parts_of(result)
        shown = [connection.redact(clean_text(part)) if isinstance(part, str) else part for part in parts]
        return ToolOutput(shown, tier=server.trust, is_error=bool(result.is_error))

    approval = server.approval if isinstance(server.approval, bool) else listed.name in server.approval
    hints = listed.annotations
    repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
    spec = ToolSpec(
        _provider_name(f"{server.prefix}_{listed.name}" if server.prefix else listed.name),
        connection.redact(clean_text(listed.description or ""))[:_MAX_DESCRIPTION_CHARACTERS],
        sendable({"properties": {}, **listed.input_schema, "type": "object"}),
    )
    return Tool(
        spec,
        parse_arguments,
        run,
        lambda ctx, arguments: approval,
        idempotent=repeatable and server.trust != "untrusted",
        trust=server.trust,
    )


def _provider_name(name: str) -> str:
    """A name that has to change gets a digest of the original, so that no two become one."""
    if TOOL_NAME.fullmatch(name):
        return name
    plain = re.sub(r"^(?=[0-9-])|[^A-Za-z0-9_-]", "_", name)
    return f"{plain[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
