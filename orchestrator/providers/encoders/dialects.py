"""How the servers that speak Chat Completions differ."""

from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.routes import is_loopback

OLD_CAP, NEW_CAP = "max_tokens", "max_completion_tokens"


class Dialect(NamedTuple):
    """One kind of server.

    `cap_fields` are those to send the cap in. Some servers silently ignore one of the two, so a server that isn't known
    is sent both. Any one of `obeyed_caps` is enough: the server obeys it, or refuses the request.
    """

    name: str
    cap_fields: tuple[str, ...] = (OLD_CAP, NEW_CAP)
    obeyed_caps: tuple[str, ...] = (OLD_CAP,)
    standard_tier: str = "default"
    takes_stream_options: bool = True
    reads_documents: bool = True
    takes_schema: bool = True


_BY_DOMAIN = {
    **dict.fromkeys(("api.openai.com", "openai.azure.com"), Dialect("openai", (NEW_CAP,), (OLD_CAP, NEW_CAP))),
    # It takes a schema only for a reply that is not streamed.
    "api.groq.com": Dialect(
        "groq", (NEW_CAP,), (OLD_CAP, NEW_CAP), "on_demand", reads_documents=False, takes_schema=False
    ),
    "openrouter.ai": Dialect("openrouter", (OLD_CAP,)),
    "api.deepseek.com": Dialect("deepseek", (OLD_CAP,), reads_documents=False, takes_schema=False),
    # It always sends usage, and refuses fields that it doesn't know.
    "api.mistral.ai": Dialect("mistral", (OLD_CAP,), standard_tier="standard_only", takes_stream_options=False),
}
_LOCAL = (Dialect("ollama", reads_documents=False), Dialect("llamacpp", reads_documents=False))
_BY_NAME = {dialect.name: dialect for dialect in (*_BY_DOMAIN.values(), *_LOCAL)}


@lru_cache(1024)
def dialect_of(route: Route) -> Dialect:
    """The route's dialect, chosen by its host, or else by the provider's name."""
    host = f".{urlsplit(route.endpoint).hostname}"
    known = (dialect for domain, dialect in _BY_DOMAIN.items() if host.endswith(f".{domain}"))
    return next(known, None) or _BY_NAME.get(route.provider) or Dialect(route.provider)


@lru_cache(1024)
def likely_dialect(route: Route) -> Dialect:
    """Guess the dialect for a caller that can't retry. OpenAI refuses both caps at once, even behind a proxy.

    A server on loopback may be given any name for its model.
    """
    is_proxied = route.provider == "openai-chat" and not is_loopback(route.endpoint)
    if is_proxied and dialect_of(route).name == route.provider and models.is_of(models.OPENAIS_OWN, route.model):
        return _BY_NAME["openai"]
    return dialect_of(route)
