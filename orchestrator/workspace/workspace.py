"""A folder that an agent works in: the tools that it gets there, and the context that it takes from there."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.errors import UsageError
from actors.messages import Tier
from actors.ports import Source
from orchestrator.files.paths import existing_folder
from orchestrator.home import PathArg
from orchestrator.tools.function import check_tier
from orchestrator.tools.tool import Tool

if TYPE_CHECKING:
    from orchestrator.sources.instructions import Instructions
    from orchestrator.workspace.boundary import Boundary

PERMISSIONS = ("write", "edit", "shell")
SOURCES = ("instructions", "skills", "outlines")


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceLimits:
    """The limits on a workspace's tools and sources.

    `source_bytes` and `source_entries` set a source's ceilings by its name: instructions, skills or outlines.
    """

    max_file_bytes: int = 32 * 1024 * 1024
    max_files: int = 200_000
    search_seconds: float = 20
    shell_seconds: float = 120
    source_bytes: Mapping[str, int] = field(default_factory=dict, hash=False)
    source_entries: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("max_file_bytes", "max_files"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UsageError(f"{name} must be a whole number above 0, not {value!r}.")
        for name in ("search_seconds", "shell_seconds"):
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value < math.inf:
                raise UsageError(f"{name} must be a number above 0, not {value!r}.")
        if not isinstance(self.source_bytes, Mapping) or not isinstance(self.source_entries, Mapping):
            raise UsageError('source_bytes and source_entries give a ceiling by source, such as {"outlines": 4096}.')
        for source, ceiling in (*self.source_bytes.items(), *self.source_entries.items()):
            if source not in SOURCES:
                raise UsageError(f"A workspace has no source {source!r}. Its sources are {', '.join(SOURCES)}.")
            if type(ceiling) is not int or ceiling < 0:
                raise UsageError(f"A ceiling of {source} must be a whole number, 0 or more, not {ceiling!r}.")


@dataclass(frozen=True, slots=True, init=False)
class Workspace:
    """A folder that an agent works in.

    Gives read, list and search, and those of write, edit and shell that `allow` names. `trust` is the tier of all that
    comes from the folder. `shell_readable` names more folders for the sandbox to show, such as a toolchain's, and
    `shell_env` more variables for commands.
    """

    folder: Path
    allow: tuple[str, ...]
    trust: Tier
    limits: WorkspaceLimits
    hide_secrets: bool
    shell_network: bool
    shell_readable: tuple[Path, ...]
    shell_env: Mapping[str, str] = field(repr=False, hash=False)

    def __init__(
        self,
        folder: PathArg,
        allow: Collection[str] = (),
        trust: Tier = "workspace",
        *,
        limits: WorkspaceLimits | None = None,
        hide_secrets: bool = True,
        shell_network: bool = False,
        shell_readable: Sequence[PathArg] = (),
        shell_env: Mapping[str, str] | None = None,
    ) -> None:
        check_tier(trust)
        if isinstance(shell_readable, str | os.PathLike):
            shell_readable = [shell_readable]
        shell_env = shell_env or {}
        if not isinstance(shell_env, Mapping) or not all(
            isinstance(it, str) for it in (*shell_env, *shell_env.values())
        ):
            raise UsageError("shell_env must map names to strings.")
        if not isinstance(limits, WorkspaceLimits | None):
            raise UsageError("limits must be a WorkspaceLimits, such as WorkspaceLimits(shell_seconds=300).")
        # The text "false", as from a variable, would turn the network on.
        for name, switch in {"hide_secrets": hide_secrets, "shell_network": shell_network}.items():
            if not isinstance(switch, bool):
                raise UsageError(f"{name} must be True or False, not {switch!r}.")
        values = {
            "folder": existing_folder(folder, "The workspace"),
            "allow": _permissions(allow),
            "trust": trust,
            "limits": limits or WorkspaceLimits(),
            "hide_secrets": hide_secrets,
            "shell_network": shell_network,
            "shell_readable": tuple(existing_folder(each, "In shell_readable,") for each in shell_readable),
            "shell_env": dict(shell_env),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def tools(self, home: Path, record: PathArg | None = None, beside: Iterable[object] = ()) -> Sequence[Tool[Any]]:
        """The workspace's tools. None can reach `home`, `record` or the file that ORCHESTRATOR_RECORD names.

        `beside` has the agent's other tools and its sources, whose files are kept from these tools too.
        """
        from orchestrator.files.file_check import FileCheck
        from orchestrator.workspace.import_guard import guard_imports

        # First, since the tools import libraries of their own.
        guard_imports(self.folder, closed=self.trust == "untrusted", check=FileCheck() if self.allow else None)
        from orchestrator.sources.nested import with_nested_instructions
        from orchestrator.workspace.reading import reading_tools
        from orchestrator.workspace.shell import shell_tool
        from orchestrator.workspace.writing import edit_tool, write_tool

        boundary = self._boundary(home, record, list(beside))
        if boundary.is_private(str(self.folder)):
            raise UsageError(f"The workspace {self.folder} is inside the orchestrator's home. Choose another folder.")
        reading = reading_tools(boundary, self.trust, self.limits.max_files, self.limits.search_seconds)
        changing = []
        if "write" in self.allow:
            changing.append(write_tool(boundary, self.trust))
        if "edit" in self.allow:
            changing.append(edit_tool(boundary, self.trust))
        if "shell" in self.allow:
            changing.append(
                shell_tool(
                    boundary,
                    self.trust,
                    seconds=self.limits.shell_seconds,
                    network=self.shell_network,
                    readable=self.shell_readable,
                    env=self.shell_env,
                )
            )
        # A model that edits a file and runs the tests in one reply means them in that order.
        tools = [*reading, *(replace(each, alone=True) for each in changing)]
        return with_nested_instructions(tools, self._instructions(home))

    def sources(self, home: Path) -> Sequence[Source]:
        from orchestrator.sources.outlines import Outlines
        from orchestrator.sources.skills import Skills

        return (
            self._instructions(home),
            Skills(self.folder, self.trust, home=home, **self._ceilings("skills")),
            Outlines(self.folder, self.trust, home=home, **self._ceilings("outlines")),
        )

    def _boundary(self, home: Path, record: PathArg | None, beside: list[object]) -> "Boundary":
        from orchestrator.files.secret_links import SecretLinks
        from orchestrator.mcp.scripts import watch_scripts
        from orchestrator.mcp.server import McpServer
        from orchestrator.sources.memory import Memory
        from orchestrator.workspace.boundary import Boundary
        from orchestrator.workspace.protected import credential_files, protected_paths

        variable = os.environ.get("ORCHESTRATOR_RECORD", "").strip()
        notes = [each.path for each in beside if isinstance(each, Memory)]
        logins = credential_files(self.folder, self.shell_env) if self.hide_secrets else []
        named = [os.fspath(each) for each in (home, record, variable, *notes, *logins) if each]
        private = [Path(os.path.expanduser(each)).absolute() for each in named if "://" not in each]
        real_home, *records = (Path(os.path.realpath(each)) for each in private)
        servers = [each for each in beside if isinstance(each, McpServer)]
        if self.allow:
            watch_scripts(self.folder, servers)
        protected = protected_paths(private, servers)
        max_bytes, links = self.limits.max_file_bytes, SecretLinks(self.folder)
        return Boundary(self.folder, real_home, tuple(records), self.hide_secrets, max_bytes, protected, links)

    def _instructions(self, home: Path) -> "Instructions":
        from orchestrator.sources.instructions import Instructions
        from orchestrator.sources.source_files import KnownFolders

        return Instructions(self.folder, self.trust, home=home, known=KnownFolders(), **self._ceilings("instructions"))

    def _ceilings(self, source: str) -> dict[str, Any]:
        given = {"max_bytes": self.limits.source_bytes, "max_entries": self.limits.source_entries}
        return {name: ceilings[source] for name, ceilings in given.items() if source in ceilings}


def _permissions(allow: Collection[str]) -> tuple[str, ...]:
    given = allow if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow or ""]
    names = {name for each in given for name in str(each).lower().replace(",", " ").split()}
    if unknown := sorted(names - {*PERMISSIONS, "read", "list", "search"}):
        raise UsageError(f"Can't allow {', '.join(unknown)}. Choose among {', '.join(PERMISSIONS)}.")
    return tuple(name for name in PERMISSIONS if name in names)
