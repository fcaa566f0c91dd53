"""A bounded walk over a folder's files that leaves out what git ignores."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from orchestrator.files.paths import raise_if_passing, repository_root

if TYPE_CHECKING:
    from orchestrator.files.globs import Globs

_MAX_IGNORE_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class _Rules:
    """One ignore file. `offset` is the length of its folder's path from the repository's root."""

    offset: int
    globs: "Globs"


class Walk:
    """One walk over a folder.

    Yields paths relative to the folder, with `/`. Afterwards, `stopped` names the limit that ended it early.
    """

    def __init__(self, folder: Path, max_files: int, max_seconds: float, skip: Callable[[str], bool] | None) -> None:
        self.stopped: Literal["max_files", "max_seconds"] | None = None
        self._files = self._walk(folder, max_files, max_seconds, skip)

    def __iter__(self) -> Iterator[str]:
        return self._files

    def __next__(self) -> str:
        return next(self._files)

    def _walk(
        self, folder: Path, max_files: int, max_seconds: float, skip: Callable[[str], bool] | None
    ) -> Iterator[str]:
        deadline = time.monotonic() + max_seconds
        start, inherited = _rules_above(folder)
        waiting = deque([("", inherited)])
        count = 0
        while waiting:
            prefix, rules = waiting.popleft()
            entries = _scan(os.path.join(folder, prefix), deadline)
            if entries is None:
                self.stopped = "max_seconds"
                return
            if ".gitignore" in entries:
                rules = _with_file(rules, folder / prefix / ".gitignore", len(start + prefix))
            for name in sorted(entries):
                if time.monotonic() > deadline:
                    self.stopped = "max_seconds"
                    return
                path = prefix + name
                is_folder = entries[name]
                if name == ".git" or _ignored(rules, start + path, is_folder) or (skip and skip(path)):
                    continue
                if is_folder:
                    waiting.append((path + "/", rules))
                elif count == max_files:
                    self.stopped = "max_files"
                    return
                else:
                    count += 1
                    yield path


def walk(
    folder: Path, *, max_files: int = 100_000, max_seconds: float = 5.0, skip: Callable[[str], bool] | None = None
) -> Walk:
    """Regular files, the shallowest first and by name within a folder. No link is followed or listed.

    Ignore files apply from the repository's root down. `skip` gets each relative path, and prunes a file or a folder.
    `max_seconds` includes the time that the caller takes between files.
    """
    return Walk(folder, max_files, max_seconds, skip)


def _scan(folder: str, deadline: float) -> dict[str, bool] | None:
    """Whether each entry is a folder, or None if time ran out. A folder that can't be read is empty."""
    entries = {}
    try:
        with os.scandir(folder) as scanner:
            for entry in scanner:
                if entry.is_file(follow_symlinks=False):
                    entries[entry.name] = False
                elif entry.is_dir(follow_symlinks=False):
                    entries[entry.name] = True
                if len(entries) % 1024 == 0 and time.monotonic() > deadline:
                    return None
    except OSError as error:
        raise_if_passing(error)
    return None if time.monotonic() > deadline else entries


def _rules_above(folder: Path) -> tuple[str, tuple[_Rules, ...]]:
    """The folder's path from the repository's root, and the rules that reach it from there."""
    root = repository_root(folder)
    rules = _with_file((), root / ".git" / "info" / "exclude", 0)
    prefix = ""
    for part in folder.relative_to(root).parts:
        rules = _with_file(rules, root / prefix / ".gitignore", len(prefix))
        prefix += part + "/"
        if _ignored(rules, prefix[:-1], True):
            # Whoever names an ignored folder wants to see inside it.
            rules = ()
    return prefix, rules


def _with_file(rules: tuple[_Rules, ...], path: Path, offset: int) -> tuple[_Rules, ...]:
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return rules
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = file.read(_MAX_IGNORE_BYTES).split("\n")
    except OSError as error:
        raise_if_passing(error)
        return rules
    from orchestrator.files.globs import Globs

    return (_Rules(offset, Globs(lines)), *rules)


def _ignored(rules: tuple[_Rules, ...], path: str, is_folder: bool) -> bool:
    for each in rules:
        verdict = each.globs.verdict(path[each.offset :], is_folder)
        if verdict is not None:
            return verdict
    return False
