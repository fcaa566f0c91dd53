"""TLS over TCP, or over a proxy's TLS.

anyio's would wake a task for each record, and a streamed reply has one for each token.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar, cast

import anyio

from orchestrator.providers.tcp import Tcp

T = TypeVar("T")

_RECORD_BYTES = 2**14  # The most that one record holds, so a read leaves none of it behind.


class Tls:
    """The client's end of one TLS connection.

    Few servers end TLS with its closing handshake, so none is expected. A cut shows in HTTP's framing, or the
    protocol's own.
    """

    __slots__ = ("_below", "_end", "_incoming", "_outgoing", "_ssl")

    _ssl: ssl.SSLObject

    def __init__(self, below: "Stream") -> None:
        self._below = below
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._end: Exception | None = None

    @property
    def has_ended(self) -> bool:
        """Whether the stream has ended. The server may end TLS and keep its socket open."""
        return self._end is not None or self._below.has_ended

    @classmethod
    async def over(cls, below: "Stream", context: ssl.SSLContext, host: str) -> Self:
        """Start TLS over a stream, and complete the handshake."""
        tls = cls(below)
        wrap = partial(context.wrap_bio, tls._incoming, tls._outgoing, server_hostname=host.removesuffix("."))
        # The context for the system's own certificates reads them from disk here.
        tls._ssl = wrap() if type(context) is ssl.SSLContext else await anyio.to_thread.run_sync(wrap)
        try:
            await tls._complete(tls._ssl.do_handshake)
        except anyio.EndOfStream:
            raise ConnectionError(f"{host} hung up during the TLS handshake") from None
        return tls

    async def send(self, item: bytes) -> None:
        await self._complete(partial(self._ssl.write, item))

    async def feed(self, take: Callable[[bytes], T | None]) -> T:
        """As `Tcp.feed`. Records before an alert or a damaged record are still given: they may have the usage."""
        decrypt = partial(self._decrypt, take)
        result = decrypt(b"")  # What came with the end of the handshake.
        while not result or result is self:
            if self._end:
                raise self._end
            await self._flush()  # The server may ask for new keys at any time.
            result = await self._below.feed(decrypt)
        return cast(T, result)

    def _decrypt(self, take: Callable[[bytes], object], data: bytes) -> object:
        """What `take` gives, or else this object if TLS itself needs the task."""
        incoming, pieces = self._incoming, []
        incoming.write(data)
        try:
            while incoming.pending and not self._end:
                pieces.append(piece := self._ssl.read(_RECORD_BYTES))
                if not piece:
                    self._end = anyio.EndOfStream()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._end = error
        if (text := b"".join(pieces)) and (result := take(text)):
            return result
        return self if self._end or self._outgoing.pending else None

    async def _complete(self, step: Callable[[], object]) -> None:
        while True:
            with suppress(ssl.SSLWantReadError):
                step()
                return await self._flush()
            await self._flush()
            self._incoming.write(await self._below.feed(bytes))

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._below.send(self._outgoing.read())


Stream = Tcp | Tls
