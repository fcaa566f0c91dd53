"""The variables that point each SDK at a gateway, and those that a program under it must not inherit.

The names were read from each client's source. docs/exec.md lists the clients.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from actors.errors import UsageError
from orchestrator.providers.clouds.cloud import CLOUDS
from orchestrator.providers.presets import PRESETS
from orchestrator.redaction import (
    MIN_KEY_CHARACTERS,
    MIN_REAL_KEY_CHARACTERS,
    OWN_SECRET_VARIABLES,
    SECRET_NAME,
    without_own_keys,
)


@dataclass(frozen=True, slots=True)
class _OtherNames:
    """The variables that other clients of a provider read, beside those that we do.

    `logins` get the program past the gateway, or past its key, so they are left out.
    """

    urls: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    logins: tuple[str, ...] = ()


_OTHER_NAMES = {
    "anthropic": _OtherNames(
        urls=("ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
        logins=(
            "ANTHROPIC_AUTH_TOKEN",
            "ANTHROPIC_IDENTITY_TOKEN",
            "ANTHROPIC_IDENTITY_TOKEN_FILE",
            "ANTHROPIC_PROFILE",
            "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
            "CLAUDE_CODE_OAUTH_REFRESH_TOKEN",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR",
        ),
    ),
    "openai": _OtherNames(urls=("OPENAI_API_BASE",), keys=("CODEX_API_KEY",), logins=("CODEX_ACCESS_TOKEN",)),
    "gemini": _OtherNames(
        urls=("GEMINI_API_BASE",),
        keys=("GOOGLE_GENERATIVE_AI_API_KEY",),
        logins=("GOOGLE_GENAI_ACCESS_TOKEN", "GOOGLE_GENAI_API_KEY", "PALM_API_KEY"),
    ),
    "openrouter": _OtherNames(urls=("OPENROUTER_API_BASE",), logins=("OR_API_KEY",)),
    "groq": _OtherNames(urls=("GROQ_API_BASE",)),
    "deepseek": _OtherNames(urls=("DEEPSEEK_API_BASE",)),
    # For chat, litellm reads only the second, wherever it points.
    "mistral": _OtherNames(urls=("MISTRAL_API_BASE", "MISTRAL_AZURE_API_BASE")),
}
# Each sends a client to another cloud or proxy, whatever its base URL is.
DETOURS = (
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
    "GOOGLE_GENAI_USE_ENTERPRISE",
    "GOOGLE_GENAI_USE_VERTEXAI",
    "OPENAI_API_TYPE",
    "OPENAI_WEBSOCKET_BASE_URL",
    "USE_LITELLM_PROXY",
    # The same models, at hosts that the gateway doesn't serve.
    "ANTHROPIC_AWS_API_KEY",
    "ANTHROPIC_FOUNDRY_API_KEY",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AZURE_OPENAI_AD_TOKEN",
    "AZURE_OPENAI_API_KEY",
    "AZURE_OPENAI_ENDPOINT",
    "MISTRAL_AZURE_API_KEY",
)
_LEFT_OUT = frozenset(
    {
        *DETOURS,
        *(name for names in _OTHER_NAMES.values() for name in names.logins),
        *("ANTHROPIC_ADMIN_KEY", "OPENAI_ADMIN_KEY"),  # They can make keys.
        *("ANTHROPIC_PROXY", "GROQ_PROXY", "OPENAI_PROXY"),  # LangChain's, which NO_PROXY doesn't switch off.
    }
)
# The base URLs of these have no version, since their own clients add it.
_BARE = ("anthropic", "gemini", "groq", "mistral")


def base_url(url: str, provider: str) -> str:
    """What the provider's usual client takes as its base URL, for the gateway at `url`."""
    if (name := str(provider).strip().lower()) in CLOUDS:
        from orchestrator.gateway.calls import not_served

        raise UsageError(not_served(name))
    if name not in PRESETS:
        raise UsageError(f"Unknown provider {name[:80]!r}. Providers: {', '.join(PRESETS)}.")
    name = name.removesuffix("-chat")
    return f"{url}/{name}" if name in _BARE else f"{url}/{name}/v1"


