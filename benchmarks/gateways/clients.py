"""Lean streaming clients, which leave most of the machine to the gateway. None of them retries."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import httptools

from benchmarks.work import WORD, WORDS

_REPLY_SECONDS = 180
_WORD = WORD.encode()


@dataclass
class Reply:
    """What a client got for one request. `status` is None if the connection ended before a reply began."""

    status: int | None = None
    body: bytes = b""
    seconds: float = 0

    @property
    def is_whole(self):
        return self.status == 200 and self.body.count(_WORD) == WORDS and b"[DONE]" in self.body


@asynccontextmanager
async def connected(url, key, count):
    """Gives `send(body, rounds)`, with which each of `count` clients sends `rounds` requests, one after another."""
    clients = [_Client(url, key) for _ in range(count)]

    async def send(body, rounds, *, hangs_up=False):
        async def one(client):
            return [await client.post(body, hangs_up) for _ in range(rounds)]

        return [reply for replies in await asyncio.gather(*map(one, clients)) for reply in replies]

    try:
        for client in clients:
            await client.connect()
            await asyncio.sleep(0.002)  # governer's queue of new connections holds only five.
        yield send
    finally:
        for client in clients:
            client.close()


class _Client:
    def __init__(self, url, key):
        self._url, self._key, self._connection = urlsplit(url), key, None

    async def connect(self):
        loop = asyncio.get_running_loop()
        _, self._connection = await loop.create_connection(_Connection, self._url.hostname, self._url.port)

    def close(self):
        if self._connection:
            self._connection.transport.close()

    async def post(self, body, hangs_up):
        if self._connection.transport.is_closing():
            await self.connect()
        head = (
            f"POST {self._url.path}/chat/completions HTTP/1.1\r\nhost: {self._url.netloc}\r\n"
            f"authorization: Bearer {self._key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n"
        )
        started = time.perf_counter()
        async with asyncio.timeout(_REPLY_SECONDS):
            reply = await self._connection.exchange(head.encode() + body, hangs_up)
        reply.seconds = time.perf_counter() - started
        return reply


class _Connection(asyncio.Protocol):
    """Also the HTTP parser's listener."""

    def connection_made(self, transport):
        self.transport, self._parser, self._ended = transport, httptools.HttpResponseParser(self), None

    def exchange(self, request, hangs_up):
        self._status, self._parts, self._hangs_up = None, [], hangs_up
        self._ended = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._ended

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_headers_complete(self):
        self._status = self._parser.get_status_code()

    def on_body(self, data):
        self._parts.append(data)
        if self._hangs_up and _WORD in data:
            self.transport.close()

    def on_message_complete(self):
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._end()

    def connection_lost(self, error):
        self._end()

    def _end(self):
        if self._ended and not self._ended.done():
            self._ended.set_result(Reply(self._status, b"".join(self._parts)))
