"""What spend is grouped by, and whom a request is charged to."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from actors.errors import UsageError
from orchestrator.ids import ALLOWANCE_PREFIX, allowance_key, api_key_name
from orchestrator.tags import MAX_TAGS, check_tag_name

TAG_PREFIX = "tag:"
_NAMES = ("allowance", "model", "day", "api_key", "request")
_CHOICES = "allowance, model, day, api_key, tag:NAME and request"

# What an account passes on to its requests: the nearest allowance, the API key, and then the value of each tag that is
# grouped by. Only those that are asked for are filled in, so that requests of one row have equal payers. The first
# item is empty if the account is outside the allowance that was asked for.
Payer = tuple[str | None, ...]
_INSIDE = "inside"
_TAGS_FROM = 3


@dataclass(frozen=True, slots=True)
class Grouping:
    """The names in `by`, and the account of the one allowance that is asked about, if any."""

    by: tuple[str, ...]
    under: str | None
    places: dict[str, int]

    @property
    def nobody(self) -> Payer:
        """What is above a tree's root."""
        return (None if self.under else _INSIDE, None, None, *[None] * len(self.places))

    def payer(self, above: Payer, account: str, tags: Iterable[Sequence[str]] | None) -> Payer:
        if account.startswith(ALLOWANCE_PREFIX):
            key = allowance_key(account) if "allowance" in self.by else None
            above = (_INSIDE if account == self.under else above[0], key, *above[2:])
        elif "api_key" in self.by and (name := api_key_name(account)) is not None:
            above = (*above[:2], name, *above[_TAGS_FROM:])
        return self.tagged(above, tags) if tags and self.places else above

    def tagged(self, payer: Payer, tags: Iterable[Sequence[str]]) -> Payer:
        values = list(payer)
        for name, value in tags:
            if name in self.places:
                values[self.places[name]] = value
        return tuple(values)

    def place(self, name: str) -> int:
        """Where a payer has the value for "allowance", "api_key" or "tag:NAME"."""
        return {"allowance": 1, "api_key": 2}.get(name) or self.places[name.removeprefix(TAG_PREFIX)]


def grouping(by: object, under: str | None) -> Grouping:
    """Parse `by`, a list of names or a string with commas between them. A tag's name keeps its letter case."""
    listed = [by] if isinstance(by, str) else by
    if not (isinstance(listed, list | tuple) and all(isinstance(each, str) for each in listed)):
        raise UsageError(f'by takes a list of names, such as ["allowance", "day"]. They are {_CHOICES}.')
    names = tuple(dict.fromkeys(_name(name) for each in listed for name in each.split(",") if name.strip()))
    tags = [name.removeprefix(TAG_PREFIX) for name in names if name.startswith(TAG_PREFIX)]
    if len(tags) > MAX_TAGS:
        raise UsageError(f"Spend can be grouped by at most {MAX_TAGS} tags. Got {len(tags):,}.")
    return Grouping(names, under, {name: place for place, name in enumerate(tags, _TAGS_FROM)})


def _name(given: str) -> str:
    kind, _, tag = (part.strip() for part in given.partition(":"))
    kind = "_".join(kind.lower().replace("-", " ").split()).removesuffix("s")
    if kind == "tag":
        if not tag:
            raise UsageError("Name the tag to group by, as in tag:feature.")
        check_tag_name(tag)
        return TAG_PREFIX + tag
    if kind in _NAMES and not tag:
        return kind
    alike = "" if tag else "".join(difflib.get_close_matches(kind, _NAMES, 1))
    nearest = f"; the nearest is {alike}" if alike else ""
    raise UsageError(f"Spend can't be grouped by {given.strip()[:80]!r}{nearest}. The choices are {_CHOICES}.")
