"""An MCP result for a model: its images and PDFs, and all that is text or data, once, with no base64 in it."""

import base64
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from mcp import types

from actors.errors import UsageError
from actors.messages import Part
from orchestrator.tools.media import from_base64, read_file, within_limits

_BINARY = "[Left out: binary data.]"
_NOT_SHOWN = "[Left out: {} content. Only text, and valid images and PDFs of a usual size, can be shown.]"
_REPEATED = "[The text above.]"
_MIN_REPEATED_CHARACTERS = 80
_MIN_BASE64_CHARACTERS = 1024
_BASE64 = re.compile(r"[A-Za-z0-9+/]{60,}+(?:\r?\n[A-Za-z0-9+/]++)*+={0,2}\s*")
_DATA_URI = re.compile(r"(data:[\w/+.=;-]{0,100};base64,)[A-Za-z0-9+/]+={0,2}")
_TEXT_TYPE = re.compile(r"text/.*|.*[/+](?:json|xml|yaml|toml|javascript)\b.*", re.IGNORECASE)


def has_binary(result: types.CallToolResult) -> bool:
    return any(isinstance(block, types.ImageContent | types.EmbeddedResource) for block in result.content)


def parts_of(result: types.CallToolResult) -> list[Part]:
    blocks, data = list(result.content), result.structured_content
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    if data is None or ((shown := _without_binary(data)) == data and _is_in(texts, data)):
        parts = _parts_of_blocks(blocks)
    else:
        # A block that only spells the data out would bring its base64 back.
        blocks = [each for each in blocks if not (isinstance(each, types.TextContent) and _is_in([each.text], data))]
        parts = _parts_of_blocks(blocks)
        said = {text for block in blocks if len(text := _own_text(block) or "") >= _MIN_REPEATED_CHARACTERS}
        parts.append(json.dumps(_without_repeats(shown, said), ensure_ascii=False))
    joined: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        joined += [_DATA_URI.sub(rf"\1{_BINARY}", "\n".join(map(str, alike)))] if is_text else alike
    return joined if any(joined) else ["Done."]


def _parts_of_blocks(blocks: list[types.ContentBlock]) -> list[Part]:
    parts: list[Part] = []
    files: tuple[Part, ...] = ()
    for part in (part for block in blocks for part in _parts_of_block(block)):
        try:
            files = files if isinstance(part, str) else within_limits((*files, part), "A result")
        except UsageError:
            part = "[Left out: the result has too many files, or too large ones.]"
        parts.append(part)
    return parts


def _parts_of_block(block: types.ContentBlock) -> Iterator[Part]:
    match block:
        case types.TextContent():
            yield block.text
        case types.ImageContent():
            yield _file(block.data, "image")
        case types.EmbeddedResource(resource=resource):
            yield f"[Resource {resource.uri}]"
            if (text := _own_text(block)) is not None:
                yield text
            elif isinstance(resource, types.BlobResourceContents):
                name = unquote(str(resource.uri).partition("?")[0].rpartition("/")[2])
                yield _file(resource.blob, resource.mime_type or "binary", name)
        case types.ResourceLink():  # It is never followed.
            about = (block.title, block.mime_type, block.description)
            yield " ".join(filter(None, (f"[Resource {block.name}: {block.uri}]", *about)))
        case _:
            yield _NOT_SHOWN.format(block.type)


def _file(encoded: str, kind: str, name: str = "") -> Part:
    try:
        return read_file(from_base64(encoded), name=name)
    except UsageError:
        return _NOT_SHOWN.format(kind)


def _own_text(block: types.ContentBlock) -> str | None:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=blob, mime_type=str(kind))):
            try:
                return base64.b64decode(blob).decode() if _TEXT_TYPE.fullmatch(kind) else None
            except ValueError:
                return None
    return None


def _is_in(texts: list[str], data: Any) -> bool:
    """Whether the texts repeat the data, as servers are asked to. SDKs wrap a lone value and split a list into
    blocks."""
    if any(_spells(text, data) for text in texts):
        return True
    if not (texts and isinstance(data, dict) and list(data) in (["result"], ["content"])):
        return False
    [value] = data.values()
    as_items = isinstance(value, list) and len(value) == len(texts) and all(map(_spells, texts, value))
    return as_items or any(_spells(text, value) for text in texts)


def _spells(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def _without_binary(value: Any) -> Any:
    match value:
        case {"type": "image" | "audio", "data": str()}:
            return {**value, "data": _BINARY}
        case {"uri": str(), "blob": str()}:
            return {**value, "blob": _BINARY}
        case dict():
            return {key: _without_binary(each) for key, each in value.items()}
        case list():
            return [_without_binary(each) for each in value]
        case str() if len(value) >= _MIN_BASE64_CHARACTERS and _BASE64.fullmatch(value):
            # Hexadecimal, a long number and a gene have the same alphabet, but not both cases and digits.
            return _BINARY if all(re.search(kind, value) for kind in ("[A-Z]", "[a-z]", "[0-9]")) else value
    return value


def _without_repeats(value: Any, said: set[str]) -> Any:
    match value:
        case dict():
            return {key: _without_repeats(each, said) for key, each in value.items()}
        case list():
            return [_without_repeats(each, said) for each in value]
    return _REPEATED if isinstance(value, str) and value in said else value
