"""The program that `exec` runs, with the terminal, the descriptors and the signals that it would have had alone.

It stays in our process group, so pipelines and job control work as they do without us. What the terminal sends to the
group reaches it directly, and we pass on only what was sent to us alone.
"""

import errno
import os
import signal
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import anyio

from orchestrator.cli.descendants import descendants, prepare_to_be_a_parent
from orchestrator.cli.witness import Witness

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
GRACE_SECONDS = 5

_PASSED_ON = (
    *ENDING_SIGNALS,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
    signal.SIGTSTP,
    signal.SIGCONT,
)
_POLL_SECONDS = 0.05
# Leaves the alternate screen, shows the cursor, and turns off colours, mouse reports and bracketed paste.
_PLAIN_SCREEN = b"\x1b[?1047l\x1b[?25h\x1b[0m\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\r\n"


def signals_to_receive() -> list[signal.Signals]:
    """The signals to handle. One that we were started ignoring, as under `nohup`, stays ignored in the child too."""
    return [signal.SIGCHLD, *(number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN)]


class Child:
    """A running program. Give `take` each of `signals_to_receive`, from before it starts.

    Once it has `ended`, `status` is its exit code, or the negative number of the signal that killed it.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start the child. Raises `OSError` if it can't start."""
        if not command[0]:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        prepare_to_be_a_parent()
        self._not_its = set(descendants())  # A shell may have left us some, as in `2> >(tee log)`.
        self._modes = None
        with _our_terminal() as terminal:
            self._modes = None if terminal is None else termios.tcgetattr(terminal)
        # Python ignores these two, and other programs expect to die of them.
        self._pid = os.posix_spawnp(command[0], [*command], environment, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
        self._witness = Witness(self._pid, _PASSED_ON, environment)
        self._was_asked_to_pause = False
        self.status = 0
        self.ended = anyio.Event()

    async def take(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._reap()
        elif not self.ended.is_set():
            self._was_asked_to_pause |= number == signal.SIGTSTP
            with suppress(OSError):  # It may have changed its user, as `sudo` does.
                if not (await self._witness.saw(number) and os.getpgid(self._pid) == os.getpgrp()):
                    os.kill(self._pid, number)

    async def stop(self) -> None:
        """Send TERM to the child and all that it started, then KILL to those that are left."""
        self._send(signal.SIGTERM, signal.SIGCONT)
        with anyio.move_on_after(GRACE_SECONDS):
            while self._family():
                await anyio.sleep(_POLL_SECONDS)
        while self._send(signal.SIGKILL):  # Again, since one may have forked meanwhile.
            await anyio.sleep(_POLL_SECONDS)

    def restore_terminal(self) -> None:
        """Restore the terminal for a child that had no chance to. Modes that one sets on purpose, like `stty`, must
        stay."""
        with _our_terminal() as terminal:
            if terminal is not None and self._modes and termios.tcgetattr(terminal) != self._modes:
                termios.tcsetattr(terminal, termios.TCSANOW, self._modes)
                os.write(terminal, _PLAIN_SCREEN)

    def _family(self) -> list[int]:
        found = descendants(leaving_out={*self._not_its, self._witness.pid})
        return found if self.ended.is_set() or self._pid in found else [self._pid, *found]

    def _send(self, *numbers: int) -> bool:
        """Whether any process could be sent them."""
        sent = False
        for pid in self._family():
            with suppress(OSError):
                for number in numbers:
                    os.kill(pid, number)
                sent = True
        return sent

    def _reap(self) -> None:
        """Reap the children that have ended, and adopted orphans too, or they would stay as zombies."""
        with suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if os.WIFSTOPPED(status):
                    if pid == self._pid:
                        self._pause(os.WSTOPSIG(status))
                elif pid == self._witness.pid:
                    self._witness.pid = None
                elif pid == self._pid and not self.ended.is_set():
                    self._witness.dismiss()
                    self.status = os.waitstatus_to_exitcode(status)
                    self.ended.set()

    def _pause(self, number: int) -> None:
        """Stop when the child does, since a shell watches us and not it. With no shell, nobody would wake us."""
        with _our_terminal() as terminal:
            is_watched = terminal is not None or self._was_asked_to_pause
        self._was_asked_to_pause = False
        if is_watched and number == signal.SIGSTOP:
            signal.raise_signal(number)
        elif is_watched:
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)
            signal.siginterrupt(number, False)


@contextmanager
def _our_terminal() -> Iterator[int | None]:
    """The controlling terminal, if there is one and we are in its foreground. It may hang up at any moment."""
    try:
        terminal = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        yield None
        return
    try:
        is_ours = False
        with suppress(OSError):
            is_ours = os.tcgetpgrp(terminal) == os.getpgrp()
        with suppress(OSError, termios.error):
            yield terminal if is_ours else None
    finally:
        os.close(terminal)
