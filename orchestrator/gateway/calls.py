"""Which of a provider's calls a path names."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import parse_qsl, quote, unquote, urlencode

from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.clouds.cloud import CLOUDS
from orchestrator.providers.presets import PRESETS

# The last two cost nothing.
Kind = Literal["generate", "embed", "count", "models"]

# Clients differ on how much of a provider's prefix they take to be the base URL's, so each spelling is accepted.
_PATH = re.compile(r"/(?P<provider>[a-z-]+)(?:/openai|/api)?(?:/(?P<version>v1(?:beta|alpha)?))?(?P<rest>/.*)")
_MODEL = r"(?P<model>[\w%@+-][\w.%@+:-]*(?:/[\w%@+-][\w.%@+:-]*)?)"
_GEMINI_MODEL = r"(?P<model>[\w-][\w.-]*)"
_Pattern = tuple[str, re.Pattern[str], Kind]  # The method, the path and what it is.
_LIST_MODELS: _Pattern = ("GET", re.compile(rf"/models(?:/{_MODEL})?", re.ASCII), "models")
_CHAT: _Pattern = ("POST", re.compile("/chat/completions"), "generate")
_EMBED: _Pattern = ("POST", re.compile("/embeddings"), "embed")
_CALLS: dict[str, tuple[_Pattern, ...]] = {
    "anthropic": (
        ("POST", re.compile("/messages"), "generate"),
        ("POST", re.compile("/messages/count_tokens"), "count"),
        _LIST_MODELS,
    ),
    "openai-responses": (
        ("POST", re.compile("/responses"), "generate"),
        _CHAT,
        _EMBED,
        ("POST", re.compile("/responses/input_tokens"), "count"),
        _LIST_MODELS,
    ),
    "openai-chat": (_CHAT, _EMBED, _LIST_MODELS),
    "gemini": (
        (
            "POST",
            re.compile(rf"/models/{_GEMINI_MODEL}:(?:generateContent|streamGenerateContent)", re.ASCII),
            "generate",
        ),
        ("POST", re.compile(rf"/models/{_GEMINI_MODEL}:(?:embedContent|batchEmbedContents)", re.ASCII), "embed"),
        ("POST", re.compile(rf"/models/{_GEMINI_MODEL}:countTokens", re.ASCII), "count"),
        ("GET", re.compile(rf"/models(?:/{_GEMINI_MODEL})?", re.ASCII), "models"),
    ),
}
_SERVED = {
    "anthropic": "/v1/messages, /v1/messages/count_tokens and /v1/models",
    "openai-responses": "/v1/responses, /v1/chat/completions, /v1/embeddings, "
    "/v1/responses/input_tokens and /v1/models",
    "openai-chat": "/v1/chat/completions, /v1/embeddings and /v1/models",
    "gemini": "/v1beta/models, and a model's generateContent, streamGenerateContent, embedContent, "
    "batchEmbedContents and countTokens",
}
# Another parameter could change the price, or leave the usage out of the reply.
_HARMLESS_QUERY = re.compile(r"beta=.*|api-version=.*|alt=(?:sse|json)|\$?prettyPrint=.*")


@dataclass(frozen=True, slots=True)
class Call:
    """One call of a provider's API.

    `provider` is the one that its card names, and `path` what follows the provider's base URL and prefix, with the
    query. `model` is set if the path names it, as Gemini's does.
    """

    provider: str
    kind: Kind
    method: str
    path: str
    model: str | None = None

    @property
    def protocol(self) -> str:
        return PRESETS[self.provider].protocol


def protocol_of(path: str) -> str:
    """The one in which to refuse a path."""
    preset = PRESETS.get(path.lstrip("/").partition("/")[0])
    return preset.protocol if preset else "anthropic" if "/messages" in path else "openai-chat"


def not_served(cloud: str) -> str:
    return (
        f"The gateway doesn't serve {cloud}. Run the agent with this library, as {cloud}:MODEL, "
        f"or use one of these providers: {', '.join(PRESETS)}."
    )


def find_call(method: str, path: str, query: str) -> Call:
    """Identify a call from its method and URL. Raises `Refusal` unless it is known to be free or metered."""
    parts = _PATH.fullmatch(path.replace("%3A", ":").replace("%3a", ":"))
    if parts and parts["provider"] in CLOUDS:
        raise Refusal(404, "unknown_path", not_served(parts["provider"]))
    if not (parts and (provider := parts["provider"]) in PRESETS):
        message = f"A path begins with a provider, as in /openai/v1/responses. Providers: {', '.join(PRESETS)}."
        raise Refusal(404, "unknown_path", message)
    protocol, rest = PRESETS[provider].protocol, parts["rest"].removesuffix("/")
    for call in _CALLS[protocol]:
        wanted, pattern, kind = call
        if method == wanted and (found := pattern.fullmatch(rest)) and ".." not in unquote(rest):
            break
    else:
        raise Refusal(
            404,
            "unknown_path",
            f"The gateway can't meter {method} {path[:200]}, so it doesn't pass it on. "
            f"Under /{provider} it serves {_SERVED[protocol]}.",
        )
    if provider in ("openai", "openai-chat"):
        provider = "openai-chat" if call is _CHAT else "openai"
    if protocol == "anthropic":
        rest = f"/v1{rest}"
    elif protocol == "gemini":
        rest = f"/{parts['version'] or 'v1beta'}{rest}"
    model = found["model"] if protocol == "gemini" and kind != "models" else None
    return Call(provider, kind, method, rest + _passed_query(query, kind), model)


def key_in_query(query: str) -> str | None:
    """The key in a URL's query, where Gemini's clients may send it."""
    return dict(parse_qsl(query)).get("key")


def _passed_query(query: str, kind: str) -> str:
    pairs = [(name, value) for name, value in parse_qsl(query, keep_blank_values=True) if name != "key"]
    for name, value in pairs:
        if kind != "models" and not _HARMLESS_QUERY.fullmatch(f"{name}={value}"):
            message = f"The gateway can't tell what the query parameter {name[:80]!r} does to the cost. Leave it out."
            raise Refusal(400, "unknown_parameter", message)
    return f"?{urlencode(pairs, quote_via=quote)}" if pairs else ""
