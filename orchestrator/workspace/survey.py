"""Looking a workspace over: before a command, for what to keep from it, and after, for what it must not leave."""

import contextlib
import os
import re
import secrets
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.files.git_files import (
    is_git_folder,
    is_plain,
    linked_folders,
    names_in,
    repositories_over,
    used_by_git,
)
from orchestrator.files.paths import SECRET_FOLDERS, is_secret_name, raise_if_passing, route
from orchestrator.tools.tool import ToolError
from orchestrator.workspace.boundary import Boundary

_GIT_CREDENTIAL = re.compile(rb"https?://[^/\s]*@|extraheader|password|token|helper", re.IGNORECASE)
_MAX_COVERED = 2000
_SURVEY_SECONDS = 30


@dataclass(slots=True)
class Survey:
    """What needs protecting in the workspace just now, by real paths.

    Mounts keep a command from what is `hidden` or `read_only`, and from moving the folders above what is `placed`.
    No mount can hold a link or a name that is not there, so `links` and `absent` are checked after the command.
    """

    hidden: set[Path] = field(default_factory=set)
    read_only: set[Path] = field(default_factory=set)
    placed: set[Path] = field(default_factory=set)
    links: dict[Path, str] = field(default_factory=dict)
    absent: set[Path] = field(default_factory=set)


def survey(boundary: Boundary) -> Survey:
    """Look at every file, since secrets are usually among those that git ignores."""
    root = boundary.root
    if boundary.home.is_relative_to(root):  # Or a command could make it, and write the operator's instructions.
        boundary.home.mkdir(0o700, parents=True, exist_ok=True)
    hidden, repositories = _scan(boundary)
    linked = boundary.linked_secrets()
    found = Survey(hidden | linked.targets)
    found.placed = {path for path in hidden if boundary.is_private(str(path)) or not is_secret_name(path.name)}
    found.placed |= linked.targets
    of_git = [path for each in (*repositories, *repositories_over(root)) for path in used_by_git(each)]
    for path in {*boundary.protected, *of_git, *linked.names}:
        real, links = route(path)
        found.links |= {link: os.readlink(link) for link in links if link.is_relative_to(root)}
        if root in real.parents and not boundary.is_private(str(real)) and path not in linked.names:
            (found.read_only if os.path.exists(real) else found.absent).add(real)
    found.read_only |= repositories & {root}
    # No command can change these, so a change there is the user's own, and stays.
    found.absent = {path for path in found.absent if found.read_only.isdisjoint(path.parents)}
    found.links = {link: target for link, target in found.links.items() if found.read_only.isdisjoint(link.parents)}
    found.placed |= {*found.read_only, *found.links}
    return found


def _scan(boundary: Boundary) -> tuple[set[Path], set[Path]]:
    """What to hide, and the repositories."""
    hidden: set[Path] = set()
    repositories: set[Path] = set()
    deadline = time.monotonic() + _SURVEY_SECONDS
    waiting = [str(boundary.root)]
    while waiting:
        if time.monotonic() > deadline or len(hidden) + len(repositories) > _MAX_COVERED:
            raise ToolError("The command was not run: the workspace is too large to hide its secrets from it.")
        folder = waiting.pop()
        try:
            entries = _entries(folder)
        except OSError:
            hidden.add(Path(folder))  # A command could make it readable again.
            continue
        repositories.update(_repositories(folder, entries))
        for entry in entries:
            if entry.is_symlink():
                continue
            if boundary.is_private(entry.path) or (boundary.hide_secrets and _holds_secrets(entry, boundary)):
                hidden.add(Path(entry.path))
            elif entry.is_dir():
                waiting.append(entry.path)
    return hidden, repositories


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scanner:
            return list(scanner)
    except FileNotFoundError:
        return []


def _repositories(folder: str, entries: list[os.DirEntry[str]]) -> list[Path]:
    found = [Path(entry.path) for entry in entries if entry.name.casefold() == ".git"]
    return [*found, Path(folder)] if is_git_folder(entry.name for entry in entries) else found


