"""Reads a body's fields, and refuses those that servers would read in different ways."""

import re
from typing import Any

from orchestrator.gateway.bodies.refusals import ambiguous, malformed, quoted
from orchestrator.providers.wire_json import Json

MAX_NUMBER = 2**31 - 1
_NUMERAL = re.compile(r"-?[0-9]{1,12}")


class Fields:
    """The names of one protocol's fields.

    Servers written in Go ignore a name's case, and others don't, so only the usual case is taken. `unread` are common
    fields that change no cost, and only save time. With `snake_case`, a field also has the second spelling that
    Google's APIs give it.
    """

    def __init__(self, names: str, *, unread: str = "", snake_case: bool = False) -> None:
        read = names.split()
        self._names = frozenset((*read, *unread.split()))
        self._aliases = {_snake(name): name for name in read if snake_case and _snake(name) != name}
        self._by_fold = {name.casefold(): name for name in read} | self._aliases

    def of(self, value: object, what: str) -> Json:
        """An object's fields under their usual names. Null has none."""
        if not isinstance(value, dict):
            if value is None:
                return {}
            raise malformed(f"{what} must be a JSON object. Got {quoted(value)}.")
        if self._names.issuperset(value):
            return value
        renamed = value
        for key in value.keys() - self._names:
            if name := self._aliases.get(key):
                if name in value:
                    raise ambiguous(f"both {name} and {key}", "Keep one.")
                if renamed is value:
                    renamed = dict(value)
                renamed[name] = renamed.pop(key)
            elif name := self._by_fold.get(key.casefold()):
                raise ambiguous(f"the key {quoted(key)}, which is {name} in other letters", f"Write {name}.")
        return renamed

    def each(self, value: object) -> list[Json]:
        """The objects of a list. Some servers take one object in place of a list, or lists in a list."""
        if not isinstance(value, list):
            return [self.of(value, "")] if isinstance(value, dict) else []
        found, is_usual = [], self._names.issuperset
        for item in value:
            if isinstance(item, dict) and is_usual(item):
                found.append(item)
            else:
                found += self.each(item)
        return found

    def name_of(self, key: str) -> str:
        return self._aliases.get(key, key)


def whole_number(fields: Json, name: str, least: int, *, may_be_text: bool = False) -> int | None:
    """Read an integer field, or None if it is absent. Google's APIs take "5" for 5, but llama.cpp ignores that."""
    value: Any = fields.get(name)
    if value is None:
        return None
    number = int(value) if may_be_text and isinstance(value, str) and _NUMERAL.fullmatch(value) else value
    if type(number) not in (int, float) or not least <= number <= MAX_NUMBER or number % 1:
        raise malformed(f"{name} must be a whole number from {least} to {MAX_NUMBER:,}. Got {quoted(value)}.")
    return int(number)


def switch(fields: Json, name: str) -> bool:
    """Read a boolean field strictly, since some servers take "false" for false, and some for true."""
    value = fields.get(name)
    if value is not None and not isinstance(value, bool):
        raise malformed(f"{name} must be true or false. Got {quoted(value)}.")
    return bool(value)


def text(fields: Json, name: str) -> str:
    """Read a string field, or "" if it is absent."""
    value = fields.get(name)
    if isinstance(value, str):
        return value
    if value is not None:
        raise malformed(f"{name} must be a string. Got {quoted(value)}.")
    return ""


def is_set(value: object) -> bool:
    """Whether a field is set. An empty object is: it often turns a feature on, with its defaults."""
    return value is not None and value is not False and value != [] and value != ""


def _snake(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
