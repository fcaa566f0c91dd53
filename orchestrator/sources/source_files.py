"""What an orchestrator remembers of its workspaces' source files, so that a later session reads only what changed.

It is all in memory. Each session still lists every folder, and checks each file that it would have read.
"""

import os
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from orchestrator.files.secret_links import SecretLinks
from orchestrator.files.walk import Trail
from orchestrator.sources.definitions import Definition
from orchestrator.sources.repository import Repository, read_text

MAX_FILE_CHARACTERS = 512 * 1024
MAX_BYTES = 128 * 1024 * 1024
# An edit in the same tick of a file system's clock, which may last two seconds, can leave a file's times as they were.
SETTLING_NS = 3 * 10**9
_MAX_TERMS = 64
_MINIFIED_LINE_CHARACTERS = 500
# Rough sizes, for the bound on memory.
_FILE_BYTES = 4096
_PATH_BYTES = 400
_IGNORE_FILE_BYTES = 256 * 1024
_FOLDER_BYTES = 256 * 1024


class SourceFile:
    """The beginning of one file, and what has been worked out from it. With no `stamp`, it must be read again."""

    __slots__ = ("_found", "_lowered", "definitions", "is_minified", "stamp", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.is_minified = len(text) > _MINIFIED_LINE_CHARACTERS * (text.count("\n") + 10)
        self.stamp: tuple[int, ...] | None = None
        self.definitions: list[Definition] | None = None
        self._lowered = text.lower()
        self._found: dict[str, bool] = {}

    def has(self, term: str) -> bool:
        """Whether the file contains the term, in any letter case."""
        if (found := self._found.get(term)) is None:
            if len(self._found) == _MAX_TERMS:
                self._found.clear()
            found = self._found[term] = term in self._lowered
        return found


@dataclass(slots=True)
class SourceFiles:
    """The known files of one folder. `walked` has all that the last walk gave, and `paths` the source files.

    Each of those comes with its lower case, and the score that it has for any prompt.
    """

    folder: Path
    trail: Trail = field(default_factory=Trail)
    walked: list[str] = field(default_factory=list)
    paths: dict[str, tuple[str, float]] = field(default_factory=dict)
    files: dict[str, SourceFile] = field(default_factory=dict)

    def read(self, path: str) -> SourceFile:
        """Read a source file, from the cache if it hasn't changed. Raises `Unreadable`."""
        place, known = f"{self.folder}/{path}", self.files.get(path)
        try:
            status = os.lstat(place)
            stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino, status.st_dev)
        except OSError:
            stamp = None
        if known and stamp and known.stamp == stamp:
            return known
        is_settled = stamp and max(stamp[:2]) < time.time_ns() - SETTLING_NS  # noqa: TID251 - compared with files' times
        self.files.pop(path, None)
        text = read_text(place, MAX_FILE_CHARACTERS)
        file = self.files[path] = known if known and known.text == text else SourceFile(text)
        file.stamp = stamp if is_settled else None
        return file

    def size_bytes(self) -> int:
        """Estimate the memory in use. Text is kept as it is and in lower case, and counted once more for its
        definitions."""
        texts = sum(3 * file.text.__sizeof__() + _FILE_BYTES for file in self.files.values())
        entries = sum(len(listing.entries) + 1 for listing in self.trail.listings.values())
        return _FOLDER_BYTES + texts + _PATH_BYTES * entries + _IGNORE_FILE_BYTES * len(self.trail.globs)


class KnownFolders:
    """The folders that were used last, up to about `MAX_BYTES`. Threads share it."""

    def __init__(self) -> None:
        self._secret_links = lru_cache(maxsize=64)(SecretLinks)
        self._lock = threading.Lock()
        self._folders: dict[Hashable, tuple[threading.Lock, SourceFiles]] = {}
        self._sizes: dict[Hashable, int] = {}

    def repository(self, folder: Path, home: Path | None) -> Repository:
        """The repository around a folder. Linked secrets are sought once per root, not once for every session."""
        return replace(Repository.around(folder, home), secret_links=self._secret_links)

    @contextmanager
    def using(self, folder: Path, home: Path) -> Iterator[SourceFiles]:
        """Lend a folder's files to one thread at a time, so that sessions which begin together parse a file once."""
        key = (folder, home)
        with self._lock:
            kept = self._folders.pop(key, None)
            turn, files = self._folders[key] = kept or (threading.Lock(), SourceFiles(folder))
        with turn:
            try:
                yield files
            finally:
                self._keep_within_bound(key, files.size_bytes())

    def _keep_within_bound(self, used: Hashable, size_bytes: int) -> None:
        with self._lock:
            if used in self._folders:
                self._sizes[used] = size_bytes
            while sum(self._sizes.values()) > MAX_BYTES:
                del self._folders[oldest := next(iter(self._folders))]
                self._sizes.pop(oldest, None)
