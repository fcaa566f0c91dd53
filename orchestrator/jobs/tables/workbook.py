"""The rows of an xlsx workbook's sheets, in memory that doesn't grow with them.

openpyxl reads the workbook's parts, its styles and its dates. Its reader of sheets is not used: that is slow, keeps
every shared string and something of every row, and can't tell an empty cell from a formula that was never calculated.
"""

import io
import warnings
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from string import digits
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.cell import column_index_from_string
from openpyxl.utils.datetime import from_excel, from_ISO8601
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from actors.errors import UsageError
from orchestrator.jobs.tables.cells import cell_text, unescape
from orchestrator.jobs.tables.rows import Row, column_letter, filled

_MAX_UNPACKED_BYTES = 4 * 2**30
# The limit on what is held whole in memory: a row, a shared string, the styles or the list of sheets.
_MAX_PIECE_BYTES = 16 * 2**20
# openpyxl makes a large object of each element. Excel stops at about 65,000 styles, of a few elements each.
_MAX_PART_ELEMENTS = 500_000
# A sheet packs to about a tenth, or to a fiftieth if its rows are alike.
_MAX_PACKING = 200
_AS_CSV = 'Open it in a spreadsheet, and save the sheet as "CSV UTF-8".'
_ROW, _ROWS, _STRING, _STRINGS, _INLINE, _TEXT, _RUN, _FORMULA, _VALUE = (
    f"{{{SHEET_MAIN_NS}}}{name}" for name in ("row", "sheetData", "si", "sst", "is", "t", "r", "f", "v")
)


@dataclass(frozen=True, slots=True)
class Sheet:
    """A sheet of cells. `part` is its path in the workbook."""

    name: str
    is_hidden: bool
    part: str


class Workbook:
    """An open workbook. `hidden_rows` counts those that were read, of the sheet that was opened last."""

    def __init__(self, file: IO[bytes], stack: ExitStack) -> None:
        with _reading(), warnings.catch_warnings(action="ignore"):  # They only say what saving would lose.
            reader: Any = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            stack.enter_context(reader.archive)
            self._archive = reader.archive = stack.enter_context(_Archive(file))
            self._archive.check_size(file.seek(0, io.SEEK_END))
            reader.read_manifest()
            reader.read_workbook()
            apply_stylesheet(self._archive, book := reader.wb)
            self._formats = [_format(book, style.numFmtId) for style in book._cell_styles]  # noqa: SLF001
            self.sheets = [
                Sheet(sheet.name, sheet.state != "visible", link.target)
                for sheet, link in reader.parser.find_sheets()
                if link.Type.endswith("/worksheet")
            ]
            # A library that calculates nothing writes 0 for each formula, and asks for a calculation on opening.
            self._is_stale = b'fullCalcOnLoad="1"' in self._archive.read(reader.parser.workbook_part_name)
            self._epoch = book.epoch
            self._dates, self._spans = book._date_formats, book._timedelta_formats  # noqa: SLF001
            self._strings = _Strings(stack.enter_context(SpooledTemporaryFile(4 * 2**20)))  # noqa: SIM115
            if part := reader.package.find(SHARED_STRINGS):
                for element in self._elements(part.PartName[1:], _STRINGS, _STRING):
                    self._strings.add(_text_of(element))
        self.hidden_rows = 0

    def rows(self, sheet: Sheet) -> Iterator[Row]:
        number = self.hidden_rows = 0
        with _reading():
            for element in self._elements(sheet.part, f"*/{_ROWS}", _ROW):
                number = int(float(element.get("r", number + 1)))
                if (row := self._row(number, element)).cells:
                    self.hidden_rows += element.get("hidden") in ("1", "true")
                    yield row

    def _row(self, number: int, element: Element) -> Row:
        texts, column, fault = [], -1, None
        for cell in element:
            place = cell.get("r")
            column = column_index_from_string(place.rstrip(digits)) - 1 if place else column + 1
            if cell.find(_FORMULA) is not None and self._lacks_value(cell):
                texts.append((column, "=" + cell.findtext(_FORMULA, "")))
                fault = (
                    f"The formula in {column_letter(column)}{number} has no saved value. Open the workbook in a "
                    "spreadsheet, recalculate it, and save it."
                )
            else:
                texts.append((column, self._text(cell)))
        return Row(number, filled(texts), fault=fault)

    def _text(self, cell: Element) -> str:
        if (kind := cell.get("t", "n")) == "inlineStr":
            return "" if (string := cell.find(_INLINE)) is None else _text_of(string)
        if not (saved := cell.findtext(_VALUE)):
            return ""
        if kind == "s":
            return self._strings[int(saved)]
        if kind == "b":
            return "TRUE" if int(saved) else "FALSE"
        if kind not in ("n", "d"):  # A formula's text, or an error.
            return unescape(saved)
        style = int(cell.get("s") or 0)
        value: Any = from_ISO8601(saved) if kind == "d" else int(saved) if saved.lstrip("-").isdigit() else float(saved)
        if kind == "n" and style in self._dates:
            try:
                value = from_excel(value, self._epoch, timedelta=style in self._spans)
            except (OverflowError, ValueError):
                return "#VALUE!"
        return cell_text(value, self._formats[style] if style < len(self._formats) else "")

    def _lacks_value(self, cell: Element) -> bool:
        saved = cell.findtext(_VALUE)
        return self._is_stale and saved == "0" if saved else cell.get("t") not in ("str", "inlineStr")

    def _elements(self, part: str, parent_path: str, tag: str) -> Iterator[Element]:
        """Yield a part's `tag` elements. Taking them from the growing tree costs far less than an event for each
        tag."""
        builder = TreeBuilder()
        top, parser, size = builder.start("top", {}), XMLParser(target=builder), 0
        with self._archive.open(part) as source:
            while True:
                chunk = source.read(2**16)
                if (size := size + len(chunk)) > _MAX_PIECE_BYTES:
                    raise UsageError(f"One of its rows takes over {_MAX_PIECE_BYTES >> 20} MiB. Shorten that row.")
                parser.feed(chunk) if chunk else parser.close()
                if (parent := top.find(parent_path)) is None:
                    if chunk:
                        continue
                    raise ValueError(f"{part} has no {parent_path}")
                has_ended = not chunk or (parent is not top[0] and parent is not top[0][-1])
                if whole := parent[: None if has_ended else -1]:  # The last may still be growing.
                    del parent[: len(whole)]
                    yield from (element for element in whole if element.tag == tag)
                    size = 0
                if has_ended:
                    return


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception:  # For a damaged file, openpyxl raises whatever its code happens to.
        raise UsageError(f"It is not an xlsx workbook that can be read, or it is damaged. {_AS_CSV}") from None


