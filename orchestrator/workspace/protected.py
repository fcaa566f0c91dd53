"""What the orchestrator runs or is configured by. A workspace may hold any of it, and no tool may change it."""

import os
from collections.abc import Iterable
from pathlib import Path

from orchestrator.files.environments import own_installation, parts_of
from orchestrator.files.git_files import names_in, user_settings
from orchestrator.mcp.scripts import server_files
from orchestrator.mcp.server import McpServer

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
