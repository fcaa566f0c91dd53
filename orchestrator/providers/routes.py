"""From a model's name and a base URL to the route that a card is bound to."""

import ipaddress
import os
import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.providers.models import EXAMPLE
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.price_options import price_option
from orchestrator.settings import ModelSettings

_DEFAULT_SETTINGS = ModelSettings()
_DEFAULT_PORTS = {"http": 80, "https": 443}
_OLLAMA_PORT = 11434
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]")
MAX_MODEL_CHARACTERS = 512


def resolve_route(
    model: str,
    base_url: str | None = None,
    settings: ModelSettings = _DEFAULT_SETTINGS,
    environ: Mapping[str, str] = os.environ,
) -> Route:
    """Needs no key. The base URL is the argument, else the provider's usual variable, else its default."""
    provider, name = split_model(model)
    preset = PRESETS[provider]
    given = [("The base URL", base_url), *((variable, environ.get(variable)) for variable in preset.url_variables)]
    source, url = next(((source, url.strip()) for source, url in given if url and url.strip()), ("", ""))
    if provider == "ollama" and url and "://" not in url:
        url = _ollama_url(url)
    # These servers' own clients add the prefix, while OpenAI-style clients are given it: both spellings are in use.
    endpoint = _normalise(url, source).removesuffix(preset.prefix) if url else preset.default_url
    tier = price_option("service_tier", settings.service_tier)
    return Route(provider, preset.protocol, endpoint, name, (tier,) if tier else ())


def key_variables() -> frozenset[str]:
    """The name of every environment variable from which a key is read."""
    return frozenset(variable for preset in PRESETS.values() for variable in preset.key_variables)


def is_loopback(endpoint: str) -> bool:
    host = urlsplit(endpoint).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def is_first_party(route: Route) -> bool:
    """Whether the provider itself serves the route, perhaps from a regional host such as eu.api.openai.com."""
    host, own = urlsplit(route.endpoint).hostname, urlsplit(PRESETS[route.provider].default_url).hostname
    return f".{host}".endswith(f".{own}")


def is_makers_own(route: Route) -> bool:
    """Whether Anthropic, OpenAI or Google serves the route. No chat template or tool-call parser lies between."""
    return route.provider in ("anthropic", "openai", "openai-chat", "gemini") and is_first_party(route)


def is_openrouter(route: Route) -> bool:
    """Whether OpenRouter serves the route, under its own name or as another protocol's base URL."""
    return route.provider == "openrouter" or f".{urlsplit(route.endpoint).hostname}".endswith(".openrouter.ai")


def split_model(model: str) -> tuple[str, str]:
    provider, colon, name = (part.strip() for part in str(model).partition(":"))
    provider = provider.lower()
    if not colon or provider not in PRESETS:
        problem = f"Unknown provider {provider[:80]!r}" if colon else f"The model {str(model)[:80]!r} names no provider"
        raise UsageError(f"{problem}. Write PROVIDER:MODEL, such as {EXAMPLE}. Providers: {', '.join(PRESETS)}.")
    if provider == "gemini":
        name = name.removeprefix("models/")
    if not name or not name.isprintable() or len(name) > MAX_MODEL_CHARACTERS:
        raise UsageError(
            f"Put a model's name after '{provider}:', in at most {MAX_MODEL_CHARACTERS} printable characters."
        )
    return provider, name


def _ollama_url(address: str) -> str:
    """Ollama reads a bare host, or a bare port, as plain HTTP with its own defaults."""
    host, slash, path = address.partition("/")
    if not re.search(r":\d+$", host):
        host = f"{host}:{_OLLAMA_PORT}"
    return f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{slash}{path}"


def _normalise(url: str, source: str) -> str:
    # No message repeats the URL, which may hold a password or a key.
    malformed = UsageError(f"{source} is not a valid http:// or https:// URL. Write it like https://example.com/v1.")
    try:
        parts = urlsplit(url)
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
        if ":" in host or host.replace(".", "").isdigit():
            ipaddress.ip_address(host)
    except ValueError:
        raise malformed from None
    host = f"[{host}]" if ":" in host else host
    if parts.scheme not in _DEFAULT_PORTS or not _HOST.fullmatch(host) or port == 0 or not url.isprintable():
        raise malformed
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            f"{source} has a user name, password, query or fragment, which would be stored in cards and records. "
            "Remove it, and put the key in the provider's key variable."
        )
    authority = host if port in (None, _DEFAULT_PORTS[parts.scheme]) else f"{host}:{port}"
    return f"{parts.scheme}://{authority}{quote(parts.path.rstrip('/'), safe='/%:@!$&()*+,;=')}"
