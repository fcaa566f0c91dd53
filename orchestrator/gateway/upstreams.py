"""The providers behind the gateway, and how a client's request is addressed to one."""

from dataclasses import dataclass
from functools import lru_cache

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.gateway import headers
from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.encoders.encoder import Encoder
from orchestrator.providers.pool import MAX_CACHED_PROVIDERS, Providers
from orchestrator.providers.post import Post
from orchestrator.providers.protocols import ENCODERS
from orchestrator.providers.upstream import Upstream
from orchestrator.settings import ModelSettings

SETTINGS = ModelSettings()


@dataclass(frozen=True, slots=True)
class Target:
    """The way to one model. Its encoder knows the protocol's credentials, and how it counts tokens."""

    upstream: Upstream
    encoder: Encoder

    def post(self, method: str, path: str, clients_headers: dict[str, str]) -> Post:
        own = self.encoder.headers(self.upstream.key)
        return self.upstream.post(path, own | headers.to_provider(clients_headers), method)


class Upstreams:
    """The routes and keys that the environment gave when the gateway opened.

    A program may then point its own variables at the gateway, without the gateway calling itself.
    """

    def __init__(self, providers: Providers) -> None:
        self._providers = providers.as_configured_now()
        self.route = lru_cache(MAX_CACHED_PROVIDERS)(self._route)
        self.target = lru_cache(MAX_CACHED_PROVIDERS)(self._target)

    def reaches(self, provider: str) -> bool:
        """Whether the provider has a key, or needs none."""
        try:
            self.target(self.route(provider, "MODEL"))
        except Refusal:
            return False
        return True

    def _route(self, provider: str, model: str) -> Route:
        try:
            return self._providers.route(f"{provider}:{model}", None, SETTINGS)
        except UsageError as error:
            raise Refusal(400, "bad_route", str(error)) from None

    def _target(self, route: Route) -> Target:
        try:
            return Target(self._providers.upstream(route), ENCODERS[route.protocol](route, SETTINGS))
        except UsageError as error:
            raise Refusal(403, "no_provider_key", f"The gateway can't reach the provider. {error}") from None
