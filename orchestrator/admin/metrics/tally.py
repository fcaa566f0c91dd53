"""Named whole numbers that one process writes and others may read at any time, also after it has been killed.

prometheus-client has such files too, but only as a mode of the whole process, set by a variable before it is imported.
"""

import mmap
import tempfile
from collections.abc import Iterator
from typing import IO

import orjson

Series = tuple[str, ...]  # A name, and then the values of its labels.

MAX_SERIES = 8_192
_NAMES_AT = 8 * (MAX_SERIES + 1)
_NAME_BYTES = 4 * 2**20
_SIZE = _NAMES_AT + _NAME_BYTES


def new_tally_file() -> IO[bytes]:
    """Make a tally's file. It has no name, so it disappears with the last process that has it open."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(_SIZE)
    return file


class Tally:
    """One process's numbers, in its own memory or in a file from `new_tally_file`, where a successor goes on from them.

    The layout: how many bytes of names there are, a number for each series, and then their names, a line each.
    """

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._numbers = memoryview(self._memory)[:_NAMES_AT].cast("Q")
        self._places: dict[Series, int] = {}
        self._name_bytes = 0
        self._read_names()

    def add(self, series: Series, amount: int = 1) -> None:
        if place := self._places.get(series) or self._new_place(series):
            self._numbers[place] = (self._numbers[place] + amount) % 2**64

    def set(self, series: Series, number: int) -> None:
        if place := self._places.get(series) or self._new_place(series):
            self._numbers[place] = number

    def items(self) -> Iterator[tuple[Series, int]]:
        self._read_names()
        return ((series, self._numbers[place]) for series, place in self._places.items())

    def _new_place(self, series: Series) -> int:
        """Give a new series a place in the file. Returns 0 if there is no room."""
        self._read_names()
        line = orjson.dumps(series) + b"\n"
        start, end = _NAMES_AT + self._name_bytes, _NAMES_AT + self._name_bytes + len(line)
        if series not in self._places and len(self._places) < MAX_SERIES and end <= _SIZE:
            self._memory[start:end] = line
            self._numbers[0] = end - _NAMES_AT  # Last, so that no reader sees half a name.
            self._read_names()
        return self._places.get(series, 0)

    def _read_names(self) -> None:
        name_bytes = self._numbers[0]
        for line in self._memory[_NAMES_AT + self._name_bytes : _NAMES_AT + name_bytes].splitlines():
            self._places[tuple(orjson.loads(line))] = len(self._places) + 1
        self._name_bytes = name_bytes
