"""A file of items in any format. Its first bytes tell which, so that stdin and a misnamed file work too."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import PurePath
from tempfile import TemporaryFile
from typing import IO, Any

from actors.errors import UsageError
from orchestrator.jobs.fields import KeyedPrompt, plain_name
from orchestrator.jobs.lines import as_text, read_lines
from orchestrator.jobs.spec import Reading
from orchestrator.jobs.tables.delimited import read_rows
from orchestrator.jobs.tables.header import Wanted
from orchestrator.jobs.tables.items import Area, Tell, read_table
from orchestrator.jobs.tables.rows import RowError

_START_BYTES = 2**18
_MAX_PIPED_WORKBOOK_BYTES = 2**30
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_LINES, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".xlsx")
_OTHER_BOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_SAVE_AS = 'Open it in a spreadsheet, and save it as xlsx or as "CSV UTF-8".'


def read_items(
    file: io.BufferedReader, name: str, reading: Reading, area: Area, tell: Tell, *, may_be_whole: bool = False
) -> Iterator[KeyedPrompt]:
    """Each item's key and prompt. `name` is what messages call the file, and `tell` hears of what is left out.

    If items `may_be_whole`, and there is no PROMPT and no prompt field, each line or row is its own prompt.
    """
    wanted, suffix, place = Wanted.of(reading, may_be_whole=may_be_whole), PurePath(name).suffix.lower(), name
    try:
        start = file.read(_START_BYTES)
        whole: io.BufferedReader = io.BufferedReader(_Rejoined(start, file))
        encoding = json.detect_encoding(start[:4])
        text = re.sub(r"\r\n?", "\n", start.decode(encoding, "replace"))
        _check_format(start, text, suffix)
        if start.startswith(_ZIP):
            # Only now is openpyxl imported.
            from orchestrator.jobs.tables.sheets import choose_sheet
            from orchestrator.jobs.tables.workbook import Workbook

            with ExitStack() as stack:
                book = Workbook(file if file.seekable() else _copy(whole, stack.enter_context(TemporaryFile())), stack)
                sheet = choose_sheet(book, area.sheet or reading.sheet, wanted, tell)
                place = f"{name}, sheet {sheet.name!r}" if len(book.sheets) > 1 else name
                yield from read_table(book.rows(sheet), name, wanted, area, tell)
            if book.hidden_rows:
                tell(f"Rows that are hidden or filtered out are read too: {book.hidden_rows:,} here.")
            return
        if area.sheet is not None:
            raise UsageError("It is not a workbook, so it has no sheets. Leave out --sheet.")
        if not _is_json_lines(text, suffix, wanted):
            yield from read_table(read_rows(as_text(whole), text, wanted), name, wanted, area, tell)
            return
        if area.header_row or area.last_row:
            raise UsageError("It is JSON Lines, which has no header or footer. Leave out --header-row and --last-row.")
    except UsageError as error:
        place += f", {error.place}" if isinstance(error, RowError) else ""
        raise UsageError(f"{place}: {error} Nothing was submitted.") from None
    except OSError as error:
        raise UsageError(f"Can't read {name}: {error.strerror}.") from None
    yield from read_lines(
        whole, name, reading.template, reading.key_field, may_be_whole=may_be_whole, files_field=reading.files_field
    )


def _check_format(start: bytes, text: str, suffix: str) -> None:
    if start.startswith(_OLD_OFFICE):
        raise UsageError(f"It is an old .xls workbook, or one with a password, and neither can be read. {_SAVE_AS}")
    if start.startswith(b"\x1f\x8b"):
        raise UsageError("It is compressed. Unpack it with gunzip, and submit what that gives.")
    # Many a web application's .xls is a page of HTML, which a spreadsheet opens.
    is_markup = re.match(r"\s*<(\?xml|!doctype|html|table|meta)", text, re.IGNORECASE)
    if is_markup or (suffix in _OTHER_BOOKS and start.startswith(_ZIP) and b"xl/workbook.xml" not in start):
        raise UsageError(f"It is not CSV, TSV, xlsx or JSON Lines. {_SAVE_AS}")


def _is_json_lines(text: str, suffix: str, wanted: Wanted) -> bool:
    lines = [line.strip() for line in text.lstrip("\ufeff \t\n").split("\n", 50)[:50] if line.strip()] or [""]
    if suffix in _LINES or re.match(r'\{\s*("|\}|$)|\[\s*([{"\[]|$)', lines[0]):
        return True
    if suffix in _TABLES or not lines[0].startswith('"'):
        return suffix not in _TABLES and lines[0][:1] in ("{", "")
    # Lines of JSON strings look like a quoted column, and the first of them like a quoted title.
    if plain_name(lines[0]) == '"prompt"' or any(plain_name(field) != "prompt" for field in wanted.fields):
        return False
    if len(lines[0]) > _START_BYTES // 8:
        return True
    with suppress(ValueError):
        json.loads(lines[0])
        return not any(re.match(r'"[^"\\]*"[,;\t]|[^"{\ufeff\x1a].*[,;\t]', line[:1_000]) for line in lines[1:2])
    return not re.match(r'"[^"\\]*"[,;\t|]|"sep=', lines[0])


def _copy(source: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    """Copy a piped workbook to a file. A zip file is read from its end, which a pipe doesn't allow."""
    while chunk := source.read(2**20):
        if copy.write(chunk) and copy.tell() > _MAX_PIPED_WORKBOOK_BYTES:
            raise UsageError(f"A piped workbook can have {_MAX_PIPED_WORKBOOK_BYTES >> 30} GiB. Give its path instead.")
    return copy


class _Rejoined(io.RawIOBase):
    """A file from its beginning, though its `start` has been read already. Closing it leaves the file open."""

    def __init__(self, start: bytes, rest: io.BufferedReader) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._rest.readinto1(buffer)
