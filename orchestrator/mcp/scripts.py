"""The files from which an MCP server is started, and whether the code beside them has changed."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from actors.errors import UsageError
from orchestrator.files.file_check import FileCheck
from orchestrator.mcp.description import ServerDescription

_SCRIPT_ENDINGS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_LANGUAGES = ((".py", ".pyc", ".so"), (".js", ".mjs", ".cjs", ".ts", ".node"))

_watched: dict[Path, FileCheck] = {}


def server_files(server: ServerDescription) -> list[Path]:
    """The files that describe a server, its program and its scripts."""
    files = [*map(Path, server.config_files), *server_scripts(server)]
    command = os.path.expanduser(server.command or "")
    if os.sep in command:
        files.append(_start(server) / command)
    elif program := shutil.which(command, path=server.env.get("PATH")):
        files.append(Path(program).absolute())
    return files


def server_scripts(server: ServerDescription) -> list[Path]:
    words = [os.path.expanduser(server.command or ""), *server.args]
    scripts = [_start(server) / word for word in words if word.endswith(_SCRIPT_ENDINGS)]
    if server.cwd and "-m" in words[:-1]:
        module = _start(server).joinpath(*words[words.index("-m") + 1].split("."))
        scripts += [Path(f"{module}.py"), module / "__main__.py"]
    return list(filter(os.path.isfile, scripts))


def watch_scripts(workspace: Path, servers: Iterable[ServerDescription]) -> None:
    """Have `check_scripts` watch these servers' scripts, since tools may change the code around them from now on."""
    for script in (script for server in servers for script in server_scripts(server)):
        if Path(os.path.realpath(script)).is_relative_to(workspace):
            _watched.setdefault(script, FileCheck())


def check_scripts(server: ServerDescription) -> None:
    """Refuse to start a server whose scripts have changed. A server may be started again at any call."""
    for script in server_scripts(server):
        if script in _watched and (path := changed_near(script, _watched[script])):
            raise UsageError(f"{path} has changed, and the server could load it. Read it, then restart this program.")


def changed_near(script: Path, check: FileCheck) -> str | None:
    """A file that has changed among those that a script could import: those of its language, from its folder down."""
    endings = next((kind for kind in _LANGUAGES if script.suffix in kind), (script.suffix,))
    for folder, folders, names in os.walk(os.path.dirname(os.path.realpath(script))):
        folders[:] = [name for name in folders if "." not in name and name != "__pycache__"]
        links = (name for name in folders if os.path.islink(os.path.join(folder, name)))
        for name in (*links, *(name for name in names if name.endswith(endings))):
            if check.has_changed(path := os.path.join(folder, name)):
                return path
    return None


def _start(server: ServerDescription) -> Path:
    return Path(os.path.expanduser(server.cwd or "")).absolute()
