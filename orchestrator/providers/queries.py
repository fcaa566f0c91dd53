"""Short requests that cost nothing, such as a count of tokens. They have connections of their own."""

from typing import Any, NamedTuple

import anyio

from orchestrator.providers.connections import Connections
from orchestrator.providers.inflating import Inflater, inflater_for
from orchestrator.providers.post import Post
from orchestrator.providers.time_limits import TimeLimits
from orchestrator.providers.wire_json import load

MAX_AT_ONCE = 8
MAX_SECONDS = 3.0
MAX_ANSWER_BYTES = 2**18
_BYTES_FOR_A_SECOND_MORE = 250_000  # A large PDF has to be uploaded and read.


class Answer(NamedTuple):
    """What a query got. The status is 0 if no whole JSON document came in time."""

    status: int
    document: Any
    headers: dict[str, str]


class Queries:
    """The queries to one endpoint. Each is asked while one of the `turns` is held."""

    def __init__(self, connections: Connections, endpoint: str) -> None:
        self.turns = anyio.Semaphore(MAX_AT_ONCE)
        self._connections = connections
        self._destination = connections.destination(endpoint, "queries")

    async def ask(self, post: Post, body: bytes = b"") -> Answer:
        post = post.sign(post, body) if post.sign else post
        reader = _Reader(limits := TimeLimits(MAX_SECONDS + len(body) // _BYTES_FOR_A_SECOND_MORE))
        slot, _ = self._connections.take(self._destination)
        is_whole = False
        try:
            await slot.post(post, lambda: body, reader, limits)
            is_whole = True
            return Answer(reader.status, load(reader.body), reader.headers)
        except Exception:
            return Answer(0, None, {})
        finally:
            self._connections.release(self._destination, slot, reusable=is_whole)


class _Reader:
    """A slot's `Listener` that keeps the whole answer."""

    def __init__(self, limits: TimeLimits) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self._limits = limits
        self._inflater: Inflater | None = None

    async def sending(self) -> None:
        pass

    def responding(self, status: int, headers: dict[str, str]) -> None:
        self._limits.hear()
        self.status, self.headers, self._inflater = status, headers, inflater_for(headers)

    def received(self, chunk: bytes, is_last: bool) -> None:
        self._limits.hear()
        for piece in self._inflater.pieces(chunk) if self._inflater else (chunk,):
            if len(self.body) > MAX_ANSWER_BYTES:
                self._limits.stop()
                return
            self.body += piece
