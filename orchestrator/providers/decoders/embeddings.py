"""Reads the usage of an embeddings reply, in OpenAI's form or Gemini's, and keeps none of its vectors."""

import json
import re
from contextlib import suppress
from typing import Any

from actors.dispatch.endings import Failure
from actors.usage import Usage
from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.counts import count
from orchestrator.providers.decoders.decoder import ANY_SOURCE, Decoder, Source
from orchestrator.providers.wire_json import Json

# Large enough for all that a reply has before its vectors, or after them.
_END_BYTES = 16_384
_FIELD = re.compile(r'"(usage|usageMetadata|model|id)"\s*:\s*')


class EmbeddingsDecoder(Decoder):
    """The decoder of one embeddings response. It may pass 100 MB, so only its two ends are read."""

    def __init__(self, origin: str, max_output_tokens: int, source: Source = ANY_SOURCE) -> None:
        super().__init__(origin, max_output_tokens, source)
        self._head = self._tail = b""
        self._bytes = 0

    def feed(self, chunk: bytes) -> str:
        self._bytes += len(chunk)
        room = _END_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[max(room, len(chunk) - _END_BYTES) :])[-_END_BYTES:]
        return ""

    def _read_rest(self, interruption: Failure | None) -> None:
        if interruption is not None or not (self._head + self._tail).rstrip().endswith(b"}"):
            return
        if self._bytes == len(self._head) + len(self._tail):
            self._whole(self._limits.parse(self._head + self._tail))
        else:
            self._whole(_fields_in(self._head) | _fields_in(self._tail))

    def _whole(self, document: Any) -> None:
        if document.get("error"):
            self._take_error(document["error"])
            return
        self._model, self._response_id = document.get("model"), document.get("id")
        self._counts = document.get("usage") or document.get("usageMetadata") or {}
        self._stop = "end"

    def _final_usage(self, interrupted: bool) -> Usage | None:
        names = ("prompt_tokens", "total_tokens", "promptTokenCount", "totalTokenCount")
        return Usage(max(count(self._counts, name) for name in names))

    def _event(self, event: Json) -> None:
        raise TypeError

    def _content(self) -> tuple[list[RawCall], object]:
        return [], None

    def _other_output(self) -> int:
        return 0 if self._failure else self._bytes


def _fields_in(piece: bytes) -> Json:
    """The fields that match `_FIELD` and lie whole in a piece of JSON."""
    text, read, found = piece.decode(errors="replace"), json.JSONDecoder().raw_decode, {}
    for field in _FIELD.finditer(text):
        with suppress(ValueError):
            found[field[1]] = read(text, field.end())[0]
    return found
