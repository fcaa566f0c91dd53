"""Where a chat's lines come from: a line editor, or a pipe."""

import os
import sys
import termios
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import anyio
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings

from actors.errors import UsageError
from actors.messages import clean_text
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
    # Keys pressed during a turn wait, unechoed, for the next prompt; an echo would break into the reply.
    modes = termios.tcgetattr(sys.stdin)
    quiet = list(modes)
    quiet[_LOCAL_MODES] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield Editor(InMemoryHistory(earlier), commands)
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


class _Interrupted(Exception):
    """The signal for Ctrl-C in the editor."""


class Editor:
    """The line editor at a terminal."""

    def __init__(self, history: History, commands: Mapping[str, str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompts = PromptSession[str](
            [("bold", "> ")],
            history=history,
            completer=_Commands(commands),
            complete_while_typing=False,
            key_bindings=keys,
            prompt_continuation="  ",
            reserve_space_for_menu=4,
            enable_suspend=True,
            interrupt_exception=_Interrupted,
        )
        self._replies = PromptSession[str](interrupt_exception=_Interrupted)

    async def read(self) -> str | None:
        while True:
            try:
                return await _edit(self._prompts)
            except _Interrupted:
                if not self._prompts.default_buffer.text:
                    note("To leave, press Ctrl-D or type /exit.")
            except EOFError:
                return None

    async def reply(self, question: str) -> str | None:
        # What was typed before the question was shown is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(self._replies.input)
        self._replies.message = [("bold", f"{question} ")]
        try:
            return await _edit(self._replies)
        except (_Interrupted, EOFError):
            return None


async def _edit(session: PromptSession[str]) -> str:
    return clean_text(await session.prompt_async(handle_sigint=False, set_exception_handler=False))


class _Commands(Completer):
    """The completion of commands that begin with a slash."""

    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor.lower()
        for usage, summary in self._commands.items():
            if typed and (name := usage.split()[0]).startswith(typed):
                yield Completion(name, -len(typed), display_meta=summary)
