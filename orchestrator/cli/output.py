"""Writing to stdout and stderr: data on the first, everything else on the second."""

import argparse
import codecs
import csv
import io
import logging
import os
import re
import select
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import AnyStr, Literal, TextIO, TypeVar

from actors.errors import OrchestratorError
from actors.messages import clean_text
from orchestrator.serialise import to_json

T = TypeVar("T")
Style = Literal["plain", "bold", "dim", "heading", "red", "green", "yellow", "cyan"]

# Control characters but tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# What a spreadsheet would take for a formula. Some also take the full-width signs, and some skip spaces first.
_FORMULA = re.compile("[\t\n]|\\s*[-=+@\uff0d\uff1d\uff0b\uff20]")

_STYLE_CODES = {"bold": "1", "dim": "2", "heading": "1;35", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_BATCH_ROWS = 1_000
# A pipe that has any room takes this many characters without blocking.
_PIECE = select.PIPE_BUF // 4
_STALL_MS = 1_000


@dataclass(slots=True)
class Patience:
    """How the wait for a reader that has stopped reading ended. It `ran_out` if output was dropped."""

    signalled: bool = False
    ran_out: bool = False


_reserved: TextIO | None = None
_patience: Patience | None = None
_line_is_open = False
_saying = threading.RLock()  # A run's text is shown by a thread, and warnings by the event loop.


class OutputFailed(OrchestratorError):
    """The error for a stdout that is full, closed, or has no reader."""


def add_output_format(parser: argparse.ArgumentParser, *more: str) -> None:
    formats = ["text", "json", *more]
    parser.add_argument("--output-format", choices=formats, default="text", type=str.lower, help="default: text")


def printable(text: str) -> str:
    """Text that can't move a cursor, retitle a window or write to a clipboard."""
    return _CONTROL.sub("\ufffd", clean_text(text).replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    line = " ".join(printable(text[: width * 8]).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def data_stream() -> TextIO:
    """The real stdout, even while it is reserved."""
    return _reserved or sys.stdout


def say(text: str, end: str = "\n") -> None:
    global _line_is_open
    if said := printable(text) + end:
        with _saying, _writing() as stream:
            _line_is_open = not said.endswith("\n")
            _send(stream, stream.write, said)


def end_line(then: str = "") -> None:
    """Ends text that is streaming to a terminal, so that the note `then`, or whatever comes next, begins a line."""
    is_terminal = data_stream().isatty()
    with _saying if is_terminal else nullcontext():  # A pipe's writer may be waiting for its reader.
        if is_terminal and _line_is_open:
            with suppress(OutputFailed):
                say("")
        if then:
            note(then)


def say_json(value: object) -> None:
    _say_bytes(to_json(value) + b"\n")


def say_lines(lines: Iterable[str]) -> None:
    for batch in _batches(lines):
        say("\n".join(batch))


def say_styled(lines: Iterable[tuple[str, Style]]) -> None:
    """Print lines, in colour on a terminal unless NO_COLOR is set."""
    has_colour = data_stream().isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    codes = _STYLE_CODES if has_colour else {}
    for batch in _batches(lines):
        said = (
            f"\x1b[{codes[style]}m{printable(text)}\x1b[0m" if style in codes else printable(text)
            for text, style in batch
        )
        with _writing() as stream:
            _send(stream, stream.write, "\n".join(said) + "\n")


def say_json_list(facts: dict[str, object], name: str, values: Iterable[object]) -> None:
    """One JSON object: the `facts`, and under `name` an array that is never whole in memory."""
    _say_bytes(to_json(facts | {name: []}).removesuffix(b"]}"))
    for number, batch in enumerate(_batches(values)):
        _say_bytes(b"," * bool(number) + to_json(batch)[1:-1])
    _say_bytes(b"]}\n")


def say_csv(columns: Sequence[str], rows: Iterable[Sequence[object]], *, with_mark: bool = False) -> None:
    """Print CSV in UTF-8, whatever the locale. Text is quoted, after an apostrophe if it would run as a formula.

    Numbers are written as they are, and None as an empty cell. Excel knows UTF-8 only `with_mark`, a byte-order mark.
    """
    if with_mark:
        _say_bytes(codecs.BOM_UTF8)
    for batch in _batches(chain([columns], rows)):
        written = io.StringIO()
        cells = ([_text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in batch)
        csv.writer(written, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(cells)
        _say_bytes(written.getvalue().encode())


def _text_cell(text: str) -> str:
    text = text if text.isprintable() else printable(text)
    return f"'{text}" if _FORMULA.match(text) else text


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    left = iter(items)
    while batch := list(islice(left, _BATCH_ROWS)):
        yield batch


def _say_bytes(data: bytes) -> None:
    with _writing() as stream:
        _send(stream, stream.buffer.write, data)


def note(text: str) -> None:
    with suppress(OSError):  # A run that is being paid for outlives its progress lines.
        _send(sys.stderr, sys.stderr.write, printable(text) + "\n")


@contextmanager
def impatient_after(signals: Sequence[int]) -> Iterator[Patience]:
    """Stop writing to a stalled reader after one of these signals, so that it can't keep the command alive.

    Enter it inside anyio's receiver, which hears of a signal through the wakeup descriptor and so still gets each.
    A handler is needed too, since the event loop itself may be what waits for the reader.
    """
    global _patience
    patience = _patience = Patience()
    for number in signals:
        signal.signal(number, lambda *_: setattr(patience, "signalled", True))
        signal.siginterrupt(number, False)
    try:
        yield patience
    finally:
        _patience = None


def _send(stream: TextIO, write: Callable[[AnyStr], object], data: AnyStr) -> None:
    if _patience is None or not _may_stall(stream):
        write(data)
        stream.flush()
        return
    room = select.poll()
    room.register(stream, select.POLLOUT)
    for start in range(0, len(data), _PIECE):
        while not room.poll(_STALL_MS):
            if _patience.signalled:
                _patience.ran_out = True
                _discard(stream)
        write(data[start : start + _PIECE])
        stream.flush()


def _may_stall(stream: TextIO) -> bool:
    try:
        mode = os.fstat(stream.fileno()).st_mode
    except OSError:  # A stream in memory.
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def _writing() -> Iterator[TextIO]:
    stream = data_stream()
    try:
        yield stream
    except OSError as error:
        _discard(stream)  # What is still buffered would fail again as Python exits.
        raise OutputFailed(f"Can't write to stdout: {error.strerror}. Send it somewhere else.") from error


@contextmanager
def reserved_stdout(*, for_good: bool) -> Iterator[None]:
    """Only `say` and `say_json` reach stdout. What other code prints goes to stderr.

    `for_good` moves the descriptor too, which covers child processes, C libraries and exit handlers.
    """
    global _reserved
    original = _reserved = sys.stdout
    if for_good:
        _reserved = os.fdopen(os.dup(1), "w", encoding=original.encoding, errors="replace")
        os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        if for_good:
            _reserved.close()
        sys.stdout, _reserved = original, None


class _Warnings(logging.Handler):
    """The library's warnings, each once, as a line for people."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._last = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        event, _, fields = message.removeprefix("event=").partition(" ")
        # Commands say `session.notice` themselves.
        if event != "ceiling_kept" and message != self._last:
            end_line(then=f"warning: {event.replace('_', ' ')}: {fields}".removesuffix(": "))
        self._last = message


@contextmanager
def plain_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("orchestrator"), _Warnings()
    propagates, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates
