"""The `Provider` port over HTTP: an encoder, a decoder and the way to their route."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from actors.dispatch.endings import Ending, Metered, NeverSent, Rejected
from actors.messages import Message, Reply, ToolSpec
from actors.ports import Progress, Request, Route
from orchestrator.providers import models
from orchestrator.providers.advice import Asked
from orchestrator.providers.counting import has_own_count
from orchestrator.providers.decoders.decoder import Decoder, Source
from orchestrator.providers.decoders.thinking import Unopened
from orchestrator.providers.encoders.encoder import Encoder, has_tools
from orchestrator.providers.post import Post
from orchestrator.providers.protocols import DECODERS, encoder_of
from orchestrator.providers.routes import is_first_party, is_local, is_makers_own
from orchestrator.providers.unbounded import unbounded_part
from orchestrator.providers.upstream import Upstream
from orchestrator.providers.vision import TAKES_NO_IMAGES, Vision
from orchestrator.settings import ModelSettings


class HttpProvider:
    """One model with its settings, reached over HTTP."""

    def __init__(self, upstream: Upstream, settings: ModelSettings) -> None:
        self.route = route = upstream.route
        self.unbounded = unbounded_part(route, settings)
        self.own_quota = upstream.quota()
        self._upstream = upstream
        self._has_template = not is_makers_own(route)
        self._has_outside_text = _has_outside_text(route, settings)
        self._unopened = _unopened(route, settings)
        self._settings = settings
        self._encoder = encoder_of(route)(route, settings)
        self._post = self._make_post(self._encoder.path)
        self._counts = upstream.counts
        self._vision = Vision(route)
        self._can_count = self._encoder.counting is not None and self.unbounded is None and has_own_count(route)

    def _make_post(self, path: str, upstream: Upstream | None = None) -> Post:
        upstream = upstream or self._upstream
        return upstream.post(path, self._encoder.headers(upstream.plain_key))

    def encode_head(self, system: str, tools: Sequence[ToolSpec], *, cache: bool) -> bytes:
        return self._encoder.head(system, tools, cache)

    def encode_message(self, message: Message, *, breakpoint: bool = False) -> bytes:
        self._vision.note(encoded := self._encoder.message(message, breakpoint))
        return encoded

    @property
    def counts_tokens(self) -> bool:
        return self._can_count and self._counts.is_available(self.route.model)

    async def count(self, request: Request, upstream: Upstream | None = None) -> int | None:
        if not (self.counts_tokens and (counting := self._encoder.counting)):
            return None
        body = partial(self._encoder.body, request.head, request.messages, request.max_output_tokens)
        post = self._make_post(counting.path, upstream)
        return await self._counts.count(self._encoder, counting, post, request, body)

    async def send(self, request: Request, progress: Progress, upstream: Upstream | None = None) -> Ending:
        """Make one attempt at a request. An `upstream`, if given, has this request's own credential."""
        encoder = self._encoder
        way = upstream or self._upstream
        if self._vision.has_doubt(request) and await self._vision.is_lacking(way, encoder.headers(way.plain_key)):
            return NeverSent(TAKES_NO_IMAGES)
        post = self._make_post(encoder.path, upstream) if upstream else self._post
        body = partial(encoder.body, request.head, request.messages, request.max_output_tokens)
        may_leave_calls = self._has_template and has_tools(request.head)
        asked = Asked(self.route, self._settings, request.max_output_tokens)
        source = Source(self._upstream.is_openrouter, self._has_outside_text, may_leave_calls, self._unopened, asked)
        decoder = DECODERS[self.route.protocol](encoder.origin, request.max_output_tokens, source)
        ending = await way.exchange(post, body, asked, decoder, progress)
        if isinstance(ending, Metered):
            self._counts.compare(self.route, request, ending.usage)
        if isinstance(ending, Rejected):
            return self._learn(ending, encoder, request)
        if self._has_template and not isinstance(ending, NeverSent) and ending.reply:
            self._learn_thinking(decoder, ending.reply)
        return ending

    def _learn(self, ending: Rejected, used: Encoder, request: Request) -> Rejected:
        """When the server refuses the form of a request and there is another, the next attempt uses that."""
        if ending.failure.kind != "provider_error":
            return ending
        # llama.cpp answers 500 when its chat template refuses a request.
        corrected = used.corrected(ending.failure.message) if ending.status in (400, 422, 500) else None
        if corrected is None:
            is_suspect = ending.status in (400, 422) and used.sends_schema(request.head)
            return replace(ending, failure=replace(ending.failure, may_be_the_schemas=True)) if is_suspect else ending
        self._encoder = corrected
        self._post = self._make_post(corrected.path)
        failure = replace(ending.failure, transient=True, retry_after_seconds=0.0, is_corrected=True)
        return replace(ending, failure=failure)

    def _learn_thinking(self, decoder: Decoder, reply: Reply) -> None:
        """A template that opened the thinking once will do so again, and then the stream can be held until it ends."""
        if decoder.thinking.was_unopened:
            self._unopened = "always"
        elif reply.stop == "end" and reply.text.strip():
            self._unopened = "rarely"


def _unopened(route: Route, settings: ModelSettings) -> Unopened:
    """How likely a first reply is to begin inside its thinking. Hosted providers send that apart themselves."""
    if is_makers_own(route):
        return "never"
    is_hosted = is_first_party(route) and not is_local(route)
    may_think = settings.reasoning_effort != "none" and models.is_of(models.MAY_BEGIN_IN_THINKING, route.model)
    return "perhaps" if may_think and not is_hosted else "rarely"


def _has_outside_text(route: Route, settings: ModelSettings) -> bool:
    """Whether text from elsewhere may reach the model with no sign of it in the reply."""
    if any(models.is_of(family, route.model) for family in (models.RUNS_OWN_TOOLS, models.HAS_HIDDEN_SETTINGS)):
        return True
    # Chat Completions has no part for a provider's tool, and an MCP server's descriptions come in without any call.
    kinds = (f"{tool.get('type')} {list(tool)}".lower() for tool in settings.provider_tools)
    return any(route.protocol == "openai-chat" or "mcp" in kind for kind in kinds)
