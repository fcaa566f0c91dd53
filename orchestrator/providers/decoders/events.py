"""Cuts a response body into JSON documents: the data of each server-sent event, or the whole of a plain reply."""

from orchestrator.providers.decoders.limits import MAX_EVENT_BYTES, Oversize
from orchestrator.providers.wire_json import dump

_LEADING = b"\xef\xbb\xbf \t\r\n"


class EventSplitter:
    """The cutter of one body, which takes time linear in it however it arrives."""

    __slots__ = ("_after_cr", "_data", "_is_error", "_max_bytes", "_partial", "is_plain")

    def __init__(self, max_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_bytes = max_bytes
        # Told by the first byte, since compatible servers mislabel both forms and some ignore "stream".
        self.is_plain: bool | None = None
        self._partial = bytearray()
        self._after_cr = False
        self._data = bytearray()  # Each line with its line feed.
        self._is_error = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self.is_plain is None:
            if not (chunk := chunk.lstrip(_LEADING)):
                return []
            self.is_plain = chunk[0] in b"{["
        if self.is_plain:
            self._hold(chunk)
            return []
        # The usual chunk is whole events of one line each.
        if (
            chunk.startswith(b"data: ")
            and chunk.endswith(b"\n\n")
            and len(chunk) <= self._max_bytes
            and not (self._partial or self._data or self._is_error or self._after_cr or 13 in chunk)
        ):
            events = chunk[6:-2].split(b"\n\ndata: ")
            if chunk.count(b"\n") == 2 * len(events):
                return events
        return self._read(self._whole_lines(chunk)) if chunk else []

    def close(self) -> list[bytes]:
        """What was left without its line ends. It is whole only if it parses."""
        rest = bytes(self._partial)
        self._partial.clear()
        return [rest] if self.is_plain else self._read([rest, b""])

    def _whole_lines(self, chunk: bytes) -> list[bytes]:
        lines = chunk.splitlines()
        if self._after_cr and chunk[0] == 10:
            del lines[0]
        self._after_cr = chunk[-1] == 13
        unfinished = b"" if chunk[-1] in b"\r\n" else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        if unfinished:
            self._hold(unfinished)
        return lines

    def _read(self, lines: list[bytes]) -> list[bytes]:
        events = []
        data = self._data
        for line in lines:
            if not line:
                if data:
                    event = bytes(data[:-1])
                    events.append(_as_error(event) if self._is_error else event)
                    data.clear()
                self._is_error = False
            elif line.startswith(b"data:"):
                data += line[5:]
                data += b"\n"
                if len(data) > self._max_bytes:
                    raise _oversize(self._max_bytes)
            elif line in (b"event: error", b"event:error"):
                self._is_error = True
            elif line.startswith((b"error:", b'{"error"')):  # Errors that some servers write outside any event.
                events.append(_as_error(line.removeprefix(b"error:")))
        return events

    def _hold(self, piece: bytes) -> None:
        self._partial += piece
        if len(self._partial) > self._max_bytes:
            raise _oversize(self._max_bytes)


def _as_error(data: bytes) -> bytes:
    """Wrap an event's data as an error, for servers that mark an error by the event's name alone."""
    if not data.lstrip().startswith(b"{"):
        return dump({"error": {"message": data.decode("utf-8", "replace").strip(' "')}})
    return data if b'"error"' in data else b'{"error":%b}' % data


def _oversize(max_bytes: int) -> Oversize:
    return Oversize(f"one part of it passed the limit of {max_bytes // 2**20} MiB")
