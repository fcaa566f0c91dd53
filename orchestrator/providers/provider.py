"""The `Provider` port over HTTP: an encoder, a decoder and a connection, and the only holder of a key."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from actors.dispatch.endings import Ending, Lost, Metered, NeverSent, Rejected
from actors.messages import Message, Reply, ToolCall, ToolSpec
from actors.ports import Progress, Request, Route
from orchestrator.providers import models
from orchestrator.providers.advice import Asked
from orchestrator.providers.connections import Connections
from orchestrator.providers.counting import Counts, has_own_count
from orchestrator.providers.decoders.decoder import Decoder, Source
from orchestrator.providers.decoders.thinking import Unopened
from orchestrator.providers.encoders.encoder import Encoder, has_tools
from orchestrator.providers.exchange import Exchange
from orchestrator.providers.failures import scrub
from orchestrator.providers.generations import GENERATION_ID, find_usage, generation_url
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.protocols import DECODERS, ENCODERS
from orchestrator.providers.queries import Queries
from orchestrator.providers.routes import is_first_party, is_makers_own, is_openrouter
from orchestrator.providers.slot import Post
from orchestrator.providers.unbounded import unbounded_part
from orchestrator.redaction import MIN_REAL_KEY_CHARACTERS, REMOVED, Secrets, keep_from_logs, proxy_secrets
from orchestrator.settings import ModelSettings


class HttpProvider:
    """One model with its settings, reached over HTTP."""

    def __init__(
        self,
        route: Route,
        settings: ModelSettings,
        key: str,
        connections: Connections,
        queries: Queries,
        counts: Counts,
    ) -> None:
        self.route = route
        self.unbounded = unbounded_part(route, settings)
        self._key = key
        self._is_openrouter = is_openrouter(route)
        self._has_template = not is_makers_own(route)
        self._has_outside_text = _has_outside_text(route, settings)
        self._unopened = _unopened(route, settings)
        self._settings = settings
        self._encoder = ENCODERS[route.protocol](route, settings)
        self._keep_alive = (
            False if settings.keep_alive is None and route.provider == "llamacpp" else settings.keep_alive
        )
        self._connections = connections
        self._destination = connections.destination(route.endpoint, self._keep_alive)
        self._post = self._make_post(self._encoder.path)
        self._queries = queries
        self._counts = counts
        self._can_count = self._encoder.counting is not None and self.unbounded is None and has_own_count(route)
        self._real_key = key if len(key) >= MIN_REAL_KEY_CHARACTERS else ""
        self._secrets = Secrets([self._real_key, self._real_key.lower(), *proxy_secrets()])
        keep_from_logs(self._secrets)

    def _make_post(self, path: str) -> Post:
        url = self.route.endpoint + PRESETS[self.route.provider].prefix + path
        return Post.to(url, self._headers() | self._encoder.headers(self._key))

    def _headers(self) -> dict[str, str]:
        return {
            "user-agent": "actor-orchestrator",
            "content-type": "application/json",
            "accept": "text/event-stream, application/json",
            "accept-encoding": "identity",
            **({"connection": "close"} if self._keep_alive is False else {}),
        }

    def encode_head(self, system: str, tools: Sequence[ToolSpec], *, cache: bool) -> bytes:
        return self._encoder.head(system, tools, cache)

    def encode_message(self, message: Message, *, breakpoint: bool = False) -> bytes:
        return self._encoder.message(message, breakpoint)

    @property
    def counts_tokens(self) -> bool:
        return self._can_count and self._counts.is_available(self.route.model)

    async def count(self, request: Request) -> int | None:
        if not (self.counts_tokens and (counting := self._encoder.counting)):
            return None
        return await self._counts.count(self._encoder, counting, self._make_post(counting.path), request)

    async def send(self, request: Request, progress: Progress) -> Ending:
        encoder, post = self._encoder, self._post
        body = partial(encoder.body, request.head, request.messages, request.max_output_tokens)
        may_leave_calls = self._has_template and has_tools(request.head)
        asked = Asked(self.route, self._settings, request.max_output_tokens)
        source = Source(self._is_openrouter, self._has_outside_text, may_leave_calls, self._unopened, asked)
        decoder = DECODERS[self.route.protocol](encoder.origin, request.max_output_tokens, source)
        exchange = Exchange(asked, self._key, decoder, progress)
        slot, idle_seconds = await self._connections.take(self._destination)
        try:
            ending = await exchange.run(slot, post, body)
        finally:
            await self._connections.release(self._destination, slot, reusable=self._is_reusable(exchange))
        self._destination.learn_from_response(exchange.headers, idle_seconds, exchange.was_dropped)
        if isinstance(ending, Metered):
            self._counts.compare(self.route, request, ending.usage)
        if isinstance(ending, NeverSent) and ending.failure.kind == "no_file_descriptors":
            await self._connections.close_idle()
        if isinstance(ending, Rejected):
            ending = self._learn(ending, encoder)
        elif self._has_template and not isinstance(ending, NeverSent) and ending.reply:
            self._learn_thinking(decoder, ending.reply)
        ending = self._scrubbed(ending)
        if self._is_openrouter and isinstance(ending, Lost):
            generation_id = exchange.headers.get("x-generation-id") or decoder.response_id
            if GENERATION_ID.fullmatch(generation_id):
                return replace(ending, look_up=partial(self._look_up, generation_id, ending))
        return ending

    async def _look_up(self, generation_id: str, lost: Lost) -> Metered | None:
        headers = self._headers() | ({"authorization": f"Bearer {self._key}"} if self._key else {})
        post = Post.to(generation_url(self.route, generation_id), headers, "GET")
        found = await find_usage(self._queries, post, generation_id, lost)
        return found and self._with_scrubbed_names(found)

    def _is_reusable(self, exchange: Exchange) -> bool:
        # llama.cpp offers keep-alive, then closes after a stream. A request that crossed that close would be lost.
        is_llama_cpp = exchange.headers.get("server", "").startswith("llama.cpp")
        keep = not is_llama_cpp if self._keep_alive is None else self._keep_alive
        return keep and exchange.read_to_end

    def _learn(self, ending: Rejected, used: Encoder) -> Rejected:
        """When the server refuses the form of a request and there is another, the next attempt uses that."""
        # llama.cpp answers 500 when its chat template refuses a request.
        corrected = used.corrected(ending.failure.message) if ending.status in (400, 422, 500) else None
        if corrected is None or ending.failure.kind != "provider_error":
            return ending
        self._encoder = corrected
        self._post = self._make_post(corrected.path)
        return replace(ending, failure=replace(ending.failure, transient=True, retry_after_seconds=0.0))

    def _learn_thinking(self, decoder: Decoder, reply: Reply) -> None:
        """A template that opened the thinking once will do so again, and then the stream can be held until it ends."""
        if decoder.thinking.was_unopened:
            self._unopened = "always"
        elif reply.stop == "end" and reply.text.strip():
            self._unopened = "rarely"

    def _scrubbed(self, ending: Ending) -> Ending:
        if ending.failure is not None:
            message = scrub(self._secrets.remove(ending.failure.message), self._key)
            ending = replace(ending, failure=replace(ending.failure, message=message))
        if isinstance(ending, NeverSent):
            return ending
        if (request_id := scrub(ending.provider_request_id, self._key)) != ending.provider_request_id:
            ending = replace(ending, provider_request_id=request_id)
        if isinstance(ending, Metered):
            ending = self._with_scrubbed_names(ending)
        if self._real_key and not isinstance(ending, Rejected) and ending.reply:
            reply = _without(self._real_key, ending.reply)
            ending = ending if reply is ending.reply else replace(ending, reply=reply)
        return ending

    def _with_scrubbed_names(self, ending: Metered) -> Metered:
        model = scrub(ending.served_model, self._real_key)
        if not ending.modifiers and model == ending.served_model:
            return ending
        return replace(ending, served_model=model, modifiers=tuple(map(self._secrets.remove, ending.modifiers)))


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


def _unopened(route: Route, settings: ModelSettings) -> Unopened:
    """How likely a first reply is to begin inside its thinking. Hosted providers send that apart themselves."""
    if is_makers_own(route):
        return "never"
    is_hosted = is_first_party(route) and not PRESETS[route.provider].local
    may_think = settings.reasoning_effort != "none" and models.is_of(models.MAY_BEGIN_IN_THINKING, route.model)
    return "perhaps" if may_think and not is_hosted else "rarely"


def _has_outside_text(route: Route, settings: ModelSettings) -> bool:
    """Whether text from elsewhere may reach the model with no sign of it in the reply."""
    if any(models.is_of(family, route.model) for family in (models.RUNS_OWN_TOOLS, models.HAS_HIDDEN_SETTINGS)):
        return True
    # Chat Completions has no part for a provider's tool, and an MCP server's descriptions come in without any call.
    kinds = (f"{tool.get('type')} {list(tool)}".lower() for tool in settings.provider_tools)
    return any(route.protocol == "openai-chat" or "mcp" in kind for kind in kinds)
