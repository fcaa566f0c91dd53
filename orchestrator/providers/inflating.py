"""Reads a body that is compressed, as some proxies do unasked, or that is in AWS's frames."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Protocol

PIECE_BYTES = 65_536

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Inflater(Protocol):
    """What turns a body, as it comes, into the bytes that a decoder reads."""

    @property
    def is_whole(self) -> bool: ...

    def pieces(self, data: bytes) -> Iterator[bytes]: ...


class _Decompressor:
    """The decompressor of one body. It gives small pieces, so that a reader's own limits bound the memory."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)

    @property
    def is_whole(self) -> bool:
        return self._member.eof

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Decompress `data` in bounded pieces. Raises `zlib.error` if it is damaged."""
        piece = b""
        while data or (len(piece) == PIECE_BYTES and not self._member.eof):
            if self._member.eof:  # A proxy may compress each event by itself.
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            if piece := self._member.decompress(data, PIECE_BYTES):
                yield piece
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail


def gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join small pieces, since each costs a pass through the decoder. Those before a damaged one are still given."""
    waiting = bytearray()
    try:
        for piece in pieces:
            waiting += piece
            if len(waiting) >= PIECE_BYTES:
                yield bytes(waiting)
                waiting.clear()
    except Exception:
        if waiting:
            yield bytes(waiting)
        raise
    if waiting:
        yield bytes(waiting)


def inflater_for(headers: Mapping[str, str]) -> Inflater | None:
    is_compressed = headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate")
    decompressor = _Decompressor() if is_compressed else None
    if not headers.get("content-type", "").startswith("application/vnd.amazon.eventstream"):
        return decompressor
    from orchestrator.providers.aws_frames import Unframer

    return Unframer(decompressor.pieces if decompressor else None)
