"""The real command in a real terminal, which a tmux server of the test's own provides."""

import os
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.cli.process import COMMAND
from tests.parts import program_path

WAIT_SECONDS = 90


class Terminal:
    def __init__(self, folder):
        self._tmux = [program_path("tmux"), "-u", "-f", os.devnull, "-S", str(folder / "socket")]
        self._log = folder / "log"

    def tmux(self, *words):
        environment = os.environ | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        return subprocess.run([*self._tmux, *words], env=environment, check=True, capture_output=True).stdout.decode()

    def open(self, words):
        """The pane outlives the command, to show its exit code and the modes that it left the terminal in."""
        line = (
            f"trap : INT; {shlex.join([*COMMAND, *words])}; echo \"exit $? $(stty -a | grep -ow -e '-\\?echo')\"; cat"
        )
        self.tmux("new-session", "-d", "-x", "100", "-y", "24", line, ";", "pipe-pane", f"cat > {self._log}")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, text):
        self.tmux("send-keys", "-l", text)

    def enter(self, line):
        """Type a line at an empty prompt."""
        self.until(lambda screen: screen.rstrip().endswith("\n>"))
        self.type(line + "\r")

    def screen(self, *options):
        """With its scrollback."""
        return self.tmux("capture-pane", "-p", "-S", "-", *options)

    def until(self, wanted):
        deadline = time.monotonic() + WAIT_SECONDS
        while not (wanted(screen := self.screen()) if callable(wanted) else wanted in (screen := self.screen())):
            assert time.monotonic() < deadline, f"{wanted!r} never showed on:\n{screen}"
            time.sleep(0.02)
        return screen

    def written(self, last):
        """Every byte that the terminal was sent, once `last` is among them."""
        self.until(lambda screen: last in self._log.read_bytes())
        return self._log.read_bytes()


@contextmanager
def in_tmux(*words):
    # Not under tmp_path, since a socket's path has a short limit.
    with tempfile.TemporaryDirectory(prefix="tmux-") as folder:
        terminal = Terminal(Path(folder))
        terminal.open(words)
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")
