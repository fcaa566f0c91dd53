"""The bubblewrap sandbox: what a shell command can see and change."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from orchestrator.files.environments import active_environment
from orchestrator.files.git_files import linked_folders
from orchestrator.files.paths import route
from orchestrator.workspace.boundary import Boundary
from orchestrator.workspace.survey import Survey, may_hold_credential

# Nothing else of the machine is there at all: no home folder, and none of the sockets in /run and /tmp.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store")
_RESOLVER = "/run/systemd/resolve"
# Mounted after the folders that the operator names, so that none of those can show the real ones.
_KERNEL = ("--proc", "/proc", "--dev", "/dev")
_SYSTEM_SECRETS = ("shadow", "shadow-", "gshadow", "gshadow-", "environment", "ssh", "ssl/private", "pki/tls/private")
_GIT_SETTINGS = ("config", "config.worktree", "worktrees/*/config.worktree", "modules/**/config")


def find_bubblewrap(workspace: Path) -> str | None:
    """The path of bubblewrap, if it works here. Many containers have it and forbid its namespaces.

    One in the workspace, or among any project's own programs, may be a model's work and is passed over.
    """
    for folder in map(Path, filter(os.path.isabs, os.get_exec_path())):
        if not shutil.which(folder / "bwrap") or folder.name == ".bin" or os.path.exists(folder.parent / "pyvenv.cfg"):
            continue
        program, links = route(folder / "bwrap")
        if not _lies_in([workspace], program, *links):
            return str(program) if _works(str(program)) else None
    return None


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

    def bind(option: str, path: Path) -> None:
        # By descriptor, since another command could swap a link in for the path.
        with boundary.folder(path.relative_to(root).parent) as folder:
            name = "." if path == root else path.name
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        stack.callback(os.close, descriptor)
        descriptors.append(descriptor)
        options.extend([option, str(descriptor), str(path)])

    if network:
        options += ["--share-net", "--ro-bind-try", _RESOLVER, _RESOLVER]
    for name in _SYSTEM_SECRETS:
        if not os.path.islink(path := Path("/etc", name)):
            cover(path)
    user_home = Path(os.path.realpath(os.path.expanduser("~")))
    if covers_home := any(user_home.is_relative_to(folder) for folder in ("/opt", "/usr/home", "/usr/local")):
        cover(user_home)
    of_git = [path for worktree in (root, *readable) for path in linked_folders(worktree)]
    outside, links = _needed_outside(root, [*of_git, *active_environment(root)])

    def is_shown(path: Path) -> bool:
        in_system = _lies_in(list(map(Path, _SYSTEM)), path) and not (covers_home and path.is_relative_to(user_home))
        return in_system or _lies_in([root, *readable, *outside], path)

    for link in links:
        if not is_shown(link):
            options += ["--symlink", os.readlink(link), str(link)]
    for path in sorted({*outside, *readable}):
        options += ["--ro-bind", str(path), str(path)]
    options += ["--bind", str(root), str(root), *_KERNEL]

    # A mount point can't be renamed, so the way to these stays as it is.
    ways = {folder for path in found.placed for folder in path.parents if root in folder.parents}
    for folder in sorted(ways - found.read_only):
        if os.path.isdir(folder) and found.read_only.isdisjoint(folder.parents):
            bind("--bind-fd", folder)
    for path in _outermost(found.read_only):
        bind("--ro-bind-fd", path)
    hidden = {*found.hidden, *_private_paths(boundary)}
    if boundary.hide_secrets:
        settings = {file for folder in of_git for name in _GIT_SETTINGS for file in route(folder)[0].glob(name)}
        hidden.update(filter(may_hold_credential, filter(os.path.isfile, settings)))
    for path in _outermost(set(filter(is_shown, hidden))):
        cover(path)
    return [*options, "--remount-ro", "/", "--chdir", str(root)], descriptors


def _needed_outside(root: Path, needed: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The real places of those paths that lie outside the workspace, and the links that lead to them."""
    places, links = set(), set()
    for real, on_the_way in map(route, needed):
        if os.path.exists(real) and not real.is_relative_to(root):
            places.add(real)
            links.update(on_the_way)
    return _outermost(places), sorted(links)


def _outermost(paths: Collection[Path]) -> list[Path]:
    return sorted(path for path in paths if not any(folder in paths for folder in path.parents))


def _lies_in(folders: Collection[Path], *paths: Path) -> bool:
    return any(path.is_relative_to(folder) for path in paths for folder in folders)


def _private_paths(boundary: Boundary) -> list[Path]:
    beside = [path for record in boundary.records for path in record.parent.glob("*")]
    return [boundary.home, *(path for path in beside if boundary.is_private(str(path)))]
