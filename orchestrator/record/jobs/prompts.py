"""An item's prompt as it is stored: its text or, if it has files, all of its parts. A worker needs nothing else."""

from dataclasses import replace

import orjson

from actors.codec import Decoder
from actors.messages import Document, Part, Prompt
from orchestrator.record.items import StoredMessagePart, part_from, stored_part

_HAS_PARTS = b"\xff"  # No UTF-8 text has this byte.
_decode: Decoder[list[StoredMessagePart]] = Decoder(list[StoredMessagePart], "the item's prompt")


def encode_prompt(prompt: Prompt) -> bytes:
    if not prompt.files:
        return prompt.text.encode()
    # These bytes tell whether an item has changed, so they leave out the guess at a PDF's pages.
    parts = (replace(part, pages=1) if isinstance(part, Document) else part for part in prompt.parts)
    return _HAS_PARTS + orjson.dumps(list(map(stored_part, parts)))


def has_files(body: bytes) -> bool:
    return body.startswith(_HAS_PARTS)


def decode_prompt(body: bytes) -> str | list[Part]:
    """Decode an item's stored prompt. Raises `UnverifiedRecord`."""
    return list(map(part_from, _decode(body[1:]))) if has_files(body) else body.decode(errors="replace")
