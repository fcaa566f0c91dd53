"""Turns a model's name and a base URL into the route that a card is bound to."""

import os
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.providers.clouds.cloud import CLOUD_SECRET_VARIABLES, CLOUDS, cloud_named
from orchestrator.providers.models import EXAMPLE
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.price_options import price_option
from orchestrator.providers.urls import given_url, normalised
from orchestrator.providers.urls import is_loopback as is_loopback
from orchestrator.settings import ModelSettings

_DEFAULT_SETTINGS = ModelSettings()
_OLLAMA_PORT = 11434
MAX_MODEL_CHARACTERS = 512


def resolve_route(
    model: str,
    base_url: str | None = None,
    settings: ModelSettings = _DEFAULT_SETTINGS,
    environ: Mapping[str, str] = os.environ,
) -> Route:
    """Find a model's route, with no key. The base URL is the argument, else the provider's variable, else its
    default."""
    provider, name = split_model(model)
    tier = price_option("service_tier", settings.service_tier)
    options = (tier,) if tier else ()
    if provider in CLOUDS:
        return Route(provider, *cloud_named(provider).locate(name, base_url, environ), name, options)
    preset = PRESETS[provider]
    source, url = given_url(base_url, preset.url_variables, environ)
    if provider == "ollama" and url and "://" not in url:
        url = _ollama_url(url)
    # These servers' own clients add the prefix, while OpenAI-style clients are given it: both spellings are in use.
    endpoint = normalised(source, url).removesuffix(preset.prefix) or preset.default_url
    return Route(provider, preset.protocol, endpoint, name, options)


def key_variables() -> frozenset[str]:
    """The name of every environment variable from which a key is read, by us or by a cloud's library."""
    return CLOUD_SECRET_VARIABLES.union(*(preset.key_variables for preset in PRESETS.values()))


def is_first_party(route: Route) -> bool:
    """Whether the provider itself serves the route, perhaps from a regional host such as eu.api.openai.com."""
    if route.provider in CLOUDS:
        return cloud_named(route.provider).is_own_host(route)
    host, own = urlsplit(route.endpoint).hostname, urlsplit(PRESETS[route.provider].default_url).hostname
    return f".{host}".endswith(f".{own}")


def is_local(route: Route) -> bool:
    """Whether the provider is a server for the user's own models."""
    return route.provider in PRESETS and PRESETS[route.provider].local


def is_makers_own(route: Route) -> bool:
    """Whether Anthropic, OpenAI or Google serves the route. No chat template or tool-call parser lies between."""
    return route.provider in ("anthropic", "openai", "openai-chat", "gemini") and is_first_party(route)


def is_clouds_own(route: Route) -> bool:
    """Whether a cloud's own host serves the route."""
    return route.provider in CLOUDS and is_first_party(route)


def is_openrouter(route: Route) -> bool:
    """Whether OpenRouter serves the route, under its own name or as another protocol's base URL."""
    return route.provider == "openrouter" or f".{urlsplit(route.endpoint).hostname}".endswith(".openrouter.ai")


def split_model(model: str) -> tuple[str, str]:
    provider, colon, name = (part.strip() for part in str(model).partition(":"))
    provider = provider.lower()
    if not colon or not (provider in PRESETS or provider in CLOUDS):
        problem = f"Unknown provider {provider[:80]!r}" if colon else f"The model {str(model)[:80]!r} names no provider"
        providers = ", ".join((*PRESETS, *CLOUDS))
        raise UsageError(f"{problem}. Write PROVIDER:MODEL, such as {EXAMPLE}. Providers: {providers}.")
    if provider == "gemini":
        name = name.removeprefix("models/")
    if not name or not name.isprintable() or len(name) > MAX_MODEL_CHARACTERS:
        raise UsageError(
            f"Put a model's name after '{provider}:', in at most {MAX_MODEL_CHARACTERS} printable characters."
        )
    return provider, name


def _ollama_url(address: str) -> str:
    """The URL for an Ollama address. Ollama reads a bare host, or a bare port, as plain HTTP with its own defaults."""
    host, slash, path = address.partition("/")
    if not re.search(r":\d+$", host):
        host = f"{host}:{_OLLAMA_PORT}"
    return f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{slash}{path}"
