"""The gateway's server: it takes connections, finds who pays for each request, and answers it."""

import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import anyio
from anyio.abc import TaskGroup

from actors.budget.client import Budget
from actors.errors import RecordError, ShuttingDown, UsageError
from orchestrator import log
from orchestrator.forking import keep_from_forks
from orchestrator.gateway import headers, stops
from orchestrator.gateway.bodies.reading import Body, read_body
from orchestrator.gateway.calls import Call, find_call, key_in_query, protocol_of
from orchestrator.gateway.client import MAX_BODY_BYTES, Client, Gone, Request
from orchestrator.gateway.free_call import pass_on_free
from orchestrator.gateway.paid_call import PaidCall, Setup
from orchestrator.gateway.payer import Payer
from orchestrator.gateway.refusal import Refusal
from orchestrator.gateway.relay import Relay
from orchestrator.gateway.upstreams import Upstreams
from orchestrator.machine import descriptor_limit
from orchestrator.providers.poller import Poller
from orchestrator.providers.pool import Providers

__all__ = ["DEFAULT_OUTPUT_TOKENS", "DEFAULT_WAIT_SECONDS", "Page", "Payer", "Proxy"]

DEFAULT_OUTPUT_TOKENS = 32_768
# Under the 300 s for which the least patient of the common clients wait for a response.
DEFAULT_WAIT_SECONDS = 240.0
MAX_BYTES_OF_ALL_BODIES = 8 * MAX_BODY_BYTES
_LARGE_BODY_BYTES = 2**20
_POLL_SECONDS = 0.05
# A connection that has only just been opened or answered is likely to have a request on its way.
_LEAST_IDLE_SECONDS = 1.0
_LAST_READ_SECONDS = 5.0
_STOPS = frozenset({"max_usd", "unverified_record", "no_verified_rate_card", "unpriced_usage"})

# Takes the client's key, and gives a content type and a body.
Page = Callable[[str], Awaitable[tuple[str, bytes]]]


