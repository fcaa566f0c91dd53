"""Finding a table's header. It is taken only on evidence, since a wrong one loses an item or pays for a title."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile
from typing import Literal

from actors.errors import UsageError
from orchestrator.jobs.fields import list_names, plain_name
from orchestrator.jobs.spec import Reading
from orchestrator.jobs.tables.rows import FIGURE, Row, RowError, take_head
from orchestrator.jobs.template import Template

_MAX_NAME_CHARACTERS = 1_000
_RIVAL_ROWS = 10
# An address, a code such as T-1001, the end of a sentence, or more words than a name has.
_NO_NAME = re.compile(r"\w@\w|://|^[A-Za-z#]*+-?\d{3}|^[A-Za-z]++-\d++$|\s\S++(?<=[.!?])$|^(?:\S++\s++){6}")
# What an item has in place of a figure.
_NO_VALUE = re.compile(r"none|null|nil|nan|#?n/?a|n\.a\.|unknown|missing|tb[acd]|[-\u2013\u2014?.]+", re.IGNORECASE)
_ASK = "Give the header's row number with --header-row N. If there is no header, add a first row of names."


@dataclass(frozen=True, slots=True)
class Wanted:
    """The columns that a submission names. With no PROMPT it needs a prompt column, unless rows `may_be_whole`."""

    fields: tuple[str, ...]
    reading: Reading
    may_be_whole: bool

    @classmethod
    def of(cls, reading: Reading, *, may_be_whole: bool) -> "Wanted":
        fields = [*Template(reading.template or "").fields, reading.key_field, reading.files_field]
        if reading.template is None and not may_be_whole:
            fields.append("prompt")
        return cls(tuple(filter(None, fields)), reading, may_be_whole and reading.template is None)

    def missing_from(self, cells: Iterable[str]) -> list[str]:
        names = _names(cells)
        return [field for field in self.fields if plain_name(field) not in names]

    def names_in(self, cells: Iterable[str]) -> bool:
        """Whether these cells are the header, by their names alone."""
        return not self.missing_from(cells) if self.fields else self.may_be_whole and "prompt" in _names(cells)


def _names(cells: Iterable[str]) -> set[str]:
    return {plain_name(cell) for cell in cells if len(cell) <= _MAX_NAME_CHARACTERS}


def split_at_header(rows: Iterator[Row], wanted: Wanted, number: int | None) -> tuple[Row, int, Iterator[Row]]:
    """The header, the count of rows above it, and the rows below it. `number` is its row, if the user gave that."""
    if number is not None:
        for above, row in enumerate(rows):
            if row.number == number:
                _check_has(row, wanted)
                return row, above, rows
            if row.number > number:
                break
        raise UsageError(f"Row {number} is blank, so it is no header. Change --header-row.")
    if not (head := take_head(rows)):
        raise UsageError("It has no items. Write a header that names the columns, and a row for each item.")
    above = head.index(_by_names(head, wanted) or _by_shape(head))
    _check_is_one_row(head[above], head[above + 1 :])
    return head[above], above, chain(head[above + 1 :], rows)


def repeats(header: Row, row: Row) -> bool:
    """Whether a row repeats the header, as in joined files or a report with the header on each page."""
    for column, name in header.cells.items():
        if row.cells.get(column, "").lower() != name.lower():
            return False
    return len(row.cells) == len(header.cells)


def _by_names(head: Sequence[Row], wanted: Wanted) -> Row | None:
    named = [row for row in head if wanted.names_in(row.cells.values())]
    if not wanted.fields:  # Further down, "prompt" may be only a value.
        named = [row for row in named if all(len(it.cells) < len(row.cells) for it in head[: head.index(row)])]
    elif not named:
        _check_has(min(head, key=lambda row: (len(wanted.missing_from(row.cells.values())), -max(row.cells))), wanted)
    for other in named[1:]:
        # An item may have a column's name as a value, but then in a row that is no wider, and is not all names.
        is_rival = len(other.cells) > len(named[0].cells) or _looks_like_names(other)
        if is_rival and not repeats(named[0], other):
            raise UsageError(f"{_either(named[0], other)} Give its number with --header-row N.")
    return named[0] if named else None


def _check_has(header: Row, wanted: Wanted) -> None:
    if not (missing := wanted.missing_from(header.cells.values())):
        return
    name = missing[0]
    if name == wanted.reading.key_field:
        advice = "--key names the column that tells rows apart; --name names the job."
    elif name == wanted.reading.files_field:
        advice = "--files names the column that has each row's file."
    elif wanted.reading.template is None:
        advice = 'Add it, or give one PROMPT for all rows, as in: jobs submit "Answer this ticket." --each FILE.'
    else:
        advice = f"Name one of those in PROMPT or, for plain braces, write {{{{{name}}}}}."
    more = "" if _looks_like_names(header) and len(header.cells) > 1 else f" This row may not be the header. {_ASK}"
    raise RowError(header, f"It has no column {name!r} (it has: {list_names(header.cells.values())}). {advice}{more}")


def _check_is_one_row(header: Row, below: Sequence[Row]) -> None:
    """Refuse a header of two rows, such as a survey's export with its questions or a laboratory's with its units."""
    if len(below) > 3 and not repeats(header, below[0]) and _heads_figures(below[0], below[1:]):
        raise RowError(
            below[0],
            f"It has words where the items have figures, so it looks like more of the header ({_begins(below[0])}). "
            f"Remove it or, if it is an item, give --header-row {header.number}.",
        )


def _heads_figures(row: Row, below: Sequence[Row]) -> bool:
    """Whether it has only words, and one of them stands above a column of figures."""
    if len(below) < 2 or any(map(FIGURE.fullmatch, row.cells.values())):
        return False
    return any(all(FIGURE.fullmatch(other.cells.get(column, "")) for other in below) for column in row.cells)


def _by_shape(head: Sequence[Row]) -> Row:
    """Find the header with no name to look for: the first row that is no title, if it alone heads the rows below."""
    end = max(max(row.cells) for row in head)  # A data frame's header may have only its last column.
    header, *below = dropwhile(lambda row: len(row.cells) == 1 and end not in row.cells, head)
    below = [row for row in below if not repeats(header, row)]
    if not _heads(header, below) or any(map(_NO_VALUE.fullmatch, header.cells.values())):
        raise RowError(header, f"It may be an item or a title, and not a header ({_begins(header)}). {_ASK}")
    for count, row in enumerate(below[:_RIVAL_ROWS], 1):
        if below[count:] and len(row.cells) >= len(header.cells) and _heads(row, below[count:]):
            raise UsageError(f"{_either(header, row)} Give its number with --header-row N.")
    return header


def _heads(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row is a header: it looks like names, and one of them differs in kind from every cell below it."""
    columns = [(name, [it.cells[at] for it in below if at in it.cells]) for at, name in row.cells.items()]
    if any(name in cells for name, cells in columns):
        return False
    stands_out = not below or any(cells and _kind(name) not in map(_kind, cells) for name, cells in columns)
    return _heads_figures(row, below) or (stands_out and _looks_like_names(row))


def _kind(cell: str) -> Literal["value", "name", "lower-case name"]:
    if len(cell) > 60 or FIGURE.fullmatch(cell) or _NO_NAME.search(cell):
        return "value"
    return "lower-case name" if cell[0].islower() else "name"


def _looks_like_names(row: Row) -> bool:
    return "value" not in map(_kind, row.cells.values())


def _either(one: Row, other: Row) -> str:
    return f"The header could be row {one.number} ({_begins(one)}) or row {other.number} ({_begins(other)})."


def _begins(row: Row) -> str:
    return list_names(row.cells.values(), 3)
