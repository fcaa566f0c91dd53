"""A small process beside `exec` and its child, which sees what `exec` can't see of itself.

A terminal sends Ctrl-C to a whole process group, and `kill PID` reaches one process. A handler can't tell which it
was, but another member of the group can. The witness also ends the child if `exec` is killed.
"""

import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

import anyio

_PATIENCE_SECONDS = 5

# Asked with a signal's number, it answers whether that signal has just reached it too.
_PROGRAM = f"""
import os, _signal as signal, sys, time
child, *numbers = map(int, sys.argv[1:])
seen = dict()
for number in numbers:
    signal.signal(number, lambda number, _: seen.update([(number, time.monotonic())]))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
try:
    while asked := os.read(0, 1):
        os.write(0, bytes([time.monotonic() - seen.pop(asked[0], float("-inf")) < {_PATIENCE_SECONDS}]))
finally:
    os.kill(child, signal.SIGTERM)
    os.kill(child, signal.SIGCONT)
"""


class Witness:
    """The process, from our side. If it can't start or stops answering, every signal counts as ours alone."""

    def __init__(self, child_pid: int, signals: Sequence[int], environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self.pid: int | None = None
        # The real path, since a signal meant for every process named like this program must not reach it.
        python = os.path.realpath(sys.executable)
        with theirs, suppress(OSError):
            self.pid = os.posix_spawn(
                python,
                [python, "-I", "-S", "-c", _PROGRAM, *(str(int(number)) for number in (child_pid, *signals))],
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), descriptor) for descriptor in (0, 1, 2)],
                setsigmask=signal.valid_signals(),
            )

    async def saw(self, number: int) -> bool:
        with suppress(OSError), anyio.move_on_after(_PATIENCE_SECONDS):
            self._socket.send(bytes([number]))
            await anyio.wait_readable(self._socket)
            return self._socket.recv(1) == b"\1"
        self.dismiss()  # A late answer would be taken for the next question's.
        return False

    def dismiss(self) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid = None
        self._socket.close()
