"""A chat's turns on a terminal, with Markdown drawn as it streams."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from orchestrator.cli.chat_screen import ANSWERING, PipeScreen, Screen, tell_sources
from orchestrator.cli.markdown import render, split_finished
from orchestrator.cli.output import data_stream, one_line, printable
from orchestrator.cli.running import answer_of
from orchestrator.cli.watching import Describer
from orchestrator.events import Event, Finished, OnEvent, ReasoningDelta, Retrying, TextDelta

_FRAMES_PER_SECOND = 10
_REASONING_KEPT = 400


def terminal_screen() -> Screen:
    console = Console(file=data_stream(), highlight=False, markup=False, emoji=False)
    return PipeScreen() if console.is_dumb_terminal else TerminalScreen(console)


class TerminalScreen:
    """The screen for a terminal.

    A finished block is printed once, into the scrollback. Only the end of the unfinished one is redrawn.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._unfinished = ""
        self._reasoning = ""
        self._drawn: tuple[str, list[Text]] = ("", [])

    @contextmanager
    def turn(self, activity: str) -> Iterator[OnEvent]:
        spinner = Spinner("dots", Text(f"{activity} (Ctrl-C cancels)", "dim"))
        live = Live(
            console=self._console,
            get_renderable=lambda: Group(*self._tail(), *self._reasoning_line(), spinner),
            refresh_per_second=_FRAMES_PER_SECOND,
            transient=True,
        )
        describer, streamed = Describer(), False

        def take(event: Event) -> None:
            nonlocal streamed
            finished, line = "", describer.line(event)
            reasoning = self._reasoning + event.text if isinstance(event, ReasoningDelta) else ""
            self._reasoning = reasoning[-_REASONING_KEPT:]
            if isinstance(event, TextDelta):
                streamed = True
                self._unfinished += event.text
                if "\n" in event.text:
                    finished, self._unfinished = split_finished(printable(self._unfinished))
            elif line or isinstance(event, Finished):
                finished, self._unfinished = self._unfinished, ""
            if finished:
                live.refresh()  # Or the block would show twice until the next frame.
                self.answer(finished)
            if line:
                self.tell(line + "; the text above is void" * (isinstance(event, Retrying) and bool(finished)))
            if isinstance(event, Finished) and activity == ANSWERING:
                self.answer("" if streamed else answer_of(event.result))
                tell_sources(self, event)

        with live:
            try:
                yield take
            finally:
                self._unfinished = self._reasoning = ""

    def answer(self, text: str) -> None:
        if lines := render(self._console, text):
            self._console.print(Group(*lines, Text()))

    def show(self, text: str) -> None:
        self.tell(text, "")

    def tell(self, text: str, style: str = "dim") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def _reasoning_line(self) -> list[Text]:
        """The newest words of the model's reasoning. They never reach the scrollback."""
        words = one_line(self._reasoning, _REASONING_KEPT)[-max(1, self._console.width - 12) :]
        return [Text(f"reasoning: {words}", "dim italic", no_wrap=True)] if words else []

    def _tail(self) -> list[Text]:
        if (text := self._unfinished) != self._drawn[0]:
            self._drawn = (text, render(self._console, text))
        return self._drawn[1][-max(1, self._console.height - 4) :]
