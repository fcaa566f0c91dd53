"""The object that a run's tools get as `ctx.deps`."""

from typing import Any

from actors.errors import UsageError
from orchestrator.agent import Agent
from orchestrator.recipes.recipe import built_from
from orchestrator.running.toolbox import ResolvedAgent


def deps_for(agent: Agent[Any, Any], given: object) -> object:
    """What was given, or else what the agent's settings name."""
    return recipe.load_deps() if given is None and (recipe := built_from(agent)) else given


def checked_deps(agent: Agent[Any, Any], resolved: ResolvedAgent, given: object) -> object:
    """The deps for the agent's tools. Raises `UsageError` if a tool needs deps and has none."""
    deps = deps_for(agent, given)
    needy = next((tool for tool in resolved.tools.values() if tool.deps_type), None) if deps is None else None
    if needy:
        raise UsageError(
            f"Tool {needy.spec.name} takes ToolContext[{needy.deps_type}], and no deps were given. Pass deps=, or to a "
            f"command --deps MODULE:NAME. If it can do without, write ToolContext[{needy.deps_type} | None]."
        )
    return deps
