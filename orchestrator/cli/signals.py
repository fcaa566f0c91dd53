"""Receiving Ctrl-C and SIGTERM in a command, and not in the processes that its tools fork."""

import os
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import anyio

SIGNALS = (signal.SIGINT, signal.SIGTERM)

_is_receiving = False


@contextmanager
def receiving_signals() -> Iterator[AsyncIterator[int]]:
    global _is_receiving
    with anyio.open_signal_receiver(*SIGNALS) as signals:
        _is_receiving = True
        try:
            yield signals
        finally:
            _is_receiving = False


def _hold_signals() -> None:
    if _is_receiving:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _release_signals() -> None:
    if _is_receiving:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _restore_defaults() -> None:
    """Restore the default signal handlers. With ours, a pool's workers would survive SIGTERM and pass it to the
    command."""
    global _is_receiving
    if _is_receiving:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _release_signals()
        _is_receiving = False


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_defaults)
