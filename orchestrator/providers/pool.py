"""An orchestrator's providers: their keys, and the connections that they share."""

import os
from collections.abc import Hashable, Mapping
from copy import copy
from typing import TYPE_CHECKING

from actors.errors import UsageError
from actors.ports import Provider, Route
from orchestrator.clock import Clock
from orchestrator.providers.clouds.cloud import CLOUDS, Login, cloud_named
from orchestrator.providers.credentials import NO_CREDENTIAL, Credential, key_in
from orchestrator.providers.own_headers import NO_HEADERS, OwnHeaders
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.routes import is_local, is_loopback, resolve_route
from orchestrator.settings import ModelSettings

if TYPE_CHECKING:
    from orchestrator.providers.connections import Connections
    from orchestrator.providers.counting import Counts
    from orchestrator.providers.queries import Queries
    from orchestrator.providers.tokens import Tokens
    from orchestrator.providers.upstream import Upstream

MAX_CACHED_PROVIDERS = 1024

# In front of a cloud, x-api-key is the proxy's own, and the cloud still wants its token.
_CLOUDS_KEY_HEADERS = ("authorization", "api-key", "x-goog-api-key")


class Providers:
    """The providers of one orchestrator, each made when it is first used."""

    def __init__(self, environ: Mapping[str, str] = os.environ, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        self._environ = environ
        self._providers: dict[Hashable, Provider] = {}
        self._tokens: dict[Login, Tokens] = {}
        self._connections: Connections | None = None
        self._endpoints: dict[str, tuple[Queries, Counts]] = {}

    def route(self, model: str, base_url: str | None, settings: ModelSettings) -> Route:
        return resolve_route(model, base_url, settings, self._environ)

    def connect(self, model: str, base_url: str | None, settings: ModelSettings) -> Provider:
        """Get a model's provider, opening nothing. The environment is read the first time that these arguments are
        seen."""
        return self.connect_with(model, base_url, settings, None, has_key=False)

    def connect_with(
        self, model: str, base_url: str | None, settings: ModelSettings, headers: OwnHeaders | None, *, has_key: bool
    ) -> Provider:
        """Get the provider for a model. If the application `has_key`, it holds none, so all keys share it and what it
        learns."""
        wanted = (model, base_url, repr(settings) if settings.provider_tools else settings, headers, has_key)
        if (provider := self._providers.get(wanted)) is None:
            provider = self._build(self.route(model, base_url, settings), settings, headers or NO_HEADERS, has_key)
            if len(self._providers) >= MAX_CACHED_PROVIDERS:
                del self._providers[next(iter(self._providers))]
            self._providers[wanted] = provider
        return provider

    async def aclose(self) -> None:
        connections, self._connections = self._connections, None
        self._providers.clear()
        self._endpoints.clear()
        self._tokens.clear()
        if connections is not None:
            connections.close()

    def as_configured_now(self) -> "Providers":
        """A pool that shares these connections, and that no later change to the environment reaches."""
        self._shared_connections()
        pool = copy(self)
        pool._environ, pool._providers = dict(self._environ), {}  # noqa: SLF001
        return pool

    def upstream(self, route: Route, keep_alive: bool | None = None) -> "Upstream":
        """The upstream for a route, with its key. Raises `UsageError` if the route needs a key and has none."""
        return self._upstream(route, keep_alive, self._key(route) or _without_key(route), NO_HEADERS)

    def _build(self, route: Route, settings: ModelSettings, headers: OwnHeaders, has_key: bool) -> Provider:
        key, tokens = None if has_key else self._key(route), None
        if not (key or has_key):
            if route.provider not in CLOUDS:
                key = NO_CREDENTIAL if headers.has_key else _without_key(route)
            elif headers.keys().isdisjoint(_CLOUDS_KEY_HEADERS):
                tokens = self._tokens_for(route)
        upstream = self._upstream(route, settings.keep_alive, key or NO_CREDENTIAL, headers)
        if has_key or tokens:
            from orchestrator.providers.senders import KeylessProvider

            return KeylessProvider(upstream, settings, tokens)
        from orchestrator.providers.provider import HttpProvider

        return HttpProvider(upstream, settings)

    def _key(self, route: Route) -> Credential | None:
        if route.provider in CLOUDS:
            return cloud_named(route.provider).key(route, self._environ)
        return key_in(PRESETS[route.provider].key_variables, self._environ)

    def _tokens_for(self, route: Route) -> "Tokens | None":
        """The source of a cloud route's tokens. A loopback server gets one only if a variable names an account."""
        login = cloud_named(route.provider).login(route, self._environ)
        if is_loopback(route.endpoint) and not any(map(self._environ.get, login.variables)):
            return None
        from orchestrator.providers.tokens import Tokens

        if login not in self._tokens:
            self._tokens[login] = Tokens(login, route, self._clock)
        return self._tokens[login]

    def _upstream(self, route: Route, keep_alive: bool | None, key: Credential, headers: OwnHeaders) -> "Upstream":
        from orchestrator.providers.counting import Counts
        from orchestrator.providers.queries import Queries
        from orchestrator.providers.upstream import Upstream

        connections = self._shared_connections()
        if route.endpoint not in self._endpoints:
            queries = Queries(connections, route.endpoint)
            self._endpoints[route.endpoint] = (queries, Counts(queries))
        return Upstream(route, key, headers, keep_alive, connections, *self._endpoints[route.endpoint])

    def _shared_connections(self) -> "Connections":
        from orchestrator.providers.connections import Connections

        self._connections = self._connections or Connections()
        return self._connections


def _without_key(route: Route) -> Credential:
    if is_local(route) or is_loopback(route.endpoint):
        return NO_CREDENTIAL
    variables = " or ".join(PRESETS[route.provider].key_variables)
    raise UsageError(f"No key for {route.name}. Set {variables} in the environment.")
