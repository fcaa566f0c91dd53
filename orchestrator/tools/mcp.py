"""MCP servers as toolsets: how one is described, in Python or in an `mcpServers` file."""

import importlib.util
import math
import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from actors.errors import OrchestratorError, UsageError
from actors.messages import Tier
from orchestrator.home import PathArg
from orchestrator.redaction import SECRET_NAME, url_secrets
from orchestrator.threads import in_tool_thread
from orchestrator.tools.function import check_tier
from orchestrator.tools.json_file import read_json
from orchestrator.tools.mcp_entries import Variables, settings_of
from orchestrator.tools.tool import Tool

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SCRIPT = re.compile(r"[\w./~ -]+\.(?:py|[cm]?js|ts|sh|jar)")  # No key, and what an error most often names.


class McpUnavailable(OrchestratorError):
    """An MCP server can't be started or reached."""


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class McpServer:
    """A server to start (`command`) or to reach over HTTP (`url`). Put it among an agent's tools.

    `trust` is the tier of its results and of its tools' descriptions. `approval` is True, or the server's own names of
    the tools that need it. `include_tools` and `exclude_tools` take those names too. `prefix` goes before each tool's
    name. A run fails without a server that is `required`. `config_files` are those that its settings were read from.
    """

    command: str | None = None
    args: Sequence[str] = ()
    _: KW_ONLY
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: PathArg | None = None
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    prefix: str = ""
    trust: Tier = "untrusted"
    approval: bool | Sequence[str] = False
    include_tools: Sequence[str] | None = None
    exclude_tools: Sequence[str] = ()
    required: bool = False
    connect_seconds: float = 60
    call_seconds: float = 120
    config_files: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_tier(self.trust)
        if bool(self.command) == bool(self.url) or not isinstance(self.command or self.url, str):
            raise UsageError("An MCP server needs either a command or a url, as a string.")
        if not _are_strings(self.args):
            raise UsageError("args must be a list of strings.")
        if not isinstance(self.approval, bool) and not _are_strings(self.approval):
            raise UsageError("approval must be true, false or a list of tool names.")
        if not _are_strings(self.exclude_tools) or not (self.include_tools is None or _are_strings(self.include_tools)):
            raise UsageError("include_tools and exclude_tools must be lists of tool names.")
        if not isinstance(self.required, bool):
            raise UsageError("required must be true or false, with no quotes.")
        for name in ("env", "headers"):
            pairs = getattr(self, name)
            if not isinstance(pairs, Mapping) or not _are_strings([*pairs, *pairs.values()]):
                raise UsageError(f"{name} must map names to strings.")
        for name in ("connect_seconds", "call_seconds"):
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value < math.inf:
                raise UsageError(f"{name} must be a number above 0, with no quotes.")
        if (self.command and self.headers) or (self.url and (self.args or self.env or self.cwd)):
            raise UsageError("headers go with a url; args, env and cwd go with a command.")
        headers = {name: value.strip() for name, value in self.headers.items()}
        # Checked here because the HTTP library's own error would quote the value.
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name) or not (value.isascii() and value.isprintable()):
                raise UsageError("A header has a character that HTTP doesn't allow. Look for a line break or a colon.")
        default_name = _host_of(self.url) if self.url else os.path.basename((self.command or "").partition(" ")[0])
        settled = {"args": tuple(self.args), "env": dict(self.env), "headers": headers}
        for name, setting in {**settled, "name": self.name or default_name}.items():
            object.__setattr__(self, name, setting)

    def __repr__(self) -> str:
        # Arguments and URLs carry keys as often as env and headers do.
        return f"McpServer(name={self.name!r}, trust={self.trust!r})"

    def secrets(self, *, strict: bool = False) -> list[str]:
        """A result loses passwords in URLs, and settings named like keys. An error or a log, being `strict`, all."""
        settings = [*self.env.items(), *self.headers.items()]
        secrets = {value for name, value in settings if strict or SECRET_NAME.search(name)}
        secrets |= {value.rpartition(" ")[2] for value in secrets if value in self.headers.values()}
        secrets |= {found for value in (self.url or "", *self.args, *self.env.values()) for found in url_secrets(value)}
        if strict:
            url = urlsplit(self.url or "")
            secrets |= {self.url or "", url.password or "", url.query, url.path}
            secrets |= {each for each in self.args if not _SCRIPT.fullmatch(each)}
        return [each for each in secrets if len(each) >= 6]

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
        await in_tool_thread(lambda: importlib.import_module("orchestrator.tools.mcp_connection"))
        from orchestrator.tools.mcp_connection import open_connection
        from orchestrator.tools.mcp_tools import as_tools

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


def _are_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, str) and "\0" not in each for each in values)


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return parts.hostname
    except ValueError:
        pass
    raise UsageError("url must be a whole address, such as https://example.com/mcp.")
