"""Where a chat's turns are shown, and the screen for a pipe."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from orchestrator.cli.output import note, say
from orchestrator.cli.running import answer_of, source_lines
from orchestrator.cli.watching import Narrator
from orchestrator.events import Event, Finished, OnEvent

ANSWERING = "working"
COMPACTING = "compacting"


class Screen(Protocol):
    """A place to show a chat's turns."""

    def turn(self, activity: str) -> AbstractContextManager[OnEvent]:
        """A block that yields the function which shows one run's events. That may be called from another thread."""

    def answer(self, text: str) -> None:
        """An answer that did not stream."""

    def show(self, text: str) -> None:
        """What a command was asked for."""

    def tell(self, text: str, style: str = "dim") -> None:
        """Show any other message."""


def tell_sources(screen: Screen, event: Finished[Any]) -> None:
    """A turn that waits for an approval has them at its end."""
    for line in () if event.result.approvals else source_lines(event.result.citations):
        screen.tell(line)


class PipeScreen:
    """The screen for a pipe: answers go to stdout as they were written, and all else to stderr."""

    @contextmanager
    def turn(self, activity: str) -> Iterator[OnEvent]:
        narrator = Narrator(typed=True, interrupted=lambda: False)

        def take(event: Event) -> None:
            narrator(event)
            if isinstance(event, Finished) and activity == ANSWERING:
                self.answer(answer_of(event.result))
                tell_sources(self, event)

        yield take

    def answer(self, text: str) -> None:
        if text:
            say(text.removesuffix("\n"))

    def show(self, text: str) -> None:
        say(text)

    def tell(self, text: str, style: str = "dim") -> None:
        note(text)