class Proxy:
    """A server that passes requests on to providers, each under the account that `authenticate` gives for its key.

    `authenticate` and `pages` raise `Refusal`. `requests` counts those that were paid for, or may have been.
    """

    def __init__(
        self,
        budget: Budget,
        providers: object,
        authenticate: Callable[[str], Awaitable[Payer]],
        *,
        max_output_tokens: int | None = None,
        wait_seconds: float | None = None,
        on_refusal: Callable[[Refusal], object] | None = None,
        pages: Mapping[str, Page] | None = None,
    ) -> None:
        if not isinstance(providers, Providers):
            raise UsageError("A gateway reaches providers over HTTP. Use an orchestrator with no `providers` given.")
        cap = DEFAULT_OUTPUT_TOKENS if max_output_tokens is None else max_output_tokens
        seconds = DEFAULT_WAIT_SECONDS if wait_seconds is None else wait_seconds
        if not (type(cap) is int and 0 < cap < 2**31):
            raise UsageError(f"max_output_tokens must be a whole number above zero. Got {cap!r}.")
        if not (isinstance(seconds, int | float) and 0 < seconds <= 86_400):
            raise UsageError(f"wait_seconds must be above zero, and a day at most. Got {seconds!r}.")
        if not (on_refusal is None or callable(on_refusal)):
            raise UsageError("on_refusal takes a function, which is called with each refusal.")
        self.requests = 0
        self.upstreams = Upstreams(providers)
        self._setup = Setup(budget, self.upstreams, cap, seconds)
        self._authenticate = authenticate
        self._on_refusal = on_refusal
        self._pages = pages or {}
        self._is_stopping = False
        self._accepting = anyio.CancelScope()
        self._serving = anyio.CancelScope()
        # Each may need a second descriptor for its provider, and the rest are for the record and the application.
        self._max_clients = descriptor_limit() // 3
        self._clients = 0
        self._poller = Poller()
        self._idle_since: dict[Client, float] = {}
        self._paid: set[PaidCall] = set()
        self._body_bytes = 0
        self._large_bodies = anyio.CapacityLimiter(1)

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `stop`, which closes the listener, and then until the requests in flight have been answered."""
        listener.setblocking(False)
        with self._serving, self._poller.held():
            async with anyio.create_task_group() as tasks:
                with listener, self._accepting:
                    while True:
                        await self._accept(listener, tasks)
                await self._wind_down()

    def stop(self) -> None:
        """Take no more requests, and turn away those that wait."""
        self._is_stopping = True
        self._accepting.cancel()

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        await anyio.wait_readable(listener)
        if self._is_full:  # The connection waits in the listener's queue.
            self._make_room()
            await anyio.sleep(_POLL_SECONDS)
        while not self._is_full:
            try:
                connected, _ = listener.accept()
            except BlockingIOError:
                return
            except OSError:  # Mostly for want of descriptors.
                await anyio.sleep(_POLL_SECONDS)
                return
            keep_from_forks(connected)
            connected.setblocking(False)
            with suppress(OSError):
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._clients += 1
            tasks.start_soon(self._converse, Client(connected, self._poller, tasks))

    @property
    def _is_full(self) -> bool:
        return self._clients >= self._max_clients

    def _make_room(self) -> None:
        now = anyio.current_time()
        for client, since in self._idle_since.items():
            if now - since >= _LEAST_IDLE_SECONDS:
                client.cut()
        for call in self._paid:
            call.give_up_if_gone()

    async def _wind_down(self) -> None:
        for client in self._idle_since:
            client.cut()
        while self._paid:
            for call in self._paid:
                call.wind_down()
            await anyio.sleep(_POLL_SECONDS)
        # Every cost is booked, so a client that is slow to send or to read isn't waited for long.
        self._serving.deadline = anyio.current_time() + _LAST_READ_SECONDS

    async def _converse(self, client: Client) -> None:
        try:
            with suppress(Gone):
                while not (self._is_stopping or client.is_gone) and await self._answer_next(client):
                    pass
        finally:
            self._clients -= 1
            client.close()

    async def _answer_next(self, client: Client) -> bool:
        """Whether the connection can take another request."""
        request = Request()
        try:
            self._idle_since[client] = anyio.current_time()
            try:
                request = await client.next_request()
            finally:
                del self._idle_since[client]
            request.keeps_alive &= not self._is_full
            await self._answer(client, request)
        except Gone:
            raise
        except Exception as error:
            refusal = self._refusal_for(error)
            error.__traceback__ = None  # Or its frames, and the body in them, would wait for the garbage collector.
            _respond(client, request, refusal.status, refusal.headers(), refusal.body(protocol_of(request.target)))
        await client.flushed()
        if not request.is_whole:
            request.body.clear()
            await client.linger()
        return request.is_whole and request.keeps_alive

    async def _answer(self, client: Client, request: Request) -> None:
        path, _, query = request.target.partition("?")
        keys = headers.keys_in(request.headers) or [(query and key_in_query(query)) or ""]
        if request.method in ("GET", "HEAD") and (page := self._pages.get(path)):
            content_type, data = await page(keys[0])
            return _respond(client, request, 200, {"content-type": content_type}, data)
        if request.method == "HEAD":  # No provider's call is one, but some clients first ask if anyone is there.
            return _respond(client, request, 200, {}, b"")
        payer = await self._payer(keys)
        if request.headers.get("upgrade", "").lower() == "websocket":
            raise Refusal(426, "websocket", "The gateway can't meter a WebSocket. Send the request over HTTP.")
        call = find_call(request.method, path, query)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "compressed_body", "The gateway reads each request's body. Send it uncompressed.")
        try:
            with self._counting_body() as on_growth:
                await self._pass_on(payer, client, request, call, await client.read_body(request, on_growth))
        except Refusal as refusal:
            if refusal.status == 402 or refusal.reason in _STOPS:
                payer.note_stop(refusal)
            raise

    @contextmanager
    def _counting_body(self) -> Iterator[Callable[[int], None]]:
        """Count a body's bytes against the shared limit as they arrive. An announced or unknown length takes no
        room."""
        own_bytes = 0

        def count(more_bytes: int) -> None:
            nonlocal own_bytes
            if self._body_bytes + more_bytes > MAX_BYTES_OF_ALL_BODIES:
                message = "The gateway has too many large requests under way. Nothing was sent. Try again."
                raise Refusal(503, "overloaded", message, retry_after_seconds=1)
            own_bytes += more_bytes
            self._body_bytes += more_bytes

        try:
            yield count
        finally:
            self._body_bytes -= own_bytes

    async def _payer(self, keys: list[str]) -> Payer:
        for key in dict.fromkeys(keys[:-1]):
            with suppress(Refusal):
                return await self._authenticate(key)
        return await self._authenticate(keys[-1])

    async def _pass_on(self, payer: Payer, client: Client, request: Request, call: Call, data: bytes) -> None:
        body = None if call.kind in ("count", "models") else await self._read_body(call, data)
        if self._is_stopping:
            raise stops.shutting_down()
        if body is None:
            upstreams = self._setup.upstreams
            target = upstreams.target(upstreams.route(call.provider, call.model or "MODEL"))
            ending = await pass_on_free(
                call, request, data, target, relay := Relay(client, request, target.upstream.key)
            )
        else:
            self._paid.add(paid := PaidCall(self._setup, payer, client, request, call, body))
            try:
                ending = await paid.run()
            except Exception:
                if paid.has_left and paid.relay.has_written:
                    client.cut()
                raise
            finally:
                self.requests += paid.has_left
                self._paid.remove(paid)
            relay = paid.relay
        # A client that followed a redirect would leave the gateway, with its key and its prompt.
        if ending.failure and (not relay.status or 300 <= relay.status < 400):
            raise stops.unanswered(ending.failure)
        await relay.finish()

    async def _read_body(self, call: Call, data: bytes) -> Body:
        """Parse a body, in a thread if it is large. The largest take seconds, and several times their size in
        memory."""
        if len(data) < _LARGE_BODY_BYTES:
            return read_body(call, data)
        return await anyio.to_thread.run_sync(read_body, call, data, limiter=self._large_bodies)

    def _refusal_for(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            refusal = error
        elif isinstance(error, ShuttingDown):
            refusal = stops.shutting_down()
        elif isinstance(error, RecordError):
            log.warn("record_failed", error=str(error), effect="the gateway refuses requests")
            refusal = stops.record_failed()
        else:
            log.warn("gateway_crashed", error=type(error).__name__, place=log.place_of(error))
            refusal = Refusal(500, "crashed", f"The gateway failed with {type(error).__name__}. Its log says where.")
        try:
            if self._on_refusal:
                self._on_refusal(refusal)
        except Exception as fault:
            log.warn("on_refusal_failed", error=type(fault).__name__, place=log.place_of(fault))
        return refusal


def _respond(client: Client, request: Request, status: int, fields: dict[str, str], body: bytes) -> None:
    closes = not (request.is_whole and request.keeps_alive)
    head = headers.response_head(status, fields | {"content-length": str(len(body))}, closes=closes)
    client.write(head.encode() + (b"" if request.method == "HEAD" else body))
