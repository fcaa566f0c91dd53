"""Tags: the names and values by which spend is grouped."""

import re
from collections.abc import Iterable, Mapping

from actors.budget.entries import Tags
from actors.errors import UsageError

MAX_TAGS = 16
MAX_VALUE_CHARACTERS = 256

_NAME = re.compile(r"[\w.-]{1,64}")
_ANOTHER_TAG = re.compile(r", *[\w.-]{1,64} *=")


def check_tags(tags: object) -> Tags:
    """Check the mapping of tags that a program gives, which may be None, and convert it to `Tags`."""
    if tags is None:
        return ()
    if not isinstance(tags, Mapping):
        raise UsageError('tags takes names and their values, such as {"feature": "search"}.')
    if len(tags) > MAX_TAGS:
        raise UsageError(f"There can be at most {MAX_TAGS} tags. Got {len(tags):,}.")
    for name, value in tags.items():
        check_tag_name(name)
        if not (isinstance(value, str) and 0 < len(value) <= MAX_VALUE_CHARACTERS and value.isprintable()):
            raise UsageError(f"The value of the tag {name} must be 1 to {MAX_VALUE_CHARACTERS} printable characters.")
    return tuple(sorted(tags.items()))


def check_tag_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(f"A tag's name is 1 to 64 letters, digits, '_', '.' or '-'. Got {str(name)[:80]!r}.")


def parse_tags(pairs: Iterable[str]) -> dict[str, str]:
    """Parse tags that are typed as `NAME=VALUE`."""
    tags: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UsageError(f"Write a tag as NAME=VALUE, such as feature=search. Got {pair[:80]!r}.")
        if _ANOTHER_TAG.search(value):
            raise UsageError(f"{pair[:80]!r} looks like several tags. Give each its own --tag.")
        if tags.setdefault(name, value) != value:
            raise UsageError(f"The tag {name[:80]} is given two values. Leave one out.")
    check_tags(tags)
    return tags
