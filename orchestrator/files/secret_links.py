"""Secrets under ordinary names: the files that a `.env` or its kin is a link to."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from orchestrator.files.paths import SECRET_FOLDERS, is_public, is_secret, is_secret_name, raise_if_passing

_MAX_SECONDS = 5
_CHEAP_SECONDS = 0.01
_REUSE_FACTOR = 50


@dataclass(frozen=True, slots=True)
class Linked:
    """The secrets that links in a folder lead to.

    `targets` are the real paths of the secrets, and `names` the links that gave them away.
    """

    targets: frozenset[Path] = frozenset()
    names: frozenset[Path] = frozenset()

    def covers(self, root: Path, path: PurePath | str) -> bool:
        return bool(self.targets) and not self.targets.isdisjoint((root / path, *(root / path).parents))


class SecretLinks:
    """A search for linked secrets, which is made anew for each call.

    In a large tree it looks less often, so that looking takes 2% of the time.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._found = Linked()
        self._good_until = 0.0

    def find(self) -> Linked:
        asked = time.monotonic()
        with self._lock:
            if asked > self._good_until:
                began = time.monotonic()
                found = _find_linked(self._root)
                # A target stays a secret once it is known, since a command can remove the link while it runs.
                self._found = Linked(found.targets | self._found.targets, found.names)
                seconds = time.monotonic() - began
                self._good_until = began + (seconds * _REUSE_FACTOR if seconds > _CHEAP_SECONDS else 0)
            return self._found


def _find_linked(root: Path) -> Linked:
    targets: set[Path] = set()
    names: set[Path] = set()
    inodes: set[int] = set()
    for entry, in_secret_folder in _entries(root):
        if entry.is_symlink():
            if _is_link_to_secret(path := Path(entry.path), in_secret_folder, root):
                names.add(path)
                targets.add(Path(os.path.realpath(path)))
        elif (in_secret_folder or is_secret_name(entry.name)) and _has_other_names(entry):
            inodes.add(entry.inode())
    if inodes:
        others = (entry for entry, _ in _entries(root) if entry.inode() in inodes and not is_secret_name(entry.name))
        targets.update(Path(entry.path) for entry in others)
    return Linked(frozenset(targets), frozenset(names))


def _is_link_to_secret(link: Path, in_secret_folder: bool, root: Path) -> bool:
    if not (in_secret_folder or is_secret(PurePath(link.parent.name, link.name))):
        return False
    target = Path(os.path.realpath(link))
    if os.path.isdir(target):  # A `.env` that is a folder is a virtual environment.
        return (in_secret_folder or link.name.casefold() in SECRET_FOLDERS) and not root.is_relative_to(target)
    is_hidden_anyway = target.is_relative_to(root) and is_secret_name(target.name)
    return os.path.isfile(target) and not is_public(target.name) and not is_hidden_anyway


def _has_other_names(entry: os.DirEntry[str]) -> bool:
    try:
        # pnpm links all files of the same content, so an empty `.npmrc` would stand for every empty file.
        return entry.is_file() and entry.stat().st_nlink > 1 and entry.stat().st_size > 0
    except FileNotFoundError:
        return False


def _entries(root: Path) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yield every entry but folders, the shallowest first, each with whether it is in a folder of secrets."""
    deadline = time.monotonic() + _MAX_SECONDS
    waiting = deque([(str(root), False)])
    while waiting and time.monotonic() < deadline:
        folder, is_secret_folder = waiting.popleft()
        try:
            with os.scandir(folder) as scanner:
                entries = list(scanner)
        except OSError as error:
            raise_if_passing(error)
            continue
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                yield entry, is_secret_folder
            elif entry.name != ".git":
                waiting.append((entry.path, is_secret_folder or entry.name.casefold() in SECRET_FOLDERS))
