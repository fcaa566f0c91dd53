"""Which service tier to ask for, so that the standard prices apply."""

from functools import lru_cache

from actors.ports import Route
from orchestrator.providers.encoders.dialects import dialect_of
from orchestrator.providers.routes import is_first_party

_ACCOUNT_PICKS_THE_TIER = ("anthropic", "openai", "openai-chat", "mistral")


def standard_name(route: Route) -> str:
    """What the route's server calls its standard tier."""
    if route.protocol == "openai-chat":
        return dialect_of(route).standard_tier
    return {"anthropic": "standard_only", "gemini": "standard"}.get(route.protocol, "default")


@lru_cache(1024)
def standard_tier(route: Route, *, is_auto: bool = False) -> str | None:
    """The tier to ask for where none is named. On the provider's own host, an account's default could be dearer.

    Groq lets the account pick only if the request says "auto".
    """
    may_be_dearer = route.provider in _ACCOUNT_PICKS_THE_TIER or (is_auto and route.provider == "groq")
    return standard_name(route) if may_be_dearer and is_first_party(route) else None
