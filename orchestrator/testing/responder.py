"""Answers each request on the server's thread: check it, take the script's step, bill it, then stream it."""

import inspect
import secrets
import threading
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle

import anyio
import orjson

from actors.money import parse_usd, to_usd
from orchestrator.testing.cache import CacheUse, PromptCache
from orchestrator.testing.conversation import Conversation, Invalid
from orchestrator.testing.invoice import Invoice
from orchestrator.testing.loopback import Exchange
from orchestrator.testing.prices import Prices
from orchestrator.testing.quirks import Quirks
from orchestrator.testing.received import ReceivedRequest
from orchestrator.testing.reply import Reply, compose
from orchestrator.testing.script import Cut, Reject, Say, Script, as_action, as_function
from orchestrator.testing.wire import anthropic, gemini, openai_chat, openai_responses
from orchestrator.testing.wire.protocol import Json, Mark, Wire, data_event

GATE_POLL_SECONDS = 0.005

_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8"}
_FILLERS = (b"data: null\n\n", b"data: : keepalive\n\n", b": ping\n\n", b"data:\n\n", b"data: {}\n\n")


class Responder:
    """The simulated provider's handler of requests."""

    def __init__(
        self,
        script: Script,
        prices: Prices | Mapping[str, Prices],
        window_tokens: int,
        quirks: Quirks,
        keep_bodies: bool,
    ) -> None:
        self.invoice = Invoice()
        self._script = as_function(script)
        self._prices = prices
        self._window_tokens = window_tokens
        self._quirks = quirks
        self._keep_bodies = keep_bodies
        self._cache = PromptCache()
        self._gate_watchers: dict[threading.Event, anyio.Lock] = {}

    async def answer(self, exchange: Exchange) -> None:
        wire = _wire_at(exchange.path)
        if wire is None or exchange.method != "POST":
            message = f"The simulated provider has no {exchange.method} {exchange.path}."
            _write_json(exchange, 404, {}, {"error": {"message": message}})
            return
        request = ReceivedRequest(
            f"req_{secrets.token_hex(8)}", wire.NAME, exchange.path, exchange.headers, exchange.body
        )
        invoice = self.invoice
        invoice.in_flight += 1
        invoice.peak_in_flight = max(invoice.peak_in_flight, invoice.in_flight)
        try:
            await self._answer(exchange, wire, request)
        finally:
            # Before the last write, so that a client's next request never overlaps this one.
            invoice.in_flight -= 1
            if not self._keep_bodies:
                request.forget_content()

    async def _answer(self, exchange: Exchange, wire: Wire, request: ReceivedRequest) -> None:
        try:
            conversation = self._read(wire, request)
        except Invalid as invalid:
            self.invoice.requests.append(request)
            await self._reject(exchange, wire, request, Reject(invalid.status, str(invalid), code=invalid.code))
            return
        self.invoice.requests.append(request)
        cached = self._cache.look_up(request.model, conversation.blocks)
        try:
            step = await self._next_step(request)
            if isinstance(step, Say):
                reply = compose(step, conversation, cached)
        except Exception as error:
            step = Reject(400, str(self.invoice.fail(error)))
        if isinstance(step, Reject):
            await self._reject(exchange, wire, request, step)
            return
        prices = self._prices_of(reply.model) or self._prices_of(request.model)
        assert prices is not None
        microusd = prices.microusd(reply.usage) if step.cost_usd is None else parse_usd(step.cost_usd)
        request.status, request.usage, request.microusd = 200, reply.usage, microusd
        if step.cost_usd is not None or request.path.startswith("/openrouter/"):
            reply = replace(reply, charge={"cost": float(to_usd(microusd)), "is_byok": False})
        self.invoice.microusd += request.microusd
        self.invoice.announce()
        await self._stream(exchange, wire, request, step, reply, cached)

    def _read(self, wire: Wire, request: ReceivedRequest) -> Conversation:
        conversation = Conversation(request, self._quirks)
        try:
            body = orjson.loads(request.body)
            wire.read(body, conversation)
            if (kept := self._quirks.kept_input_tokens) and request.context_tokens > kept:
                request.context_tokens = kept
                conversation.blocks.clear()  # What is left matches nothing in the cache.
            wire.check_window(request, self._window_tokens)
        except orjson.JSONDecodeError as error:
            raise Invalid(f"The request body is not valid JSON: {error}") from error
        except KeyError as error:
            raise Invalid(f"{error}: Field required") from error
        except (TypeError, AttributeError) as error:
            raise Invalid(f"A field of the request has the wrong type: {error}") from error
        if not isinstance(request.model, str) or not isinstance(request.max_output_tokens, int | None):
            raise Invalid("The model must be a string, and the output cap an integer.")
        if not (body.get("stream") or "alt=sse" in request.path):
            raise Invalid("The simulated provider only streams. Ask for a stream.")
        if self._prices_of(request.model) is None:
            status = 400 if wire is openai_responses else 404
            raise Invalid(f"The model `{request.model}` does not exist.", code="model_not_found", status=status)
        return conversation

    def _prices_of(self, model: str) -> Prices | None:
        if isinstance(self._prices, Prices):
            return self._prices
        return next((prices for name, prices in self._prices.items() if f":{name}".endswith(f":{model}")), None)

    async def _next_step(self, request: ReceivedRequest) -> Say | Reject:
        step = self._script(request)
        if inspect.isawaitable(step):
            self.invoice.announce()  # the script may be waiting for the very test that waits for this request
            return as_action(await step)
        return as_action(step)

    async def _reject(self, exchange: Exchange, wire: Wire, request: ReceivedRequest, step: Reject) -> None:
        request.status, request.error = step.status, step.message
        self.invoice.announce()
        if step.delay_seconds:
            await anyio.sleep(step.delay_seconds)
        headers = {wire.REQUEST_ID_HEADER: request.id}
        if step.retry_after_seconds is not None:
            headers["retry-after"] = f"{step.retry_after_seconds:g}"
        error = wire.error(step.status, step.message, step.code)
        if not self._quirks.errors_in_stream:
            _write_json(exchange, step.status, headers, error)
            return
        exchange.begin(200, headers | _EVENT_STREAM)
        exchange.write(b"event: error\n" + data_event(error))
        exchange.end()

    async def _stream(
        self, exchange: Exchange, wire: Wire, request: ReceivedRequest, step: Say, reply: Reply, cached: CacheUse
    ) -> None:
        await anyio.sleep(step.delay_seconds)
        self._cache.store(cached)
        exchange.begin(200, {**_EVENT_STREAM, wire.REQUEST_ID_HEADER: request.id})
        gate, fillers = step.gate, cycle(_FILLERS)
        for event in wire.stream(reply):
            if isinstance(event, bytes):
                exchange.write(next(fillers) + event if self._quirks.filler else event)
                continue
            if gate and event is not Mark.AFTER_ARGUMENTS:
                await exchange.flush()
                await self._wait_at(gate)
                gate = None
            if event is Mark.BEFORE_END:
                if isinstance(step, Cut):
                    return
            elif step.chunk_seconds:
                await exchange.flush()
                await anyio.sleep(step.chunk_seconds)
        exchange.end()

    async def _wait_at(self, gate: threading.Event) -> None:
        # One stream polls and the others queue behind it, so thousands can wait with no thread each.
        async with self._gate_watchers.setdefault(gate, anyio.Lock()):
            while not gate.is_set():
                await anyio.sleep(GATE_POLL_SECONDS)
        self._gate_watchers.pop(gate, None)


def _wire_at(target: str) -> Wire | None:
    path = target.partition("?")[0]
    if path == "/v1/messages":
        return anthropic
    if path.startswith(("/v1/models/", "/v1beta/models/")) and path.endswith(":streamGenerateContent"):
        return gemini
    if path == "/v1/responses":
        return openai_responses
    return openai_chat if path.endswith("/chat/completions") else None


def _write_json(exchange: Exchange, status: int, headers: dict[str, str], document: Json) -> None:
    body = orjson.dumps(document)
    exchange.begin(status, headers | {"content-type": "application/json", "content-length": str(len(body))})
    exchange.write(body)
    exchange.end()
