"""Finds the thinking that a server left at the start of a reply's text."""

import re
from typing import Literal

from orchestrator.providers.decoders.live import Live
from orchestrator.providers.models import THINKING_TAGS

# Some chat templates write the opening tag themselves, so a reply begins inside its thinking and only closes it.
# "never" is for hosts that use no template, and "rarely" for the others until there is a reason to expect it.
Unopened = Literal["never", "rarely", "perhaps", "always"]

_OPENING, _CLOSING = "<think>", "</think>"
_TAG = re.compile("|".join(map(re.escape, THINKING_TAGS)))
_BEGINNINGS = frozenset(tag[:length] for tag in THINKING_TAGS for length in range(len(tag)))
_LONGEST = max(map(len, THINKING_TAGS))
_SPACE = re.compile(r"\s*")
_END_OF_A_THOUGHT = re.compile(r"(^|\n|[.!?。]) *\Z|(\w|[]})\"]|```)\Z")
_REST_OF_A_SENTENCE = re.compile(r" [a-z]|[',.)]")
# What comes before a tag that is an example: a colon, the indent of code, or a single quote that is still open.
_LEAD_TO_AN_EXAMPLE = re.compile(r"(:\s*|\n( {4}|\t)[ \t]*|[\s(=\[][rbf]?'[^'\n]*)\Z")


class Thinking:
    """The search for thinking at the start of one reply.

    Follows `pieces`, a reply's text as it grows, until the answer begins. A tag anywhere later is only text. `length`
    is how many of the first characters are thinking. It is final once `is_over`. `live` is given the
    thinking, without its tags, as soon as it is known to be that.
    """

    __slots__ = (
        "_closing",
        "_pieces",
        "_seen",
        "_window",
        "is_over",
        "length",
        "live",
        "unopened",
        "was_unopened",
    )

    def __init__(self, pieces: list[str], unopened: Unopened) -> None:
        self.unopened = unopened
        self.is_over = self.was_unopened = False
        self.length = 0
        self.live: Live | None = None
        self._pieces = pieces
        self._seen = 0
        self._window = ""  # The newest characters, which may be the start of a tag.
        self._closing = ""  # The tag that ends the block under way.

    def feed(self, text: str) -> str:
        """Take the newest text. Gives nothing until the answer begins, and then all that there is of it."""
        window, at = self._window + text, 0
        self._seen += len(text)
        offset = self._seen - len(window)
        while True:
            if self._closing:
                if (found := window.find(self._closing, at)) < 0:
                    kept = max(at, len(window) - len(self._closing))
                    self._window = window[kept:]
                    if self.live and not self._is_in_doubt():
                        self.live.think(window[at:kept])
                    return ""
                if self.was_unopened and not self.length and not _closes("".join(self._pieces), offset + found):
                    self.was_unopened = False
                    return self._answer()
                if self.live:
                    self.live.think(
                        "".join(self._pieces)[: offset + found] if self._is_in_doubt() else window[at:found]
                    )
                at, self._closing = found + len(self._closing), ""
                self.length = offset + at
            at = _after_space(window, at)
            if self.length:
                self.length = offset + at
            if tag := _TAG.match(window, at):
                at, self._closing = tag.end(), THINKING_TAGS[tag[0]]
            elif window[at : at + _LONGEST] in _BEGINNINGS:
                self._window = window[at:]
                return ""
            elif self.unopened in ("perhaps", "always") and not self.length:
                self._closing, self.was_unopened = _CLOSING, True
            else:
                return self._answer()

    def finish(self, is_whole: bool) -> str:
        """What was held back and turns out to be the answer. `is_whole` is false for a reply that was cut."""
        if self.is_over:
            if self.unopened == "rarely" and not self.length:
                self._look_back()
            return ""
        if self.was_unopened and not self.length:
            self.was_unopened = False
            is_answer = is_whole or self.unopened != "always"
        elif self._closing:  # An answer may begin with the tag as its subject.
            text = "".join(self._pieces)
            tag = _TAG.search(text, self.length)
            is_answer = is_whole and tag is not None and bool(_REST_OF_A_SENTENCE.match(text, tag.end()))
        else:
            is_answer = True
        if not is_answer:
            self.length = self._seen
            if self.live:
                self.live.think(self._window)
        return self._answer()

    def _is_in_doubt(self) -> bool:
        """Whether only a closing tag will show that the text so far is thinking."""
        return self.was_unopened and not self.length and self.unopened != "always"

    def _look_back(self) -> None:
        """Drop thinking from the reply when it came with no warning, and so has already been streamed as text.

        A mistake here drops the start of an answer, so a tag that may be an example stays.
        """
        text = "".join(self._pieces)
        if (found := text.find(_CLOSING)) < 0 or not _closes(text, found):
            return
        end = found + len(_CLOSING)
        if not (_LEAD_TO_AN_EXAMPLE.search(text, max(0, found - 200), found) or _REST_OF_A_SENTENCE.match(text, end)):
            self.length, self.was_unopened = _after_space(text, end), True

    def _answer(self) -> str:
        self.is_over = True
        return "".join(self._pieces)[self.length :]


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _closes(text: str, at: int) -> bool:
    """Whether the closing tag at `at` ends thinking, as opposed to being quoted, spoken of or a part of code."""
    before = text[:at].replace("\n~~~", "\n```")
    line = before.rpartition("\n")[2].replace("```", "")
    is_quoted = before.count("```") % 2 or line.count("`") % 2 or (line.count('"') - line.count('\\"')) % 2
    return not is_quoted and _OPENING not in before and bool(_END_OF_A_THOUGHT.search(before[-16:]))
