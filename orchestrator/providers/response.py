"""Reading one HTTP/1.1 response, with llhttp's parser."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import anyio
import httptools

from orchestrator.providers.tls import Stream

# Headers, trailers and chunk sizes: all that comes between two pieces of a body.
MAX_FRAMING_BYTES = 128 * 1024

Pause = Callable[[], Awaitable[None]]


class BadResponse(Exception):
    """What came is not one whole HTTP response."""


class Reader(Protocol):
    """Whoever is told of a response as it arrives. Either method may be called by the event loop itself, on no task."""

    def responding(self, status: int, headers: dict[str, str]) -> None:
        """Take the response's status and headers, whose names are in lower case."""

    def received(self, chunk: bytes, is_last: bool) -> Pause | None:
        """A piece of the body. If this gives a pause, that is awaited before more is read."""


class Response:
    """One response. The parser calls the `on_` methods. The reader is called outside them, so its errors pass."""

    def __init__(self, reader: Reader) -> None:
        self.is_whole = self.keeps_connection = False
        self._reader = reader
        self._status = 0
        self._announced = False
        self._headers: dict[str, str] = {}
        self._pieces: list[bytes] = []
        self._framing_bytes = 0
        self._parser: Any = None

    async def read(self, stream: Stream) -> None:
        try:
            while not self.is_whole:
                if callable(pause := await stream.feed(self._feed)):
                    await pause()
        except anyio.EndOfStream:
            self._hang_up()

    def _feed(self, data: bytes) -> Pause | bool:
        """The reader's pause, or else whether the response is whole."""
        fault = pause = None
        try:
            (self._parser or self._new_parser()).feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            fault, self.keeps_connection = f"the response is not valid HTTP: {error}", False
        if self._status and not self._announced:
            self._announced = True
            self._reader.responding(self._status, self._headers)
        if self._pieces:
            chunk, self._framing_bytes = b"".join(self._pieces), 0
            self._pieces.clear()
            pause = self._reader.received(chunk, self.is_whole)
        else:
            self._framing_bytes += len(data)
            if self._framing_bytes > MAX_FRAMING_BYTES:
                fault = f"the response's headers passed {MAX_FRAMING_BYTES // 1024} KiB"
        if fault and not self.is_whole:
            raise BadResponse(fault)
        return pause or self.is_whole

    def _new_parser(self) -> Any:
        """Make the HTTP parser. This waits for the first byte, since thousands of requests may be waiting for
        theirs."""
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        # Slips of small servers that other clients forgive. They endanger only a proxy, which would pass them on.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        return self._parser

    def _hang_up(self) -> None:
        """Handle the server's closing of the connection, which is a valid end only for a body of no stated length."""
        if not self._status or "content-length" in self._headers or "transfer-encoding" in self._headers:
            raise BadResponse("the server hung up")

    def close(self) -> None:
        self._parser = None  # It refers back to this object, and a cycle would keep the reply until the collector ran.

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise BadResponse("a second response came unasked")
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # A lower one is provisional, and another follows.
            self._status = status

    def on_message_complete(self) -> None:
        if self._status:
            self.is_whole, self.keeps_connection = True, self._parser.should_keep_alive()
