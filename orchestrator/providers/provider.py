"""The `Provider` port over HTTP: an encoder, a decoder and a connection, and the only holder of a key."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from actors.dispatch.endings import Ending, Metered, NeverSent, Rejected
from actors.messages import Message, Reply, ToolCall, ToolSpec
from actors.ports import Progress, Request, Route
from orchestrator.providers.connections import Connections
from orchestrator.providers.encoders.encoder import Encoder
from orchestrator.providers.exchange import Exchange
from orchestrator.providers.failures import scrub
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.protocols import DECODERS, ENCODERS
from orchestrator.providers.routes import is_openrouter
from orchestrator.providers.slot import Post
from orchestrator.redaction import MIN_REAL_KEY_CHARACTERS, REMOVED, Secrets, keep_from_logs, proxy_secrets
from orchestrator.settings import ModelSettings

_RUNS_OWN_TOOLS = re.compile(r":online\b|-search-(preview|api)|deep-research|^(groq/)?compound|^(perplexity/)?sonar")
_PICKS_A_MODEL = re.compile(r"^openrouter/auto|@preset/")


class HttpProvider:
    def __init__(self, route: Route, settings: ModelSettings, key: str, connections: Connections) -> None:
        self.route = route
        self.unbounded = _unbounded(route, settings)
        self._key = key
        self._is_openrouter = is_openrouter(route)
        self._timeout_seconds = settings.timeout_seconds
        self._encoder = ENCODERS[route.protocol](route, settings)
        self._keep_alive = (
            False if settings.keep_alive is None and route.provider == "llamacpp" else settings.keep_alive
        )
        self._connections = connections
        self._destination = connections.destination(route.endpoint, self._keep_alive)
        self._post = self._make_post()
        self._real_key = key if len(key) >= MIN_REAL_KEY_CHARACTERS else ""
        self._secrets = Secrets([self._real_key, self._real_key.lower(), *proxy_secrets()])
        keep_from_logs(self._secrets)

    def _make_post(self) -> Post:
        route = self.route
        headers = {
            "user-agent": "actor-orchestrator",
            "content-type": "application/json",
            "accept": "text/event-stream, application/json",
            "accept-encoding": "identity",
            **({"connection": "close"} if self._keep_alive is False else {}),
            **self._encoder.headers(self._key),
        }
        return Post.to(route.endpoint + PRESETS[route.provider].prefix + self._encoder.path, headers)

    def encode_head(self, system: str, tools: Sequence[ToolSpec], *, cache: bool) -> bytes:
        return self._encoder.head(system, tools, cache)

    def encode_message(self, message: Message, *, breakpoint: bool = False) -> bytes:
        return self._encoder.message(message, breakpoint)

    async def send(self, request: Request, progress: Progress) -> Ending:
        encoder, post = self._encoder, self._post
        body = partial(encoder.body, request.head, request.messages, request.max_output_tokens)
        decoder = DECODERS[self.route.protocol](encoder.origin, request.max_output_tokens, self._is_openrouter)
        exchange = Exchange(self.route, self._key, decoder, progress, self._timeout_seconds)
        slot = await self._connections.take(self._destination)
        try:
            ending = await exchange.run(slot, post, body)
        finally:
            await self._connections.release(self._destination, slot, reusable=self._is_reusable(exchange))
        if isinstance(ending, NeverSent) and ending.failure.kind == "no_file_descriptors":
            await self._connections.close_idle()
        if isinstance(ending, Rejected):
            ending = self._learn(ending, encoder)
        return self._scrubbed(ending)

    def _is_reusable(self, exchange: Exchange) -> bool:
        # llama.cpp offers keep-alive, then closes after a stream. A request that crossed that close would be lost.
        is_llama_cpp = exchange.headers.get("server", "").startswith("llama.cpp")
        keep = not is_llama_cpp if self._keep_alive is None else self._keep_alive
        return keep and exchange.read_to_end

    def _learn(self, ending: Rejected, used: Encoder) -> Rejected:
        """When the server refuses the form of a request and there is another, the next attempt uses that."""
        corrected = used.corrected(ending.failure.message) if ending.status in (400, 422) else None
        if corrected is None or ending.failure.kind != "provider_error":
            return ending
        self._encoder = corrected
        self._post = self._make_post()
        return replace(ending, failure=replace(ending.failure, transient=True, retry_after_seconds=0.0))

    def _scrubbed(self, ending: Ending) -> Ending:
        if ending.failure is not None:
            message = scrub(self._secrets.remove(ending.failure.message), self._key)
            ending = replace(ending, failure=replace(ending.failure, message=message))
        if isinstance(ending, NeverSent):
            return ending
        if (request_id := scrub(ending.provider_request_id, self._key)) != ending.provider_request_id:
            ending = replace(ending, provider_request_id=request_id)
        if isinstance(ending, Metered):
            model = scrub(ending.served_model, self._real_key)
            if ending.modifiers or model != ending.served_model:
                modifiers = tuple(map(self._secrets.remove, ending.modifiers))
                ending = replace(ending, served_model=model, modifiers=modifiers)
        if self._real_key and not isinstance(ending, Rejected) and ending.reply:
            reply = _without(self._real_key, ending.reply)
            ending = ending if reply is ending.reply else replace(ending, reply=reply)
        return ending


def _without(key: str, reply: Reply) -> Reply:
    calls = [(call.id, call.name, call.arguments) for call in reply.calls]
    if not any(key in text for texts in ((reply.text, reply.native), *calls) for text in texts):
        return reply
    return replace(
        reply,
        text=reply.text.replace(key, REMOVED),
        calls=tuple(ToolCall(*(text.replace(key, REMOVED) for text in call)) for call in calls),
        native="" if key in reply.native else reply.native,  # Once edited, it would no longer match its signature.
    )


def _unbounded(route: Route, settings: ModelSettings) -> str | None:
    if settings.provider_tools:
        return "a provider-side tool (provider_tools)"
    if _RUNS_OWN_TOOLS.search(route.model):
        return f"the provider-side tools that {route.model} runs"
    if _PICKS_A_MODEL.search(route.model):
        return f"the choice of model and tools that {route.model} leaves to the provider"
    if f".{urlsplit(route.endpoint).hostname}".endswith(".x.ai") and route.protocol == "openai-chat":
        return "xAI's output cap, which leaves out reasoning and tool calls"
    return None
