"""The bubblewrap sandbox: what a shell command can see and change."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from orchestrator.tools.boundary import Boundary
from orchestrator.tools.paths import SECRET_FOLDERS, is_secret_name
from orchestrator.tools.tool import ToolError

# Nothing else of the machine is there at all: no home folder, and none of the sockets in /run and /tmp.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store")
_RESOLVER = "/run/systemd/resolve"
# Mounted after the folders that the operator names, so that none of those can show the real ones.
_KERNEL = ("--proc", "/proc", "--dev", "/dev")
_SYSTEM_SECRETS = ("shadow", "shadow-", "gshadow", "gshadow-", "environment", "ssh", "ssl/private", "pki/tls/private")
_GIT_CREDENTIAL = re.compile(rb"https?://[^/\s]*@|extraheader|password|token|helper", re.IGNORECASE)
_MAX_COVERED = 2000
_SURVEY_SECONDS = 30


def find_bubblewrap() -> str | None:
    """Its path, if it works here. Many containers have it and forbid its namespaces."""
    program = shutil.which("bwrap")
    return program if program and _works(program) else None


@functools.cache
def _works(program: str) -> bool:
    descriptor = os.open("/usr", os.O_RDONLY)
    try:
        trial = [program, *_isolation(), *_KERNEL, "--ro-bind-fd", str(descriptor), "/tmp/trial", "/bin/sh", "-c", ":"]
        subprocess.run(
            trial, stdin=subprocess.DEVNULL, capture_output=True, env={}, pass_fds=[descriptor], timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return False
    finally:
        os.close(descriptor)
    return True


def _isolation() -> list[str]:
    options = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    for folder in _SYSTEM:
        options += ["--ro-bind-try", folder, folder]
    return [*options, "--tmpfs", "/tmp", "--dir", "/tmp/home"]


@dataclass(slots=True)
class Survey:
    """What needs protecting in the workspace just now, by paths from its root."""

    hidden: list[PurePath] = field(default_factory=list)
    repositories: list[PurePath] = field(default_factory=list)


def survey(boundary: Boundary) -> Survey:
    """Look at every file, since secrets are usually among those that git ignores."""
    found = Survey()
    deadline = time.monotonic() + _SURVEY_SECONDS
    waiting = [str(boundary.root)]
    while waiting:
        if time.monotonic() > deadline or len(found.hidden) + len(found.repositories) > _MAX_COVERED:
            raise ToolError("The command was not run: the workspace is too large to hide its secrets from it.")
        folder = waiting.pop()
        try:
            with os.scandir(folder) as scanner:
                entries = [entry for entry in scanner if not entry.is_symlink()]
        except FileNotFoundError:
            continue
        except OSError:
            # A command could make it readable again.
            found.hidden.append(PurePath(folder).relative_to(boundary.root))
            continue
        for entry in entries:
            if boundary.is_private(entry.path) or (boundary.hide_secrets and _holds_secrets(entry, boundary)):
                found.hidden.append(PurePath(entry.path).relative_to(boundary.root))
                continue
            if entry.name == ".git":
                found.repositories.append(PurePath(entry.path).relative_to(boundary.root))
            if entry.is_dir():
                waiting.append(entry.path)
    return found


def _holds_secrets(entry: os.DirEntry[str], boundary: Boundary) -> bool:
    name = entry.name.casefold()
    if entry.is_dir():
        return name in SECRET_FOLDERS
    if not entry.is_file():
        return True  # A socket or a pipe leads to a process outside.
    if name == "config" and "/.git/" in entry.path:
        # Git needs its settings, so they are hidden only if they may hold a credential.
        try:
            return bool(_GIT_CREDENTIAL.search(boundary.read(PurePath(entry.path).relative_to(boundary.root))))
        except (OSError, ToolError):
            return True
    if name in ("config.json", "hosts.yml"):
        return boundary.is_hidden(PurePath(entry.path).relative_to(boundary.root))
    return is_secret_name(name)


def sandbox_options(
    boundary: Boundary, found: Survey, network: bool, readable: Sequence[Path], stack: contextlib.ExitStack
) -> tuple[list[str], list[int]]:
    """Bubblewrap's options and the descriptors that they name, which stay open until the stack closes."""
    root = boundary.root
    options = _isolation()
    descriptors = []
    empty = stack.enter_context(tempfile.NamedTemporaryFile()).name  # noqa: SIM115

    def cover(path: Path) -> None:
        if os.path.isdir(path):
            options.extend(["--tmpfs", str(path)])
        elif os.path.exists(path):
            options.extend(["--ro-bind", empty, str(path)])

    def bind(option: str, path: PurePath) -> None:
        # By descriptor, since another command could swap a link in for the path.
        with boundary.folder(path.parent) as folder:
            descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        stack.callback(os.close, descriptor)
        descriptors.append(descriptor)
        options.extend([option, str(descriptor), str(root / path)])

    if network:
        options += ["--share-net", "--ro-bind-try", _RESOLVER, _RESOLVER]
    for name in _SYSTEM_SECRETS:
        if not os.path.islink(path := Path("/etc", name)):
            cover(path)
    user_home = Path(os.path.realpath(os.path.expanduser("~")))
    if any(user_home.is_relative_to(folder) for folder in ("/opt", "/usr/home", "/usr/local")):
        cover(user_home)
    for path in readable:
        options += ["--ro-bind", str(path), str(path)]
    options += ["--bind", str(root), str(root), *_KERNEL]

    # A mount point can't be renamed. These are hidden by their place, so the way to them must stay as it is.
    placed = [path for path in found.hidden if boundary.is_private(str(root / path)) or not is_secret_name(path.name)]
    for folder in sorted({parent for path in placed for parent in path.parents[:-1] if ".git" not in path.parts}):
        bind("--bind-fd", folder)
    for repository in sorted(found.repositories):
        bind("--ro-bind-fd", repository)
    for hidden in found.hidden:
        cover(root / hidden)
    for private in _private_paths(boundary):
        shown = any(private.is_relative_to(str(folder)) for folder in (*_SYSTEM, *readable))
        if shown and not private.is_relative_to(root):
            cover(private)
    return [*options, "--remount-ro", "/", "--chdir", str(root)], descriptors


def _private_paths(boundary: Boundary) -> list[Path]:
    beside = [path for record in boundary.records for path in record.parent.glob("*")]
    return [boundary.home, *(path for path in beside if boundary.is_private(str(path)))]
