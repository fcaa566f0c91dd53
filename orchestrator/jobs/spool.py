"""Submitted items, checked and set aside on disk, so that a bad one is found before anything is written."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import IO, Any

from actors.errors import UsageError
from actors.messages import File, clean_text
from orchestrator.ids import check_key
from orchestrator.record.jobs.prompts import encode_prompt
from orchestrator.running.prompts import PromptArg, check_prompt, make_prompt
from orchestrator.tools.media import within_limits

MAX_ITEMS = 1_000_000

Items = Mapping[str, PromptArg] | Iterable[PromptArg | tuple[str, PromptArg]]


def digest_key(prompt: bytes, seen: Counter[str]) -> str:
    """Make a key from an item's prompt, so that reordering or inserting items repeats none."""
    digest = sha256(prompt).hexdigest()[:24]
    seen[digest] += 1
    return digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"


def stored_prompt(prompt: Any, shared: Sequence[File] = ()) -> bytes:
    """Encode a prompt, reading its files. With those `shared` by all items, they must be within a prompt's limits."""
    if isinstance(prompt, str):
        check_prompt(prompt)
        return clean_text(prompt).encode()
    made = make_prompt(prompt, None, "operator")
    within_limits((*shared, *made.files))
    return encode_prompt(made)


class Spool:
    """A submission's items, in a temporary file.

    `numbers` has each key, in order, with its item's number. Only the keys are in memory.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.numbers: dict[str, int] = {}
        self._file = file
        self._ends = array("Q", [0])

    def fill(self, items: Items, shared: Sequence[File] = ()) -> None:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise UsageError("items takes a list of prompts, or a mapping from keys to prompts.")
        unkeyed: Counter[str] = Counter()
        item: Any
        for number, item in enumerate(items.items() if isinstance(items, Mapping) else items, 1):
            if number > MAX_ITEMS:
                raise UsageError(
                    f"One submission takes at most {MAX_ITEMS:,} items, so nothing was submitted. Split it, and give "
                    "the parts one name to keep them under one ceiling."
                )
            try:
                key, given = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
                if isinstance(item, tuple) and len(item) != 2:
                    raise UsageError("A tuple is a (key, prompt) pair. Give a prompt's parts as a list.")
                prompt = stored_prompt(given, shared)
                if key is None:
                    key = digest_key(given.encode(errors="replace") if isinstance(given, str) else prompt, unkeyed)
                check_key(key)
                if self.numbers.setdefault(key, number) != number:
                    raise UsageError(f"Its key {key!r} is also that of item {self.numbers[key]:,}. Give each its own.")
            except UsageError as error:
                raise UsageError(f"Item {number:,}: {error}") from None
            self._ends.append(self._ends[-1] + self._file.write(prompt))
        if not self.numbers:
            raise UsageError("There are no items. Give at least one.")

    def prompt(self, number: int) -> bytes:
        self._file.seek(start := self._ends[number - 1])
        return self._file.read(self._ends[number] - start)
