"""The home folder's small files: written atomically under one lock, and read again when they change."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from actors.errors import UsageError
from orchestrator.machine import is_passing

T = TypeVar("T")

RECHECK_SECONDS = 0.5


class UnreadableNow(UsageError):
    """The error for a read that failed because the machine is short of something.

    That says nothing about the file, so the last reading of it stands.
    """


@contextmanager
def changing(home: Path) -> Iterator[None]:
    """Make the home folder, and keep other writers of its cards and keys out."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(home / "rates.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise UsageError(
            f"Can't write to the home folder {home}: {error.strerror}. Set ORCHESTRATOR_HOME to a writable folder."
        ) from None


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file durably, with mode 0600. A reader sees the old content or the new."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_text(path: Path, max_bytes: int) -> str | None:
    """Read a text file of at most `max_bytes`. Returns None if there is no such file."""
    try:
        with open(path, "rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise UsageError(f"{path} is over the limit of {max_bytes:,} bytes. Check that it is the right file.")
        return content.decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if is_passing(error):
            raise UnreadableNow(f"Can't read {path} just now: {error.strerror}. Try again.") from None
        raise UsageError(f"Can't read {path}: {error.strerror}. Check the path and its permissions.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


class Watched(Generic[T]):
    """The result of `load`, which runs again once the file at `path` has changed. Safe to share between threads."""

    def __init__(self, path: Path | None, load: Callable[[], T]) -> None:
        self._path = path
        self._load = load
        self._state = (self._stamp(), load())
        self._due = time.monotonic() + RECHECK_SECONDS

    def recent(self) -> T:
        """The cached value, which is at most `RECHECK_SECONDS` old."""
        return self._state[1] if time.monotonic() < self._due else self.latest()

    def latest(self) -> T:
        state, stamp = self._state, self._stamp()
        if stamp != state[0]:
            with suppress(UnreadableNow):
                state = self._state = (stamp, self._load())
        self._due = time.monotonic() + RECHECK_SECONDS
        return state[1]

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat() if self._path else None
        except OSError:
            return None
        return (status.st_ino, status.st_ctime_ns, status.st_size) if status else None
