"""Each orchestrator on a SQLite record locks a file of its own. The kernel frees the lock when the process dies."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class ProcessLocks:
    """The folder of lock files beside a SQLite record, and this process's own file there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process = ""
        self._descriptor: int | None = None

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Lets one process at a time set the record up, and clears the files of the dead."""
        with self._folder_locked():
            yield
            for path in self._folder.iterdir():
                if not self.is_alive(path.name):
                    path.unlink(missing_ok=True)
            self._take()

    def current(self) -> str:
        """Our name. If our file was deleted, others take that name for dead, so we go on under a new one."""
        if self._descriptor is None or not os.fstat(self._descriptor).st_nlink:
            with self._folder_locked(blocking=False):
                self._take()
        return self._process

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

    def describe_living(self) -> list[str]:
        return [f"the process that has locked {path}" for path in self._folder.iterdir() if self.is_alive(path.name)]

    def release(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                (self._folder / self._process).unlink()
            os.close(self._descriptor)
            self._descriptor = None

    def _take(self) -> None:
        self.release()
        self._process = secrets.token_hex(8)
        self._descriptor = os.open(self._folder / self._process, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    @contextmanager
    def _folder_locked(self, *, blocking: bool = True) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)
