"""Where a chat's lines come from: a line editor, or a pipe."""

import os
import sys
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import anyio

from actors.errors import UsageError
from orchestrator.cli.output import note
from orchestrator.running.prompts import MAX_PROMPT_CHARACTERS

_LOCAL_MODES = 3  # Its place in what termios.tcgetattr gives.


class Lines(Protocol):
    """A source of the user's lines."""

    async def read(self) -> str | None:
        """A prompt or a command. None at the end of the input."""

    async def reply(self, question: str) -> str | None:
        """The answer to a question that has just been put. None if there is none."""


@contextmanager
def open_lines(earlier: Sequence[str], commands: Mapping[str, str]) -> Iterator[Lines]:
    if not sys.stdin.isatty():
        yield PipedLines()
        return
    from orchestrator.cli.chat_editor import Editor

    # Keys pressed during a turn wait, unechoed, for the next prompt; an echo would break into the reply.
    modes = termios.tcgetattr(sys.stdin)
    quiet = list(modes)
    quiet[_LOCAL_MODES] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield Editor(earlier, commands)
    finally:
        with suppress(termios.error):  # The terminal may have closed.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)


class PipedLines:
    """The lines of a pipe."""

    def __init__(self) -> None:
        # Not sys.stdin: Python aborts at exit if an abandoned thread is still reading from that.
        self._stream = os.fdopen(sys.stdin.fileno(), encoding="utf-8-sig", errors="replace", closefd=False)

    async def read(self) -> str | None:
        line = await anyio.to_thread.run_sync(self._stream.readline, MAX_PROMPT_CHARACTERS + 1, abandon_on_cancel=True)
        if "\0" in line:
            raise UsageError("stdin is not UTF-8 text. Save it as UTF-8.")
        if len(line) > MAX_PROMPT_CHARACTERS:
            raise UsageError(f"A line has more than {MAX_PROMPT_CHARACTERS:,} characters. Give it as a file to read.")
        return line or None

    async def reply(self, question: str) -> str | None:
        note(question)
        return await self.read()
