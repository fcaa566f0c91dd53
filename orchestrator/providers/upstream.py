"""The way to one route over HTTP, for a request that we encoded or that the gateway passes on. It holds the key."""

from collections.abc import Callable
from copy import copy as copied
from dataclasses import replace
from functools import partial, reduce
from hashlib import blake2b

from actors.dispatch.endings import Ending, Lost, Metered, NeverSent, Rejected
from actors.messages import Reply, ToolCall
from actors.ports import Progress, Route
from orchestrator.providers.advice import Asked
from orchestrator.providers.connections import Connections
from orchestrator.providers.counting import Counts
from orchestrator.providers.credentials import Credential, bearer_header
from orchestrator.providers.decoders.decoder import Decoder
from orchestrator.providers.exchange import Copy, Exchange
from orchestrator.providers.failures import scrub
from orchestrator.providers.generations import GENERATION_ID, find_usage, generation_url
from orchestrator.providers.own_headers import OwnHeaders
from orchestrator.providers.post import Post
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.queries import Answer, Queries
from orchestrator.providers.routes import is_openrouter
from orchestrator.redaction import MIN_REAL_KEY_CHARACTERS, REMOVED, Secrets, keep_from_logs, proxy_secrets


class Upstream:
    """One route's key and connections. No ending that it gives has the key in it."""

    def __init__(
        self,
        route: Route,
        credential: Credential,
        own_headers: OwnHeaders,
        keep_alive: bool | None,
        connections: Connections,
        queries: Queries,
        counts: Counts,
    ) -> None:
        self.route = route
        self.counts = counts
        self.is_openrouter = is_openrouter(route)
        self._keep_alive = False if keep_alive is None and route.provider == "llamacpp" else keep_alive
        self._connections = connections
        self._destination = connections.destination(route.endpoint, self._keep_alive)
        self._queries = queries
        self._own_headers = own_headers
        self._of_proxies = [*own_headers.secrets, *proxy_secrets()]
        self._hold(credential)
        keep_from_logs(self._secrets)

    def using(self, credential: Credential) -> "Upstream":
        """The same way, for a request with a credential of its own."""
        upstream = copied(self)
        upstream._hold(credential)  # noqa: SLF001
        keep_from_logs(upstream._secrets, finds_loggers=False)  # noqa: SLF001
        return upstream

    def post(self, path: str, headers: dict[str, str], method: str = "POST") -> Post:
        """Build a request to a path at this endpoint. `headers` are the protocol's, made with `plain_key`."""
        preset = PRESETS.get(self.route.provider)
        return self._post_to(self.route.endpoint + (preset.prefix if preset else "") + path, headers, method)

    async def exchange(
        self,
        post: Post,
        body: Callable[[], bytes],
        asked: Asked,
        decoder: Decoder,
        progress: Progress,
        copy: Copy | None = None,
    ) -> Ending:
        """Make one attempt."""
        post = post.sign(post, body()) if post.sign else post  # Only now is the output cap final.
        exchange = Exchange(asked, self.key, decoder, progress, copy, self._other_keys)
        slot, idle_seconds = self._connections.take(self._destination)
        try:
            ending = await exchange.run(slot, post, body)
        finally:
            self._connections.release(self._destination, slot, reusable=self._is_reusable(exchange))
        self._destination.learn_from_response(exchange.headers, idle_seconds, exchange.was_dropped)
        if isinstance(ending, NeverSent) and ending.failure.kind == "no_file_descriptors":
            self._connections.close_idle()
        ending = self._scrubbed(ending)
        if self.is_openrouter and isinstance(ending, Lost):
            generation_id = exchange.headers.get("x-generation-id") or decoder.response_id
            if GENERATION_ID.fullmatch(generation_id):
                return replace(ending, look_up=partial(self._look_up, generation_id, ending))
        return ending

    async def ask(self, url: str, headers: dict[str, str]) -> Answer:
        """A free question to the route's server."""
        async with self._queries.turns:
            return await self._queries.ask(self._post_to(url, headers, "GET"))

    def quota(self, key: str = "") -> str:
        """A name for the rate limit that the application's own key and secret headers have. Empty with neither."""
        own = "\n".join((key, *self._own_headers.secrets)).strip()
        return own and blake2b(own.encode(), digest_size=8).hexdigest()

    def _hold(self, credential: Credential) -> None:
        self.key, self.plain_key, self._credential = credential.key, credential.plain_key, credential
        keys = (credential.key, *credential.other_secrets, *self._own_headers.secrets)
        self._real_keys = [key for key in dict.fromkeys(keys) if len(key) >= MIN_REAL_KEY_CHARACTERS]
        self._other_keys = [key for key in self._real_keys if key != self.key]
        self._secrets = Secrets([*self._real_keys, *map(str.lower, self._real_keys), *self._of_proxies])

    def _post_to(self, url: str, headers: dict[str, str], method: str) -> Post:
        headers = {**self._usual_headers(), **headers, **self._credential.headers, **self._own_headers}
        has_own_key = self._credential.is_own or self._own_headers.has_key
        return Post.to(url, headers, method, self._credential.sign, has_own_key)

    def _usual_headers(self) -> dict[str, str]:
        return {
            "user-agent": "actor-orchestrator",
            "content-type": "application/json",
            "accept": "text/event-stream, application/json",
            "accept-encoding": "identity",
            **({"connection": "close"} if self._keep_alive is False else {}),
        }

    async def _look_up(self, generation_id: str, lost: Lost) -> Metered | None:
        post = self._post_to(generation_url(self.route, generation_id), bearer_header(self.key), "GET")
        found = await find_usage(self._queries, post, generation_id, lost)
        return found and self._with_scrubbed_names(found)

    def _is_reusable(self, exchange: Exchange) -> bool:
        # llama.cpp offers keep-alive, then closes after a stream. A request that crossed that close would be lost.
        is_llama_cpp = exchange.headers.get("server", "").startswith("llama.cpp")
        keep = not is_llama_cpp if self._keep_alive is None else self._keep_alive
        return keep and exchange.read_to_end

    def _scrubbed(self, ending: Ending) -> Ending:
        if ending.failure is not None:
            message = scrub(self._secrets.remove(ending.failure.message), self.key)
            ending = replace(ending, failure=replace(ending.failure, message=message))
        if isinstance(ending, NeverSent):
            return ending
        if (request_id := scrub(ending.provider_request_id, self.key)) != ending.provider_request_id:
            ending = replace(ending, provider_request_id=request_id)
        if isinstance(ending, Metered):
            ending = self._with_scrubbed_names(ending)
        if self._real_keys and not isinstance(ending, Rejected) and ending.reply:
            reply = reduce(_without, self._real_keys, ending.reply)
            ending = ending if reply is ending.reply else replace(ending, reply=reply)
        return ending

    def _with_scrubbed_names(self, ending: Metered) -> Metered:
        model = scrub(self._secrets.remove(ending.served_model), "")
        if not ending.modifiers and model == ending.served_model:
            return ending
        return replace(ending, served_model=model, modifiers=tuple(map(self._secrets.remove, ending.modifiers)))


def _without(reply: Reply, key: str) -> Reply:
    calls = [(call.id, call.name, call.arguments) for call in reply.calls]
    if not any(key in text for texts in ((reply.text, reply.native), *calls) for text in texts):
        return reply
    return replace(
        reply,
        text=reply.text.replace(key, REMOVED),
        calls=tuple(ToolCall(*(text.replace(key, REMOVED) for text in call)) for call in calls),
        native="" if key in reply.native else reply.native,  # Once edited, it would no longer match its signature.
    )
