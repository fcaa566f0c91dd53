"""The YAML front matter of a `SKILL.md`."""

import re
from contextlib import suppress

from orchestrator.sources.repository import Unreadable

_MAX_CHARACTERS = 32 * 1024
_MAX_DEPTH = 32
_OPENING = re.compile(r"\s*^---[ \t]*\n", re.MULTILINE)
_CLOSING = re.compile(r"^---[ \t]*$", re.MULTILINE)
_ENTRY = re.compile(r"^([\w-]+):(.*(?:\n(?![^\s]).*)*)", re.MULTILINE)  # With the indented lines that continue it.
_FIELDS = ("name", "description", "disable-model-invocation")


def split_front_matter(text: str) -> tuple[dict[str, str], str]:
    """The top-level fields that hold text, by lower-case name, and the body."""
    import yaml

    if not (opening := _OPENING.match(text)):
        raise Unreadable("has no front matter; start it with a name and a description between two --- lines")
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        raise Unreadable("has no --- line to end its front matter")
    if closing.start() > _MAX_CHARACTERS:
        raise Unreadable(f"has more than {_MAX_CHARACTERS:,} characters of front matter")
    front = text[opening.end() : closing.start()]
    try:
        fields: dict[str, str] = {}
        with suppress(yaml.YAMLError):
            fields = _fields(front)
        if not fields.get("description"):
            fields = _fields(_ENTRY.sub(_as_meant, front))
    except yaml.MarkedYAMLError as error:
        line = text.count("\n", 0, opening.end()) + 1 + (error.problem_mark.line if error.problem_mark else 0)
        raise Unreadable(f"has invalid YAML at line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise Unreadable("has a control character in its front matter") from None
    return fields, text[closing.end() :].strip()


def _as_meant(entry: re.Match[str]) -> str:
    """Repair front matter that isn't YAML, such as `description: Use when: ...` and `argument-hint: [a] [b]`.

    So plain text is quoted, and fields that we don't use are blanked. Line numbers stay the same.
    """
    key, value = entry.groups()
    if key.lower() not in _FIELDS:
        return "\n" * value.count("\n")
    if value.lstrip().startswith(tuple("\"'[{|>&*!#")) or not re.search(r":(\s|$)", value):
        return f"{key}: {value}"
    escaped = value.replace("'", "''")
    return f"{key}: '{escaped}'"


def _fields(front: str) -> dict[str, str]:
    """Reads the parser's events and builds no objects, so no alias is expanded and no tag is run."""
    import yaml

    anchors: dict[str | None, str] = {}
    nodes: list[str] = []  # The top level's keys and values in turn. A collection counts as empty.
    depth = 0
    for event in yaml.parse(front, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.NodeEvent):
            if depth == 0 and not isinstance(event, yaml.MappingStartEvent):
                raise Unreadable("has front matter that is not `name: value` lines")
            if isinstance(event, yaml.ScalarEvent):
                value = anchors[event.anchor] = event.value
            else:
                value = anchors.get(event.anchor, "") if isinstance(event, yaml.AliasEvent) else ""
            if depth == 1:
                nodes.append(value)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise Unreadable(f"has front matter nested more than {_MAX_DEPTH} deep")
    return {key.lower(): value for key, value in zip(nodes[::2], nodes[1::2], strict=True)}
