"""Keeping descriptors from the children of `os.fork`, such as a `multiprocessing` pool's workers.

A child shares its parent's locks and sockets, so they would outlast a parent that is killed. Programs that are
executed need none of this, since Python and libpq open every descriptor as close-on-exec.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar
from weakref import WeakSet

_ATTEMPTS = 5


class _Open(Protocol):
    """A file or a connection. Once it is closed, `fileno` raises or is negative."""

    def fileno(self) -> int: ...

    def close(self) -> None: ...


Opened = TypeVar("Opened", bound=_Open)

_private: WeakSet[_Open] = WeakSet()
_forks_begun = _forks_ended = 0


def keep_from_forks(opened: _Open) -> None:
    _private.add(opened)


def open_privately(opener: Callable[[], Opened]) -> Opened:
    """`keep_from_forks`, for a thread. If another thread forks before the descriptor is known, it is opened again."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        forks = _forks_ended
        keep_from_forks(opened := opener())
        if forks == _forks_begun or not attempts_left:
            break
        opened.close()
    return opened


def _before_fork() -> None:
    global _forks_begun
    _forks_begun += 1


def _after_fork() -> None:
    global _forks_ended
    _forks_ended += 1


def _disown() -> None:
    """In a forked child, point the private descriptors at the null device. Each number stays taken, so its object can't
    later write to, or close, another file."""
    global _forks_ended
    _forks_ended = _forks_begun
    for opened in list(_private):
        with suppress(Exception), open(os.devnull, "rb", buffering=0) as nothing:
            os.dup2(nothing.fileno(), opened.fileno(), inheritable=False)
    _private.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_disown)
