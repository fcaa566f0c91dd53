"""Refusing to build a recorded agent from files that its own model may have changed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.files.file_check import FileCheck
from orchestrator.files.paths import route
from orchestrator.mcp.server import McpServer
from orchestrator.recipes.named_code import imported_files
from orchestrator.workspace.import_guard import guard_imports
from orchestrator.workspace.workspace import Workspace


@dataclass(frozen=True, slots=True, kw_only=True)
class Checks:
    """What was loaded from a workspace: `code` by --agent and --deps, and `servers` by --mcp-config.

    `writable` has every workspace that the session could change. Files elsewhere are the user's alone.
    """

    writable: tuple[str, ...] = ()
    code: FileCheck | None = None
    servers: FileCheck | None = None

    def verify(self, code_flags: str, server_flags: str) -> None:
        """Check the recorded files before anything is loaded. The flags, as the user would retype them, are for the
        error."""
        for check, flags in ((self.code, code_flags), (self.servers, server_flags)):
            for path in filter(check.has_changed, check.digests) if check else ():
                raise _refusal(flags, path)
        code = self.code or FileCheck()
        for folder in self.writable if code_flags else ():
            guard_imports(Path(folder), closed=True, check=code, refusal=partial(_refusal, code_flags))

    def after_loading(
        self, workspace: Workspace, own: Sequence[McpServer], named: Sequence[McpServer], flags: tuple[str, str]
    ) -> "Checks":
        """These checks, extended to the loaded files. `own` servers come from the agent's code, `named` from
        --mcp-config."""
        folder = clean_text(str(workspace.folder))
        writable = tuple(dict.fromkeys((*self.writable, folder))) if workspace.allow else self.writable
        code, servers = self.code, self.servers
        if flags[0] and writable:
            code = (code or FileCheck()).including(_within(writable, imported_files()))
        code = _with_servers(code, own, folder, writable, flags[0])
        servers = _with_servers(servers, named, folder, writable, flags[1])
        checks = replace(self, writable=writable, code=code, servers=servers)
        checks.verify(*flags)
        guard_imports(workspace.folder, closed=True, check=None)
        return checks


def _with_servers(
    check: FileCheck | None, servers: Sequence[McpServer], folder: str, writable: tuple[str, ...], flags: str
) -> FileCheck | None:
    from orchestrator.mcp.scripts import changed_near, server_files, server_scripts

    for server in servers:
        if files := _within((folder, *writable), server_files(server)):
            for script in _within(writable, server_scripts(server)):
                if check and (path := changed_near(Path(script), check)):
                    raise _refusal(flags, path)
            check = (check or FileCheck()).including(files)
    return check


def _within(folders: Sequence[str], paths: Iterable[str | Path]) -> list[str]:
    """The paths that lie in one of the folders, or are reached through a link there."""
    found = []
    for path in map(str, paths):
        real, links = route(Path(path))
        is_inside = any(each.is_relative_to(folder) for each in (real, *links) for folder in folders)
        if is_inside and clean_text(path) == path:
            found.append(path)
    return found


def _refusal(flags: str, path: str) -> UsageError:
    return UsageError(
        f"{path} has changed, and a model may have changed it, so it was not loaded. Read it. If it is as you want, "
        f"run the command again with {flags}. For a job, submit it again."
    )
