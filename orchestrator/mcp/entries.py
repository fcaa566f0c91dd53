"""One entry of an MCP file, in any client's spelling, as the arguments of an `McpServer`."""

import io
import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from actors.errors import UsageError
from orchestrator.pricing.files import read_text

_MAX_ENV_FILE_BYTES = 1024 * 1024
_VARIABLE = re.compile(r"\$\{(env:|input:)?([^{}]*?)(?::-([^{}]*))?\}")
_TRANSPORTS = {"stdio": "command", "local": "command", "http": "url", "streamablehttp": "url", "sse": "url"}
_SPELLINGS = {
    "serverUrl": "url",
    "httpUrl": "url",
    "includeTools": "include_tools",
    "tools": "include_tools",
    "excludeTools": "exclude_tools",
    "disabledTools": "exclude_tools",
}
_EXPANDED = {"command": ("command", "args", "env", "cwd", "envFile", "url"), "url": ("url", "headers")}
_LITERAL = (
    "prefix",
    "trust",
    "approval",
    "include_tools",
    "exclude_tools",
    "required",
    "connect_seconds",
    "call_seconds",
)
_KNOWN = ("command", "args", "env", "cwd", "url", "headers", "disabled", *_LITERAL)


@dataclass(frozen=True, slots=True)
class Variables:
    """What `${...}` stands for in the MCP file at `path`. `inputs` is VS Code's list of what it would ask for."""

    path: Path
    inputs: object

    @property
    def project(self) -> Path:
        """The folder that a project's own file belongs to. A user's file serves whichever folder they work in."""
        folder = self.path.parent
        if self.path.name != ".mcp.json":
            folder = folder.parent if folder.name in (".vscode", ".cursor", ".gemini") else Path.cwd()
        return Path.cwd() if folder == Path.home() else folder

    def expand(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._text(each) for each in value]
        if isinstance(value, dict):
            return {key: self._text(each) for key, each in value.items() if each is not None}
        return self._text(value)

    def _text(self, value: Any) -> Any:
        if isinstance(value, bool | int | float):
            return str(value).lower()
        return _VARIABLE.sub(self._value, value) if isinstance(value, str) else value

    def _value(self, found: re.Match[str]) -> str:
        match found.groups():
            case None, "workspaceFolder" | "workspaceRoot", _:
                return str(self.project)
            case None, "workspaceFolderBasename", _:
                return self.project.name
            case None, "userHome", _:
                return str(Path.home())
            case None, "pathSeparator" | "/", _:
                return os.sep
            case "input:", str(name), _:
                return self._input(name)
            case _, str(name), str(default):
                return os.environ.get(name) or default
        if (name := found[2]) not in os.environ:
            raise UsageError(f"The environment variable {name} is not set. Set it, or write ${{{name}:-default}}.")
        return os.environ[name]

    def _input(self, name: str) -> str:
        variable = re.sub(r"\W", "_", name).upper()
        if variable in os.environ:
            return os.environ[variable]
        for each in self.inputs if isinstance(self.inputs, list) else ():
            if isinstance(each, dict) and each.get("id") == name and isinstance(each.get("default"), str):
                return str(each["default"])
        raise UsageError(f"There is no one to ask for ${{input:{name}}}. Set the environment variable {variable}.")


def settings_of(written: dict[str, Any], variables: Variables) -> dict[str, Any]:
    """Read a server's settings from its entry, skipping those that only other clients know."""
    entry = {key: value for key, value in written.items() if value is not None}
    for theirs, ours in _SPELLINGS.items():
        if theirs in entry and (ours == "url" or isinstance(entry[theirs], list)):
            entry.setdefault(ours, entry[theirs])
    if entry.get("include_tools") == ["*"]:
        del entry["include_tools"]
    if isinstance(entry.get("trust"), bool):  # Another client's switch for its own confirmations, and no tier.
        del entry["trust"]
    _check_names(entry)
    expanded = _EXPANDED["command" if "command" in entry else "url"]
    settings = {key: variables.expand(entry[key]) for key in expanded if key in entry}
    settings |= {key: settings[key].strip() for key in ("command", "url") if isinstance(settings.get(key), str)}
    settings["config_files"] = (str(variables.path),)
    if (env_file := settings.pop("envFile", None)) and isinstance(env := settings.get("env", {}), dict):
        path = os.path.abspath(variables.project / os.path.expanduser(env_file))
        settings |= {"env": _read_env(path) | env, "config_files": (str(variables.path), path)}
    return settings | {key: entry[key] for key in _LITERAL if key in entry}


def _check_names(entry: dict[str, Any]) -> None:
    if "type" in entry:
        needed = _TRANSPORTS.get(re.sub("[-_]", "", str(entry["type"]).strip().lower()))
        if needed is None:
            raise UsageError(
                f'The type {entry["type"]!r} is not supported. Use "stdio", "http" or "sse", or add "disabled": true.'
            )
        if needed not in entry:
            raise UsageError(f"The type {entry['type']!r} needs a {needed}.")
    if not isinstance(entry.get("envFile", ""), str):
        raise UsageError("envFile must be a path, as a string.")
    for key in entry:
        # A misspelt "approval" would leave the tools unguarded.
        meant = get_close_matches(key.strip().lower(), _KNOWN, n=1, cutoff=0.85)
        if meant and meant != [key] and key not in _SPELLINGS:
            raise UsageError(f"Write {key!r} as {meant[0]!r}.")


def _read_env(path: str) -> dict[str, str]:
    """Read an env file. Errors never quote a line, which may have a key."""
    from dotenv.parser import parse_stream

    text = read_text(Path(path), _MAX_ENV_FILE_BYTES)
    if text is None:
        raise UsageError(f"Can't read its envFile {path}: there is no such file.")
    values = {}
    for name, value, (written, line), is_faulty in parse_stream(io.StringIO(text, newline=None)):
        if is_faulty or "\0" in written:
            line += written.removesuffix(written.lstrip()).count("\n")  # It begins with the blank lines above it.
            raise UsageError(f"Its envFile {path} can't be read at line {line}. Write NAME=value, and close any quote.")
        if name and value is not None:
            values[name] = value
    return values
