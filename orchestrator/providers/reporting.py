"""Telling a request's `Progress` what its reply shows, with the provider's key taken out."""

from collections.abc import Iterable
from dataclasses import replace

from actors.messages import Citation, Reply, Search
from actors.ports import Progress
from orchestrator.providers.decoders.live import Shown, Thought
from orchestrator.redaction import MIN_KEY_CHARACTERS, MIN_REAL_KEY_CHARACTERS, Secrets, StreamWithout


class Reporter:
    """The way from one reply's decoder to its `Progress`."""

    __slots__ = ("_keys", "_progress", "_text", "_thoughts")

    def __init__(self, progress: Progress, *keys: str) -> None:
        self._progress = progress
        self._keys = tuple(key for key in keys if len(key) >= MIN_REAL_KEY_CHARACTERS)
        self._text = StreamWithout(*self._keys) if self._keys else None
        self._thoughts: StreamWithout | None = None

    def text(self, text: str) -> None:
        if self._thoughts:
            self._pause_thinking(self._thoughts)
        if text := self._text.feed(text) if self._text else text:
            self._progress.text(text)

    def show(self, pieces: Iterable[Shown]) -> None:
        for piece in pieces:
            if isinstance(piece, str):
                self.text(piece)
            elif isinstance(piece, Thought):
                self._think(piece.text)
            else:
                self.text("")
                self._progress.searched(self._search(piece))

    def finish(self) -> None:
        """Report the text that was held back as a possible start of the key. The reply is whole, so it wasn't one."""
        if self._thoughts and self._thoughts.held:
            self._progress.reasoning(self._thoughts.held)
        if self._text and self._text.held:
            self._progress.text(self._text.held)

    def findings_without_key(self, reply: Reply) -> Reply:
        citations = (Citation(*map(self._without, (it.url, it.title, it.cited_text))) for it in reply.citations)
        return replace(reply, searches=tuple(map(self._search, reply.searches)), citations=tuple(citations))

    def _think(self, text: str) -> None:
        if self._keys:
            self._thoughts = self._thoughts or StreamWithout(*self._keys)
            text = self._thoughts.feed(text)
        if text:
            self._progress.reasoning(text)

    def _pause_thinking(self, thoughts: StreamWithout) -> None:
        """Report a last letter or two of thinking, held back as a possible start of the key, before the answer
        begins."""
        if 0 < len(thoughts.held) < MIN_KEY_CHARACTERS:
            held, thoughts.held = thoughts.held, ""
            self._progress.reasoning(held)

    def _search(self, search: Search) -> Search:
        return Search(self._without(search.query), tuple(map(self._without, search.urls)))

    def _without(self, text: str) -> str:
        return Secrets(self._keys).remove(text)
