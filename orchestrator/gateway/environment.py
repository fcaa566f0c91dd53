"""The variables that point each SDK at a gateway, and those that a program under it must not inherit."""

from collections.abc import Mapping

from actors.errors import UsageError
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.routes import key_variables

# The base URLs of these have no version, since their own clients add it.
_BARE = ("anthropic", "gemini", "groq", "mistral")


def base_url(url: str, provider: str) -> str:
    """What the provider's usual client takes as its base URL, for the gateway at `url`."""
    if (name := str(provider).strip().lower()) not in PRESETS:
        raise UsageError(f"Unknown provider {name[:80]!r}. Providers: {', '.join(PRESETS)}.")
    name = name.removesuffix("-chat")
    return f"{url}/{name}" if name in _BARE else f"{url}/{name}/v1"


def environment_for(url: str, api_key: str, environ: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environ.items() if not name.startswith("ORCHESTRATOR_")}
    urls = {preset.url_variables[0]: base_url(url, provider) for provider, preset in PRESETS.items()}
    return kept | urls | dict.fromkeys(key_variables(), api_key)
