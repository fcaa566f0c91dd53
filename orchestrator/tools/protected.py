"""What the orchestrator runs or is configured by. A workspace may hold any of it, and no tool may change it."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from actors.errors import UsageError
from orchestrator.file_check import FileCheck
from orchestrator.tools.environments import own_installation, parts_of
from orchestrator.tools.git_files import names_in, user_settings
from orchestrator.tools.mcp import McpServer

_SCRIPT_ENDINGS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_LANGUAGES = ((".py", ".pyc", ".so"), (".js", ".mjs", ".cjs", ".ts", ".node"))
_FILE_VARIABLES = (
    "ORCHESTRATOR_RATES",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "PGSERVICEFILE",
    "PGPASSFILE",
    "PGSSLROOTCERT",
    "OTEL_EXPORTER_OTLP_CERTIFICATE",
    "OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE",
)

_watched: dict[Path, FileCheck] = {}


def protected_paths(private: Iterable[Path], servers: Iterable[McpServer]) -> dict[Path, str]:
    """Each path as it was named, links and all, with words that say what it is. `private` is the home and records."""
    found = dict.fromkeys(map(Path, filter(os.path.isabs, os.get_exec_path())), "in a folder on PATH")
    found |= dict.fromkeys(own_installation(), "part of the Python installation that runs this agent")
    found |= dict.fromkeys(user_settings(), "among git's settings")
    for path in private:
        links = [path / name for name in names_in(path) if os.path.islink(path / name)]
        found |= dict.fromkeys([path, *links], "the orchestrator's own")
    for name in _FILE_VARIABLES:
        if os.path.exists(value := os.path.expanduser(os.environ.get(name, "").strip())):
            found[Path(value).absolute()] = f"named by {name}"
    for server in servers:
        files = server_files(server)
        environments = [file.parent.parent for file in files if os.path.exists(file.parent.parent / "pyvenv.cfg")]
        parts = [part for environment in environments for part in parts_of(environment)]
        found |= dict.fromkeys([*files, *parts], f"used to start the MCP server {server.name}")
    return found


def server_files(server: McpServer) -> list[Path]:
    """The files that describe a server, its program and its scripts."""
    files = [*map(Path, server.config_files), *server_scripts(server)]
    command = os.path.expanduser(server.command or "")
    if os.sep in command:
        files.append(_start(server) / command)
    elif program := shutil.which(command, path=server.env.get("PATH")):
        files.append(Path(program).absolute())
    return files


def server_scripts(server: McpServer) -> list[Path]:
    words = [os.path.expanduser(server.command or ""), *server.args]
    scripts = [_start(server) / word for word in words if word.endswith(_SCRIPT_ENDINGS)]
    if server.cwd and "-m" in words[:-1]:
        module = _start(server).joinpath(*words[words.index("-m") + 1].split("."))
        scripts += [Path(f"{module}.py"), module / "__main__.py"]
    return list(filter(os.path.isfile, scripts))


def watch_scripts(workspace: Path, servers: Iterable[McpServer]) -> None:
    """Tools may change the code around these servers' scripts from now on, so `check_scripts` looks at it."""
    for script in (script for server in servers for script in server_scripts(server)):
        if Path(os.path.realpath(script)).is_relative_to(workspace):
            _watched.setdefault(script, FileCheck())


def check_scripts(server: McpServer) -> None:
    """Before a server is started, which it may be again at any call."""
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


def _start(server: McpServer) -> Path:
    return Path(os.path.expanduser(server.cwd or "")).absolute()
