"""What leaves a request's cost with no bound, whatever its messages are."""

from functools import lru_cache
from urllib.parse import urlsplit

from actors.ports import Route
from orchestrator.providers import models
from orchestrator.settings import ModelSettings


def unbounded_part(route: Route, settings: ModelSettings) -> str | None:
    return "a provider-side tool (provider_tools)" if settings.provider_tools else unbounded_route(route)


@lru_cache(1024)
def unbounded_route(route: Route) -> str | None:
    if models.is_of(models.RUNS_OWN_TOOLS, route.model):
        return f"the provider-side tools that {route.model} runs"
    if models.is_of(models.PICKS_A_MODEL, route.model):
        return f"the choice of model and tools that {route.model} leaves to the provider"
    if f".{urlsplit(route.endpoint).hostname}".endswith(".x.ai") and route.protocol == "openai-chat":
        return "xAI's output cap, which leaves out reasoning and tool calls"
    return None
