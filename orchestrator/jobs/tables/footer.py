"""Noticing rows that a report adds to a table, such as totals and a footer, so that none is run as an item."""

import math
import re
from operator import gt

from orchestrator.jobs.fields import list_names
from orchestrator.jobs.tables.rows import FIGURE, Row, RowError

_TOTAL = re.compile(
    r"(?:grand |sub-?|sous-)?(?:totals?|totale|totaal|sum|summe|suma|gesamt|gesamtergebnis|average"
    r"|合計|合计|総計|итого)(?: [^\W\d]{1,20})?(?P<colon>:)?(?: ?\(?\d.{0,30})?",
    re.IGNORECASE,
)
_ID = re.compile(r"[^\s\d]*+\d\S*+")
_MAX_FOOTER_ROWS = 10


class FooterWatch:
    """A check of the rows below the header. It only ever asks, since a row left out by a guess is a lost item.

    A row is suspect if it is a total, or has no id and goes beyond every item so far in two of the `_signs`.
    """

    def __init__(self, header: Row) -> None:
        self._first_column = min(header.cells)
        self._last = header
        self._most: tuple[float, ...] = ()
        self._suspects: list[Row] = []
        self._subtotal: Row | None = None

    def see(self, row: Row) -> None:
        signs = self._signs(row)
        is_suspect = self._most and (is_total(row) or (signs[0] and sum(map(gt, signs, self._most)) >= 2))
        if is_suspect and len(self._suspects) < _MAX_FOOTER_ROWS:
            self._suspects.append(row)
            return
        if signs != self._most or is_suspect or self._suspects:
            for item in (*self._suspects, row):
                self._most = tuple(map(max, self._signs(item), self._most or signs))
                self._subtotal = self._subtotal or (item if is_total(item) else None)
        self._last, self._suspects = row, []

    def _signs(self, row: Row) -> tuple[float, ...]:
        """How far its first cell is from an id, how empty it is, whether it stands apart, and whether it sums up."""
        is_apart = bool(self._most) and (bool(self._suspects) or row.number > self._last.number + 1)
        if (first := row.cells.get(self._first_column)) is None:
            return math.inf, -len(row.cells), is_apart, not _words(row)
        words = 0 if _ID.fullmatch(first) else max(2, first.count(" ") + 1)
        return words, -len(row.cells), is_apart, bool(words and len(row.cells) > 1 and _TOTAL.fullmatch(first))

    @property
    def advice(self) -> str:
        """Advice to add to an error in the row that was last seen, if the table may have ended before it."""
        last = self._last.number
        return f" If the table ends at row {last}, give --last-row {last}." if self._suspects else ""

    def check_end(self) -> None:
        last = (self._suspects or [self._last])[-1]
        if self._subtotal:  # To end before it would lose the items below it.
            raise RowError(
                self._subtotal,
                f"It looks like a total, not an item ({list_names(self._subtotal.cells.values(), 3)}). Remove it or, "
                f"if it is an item, give --last-row {last.number}.",
            )
        if self._suspects:
            first = self._suspects[0]
            raise RowError(
                first,
                f"It looks like a total or a footer, not an item ({list_names(first.cells.values(), 3)}). Give "
                f"--last-row {self._last.number} to end before it, or --last-row {last.number} to run it too.",
            )


def is_total(row: Row) -> bool:
    """A label such as Total and then only figures, or one cell such as "Total: 3"."""
    label = next(iter(row.cells.values()))
    if not (found := _TOTAL.fullmatch(label)):
        return False
    return _words(row) == 1 if len(row.cells) > 1 else bool(found["colon"])


def _words(row: Row) -> int:
    return sum(not FIGURE.fullmatch(cell) for cell in row.cells.values())
