"""Telling whether a file is still as it was when the user named it."""

import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True, slots=True)
class FileCheck:
    """A record of files as they were when the user named them.

    The SHA-256 of each file that was read at `named_at_ns`. Any other file must be older than that.
    """

    named_at_ns: int = field(default_factory=time.time_ns, compare=False)  # noqa: TID251 - compared with files' times
    digests: dict[str, str] = field(default_factory=dict)

    def including(self, paths: Iterable[str | Path]) -> "FileCheck":
        added = {path: _digest(path) for path in map(str, paths) if path not in self.digests}
        return replace(self, digests=added | self.digests)

    def has_changed(self, path: str) -> bool:
        if path in self.digests:
            return _digest(path) != self.digests[path]
        try:
            # Unlike the time of modification, this one can't be set.
            return max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns) > self.named_at_ns
        except OSError:
            return True


def _digest(path: str) -> str:
    try:
        if not os.path.isfile(path):  # Opening a pipe would block.
            return ""
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
