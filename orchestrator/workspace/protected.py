"""What the orchestrator runs or is configured by. A workspace may hold any of it, and no tool may change it."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from orchestrator.files.environments import own_installation, parts_of
from orchestrator.files.git_files import names_in, user_settings
from orchestrator.mcp.scripts import server_files
from orchestrator.mcp.server import McpServer

_CREDENTIAL_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "AZURE_FEDERATED_TOKEN_FILE",
)
_FILE_VARIABLES = (
    *_CREDENTIAL_VARIABLES,
    "AWS_CONFIG_FILE",  # It may name a command that botocore runs.
    "AWS_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "ORCHESTRATOR_RATES",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "PGSERVICEFILE",
    "PGPASSFILE",
    "PGSSLROOTCERT",
    "OTEL_EXPORTER_OTLP_CERTIFICATE",
    "OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE",
)


def credential_files(folder: Path, passed_on: Container[str]) -> list[str]:
    """A cloud's credentials that lie in the folder, under any name, unless their variable is `passed_on` to a shell."""
    named = (os.environ.get(name, "").strip() for name in _CREDENTIAL_VARIABLES if name not in passed_on)
    files = filter(os.path.isfile, map(os.path.expanduser, named))
    return [file for file in files if Path(os.path.realpath(file)).is_relative_to(folder)]


def protected_paths(private: Iterable[Path], servers: Iterable[McpServer]) -> dict[Path, str]:
    """Map each protected path, with its links unresolved, to words for what it is. `private` is the home and
    records."""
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
