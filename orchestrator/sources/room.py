"""Fitting passages under a byte ceiling and an entry ceiling, and saying what didn't fit."""

from dataclasses import dataclass, field, replace

from actors.context.briefing import Passage
from actors.errors import UsageError

CUT_NOTICE = "\n[cut to fit]"
_MARKUP_BYTES = len("## \n\n\n")
_LEAST_USEFUL_BYTES = 32


def size(passage: Passage) -> int:
    """The bytes that a passage adds to a briefing, its label included."""
    return len(passage.origin.encode()) + len(passage.text.encode()) + _MARKUP_BYTES


def beginning(text: str, max_bytes: int) -> str:
    """The start of the text: as many whole characters as fit in `max_bytes`."""
    return text[: max(max_bytes, 0)].encode()[:max_bytes].decode(errors="ignore")


def one_line(text: str) -> str:
    return " ".join(text.split())


def check_ceilings(source: str, **ceilings: object) -> None:
    for name, value in ceilings.items():
        if type(value) is not int or value < 0:
            raise UsageError(f"{name} of the {source} source must be a whole number, 0 or more, not {value!r}.")


@dataclass(slots=True)
class Room:
    """What is left of a source's ceilings. Offer the passages that matter most first."""

    bytes: int
    entries: int
    left_out: list[str] = field(default_factory=list)

    def take_whole(self, passage: Passage) -> bool:
        if self.entries <= 0 or size(passage) > self.bytes:
            return False
        self.bytes -= size(passage)
        self.entries -= 1
        return True

    def take(self, passage: Passage) -> Passage | None:
        """The passage, its beginning, or nothing. A loss is added to `left_out`."""
        if self.take_whole(passage):
            return passage
        text_bytes = self.bytes - size(replace(passage, text=CUT_NOTICE))
        if self.entries <= 0 or text_bytes < _LEAST_USEFUL_BYTES:
            self.left_out.append(f"{passage.origin}: no room under the {self.tightest} ceiling")
            return None
        kept = beginning(passage.text, text_bytes)
        self.left_out.append(f"{passage.origin}: cut to its first {len(kept.encode()):,} bytes by the byte ceiling")
        cut = replace(passage, text=kept + CUT_NOTICE)
        self.take_whole(cut)
        return cut

    @property
    def tightest(self) -> str:
        return "entry" if self.entries <= 0 else "byte"
