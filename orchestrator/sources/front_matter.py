"""The YAML front matter of a Markdown file."""

import re

from orchestrator.sources.repository import Unreadable

_MAX_CHARACTERS = 32 * 1024
_MAX_DEPTH = 32
_OPENING = re.compile(r"\s*^---[ \t]*\n", re.MULTILINE)
_CLOSING = re.compile(r"^---[ \t]*$", re.MULTILINE)
# A top-level value with no quotes, and the indented lines that continue it.
_PLAIN_VALUE = re.compile(r"""^([\w-]+):[ \t]+([^\s"'\[{|>&*!#].*(?:\n[ \t]+\S.*)*)""", re.MULTILINE)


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
        try:
            fields = _fields(front)
        except yaml.YAMLError:
            fields = _fields(_PLAIN_VALUE.sub(_quoted, front))  # People write "description: Use when: ...".
    except yaml.MarkedYAMLError as error:
        line = text.count("\n", 0, opening.end()) + 1 + (error.problem_mark.line if error.problem_mark else 0)
        raise Unreadable(f"has invalid YAML at line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise Unreadable("has a control character in its front matter") from None
    return fields, text[closing.end() :].strip()


def _quoted(match: re.Match[str]) -> str:
    if not re.search(r":(\s|$)", match[2]):
        return match[0]
    escaped = match[2].replace("'", "''")
    return f"{match[1]}: '{escaped}'"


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
