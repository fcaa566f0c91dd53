"""Reads the usage of an embeddings reply, in OpenAI's form or Gemini's, and keeps none of its vectors."""

import re
from typing import Any

from actors.usage import Usage
from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.counts import count
from orchestrator.providers.decoders.decoder import ANY_SOURCE, Decoder, Source
from orchestrator.providers.wire_json import Json

# Large enough for all that a reply has before its vectors, or after them.
_END_BYTES = 16_384
_FIELD = re.compile(rb'"(usage|usageMetadata|model|id)"\s*:\s*')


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

    def _read_rest(self, interruption: object) -> None:
        import json

        ends = self._head + self._tail
        if interruption is not None or not ends.strip():
            return
        if self._bytes == len(ends):
            self._whole(self._limits.parse(ends))
            return
        read, text = json.JSONDecoder().raw_decode, ends.decode("latin-1")
        self._whole({field[1].decode(): read(text, field.end())[0] for field in _FIELD.finditer(ends)})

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
