"""Each orchestrator on a SQLite record locks a file of its own. The kernel frees the lock when the process dies."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from actors.errors import RecordError
from orchestrator.forking import open_privately

_POLL_SECONDS = 0.01


class _Descriptor:
    """An open file or folder, which can be locked."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self._number = [os.open(path, flags, 0o600)]  # In a list, so that only one of two threads can close it.

    def fileno(self) -> int:
        return next(iter(self._number), -1)

    def close(self) -> None:
        with suppress(IndexError):
            os.close(self._number.pop())


class ProcessLocks:
    """The folder of lock files beside a SQLite record, and this process's own file there."""

    def __init__(self, record: Path) -> None:
        self._folder = Path(f"{record}-owners")
        self._process = ""
        self._file: _Descriptor | None = None

    @contextmanager
    def opening(self, wait_seconds: float) -> Iterator[None]:
        """Lets one process at a time set the record up, and clears the files of the dead."""
        with self._folder_locked(wait_seconds):
            yield
            for path in self._folder.iterdir():
                if not self.is_alive(path.name):
                    path.unlink(missing_ok=True)
            self._take()

    def current(self) -> str:
        """This process's lock name. If its file was deleted, others take that name for dead, so we take a new one."""
        if self._file is None or not os.fstat(self._file.fileno()).st_nlink:
            with self._folder_locked(0):
                self._take()
        return self._process

    def is_held(self) -> bool:
        """In a forked process, whether its parent still has the lock."""
        return self.is_alive(self._process)

    def is_alive(self, process: str) -> bool:
        if not process.isalnum():
            return False
        try:
            descriptor = os.open(self._folder / process, os.O_RDONLY)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)  # Out of descriptors, say: no proof of death.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
        finally:
            os.close(descriptor)
        return False

    def can_tell(self, process: str) -> bool:
        """Whether this user may look at that process's lock."""
        try:
            os.close(os.open(self._folder / process, os.O_RDONLY))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return True

    def living(self) -> list[str]:
        with suppress(OSError):
            return [path.name for path in self._folder.iterdir() if self.is_alive(path.name)]
        return []

    def describe_living(self) -> list[str]:
        return [f"the process that has locked {path}" for path in self._folder.iterdir() if self.is_alive(path.name)]

    def release(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.path.unlink()
            file.close()

    def _take(self) -> None:
        self.release()
        self._process = secrets.token_hex(8)
        self._file = file = open_privately(lambda: _Descriptor(self._folder / self._process, os.O_CREAT | os.O_RDWR))
        fcntl.flock(file, fcntl.LOCK_EX)

    @contextmanager
    def _folder_locked(self, wait_seconds: float) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        give_up_at = time.monotonic() + wait_seconds
        with closing(open_privately(lambda: _Descriptor(self._folder, os.O_RDONLY))) as folder:
            while not _try_to_lock(folder):
                if time.monotonic() >= give_up_at:
                    raise RecordError(
                        f"Another process is opening the record, and keeps {self._folder} locked. "
                        "Let it go on or end it, then resume."
                    )
                time.sleep(_POLL_SECONDS)
            yield


def _try_to_lock(descriptor: _Descriptor) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
