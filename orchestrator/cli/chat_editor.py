"""The line editor of a chat at a terminal."""

import sys
import termios
from collections.abc import Iterable, Mapping, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings

from actors.messages import clean_text
from orchestrator.cli.output import note


class _Interrupted(Exception):
    """The signal for Ctrl-C in the editor."""


class Editor:
    """The line editor at a terminal."""

    def __init__(self, earlier: Sequence[str], commands: Mapping[str, str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompts = PromptSession[str](
            [("bold", "> ")],
            history=InMemoryHistory(earlier),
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
