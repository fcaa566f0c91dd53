"""A table's row, whatever format it came in."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from actors.errors import UsageError

MAX_COLUMNS = 16_384
HEAD_ROWS = 50
_HEAD_CHARACTERS = 4_000_000
# A number, an amount, a date or a time.
FIGURE = re.compile(r"[-+(\s$€£¥]*+\d[-\d\s.,:/'TZ+%)$€£¥]*+(?:[AP]M)?")


@dataclass(slots=True)
class Row:
    """A row that is not blank. `number` is the one that a spreadsheet shows, and `cells` has no empty ones.

    Only a text file's rows have a first `line`, and a `length` that counts empty cells too. A `fault` matters only if
    the row is used.
    """

    number: int
    cells: dict[int, str]
    line: int | None = None
    length: int | None = None
    fault: str | None = None


class RowError(UsageError):
    """The error for one row. Its `place` is put into the message with the file's name."""

    def __init__(self, row: Row, message: str) -> None:
        super().__init__(message)
        self.place = f"row {row.number}" + ("" if row.line in (None, row.number) else f" (line {row.line})")


def filled(cells: Iterable[tuple[int, str]]) -> dict[int, str]:
    """The non-empty cells by column, stripped of the spaces that one format keeps and another drops."""
    return {column: text for column, cell in cells if (text := cell.strip())}


def take_head(rows: Iterator[Row]) -> list[Row]:
    """The first rows, among which the header is looked for."""
    head, size = [], 0
    for row in islice(rows, HEAD_ROWS):
        head.append(row)
        if (size := size + sum(map(len, row.cells.values()))) > _HEAD_CHARACTERS:
            break
    return head


def column_letter(column: int) -> str:
    """A column's letter as a spreadsheet shows it: A for 0."""
    return (column_letter(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)
