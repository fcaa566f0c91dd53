"""An MCP result as text for a model: all that is text or data, once, and no base64."""

import base64
import json
import re
from typing import Any

from mcp import types

_BINARY = "[Left out: binary data.]"
_REPEATED = "[The text above.]"
_MIN_REPEATED_CHARACTERS = 80
_MIN_BASE64_CHARACTERS = 1024
_BASE64 = re.compile(r"[A-Za-z0-9+/]{60,}+(?:\r?\n[A-Za-z0-9+/]++)*+={0,2}\s*")
_DATA_URI = re.compile(r"(data:[\w/+.=;-]{0,100};base64,)[A-Za-z0-9+/]+={0,2}")
_TEXT_TYPE = re.compile(r"text/.*|.*[/+](?:json|xml|yaml|toml|javascript)\b.*", re.IGNORECASE)


def text_of(result: types.CallToolResult) -> str:
    blocks, data = list(result.content), result.structured_content
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    if data is None or ((shown := _without_binary(data)) == data and _is_in(texts, data)):
        parts = [_text_of_block(block) for block in blocks]
    else:
        # A block that only spells the data out would bring its base64 back.
        blocks = [each for each in blocks if not (isinstance(each, types.TextContent) and _is_in([each.text], data))]
        parts = [_text_of_block(block) for block in blocks]
        said = {text for block in blocks if len(text := _own_text(block) or "") >= _MIN_REPEATED_CHARACTERS}
        parts.append(json.dumps(_without_repeats(shown, said), ensure_ascii=False))
    return _DATA_URI.sub(rf"\1{_BINARY}", "\n".join(parts)) or "Done."


def _text_of_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=resource):
            text = _own_text(block)
            left_out = f"[Left out: {resource.mime_type or 'binary'} content. Only text can be shown.]"
            return f"[Resource {resource.uri}]\n{left_out if text is None else text}"
        case types.ResourceLink():
            about = (block.title, block.mime_type, block.description)
            return " ".join(filter(None, (f"[Resource {block.name}: {block.uri}]", *about)))
        case _:
            return f"[Left out: {block.type} content. Only text can be shown.]"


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
    """Servers are asked to repeat their data as text. The SDKs wrap a lone value, and give a list one block an item."""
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