def _holds_secrets(entry: os.DirEntry[str], boundary: Boundary) -> bool:
    name = entry.name.casefold()
    if entry.is_dir():
        return name in SECRET_FOLDERS
    if not entry.is_file():
        return True  # A socket or a pipe leads to a process outside.
    if name in ("config", "config.worktree"):
        path = Path(entry.path)
        return (".git" in path.parts or is_git_folder(names_in(path.parent))) and may_hold_credential(path)
    if name in ("config.json", "hosts.yml"):
        return boundary.is_hidden(Path(entry.path).relative_to(boundary.root))
    return is_secret_name(name)


def may_hold_credential(git_config: Path) -> bool:
    """Git needs its config file, so the file is hidden only if it may hold a credential."""
    try:
        with open(os.open(git_config, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return bool(_GIT_CREDENTIAL.search(file.read(1024 * 1024) or b""))
    except OSError:
        return True


def put_right(boundary: Boundary, found: Survey) -> list[str]:
    """Undo what a command did that mounts can't prevent, and say so in sentences. Nothing is deleted."""
    root, said = boundary.root, []
    kept = {link for link, target in found.links.items() if os.path.islink(link) and os.readlink(link) == target}
    for repository in _new_repositories(root, {*found.read_only, *found.hidden, *kept}):
        if os.path.lexists(repository) and not (is_plain(repository) or _is_harmless_file(repository, found)):
            _disable(boundary, repository)
            said.append(
                f"The new repository {repository.relative_to(root)} has hooks or settings that git could run "
                "outside the sandbox, so it was disabled by renaming."
            )
    for link in found.links.keys() - kept:
        _set_aside(boundary, link, link_to=found.links[link])
        said.append(f"{link.relative_to(root)} is a protected link, so it was put back.")
    for path in found.absent:
        if os.path.lexists(made := next(iter(route(path)[1]), path)) and root in made.parents:
            name = _set_aside(boundary, made)
            said.append(f"{made.relative_to(root)} would be used outside the sandbox, so it is now named {name}.")
    return said


def _new_repositories(root: Path, known: Iterable[Path]) -> list[Path]:
    """The deepest first. It has no limit, which a command could pass on purpose."""
    skipped = set(map(str, known))
    found: set[Path] = set()
    waiting = [str(root)]
    while waiting:
        if (folder := waiting.pop()) in skipped:
            continue
        try:
            if not os.access(folder, os.R_OK | os.X_OK):  # Git can use a folder that can't be listed.
                os.chmod(folder, os.stat(folder).st_mode | stat.S_IRUSR | stat.S_IXUSR)
            entries = _entries(folder)
        except OSError as error:
            raise_if_passing(error)
            continue
        found.update(_repositories(folder, entries))
        waiting += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return sorted((path for path in found if str(path) not in skipped), reverse=True)


def _is_harmless_file(repository: Path, found: Survey) -> bool:
    """Whether a `.git` file is an empty marker, as in uv's cache, or that of the user's new worktree or submodule.

    Those have a new folder inside a `.git` that commands can't write, so only the user can have added it.
    """
    try:
        status = os.lstat(repository)
    except OSError:
        return False
    if repository.name != ".git" or not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        return False
    if not (folders := linked_folders(repository.parent)):
        return status.st_size == 0
    own, links = route(folders[-1])
    is_in_git = any(folder.name == ".git" and folder in found.read_only for folder in own.parents)
    return is_in_git and own not in found.read_only and not links


def _disable(boundary: Boundary, repository: Path) -> None:
    """Disable a repository by moving its HEAD aside. `git init` would revive a `.git`, so that is moved too."""
    for name in () if os.path.islink(repository) else names_in(repository):
        if name.casefold() == "head":
            _set_aside(boundary, repository / name)
    if repository.name.casefold() == ".git":
        _set_aside(boundary, repository)


def _set_aside(boundary: Boundary, path: Path, link_to: str | None = None) -> str:
    name = f"{path.name}.disabled-{secrets.token_hex(4)}"
    # Another command may be moving things meanwhile.
    with contextlib.suppress(FileNotFoundError), boundary.folder(path.parent.relative_to(boundary.root)) as folder:
        if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
            os.fchmod(folder, mode | stat.S_IWUSR)
        if os.path.lexists(path):
            os.rename(path.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        if link_to is not None:
            os.symlink(link_to, path.name, dir_fd=folder)
    return name
