"""Making an item of the named fields of a file's line or row: its key, its prompt and its files."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from actors.errors import UsageError
from actors.messages import File, Part
from orchestrator.ids import check_key
from orchestrator.jobs.spec import Reading
from orchestrator.jobs.spool import digest_key
from orchestrator.jobs.template import Template
from orchestrator.running.prompts import check_prompt
from orchestrator.tools.media import is_address, read_file, within_limits

KeyedPrompt = tuple[str, str | list[Part]]

_encode = json.JSONEncoder(ensure_ascii=False).encode
_WHOLE = re.compile(r"(-?\d+)\.0+")


@dataclass(slots=True)
class Number:
    """A JSON number as it was written, since a float would change a long id or a price."""

    text: str


class ItemMaker:
    """The maker of the items of the file `name`. It refuses a key that it has seen."""

    def __init__(self, name: str, reading: Reading, unit: Literal["line", "row"]) -> None:
        self._folder, self._reading, self._unit = Path(name).parent, reading, unit
        self._template = None if reading.template is None else Template(reading.template)
        self._numbers: dict[str, int] = {}
        self._unkeyed: Counter[str] = Counter()

    @property
    def count(self) -> int:
        return len(self._numbers)

    def make(self, number: int, value: dict[str, Any] | str, *, is_whole: bool, identity: object) -> KeyedPrompt:
        """A value that `is_whole` is its own prompt. With no key field, the key is a digest of `identity`."""
        key_field, files_field = self._reading.key_field, self._reading.files_field
        prompt = _text(value) if is_whole else _prompt(value, self._template, self._unit)
        if not prompt.strip():
            raise UsageError(f"The fields that PROMPT names are empty. Fill one in, or remove the {self._unit}.")
        check_prompt(prompt)
        if key_field:
            key = _key(value, key_field, is_cell=self._unit == "row")
        else:
            key = digest_key(_text(identity).encode(errors="replace"), self._unkeyed)
        if (first := self._numbers.setdefault(key, number)) != number:
            raise UsageError(f"Its key {key!r} is also on {self._unit} {first}. Remove one, or change --key.")
        files = _files(value, files_field, self._folder) if files_field else ()
        return key, [*files, prompt] if files else prompt


def list_names(names: Iterable[str], most: int = 20) -> str:
    shown = [" ".join(name[:40].split()) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "") or "none"


def _prompt(value: dict[str, Any] | str, template: Template | None, unit: str) -> str:
    if template is None:
        advice = 'Add it, or give one PROMPT for all lines, as in: jobs submit "Answer this ticket." --each FILE.'
        prompt = value if isinstance(value, str) else _field(value, "prompt", advice)
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError(f"Its prompt is empty, or is not a string. Write one, or remove the {unit}.")
        return prompt
    prompt = template.fill(lambda name: _text(_field(value, name)))
    return prompt if template.fields else f"{prompt}\n\n{_text(value)}"


def _key(value: dict[str, Any] | str, field: str, *, is_cell: bool) -> str:
    """Read an item's key from a field. A cell has no type, so its 7.0 is taken for the number 7."""
    key = _field(value, field, "--key names the field that tells lines apart; --name names the job.")
    if isinstance(key, Number) or (is_cell and isinstance(key, str)):
        text = key.text if isinstance(key, Number) else key
        key = whole[1] if (whole := _WHOLE.fullmatch(text)) else text
    if not isinstance(key, str):
        raise UsageError(f"Its {field} is not a string or a number, so it can't be a key. Give it one.")
    check_key(key := key.strip())
    return key


def _files(value: dict[str, Any] | str, field: str, folder: Path) -> tuple[File, ...]:
    found = _field(value, field, "--files names the field that has each line's files. For none, write null.")
    paths = found if isinstance(found, list) else [found] if found else []
    if not all(isinstance(path, str) and path.strip() for path in paths):
        raise UsageError(f"Its {field} is not a path or a list of paths. Give the path of each image or PDF.")
    return within_limits(read_file(_from(folder, path.strip())) for path in paths)


def _from(folder: Path, path: str) -> str:
    """Resolve a path against the folder. A URL stays as it is, to be refused as one."""
    return path if is_address(path) else os.path.join(folder, os.path.expanduser(path))


def _field(value: dict[str, Any] | str, name: str, advice: str = "") -> Any:
    fields = value if isinstance(value, dict) else {}
    if name in fields:
        return fields[name]
    alike = [field for field in fields if plain_name(field) == plain_name(name)]
    if len(alike) != 1:
        advice = advice or f"Add it or, for plain braces in PROMPT, write {{{{{name}}}}}."
        raise UsageError(f"It has no field {name!r} (it has: {list_names(fields)}). {advice}")
    return fields[alike[0]]


@lru_cache(maxsize=4_096)  # Every row asks for the same names.
def plain_name(name: str) -> str:
    """A spreadsheet's heading, less what its reader can't see: spacing, case, and how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def _text(value: object) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    """The same for the same data, however it was spaced, ordered or escaped, so a file saved anew changes no item."""
    if isinstance(value, dict):
        return "{" + ", ".join([f"{_encode(name)}: {_json(value[name])}" for name in sorted(value)]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value.text if isinstance(value, Number) else _encode(value)
