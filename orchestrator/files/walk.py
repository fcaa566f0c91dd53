"""A bounded walk over a folder's files that leaves out what git ignores."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from orchestrator.files.paths import raise_if_passing, repository_root

if TYPE_CHECKING:
    from orchestrator.files.globs import Globs

_MAX_IGNORE_BYTES = 64 * 1024


class _Rules(NamedTuple):
    """One ignore file. `offset` is the length of its folder's path from the repository's root."""

    offset: int
    globs: "Globs"


class _Listing(NamedTuple):
    """The paths of the `files` and `folders` that are left of one folder's `entries` under some `rules`.

    `start` is the path of the walk's own folder from the repository's root.
    """

    entries: dict[str, bool]
    rules: tuple[_Rules, ...]
    start: str
    files: list[str]
    folders: list[str]


@dataclass(slots=True)
class Trail:
    """What one walk worked out, for the next one that has the same folder and the same `skip`.

    That one still lists every folder and reads every ignore file. It saves only the matching, where both are the same.
    """

    listings: dict[str, _Listing] = field(default_factory=dict)
    globs: dict[str, "Globs"] = field(default_factory=dict)


class Walk:
    """One walk over a folder's regular files, the shallowest first and by name within a folder.

    It yields paths relative to the folder, with `/`, and neither follows nor lists a link. Afterwards, `stopped` names
    the limit that ended it early. `max_seconds` includes the time that the caller takes between files.

    Ignore files apply from the repository's root down. `skip` gets each relative path, and prunes a file or a folder.
    Given `earlier`, it leaves a `trail` too.
    """

    def __init__(
        self,
        folder: Path,
        *,
        max_files: int = 100_000,
        max_seconds: float = 5.0,
        skip: Callable[[str], bool] | None = None,
        earlier: Trail | None = None,
    ) -> None:
        self.stopped: Literal["max_files", "max_seconds"] | None = None
        self.trail = Trail()
        self._earlier = earlier or Trail()
        self._leaves_trail = earlier is not None
        self._skip = skip
        self._files = self._walk(folder, max_files, max_seconds)

    def __iter__(self) -> Iterator[str]:
        return self._files

    def __next__(self) -> str:
        return next(self._files)

    def _walk(self, folder: Path, max_files: int, max_seconds: float) -> Iterator[str]:
        deadline = time.monotonic() + max_seconds
        start, inherited = self._rules_above(folder)
        waiting = deque([("", inherited)])
        while waiting:
            prefix, rules = waiting.popleft()
            if (entries := _scan(os.path.join(folder, prefix), deadline)) and ".gitignore" in entries:
                rules = self._with_file(rules, folder / prefix / ".gitignore", len(start + prefix))
            listing = self._earlier.listings.get(prefix)
            if listing is None or listing[:3] != (entries, rules, start):
                listing = None if entries is None else self._listing(entries, rules, start, prefix, deadline)
            if listing is None:
                self.stopped = "max_seconds"
                return
            if self._leaves_trail:
                self.trail.listings[prefix] = listing
            waiting += [(path, rules) for path in listing.folders]
            for path in listing.files[:max_files]:
                if time.monotonic() > deadline:
                    self.stopped = "max_seconds"
                    return
                yield path
            if (max_files := max_files - len(listing.files)) < 0:
                self.stopped = "max_files"
                return

    def _listing(
        self, entries: dict[str, bool], rules: tuple[_Rules, ...], start: str, prefix: str, deadline: float
    ) -> _Listing | None:
        """Build one folder's listing. Returns None if time ran out."""
        listing, skip = _Listing(entries, rules, start, [], []), self._skip
        for name in sorted(entries):
            if time.monotonic() > deadline:
                return None
            path, is_folder = prefix + name, entries[name]
            if name == ".git" or (skip and skip(path)) or _ignored(rules, start + path, is_folder):
                continue
            if is_folder:
                listing.folders.append(path + "/")
            else:
                listing.files.append(path)
        return listing

    def _rules_above(self, folder: Path) -> tuple[str, tuple[_Rules, ...]]:
        """The folder's path from the repository's root, and the rules that reach it from there."""
        root = repository_root(folder)
        rules = self._with_file((), root / ".git" / "info" / "exclude", 0)
        prefix = ""
        for part in folder.relative_to(root).parts:
            rules = self._with_file(rules, root / prefix / ".gitignore", len(prefix))
            prefix += part + "/"
            if _ignored(rules, prefix[:-1], True):
                # Whoever names an ignored folder wants to see inside it.
                rules = ()
        return prefix, rules

    def _with_file(self, rules: tuple[_Rules, ...], path: Path, offset: int) -> tuple[_Rules, ...]:
        try:
            if not stat.S_ISREG(path.lstat().st_mode):
                return rules
            with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                text = file.read(_MAX_IGNORE_BYTES)
        except OSError as error:
            raise_if_passing(error)
            return rules
        if all(line.startswith("#") or not line for line in text.split("\n")):  # As git's own `exclude` is.
            return rules
        from orchestrator.files.globs import Globs

        globs = self.trail.globs.get(text) or self._earlier.globs.get(text) or Globs(text.split("\n"))
        self.trail.globs[text] = globs
        return (_Rules(offset, globs), *rules)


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


def _ignored(rules: tuple[_Rules, ...], path: str, is_folder: bool) -> bool:
    for offset, globs in rules:
        verdict = globs.verdict(path[offset:], is_folder)
        if verdict is not None:
            return verdict
    return False
