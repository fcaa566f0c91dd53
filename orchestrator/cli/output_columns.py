"""The columns that a job's typed outputs take in a table: one for each field that any of them has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

MAX_COLUMNS = 1_000
_MAX_DEPTH = 8


@dataclass(slots=True)
class _Field:
    """A place in the outputs. It `has_values` if some output has more there than null or an object with fields."""

    has_values: bool = False
    fields: dict[str, "_Field"] = field(default_factory=dict)

    def paths(self, depth: int) -> Iterator[tuple[str, ...]]:
        if self.has_values or not self.fields or not depth:
            yield ()
        if depth:
            yield from ((name, *path) for name, inner in self.fields.items() for path in inner.paths(depth - 1))


class OutputColumns:
    """The columns of a job's outputs. `add` every output, `name` the columns, then ask for each one's `values`.

    An object whose keys are data, such as a count of each word, could have no end of fields. Past `MAX_COLUMNS`, the
    deepest objects stay whole, and the columns `are_folded`.
    """

    def __init__(self) -> None:
        self._root = _Field()
        self._depth = _MAX_DEPTH
        self._counts = [0] * _MAX_DEPTH  # How many fields each depth has.
        self._paths: list[tuple[str, ...]] = []
        self.are_folded = False

    def add(self, output: object) -> None:
        self._add(self._root, output, 0)

    def _add(self, place: _Field, value: object, depth: int) -> None:
        if not isinstance(value, dict):
            place.has_values |= value is not None
            return
        for name, inner in value.items():
            if depth >= self._depth:
                return
            if name not in place.fields:
                place.fields[name] = _Field()
                self._counts[depth] += 1
                while sum(self._counts[: self._depth]) > MAX_COLUMNS:
                    self._depth, self.are_folded = self._depth - 1, True
            self._add(place.fields[name], inner, depth + 1)

    def name(self, taken: Iterable[str]) -> list[str]:
        """A name that is `taken`, in any letter case, gets `output.` before it."""
        self._paths = list(self._root.paths(self._depth)) if self._root != _Field() else []
        names, used = [], set(taken)
        for path in self._paths:
            name = ".".join(path) or "output"
            while name.casefold() in used:
                name = f"output.{name}"
            used.add(name.casefold())
            names.append(name)
        return names

    def values(self, output: object) -> Iterator[object]:
        for path in self._paths:
            value, place = output, self._root
            for name in path:
                value, place = value.get(name) if isinstance(value, dict) else None, place.fields[name]
            is_spread = isinstance(value, dict) and place.fields and len(path) < self._depth
            yield None if is_spread else value