class _Archive(ZipFile):
    """A workbook's zip file. No part gives more than the size that it declares, so those are what is checked."""

    def check_size(self, packed_bytes: int) -> None:
        size = sum(part.file_size for part in self.infolist())
        if size > min(_MAX_UNPACKED_BYTES, max(_MAX_PIECE_BYTES, _MAX_PACKING * packed_bytes)):
            raise UsageError(
                f"It unpacks to {size >> 20:,} MiB, and the limit is {_MAX_UNPACKED_BYTES >> 30} GiB, or "
                f"{_MAX_PACKING} times its size. If you trust it: {_AS_CSV}"
            )
        if any(part.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for part in self.infolist()):
            raise ValueError("No spreadsheet packs a part in this way, and it would be unpacked all at once")

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        with self.open(name) as part:
            if len(data := part.read(_MAX_PIECE_BYTES + 1)) > _MAX_PIECE_BYTES:
                raise UsageError(f"Its part {name} takes over {_MAX_PIECE_BYTES >> 20} MiB. {_AS_CSV}")
        if data.count(b"<") - data.count(b"</") > _MAX_PART_ELEMENTS:
            raise UsageError(f"Its part {name} has over {_MAX_PART_ELEMENTS:,} elements. {_AS_CSV}")
        return data


class _Strings:
    """The texts that cells refer to by number, in a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ends = array("Q", [0])

    def add(self, text: str) -> None:
        self._ends.append(self._ends[-1] + self._file.write(text.encode()))

    def __getitem__(self, number: int) -> str:
        self._file.seek(start := self._ends[number])
        return self._file.read(self._ends[number + 1] - start).decode()


def _text_of(string: Element) -> str:
    """A string's text, whether plain or in runs of several styles. A reading aid for Japanese is left out."""
    text = string.findtext(_TEXT, "")
    for run in string.findall(_RUN):
        text += run.findtext(_TEXT, "")
    return unescape(text)


def _format(book: Any, number: int) -> str:
    if number < BUILTIN_FORMATS_MAX_SIZE:
        return BUILTIN_FORMATS.get(number, "")
    return str(book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE])  # noqa: SLF001
