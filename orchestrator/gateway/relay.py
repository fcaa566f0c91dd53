"""A provider's response on its way to the client."""

from time import monotonic

import anyio

from orchestrator.gateway import headers
from orchestrator.gateway.client import Client, Request
from orchestrator.gateway.usage_chunk import WithoutUsageChunk
from orchestrator.providers.response import Pause
from orchestrator.redaction import MIN_KEY_CHARACTERS, MIN_REAL_KEY_CHARACTERS, REMOVED, StreamWithout

# Beyond this backlog the provider isn't read, for so long in all. Then the client is cut, and the reading goes on.
MAX_BACKLOG_BYTES = 4 * 2**20
MAX_PAUSED_SECONDS = 20.0
_MAX_WITHHELD_BYTES = 2 * 2**20


class Relay:
    """An exchange's `Copy`, which writes to the client as the bytes arrive.

    The end of a reply, and the whole of an error, wait for `finish`. So by the time that a client acts on either, the
    cost is booked, and any ceiling that it closes is closed.
    """

    def __init__(self, client: Client, request: Request, key: str, *, hides_usage: bool = False) -> None:
        self.status = 0
        self.is_complete = False
        self.has_written = False
        self.own_headers: dict[str, str] = {}
        self._client = client
        self._request = request
        self._key, self._key_bytes = key, key.encode()
        self._keyless: StreamWithout | None = None
        self._usage = WithoutUsageChunk() if hides_usage else None
        self._withheld = bytearray()
        self._paused_seconds = 0.0

    def begin(self, status: int, given: dict[str, str]) -> None:
        self.status, request, key = status, self._request, self._key
        fields = headers.to_client(given) | self.own_headers
        if not request.is_http_1_0:
            fields["transfer-encoding"] = "chunked"
        head = headers.response_head(status, fields, closes=not request.keeps_alive)
        if len(key) >= MIN_KEY_CHARACTERS:
            head = head.replace(key, REMOVED)
            if status >= 300 or len(key) >= MIN_REAL_KEY_CHARACTERS:
                self._keyless = StreamWithout(key)
        if status >= 300:
            self._usage = None
        self._write(head.encode("latin-1"), withholds=status >= 300)

    def take(self, piece: bytes, *, concludes: bool) -> Pause | None:
        client = self._client
        if client.is_gone:
            return None
        self._write(self._framed(self._usage.feed(piece) if self._usage else piece), withholds=concludes)
        return self._let_client_catch_up if len(client.backlog) > MAX_BACKLOG_BYTES else None

    def complete(self) -> None:
        self.is_complete = True

    async def finish(self) -> None:
        """A reply that the provider cut is cut for the client too."""
        rest = self._framed(bytes(self._usage.held) if self._usage else b"", is_last=True)
        end = b"0\r\n\r\n" if self.is_complete and not self._request.is_http_1_0 else b""
        self._client.write(bytes(self._withheld) + rest + end)
        await self._client.flushed()
        if not self.is_complete:
            self._client.cut()

    def _framed(self, piece: bytes, *, is_last: bool = False) -> bytes:
        # No key has a line feed, so none can begin at the end of a piece that is whole lines.
        if (keyless := self._keyless) and (keyless.held or not piece.endswith(b"\n") or self._key_bytes in piece):
            piece = (keyless.feed(piece.decode("latin-1")) + (keyless.held if is_last else "")).encode("latin-1")
        return b"%x\r\n%b\r\n" % (len(piece), piece) if piece and not self._request.is_http_1_0 else piece

    def _write(self, data: bytes, *, withholds: bool) -> None:
        if withholds or self._withheld:
            self._withheld += data
            if len(self._withheld) <= _MAX_WITHHELD_BYTES:
                return
            data, self._withheld = bytes(self._withheld), bytearray()
        if data:
            self.has_written = True
            self._client.write(data)

    async def _let_client_catch_up(self) -> None:
        began = monotonic()
        try:
            with anyio.move_on_after(MAX_PAUSED_SECONDS - self._paused_seconds) as patience:
                await self._client.flushed()
        finally:
            self._paused_seconds += monotonic() - began
        if patience.cancelled_caught:
            self._client.cut()
