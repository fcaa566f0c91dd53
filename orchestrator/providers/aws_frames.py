"""Turns the binary frames of Bedrock's streamed InvokeModel into the server-sent events that they wrap.

botocore has a reader for them, but a user of a Bedrock API key doesn't have botocore.
"""

import base64
import struct
from collections.abc import Callable, Iterator
from zlib import crc32

from orchestrator.providers.decoders.limits import MAX_EVENT_BYTES
from orchestrator.providers.wire_json import dump, load

_PRELUDE = struct.Struct(">III")  # The frame's length, its headers' length, and a checksum of those.
_CHECKSUM_BYTES = 4
# The size of a header's value, by its type. Bytes and text have their length before them.
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_STATUSES = {
    b"validationException": 400,
    b"modelTimeoutException": 408,
    b"throttlingException": 429,
    b"internalServerException": 500,
    b"modelStreamErrorException": 500,  # AWS says to try again, as after a 500.
    b"serviceUnavailableException": 503,
}


class Unframer:
    """The reader of one body. `decompress` comes first, if there is one."""

    def __init__(self, decompress: Callable[[bytes], Iterator[bytes]] | None = None) -> None:
        self._decompress = decompress
        self._held = bytearray()
        self._block = b""  # The last frame's headers, which nearly every frame repeats.
        self._headers: dict[bytes, bytes] = {}

    @property
    def is_whole(self) -> bool:
        return not self._held

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Yield the contents of the frames that `data` completes. Raises `ValueError` if a frame is damaged."""
        held = self._held
        for piece in self._decompress(data) if self._decompress else (data,):
            held += piece
            while len(held) >= _PRELUDE.size:
                length, headers_length, checksum = _PRELUDE.unpack_from(held)
                fits = _PRELUDE.size + headers_length + _CHECKSUM_BYTES <= length <= 2 * MAX_EVENT_BYTES
                if checksum != crc32(held[:8]) or not fits:
                    raise ValueError("a frame's length is damaged")
                if len(held) < length:
                    break
                frame = bytes(held[:length])
                del held[:length]
                if crc32(frame[:-_CHECKSUM_BYTES]) != int.from_bytes(frame[-_CHECKSUM_BYTES:]):
                    raise ValueError("a frame is damaged")
                if (block := frame[_PRELUDE.size : _PRELUDE.size + headers_length]) != self._block:
                    self._block, self._headers = block, _headers(block)
                yield _event(self._headers, frame[_PRELUDE.size + headers_length : -_CHECKSUM_BYTES])


def _event(headers: dict[bytes, bytes], payload: bytes) -> bytes:
    if headers.get(b":message-type") != b"event":
        kind = headers.get(b":exception-type") or headers.get(b":error-code", b"")
        said = load(payload).get("message") if payload else headers.get(b":error-message", b"").decode()
        error = {"code": _STATUSES.get(kind) or kind.decode(), "message": said or kind.decode()}
        return b"data: %b\n\n" % dump({"type": "error", "error": error})
    if headers.get(b":event-type") != b"chunk":
        return b":\n\n"
    # In JSON, a line break is only ever spacing.
    return b"data: %b\n\n" % base64.b64decode(load(payload)["bytes"]).translate(None, b"\r\n")


def _headers(block: bytes) -> dict[bytes, bytes]:
    headers, at = {}, 0
    while at < len(block):
        type_at = at + 1 + block[at]
        name, start = block[at + 1 : type_at], type_at + 1
        if (size := _VALUE_BYTES.get(block[type_at])) is None:
            size, start = int.from_bytes(block[start : start + 2]), start + 2
        at = start + size
        headers[name] = block[start:at]
    return headers
