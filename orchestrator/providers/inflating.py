"""Reads a compressed body. No request asks for one, but some proxies compress all the same."""

import zlib
from collections.abc import Iterator, Mapping

PIECE_BYTES = 65_536

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Inflater:
    """The decompressor of one body. It gives small pieces, so that a reader's own limits bound the memory."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)

    @property
    def is_whole(self) -> bool:
        return self._member.eof

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Raises `zlib.error` if the data is damaged."""
        piece = b""
        while data or (len(piece) == PIECE_BYTES and not self._member.eof):
            if self._member.eof:  # A proxy may compress each event by itself.
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            if piece := self._member.decompress(data, PIECE_BYTES):
                yield piece
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail


def inflater_for(headers: Mapping[str, str]) -> Inflater | None:
    return Inflater() if headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate") else None
