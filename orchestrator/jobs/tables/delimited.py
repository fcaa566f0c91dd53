"""The rows of a CSV or TSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from actors.errors import UsageError
from orchestrator.jobs.lines import is_undecoded
from orchestrator.jobs.tables.header import Wanted
from orchestrator.jobs.tables.rows import HEAD_ROWS, MAX_COLUMNS, Row, RowError, filled
from orchestrator.running.prompts import MAX_PROMPT_CHARACTERS

# Tab is first, so a table with one column is read as tab-separated, and its commas need no quotes.
_SEPARATORS = "\t,;|"
_DECLARED = re.compile(r'"?sep=([^"\n])"?[\t,; ]*(?:\n|\Z)', re.IGNORECASE)
_QUOTING = 'Put a cell that has a quote in quotes, and double its own: "a ""b"" c".'
NOT_UTF_8 = (
    'It is not UTF-8 text. Save the file as "CSV UTF-8" or as xlsx, or convert it from its encoding, as this does: '
    "iconv -f WINDOWS-1252 -t UTF-8 FILE > NEW.csv."
)


def read_rows(text: io.TextIOWrapper, start: str, wanted: Wanted) -> Iterator[Row]:
    """Yield a CSV's rows. `start` is a copy of how the text begins. A stray or unclosed quote raises `RowError`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PROMPT_CHARACTERS))
    skipped = 0
    if declared := _DECLARED.match(start):
        skipped = bool(text.readline())  # A spreadsheet doesn't show this line as a row.
    separator = declared[1] if declared else _separator(start, wanted)
    row, size, has_ended = Row(1, {}, 1 + skipped), 0, False

    def lines() -> Iterator[str]:
        nonlocal size, has_ended
        while line := text.readline(MAX_PROMPT_CHARACTERS + 1):
            if is_undecoded(line):
                raise RowError(row, NOT_UTF_8)
            if not size:  # Files that were joined keep each one's marks.
                line = line.lstrip("\ufeff").removesuffix("\x1a")
            if (size := size + len(line)) > MAX_PROMPT_CHARACTERS:
                message = f"It has more than {MAX_PROMPT_CHARACTERS:,} characters. Shorten it, or close its quote."
                raise RowError(row, message)
            yield line
        has_ended = True

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=separator != " ", strict=True)
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise RowError(row, f"It has more than {MAX_COLUMNS:,} columns. Put each item in a row of its own.")
            if found := filled(enumerate(cells)):
                row.cells, row.length = found, len(cells)
                yield row
            row, size = Row(row.number + 1, {}, reader.line_num + 1 + skipped), 0
    except csv.Error:
        where = (
            "is never closed" if has_ended else f"has more text after it closes, on line {reader.line_num + skipped}"
        )
        raise RowError(row, f"A quote that opens a cell {where}. {_QUOTING}") from None
    except UnicodeError:
        raise RowError(row, NOT_UTF_8) from None


def _separator(start: str, wanted: Wanted) -> str:
    """Guess the separator. `csv.Sniffer` goes by how often characters come, which a title or prose misleads."""
    scores = {separator: _score(start, separator, wanted) for separator in _SEPARATORS}
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]][-1] > 1:
        raise UsageError(
            f"Its cells could be separated by {best[0]!r} or by {best[1]!r}. Say which in a new first line, as in "
            f"sep={best[1]}, or save it as xlsx."
        )
    return best[0]


def _score(start: str, separator: str, wanted: Wanted) -> tuple[bool, int, int, int]:
    """Whether and how early it splits a header with the wanted names; the most rows it splits alike; their width.

    A later header may be in a table that somebody pasted into a cell.
    """
    widths: list[int] = []
    header_line, is_one_column = 0, False
    with suppress(csv.Error):  # A wrong separator leaves quotes in the wrong places, and `start` may end in a cell.
        reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True, strict=True)
        for row in islice(filter(any, reader), HEAD_ROWS):
            widths.append(len(row))
            if not header_line and wanted.names_in(row):
                header_line, is_one_column = reader.line_num * (len(row) > 1), len(row) == 1
    count, width = max(((count, width) for width, count in Counter(widths).items() if width > 1), default=(0, 1))
    # In a table of one column, it only comes up in some of the text.
    if not header_line and (is_one_column or (widths[:1] == [1] and 2 * count < len(widths) - 1)):
        count, width = 0, 1
    return bool(header_line), -header_line, count, width
