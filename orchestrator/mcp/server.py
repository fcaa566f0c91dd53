"""MCP servers as toolsets, described in Python or in an `mcpServers` file."""

import importlib.util
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.errors import UsageError
from orchestrator.files.json_file import read_json
from orchestrator.home import PathArg
from orchestrator.mcp.description import ServerDescription
from orchestrator.mcp.entries import Variables, settings_of
from orchestrator.threads import in_tool_thread
from orchestrator.tools.tool import Tool


class McpServer(ServerDescription):
    """A server to start (`command`) or to reach over HTTP (`url`). Put it among an agent's tools.

    `trust` is the tier of its results and of its tools' descriptions. `approval` is True, or the server's own names of
    the tools that need it. `include_tools` and `exclude_tools` take those names too. `prefix` goes before each tool's
    name. A run fails without a server that is `required`. `config_files` are those that its settings were read from.
    """

    __slots__ = ()

    def connect(self) -> AbstractAsyncContextManager[Sequence[Tool[Any]]]:
        """The server's tools, which any task may call until this is left. Raises `McpUnavailable`.

        The list changes when the server's does.
        """
        # Through a copy, so that the connection keeps alive no server that the program has dropped.
        copy: McpServer = replace(self)
        return copy._connect()

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Sequence[Tool[Any]]]:
        if importlib.util.find_spec("mcp") is None:
            raise UsageError('MCP servers need the mcp extra. In a clone of the project, run: pip install ".[mcp]"')
        # The import takes half a second, which other agents shouldn't wait for.
        await in_tool_thread(lambda: importlib.import_module("orchestrator.mcp.connection"))
        from orchestrator.mcp.connection import open_connection
        from orchestrator.mcp.tools import as_tools

        async with open_connection(self) as connection:
            yield as_tools(self, connection)


def load_mcp_servers(path: PathArg) -> tuple[McpServer, ...]:
    """The enabled servers of an `mcpServers` file. Each one's name is the prefix of its tools."""
    document = read_json(path, "MCP file", comments=True)
    if isinstance(document, dict) and "mcpServers" not in document and isinstance(document.get("mcp"), dict):
        document = document["mcp"]  # VS Code's settings.json.
    entries = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(entries, dict):
        raise UsageError(f'{path} must look like {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}.')
    servers, variables = [], Variables(Path(os.path.abspath(os.path.expanduser(path))), document.get("inputs"))
    for name, entry in entries.items():
        try:
            if not isinstance(entry, dict):
                raise UsageError("It must be an object with a command or a url.")
            if not isinstance(disabled := entry.get("disabled", False), bool):
                raise UsageError("disabled must be true or false, with no quotes.")
            if not disabled and entry.get("enabled") is not False:
                servers.append(McpServer(name=name, **{"prefix": name, **settings_of(entry, variables)}))
        except UsageError as error:
            raise UsageError(f"MCP server {name!r} in {path}: {error}") from None
    return tuple(servers)
