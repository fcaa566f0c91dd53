"""A table's rows as items."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from actors.errors import UsageError
from orchestrator.jobs.fields import ItemMaker, KeyedPrompt, list_names, plain_name
from orchestrator.jobs.tables.footer import FooterWatch, is_total
from orchestrator.jobs.tables.header import Wanted, repeats, split_at_header
from orchestrator.jobs.tables.rows import Row, RowError, column_letter

Tell = Callable[[str], None]

_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")
_DECIMAL = re.compile(r"(-?\d++)\.(\d++)")
# A spreadsheet writes dates in its own way, and drops leading zeros. Which day 1/2/24 is, is not for us to guess.
_REWRITTEN = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[ T].{4,20})?|0\d++")
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d?):(\d\d)(:\d\d)?(?:\.0+)?")


@dataclass(frozen=True, slots=True)
class Area:
    """Where the table is in its file, as far as the user has said."""

    sheet: str | None = None
    header_row: int | None = None
    last_row: int | None = None


def read_table(rows: Iterator[Row], name: str, wanted: Wanted, area: Area, tell: Tell) -> Iterator[KeyedPrompt]:
    """Yield a table's items. `tell` hears of all that is left out. Raises `UsageError`, which is a `RowError` if one
    row is at fault."""
    header, above, rows = split_at_header(_up_to(rows, area.last_row, tell), wanted, area.header_row)
    columns, footer = _Columns(header, wanted), FooterWatch(header)
    if above or not wanted.names_in(header.cells.values()):
        left_out = f" The {'row above it is' if above == 1 else f'{above} rows above it are'} left out." * bool(above)
        tell(f"Row {header.number} is the header: {list_names(header.cells.values())}.{left_out}")
    maker, headers, totals = ItemMaker(name, wanted.reading, "row"), _Noted(), _Noted()
    for row in rows:
        if repeats(header, row):
            headers.add(row)
            continue
        if is_total(row):
            totals.add(row)
        footer.see(row)
        if not (maker.count or wanted.reading.key_field):
            _tell_of_rewriting(row, tell)
        try:
            value = columns.read(row)
            yield maker.make(row.number, value, is_whole=columns.are_whole, identity=columns.identity(row))
        except UsageError as error:
            raise RowError(row, f"{error}{footer.advice}") from None
    if area.last_row is None:
        footer.check_end()
    if not maker.count:
        raise RowError(header, "It is the header, and there are no items below it. Add a row for each.")
    headers.tell(tell, "Left out, since it repeats the header")
    totals.tell(tell, "Run as an item, though it looks like a total")


def _tell_of_rewriting(row: Row, tell: Tell) -> None:
    if value := next(filter(_REWRITTEN.fullmatch, row.cells.values()), None):
        tell(
            f"With no --key, a row is known by its cells. If a spreadsheet saves {value} in another way, its row is "
            "a new item, and is paid for again. Submit only new rows from such a copy, or use --key from the start."
        )


def _up_to(rows: Iterator[Row], last: int | None, tell: Tell) -> Iterator[Row]:
    """Yield rows up to `last`, and warn of the next: a command that is repeated on a longer export would lose items."""
    for row in rows:
        if last is not None and row.number >= last:
            if row.number == last:
                yield row
            with suppress(UsageError):  # What follows may not even be readable.
                if after := row if row.number > last else next(rows, None):
                    tell(f"Left out by --last-row: row {after.number} ({list_names(after.cells.values(), 3)}) onward.")
            return
        yield row


@dataclass(slots=True)
class _Noted:
    """The rows of one kind, to be named in a notice."""

    first: int = 0
    count: int = 0

    def add(self, row: Row) -> None:
        self.first, self.count = self.first or row.number, self.count + 1

    def tell(self, tell: Tell, what: str) -> None:
        if self.count:
            tell(f"{what}: row {self.first}" + (f", and {self.count - 1:,} more." if self.count > 1 else "."))


class _Columns:
    """The header's names, and the reading of a row under them. Rows that `are_whole` are their own prompts."""

    def __init__(self, header: Row, wanted: Wanted) -> None:
        if header.fault:
            raise RowError(header, header.fault)
        reading = wanted.reading
        self._header, self._end = header, max(header.cells) + 1
        self._names = {column: " ".join(name.split()) for column, name in header.cells.items()}
        self._plain = {column: plain_name(name) for column, name in header.cells.items()}
        self._is_longer: bool | None = None
        self.are_whole = wanted.may_be_whole and "prompt" not in self._plain.values()
        used = {*map(plain_name, wanted.fields), *(["prompt"] if reading.template is None else [])}
        self._columns: dict[str, list[int]] = {}
        for column, name in self._plain.items():
            (alike := self._columns.setdefault(name, [])).append(column)
            if len(alike) > 1 and name in used:
                both = f"Columns {column_letter(alike[0])} and {column_letter(column)}"
                raise RowError(header, f"{both} are both named {self._names[alike[0]][:80]!r}. Rename or remove one.")
        self._key = next((at for at, name in self._plain.items() if name == plain_name(reading.key_field or "")), None)
        self._has_key = bool(reading.key_field)

    def read(self, row: Row) -> dict[str, str | list[str]]:
        """A row's cells by column name. Columns of one name give a list, as Jira has one per label or comment."""
        self._check_shape(row)
        cells = row.cells
        value = {
            self._names[at[0]]: cells.get(at[0], "") if len(at) == 1 else [cells[each] for each in at if each in cells]
            for at in self._columns.values()
        }
        for column in cells.keys() - self._names.keys():  # Such as the index that pandas writes.
            value.setdefault(f"column {column_letter(column)}", row.cells[column])
        if self._has_key and self._key is not None:
            self._check_key(self._names[self._key], row.cells.get(self._key, ""))
        return value

    def _check_shape(self, row: Row) -> None:
        if row.fault:
            raise UsageError(row.fault)
        quote = "put a cell that has the separator or a line break in quotes"
        if (last := max(row.cells)) >= self._end:
            advice = "Name the column in the header" + (", or clear it" if row.length is None else f", or {quote}")
            raise UsageError(f"It has a value in column {column_letter(last)}, which has no name. {advice}.")
        if row.length is None or self._header.length is None:
            return
        # Some programs end every item with a separator. In just one, it is a cell that was split.
        is_longer = row.length > self._header.length
        self._is_longer = is_longer if self._is_longer is None else self._is_longer
        if row.length < self._end or (is_longer and not self._is_longer):
            cells = f"{row.length} cell{'s' * (row.length != 1)}, and the header has {self._end}"
            raise UsageError(f"It has {cells}. Give it one for each column, even if empty, and {quote}.")
        if self._is_longer and not is_longer:
            raise UsageError(f"The rows above it have more cells than the header. In those, {quote}.")

    def _check_key(self, name: str, key: str) -> None:
        if not key:
            raise UsageError(f"Its {name} is empty, so it has no key. Fill it in, or give --key another column.")
        if _ROUNDED.fullmatch(key):
            raise UsageError(
                f"Its {name} is {key}, a long number that a spreadsheet has rounded. Export the table again, and "
                "submit that file without saving it in a spreadsheet."
            )

    def identity(self, row: Row) -> object:
        """What a row with no key is known by. Saving it again, or adding an empty column, must not change that."""
        if self._has_key:
            return None
        # The index that pandas writes is only the row's place, which the next export may change.
        has_index = 0 not in self._plain and row.cells.get(0, "").isdigit()
        cells = ((at, cell) for at, cell in row.cells.items() if at or not has_index)
        return sorted([self._plain.get(at, ""), _plain_value(cell)] for at, cell in cells)


def _plain_value(cell: str) -> str:
    """Normalise the spellings that a spreadsheet swaps: 1.50 and 1.5, TRUE and true, 09:30:00 and 9:30."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\u00a0", " ")
    if len(cell) > 40:
        return cell
    if decimal := _DECIMAL.fullmatch(cell):
        return f"{decimal[1]}.{decimal[2].rstrip('0')}".removesuffix(".")
    if moment := _MOMENT.fullmatch(cell):
        return f"{moment[1]} {moment[2]:0>2}:{moment[3]}{moment[4] or ':00'}".removesuffix(" 00:00:00")
    return lower if (lower := cell.lower()) in ("true", "false") else cell
