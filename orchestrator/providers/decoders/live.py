"""What a watched reply shows beside its text, in the order in which it came."""

from typing import NamedTuple

from actors.messages import Search, clean_text


class Thought(NamedTuple):
    """A piece of a model's reasoning."""

    text: str


Shown = str | Thought | Search


class Live:
    """The pieces that have yet to be reported. Text is here only if something else came after it in one chunk."""

    __slots__ = ("_half_pair", "_has_thought", "_is_parted", "pieces")

    def __init__(self) -> None:
        self.pieces: list[Shown] = []
        self._half_pair = ""
        self._has_thought = self._is_parted = False

    def add(self, piece: str | Search) -> None:
        if piece:
            self.pieces.append(piece)

    def think(self, text: str) -> None:
        if self._is_parted or not self._has_thought:
            if not (text := text.lstrip("\n")):
                return
            text = "\n\n" * self._has_thought + text
            self._has_thought, self._is_parted = True, False
        whole, self._half_pair = whole_characters(self._half_pair + text)
        if whole:
            self.pieces.append(Thought(whole))

    def part_thoughts(self) -> None:
        """What is thought next is a new paragraph."""
        self._is_parted = True

    def take(self) -> list[Shown]:
        pieces, self.pieces = self.pieces, []
        return pieces


def whole_characters(text: str) -> tuple[str, str]:
    """The text that can be shown, and the first half of a surrogate pair if it ends in one."""
    if text.isascii():
        return text, ""
    return (clean_text(text[:-1]), text[-1]) if "\ud800" <= text[-1] <= "\udbff" else (clean_text(text), "")
