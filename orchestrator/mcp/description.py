"""The description of an MCP server, checked when it is made."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import urlsplit

from actors.errors import OrchestratorError, UsageError
from actors.messages import Tier
from orchestrator.home import PathArg
from orchestrator.redaction import SECRET_NAME, url_secrets
from orchestrator.tools.function import check_tier

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SCRIPT = re.compile(r"[\w./~ -]+\.(?:py|[cm]?js|ts|sh|jar)")  # No key, and what an error most often names.


class McpUnavailable(OrchestratorError):
    """An MCP server can't be started or reached."""


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class ServerDescription:
    """Where an MCP server is, and how it is started or reached. `McpServer` explains the fields."""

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
        """The values to redact. For a result, those are passwords in URLs and settings named like keys. For an error or
        a log (`strict`), they are all the settings."""
        settings = [*self.env.items(), *self.headers.items()]
        secrets = {value for name, value in settings if strict or SECRET_NAME.search(name)}
        secrets |= {value.rpartition(" ")[2] for value in secrets if value in self.headers.values()}
        secrets |= {found for value in (self.url or "", *self.args, *self.env.values()) for found in url_secrets(value)}
        if strict:
            url = urlsplit(self.url or "")
            secrets |= {self.url or "", url.password or "", url.query, url.path}
            secrets |= {each for each in self.args if not _SCRIPT.fullmatch(each)}
        return [each for each in secrets if len(each) >= 6]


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
