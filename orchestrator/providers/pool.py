"""An orchestrator's providers: their keys, and the connections that they share."""

import os
import re
from collections.abc import Mapping
from copy import copy
from typing import TYPE_CHECKING

from actors.errors import UsageError
from actors.ports import Provider, Route
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.routes import is_loopback, resolve_route
from orchestrator.settings import ModelSettings

if TYPE_CHECKING:
    from orchestrator.providers.connections import Connections
    from orchestrator.providers.counting import Counts
    from orchestrator.providers.queries import Queries
    from orchestrator.providers.upstream import Upstream

MAX_CACHED_PROVIDERS = 1024

_KEY = re.compile(r"[!#-&(-~]{1,8192}")  # Printable ASCII, less spaces and quotes.


class Providers:
    """The providers of one orchestrator, each made when it is first used."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self._environ = environ
        self._providers: dict[tuple[str, str | None, ModelSettings | str], Provider] = {}
        self._connections: Connections | None = None
        self._endpoints: dict[str, tuple[Queries, Counts]] = {}

    def route(self, model: str, base_url: str | None, settings: ModelSettings) -> Route:
        return resolve_route(model, base_url, settings, self._environ)

    def connect(self, model: str, base_url: str | None, settings: ModelSettings) -> Provider:
        """Opens nothing. The environment is read the first time that these arguments are seen."""
        wanted = (model, base_url, repr(settings) if settings.provider_tools else settings)
        if (provider := self._providers.get(wanted)) is None:
            provider = self._build(self.route(model, base_url, settings), settings)
            if len(self._providers) >= MAX_CACHED_PROVIDERS:
                del self._providers[next(iter(self._providers))]
            self._providers[wanted] = provider
        return provider

    async def aclose(self) -> None:
        connections, self._connections = self._connections, None
        self._providers.clear()
        self._endpoints.clear()
        if connections is not None:
            await connections.aclose()

    def as_configured_now(self) -> "Providers":
        """A pool that shares these connections, and that no later change to the environment reaches."""
        self._shared_connections()
        pool = copy(self)
        pool._environ, pool._providers = dict(self._environ), {}  # noqa: SLF001
        return pool

    def upstream(self, route: Route, keep_alive: bool | None = None) -> "Upstream":
        """Raises `UsageError` if the route needs a key and has none."""
        key = _read_key(route, self._environ)
        from orchestrator.providers.counting import Counts
        from orchestrator.providers.queries import Queries
        from orchestrator.providers.upstream import Upstream

        connections = self._shared_connections()
        if route.endpoint not in self._endpoints:
            queries = Queries(connections, route.endpoint)
            self._endpoints[route.endpoint] = (queries, Counts(queries))
        return Upstream(route, key, keep_alive, connections, *self._endpoints[route.endpoint])

    def _build(self, route: Route, settings: ModelSettings) -> Provider:
        upstream = self.upstream(route, settings.keep_alive)
        from orchestrator.providers.provider import HttpProvider

        return HttpProvider(upstream, settings)

    def _shared_connections(self) -> "Connections":
        from orchestrator.providers.connections import Connections

        self._connections = self._connections or Connections()
        return self._connections


def _read_key(route: Route, environ: Mapping[str, str]) -> str:
    preset = PRESETS[route.provider]
    for variable in preset.key_variables:
        if key := environ.get(variable, "").strip(" \t\r\n\ufeff"):
            if not _KEY.fullmatch(key):
                raise UsageError(
                    f"{variable} holds a space, a quote, a line break or another character that no key has. "
                    "Set it to the key alone."
                )
            return key
    if preset.local or is_loopback(route.endpoint):
        return ""
    raise UsageError(f"No key for {route.name}. Set {' or '.join(preset.key_variables)} in the environment.")