def environment_for(
    url: str, api_key: str, environ: Mapping[str, str], reaches: Callable[[str], bool] = lambda provider: True
) -> dict[str, str]:
    """`environ`, for a program under the gateway at `url`. `reaches` says if the gateway can call a provider.

    Many programs choose their provider by which key is set, so one that had no key gets none, unless no provider has.
    """
    _check_urls(environ)
    child = _without_secrets(environ, api_key)
    keyless = not any(reaches(provider) for provider, preset in PRESETS.items() if not preset.local)
    for provider, preset in PRESETS.items():
        other = _OTHER_NAMES.get(provider, _OtherNames())
        given = [name for name in preset.key_variables if environ.get(name)]
        if preset.local and not (given or any(map(environ.get, preset.url_variables))):
            continue
        child |= dict.fromkeys((preset.url_variables[0], *other.urls), base_url(url, provider))
        if given or keyless or reaches(provider) or any(map(environ.get, (*other.keys, *other.logins))):
            # google-genai warns if both of its variables are set.
            child |= dict.fromkeys((*(given or preset.key_variables), *other.keys), api_key)
    # openai-agents would upload each prompt to OpenAI's dashboard, with a key that is no good there.
    child.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    return child | _past_proxies(environ)


def _check_urls(environ: Mapping[str, str]) -> None:
    """A key that is meant for another host must not go to the provider's own."""
    for provider, other in _OTHER_NAMES.items():
        preset = PRESETS[provider]
        ours, usual = preset.url_variables[0], "/".join(preset.default_url.split("/")[:3]) + "/"
        for name in other.urls:
            theirs = environ.get(name, "").strip()
            if theirs and not f"{theirs}/".startswith(usual) and not environ.get(ours, "").strip():
                raise UsageError(
                    f"{name} is set, but the gateway finds {provider} by {ours}. Set that too, or unset {name}."
                )


def _without_secrets(environ: Mapping[str, str], api_key: str) -> dict[str, str]:
    """A copy of a provider's key, under any name, becomes the gateway's. A variable with one of ours is left out."""
    names = [name for preset in PRESETS.values() for name in preset.key_variables]
    names += [name for other in _OTHER_NAMES.values() for name in other.keys]
    names += [name for name in _LEFT_OUT if name.endswith(("_KEY", "_TOKEN", "_TOKEN_BEDROCK"))]
    theirs, ours = _keys(environ, *names), _keys(environ, *OWN_SECRET_VARIABLES)
    kept = {}
    for name, value in environ.items():
        if name.startswith("ORCHESTRATOR_") or name in _LEFT_OUT or without_own_keys(value) != value:
            continue
        if not any(_holds(name, value, key) for key in ours):
            for key in theirs:
                value = value.replace(key, api_key) if _holds(name, value, key) else value
            kept[name] = value
    return kept


def _keys(environ: Mapping[str, str], *names: str) -> list[str]:
    """The longest first, since one may begin another."""
    keys = {key for name in names for key in environ.get(name, "").lstrip("\ufeff").replace(",", " ").split()}
    return sorted((key for key in keys if len(key) >= MIN_KEY_CHARACTERS), key=len, reverse=True)


def _holds(name: str, value: str, key: str) -> bool:
    """Whether a variable holds the key. A short key may be a stand-in like "lm-studio", which is also a folder on
    PATH."""
    is_sure = len(key) >= MIN_REAL_KEY_CHARACTERS or value.strip() == key or SECRET_NAME.search(name)
    return key in value and bool(is_sure)


def _past_proxies(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that exempt loopback from a proxy, as most clients don't. Both spellings are set, since clients
    differ."""
    if not any(value and name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name, value in environ.items()):
        return {}
    listed = {"no_proxy": environ.get("no_proxy"), "NO_PROXY": environ.get("NO_PROXY")}
    either = listed["no_proxy"] or listed["NO_PROXY"] or ""
    hosts = {name: (value or either).strip(", ") for name, value in listed.items()}
    return {name: value if value == "*" else f"{value},127.0.0.1".lstrip(",") for name, value in hosts.items()}
