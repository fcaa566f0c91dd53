"""The agents that one worker can run: those it was given by name, and those it builds from a job's recipe."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.budget.accounts import Statement
from actors.errors import UsageError
from orchestrator.agent import Agent, Retry, check_agent
from orchestrator.jobs.spec import Spec
from orchestrator.recipes.recipe import Recipe, recipe_of
from orchestrator.running.adapters import Adapters
from orchestrator.running.building import build_agent
from orchestrator.running.target import find_target
from orchestrator.workspace.import_guard import is_installed

# No one is there to run a job again, so an agent that has the default `retry` gets this one.
PATIENT = Retry(attempts=None, max_seconds=24 * 3600)
# An agent with a fallback gets this instead, so that it tries the fallback soon. The job waits between rounds.
FALLING_BACK = Retry()
_MAX_BUILT = 256


class AgentElsewhere(UsageError):
    """The error for a job whose named agent this worker lacks. That is ordinary where workers have different agents."""


class WorkerAgents:
    """The agents that one worker can run."""

    def __init__(self, named: Mapping[str, Agent[Any, Any]]) -> None:
        for agent in named.values():
            check_agent(agent)
        self._named = {name: _patient(agent) for name, agent in named.items()}
        self._built: dict[str, Agent[Any, Any]] = {}

    def of(self, spec: Spec) -> Agent[Any, Any]:
        if spec.agent_name is not None:
            if spec.agent_name not in self._named:
                raise AgentElsewhere(f"It has no agent named {spec.agent_name!r}. Start a worker that has.")
            if spec.recipe.has_lost_key(self._named[spec.agent_name]):
                raise UsageError(
                    f"The job's agent had a key of its own, and this worker's {spec.agent_name!r} has none. "
                    "Start a worker whose agent has its api_key."
                )
            return self._named[spec.agent_name]
        name = repr(spec.recipe)
        if name not in self._built:
            if len(self._built) >= _MAX_BUILT:
                del self._built[next(iter(self._built))]
            self._built[name] = _patient(_build(spec.recipe))
        return self._built[name]


def check_can_send(adapters: Adapters, agent: Agent[Any, Any], spec: Spec, statement: Statement) -> None:
    """Raises if a key or a card is missing, before any item is claimed for nothing."""
    target = find_target(adapters, agent, agent.models[0])
    if target.terms is None and (statement.ceilings or spec.each_microusd is not None):
        raise UsageError(target.why_no_card)


def _patient(agent: Agent[Any, Any]) -> Agent[Any, Any]:
    if agent.retry != Retry():
        return agent
    return replace(agent, retry=FALLING_BACK if agent.fallback else PATIENT, recipe=recipe_of(agent))


def _build(recipe: Recipe) -> Agent[Any, Any]:
    if recipe.agent and recipe.import_folder:
        _check_not_shadowed(recipe.agent, Path(recipe.import_folder))
    if recipe.deps and (folder := recipe.deps_folder or recipe.import_folder):
        _check_not_shadowed(recipe.deps, Path(folder))
    return build_agent(recipe)


def _check_not_shadowed(reference: str, folder: Path) -> None:
    """Refuse a module whose name is taken. Python imports a name once, so a second project's `agents` would silently be
    the first one's."""
    name = reference.rpartition(":")[0].removesuffix(".py").removeprefix("./").replace("/", ".")
    for depth in range(1, name.count(".") + 2):
        parts = name.split(".")[:depth]
        loaded = getattr(sys.modules.get(".".join(parts)), "__file__", None)
        path = folder.joinpath(*parts)
        own = [file.resolve() for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists()]
        if loaded and own and not is_installed(loaded) and Path(loaded).resolve() not in own:
            raise UsageError(f"It has already imported {loaded}, so it can't import {own[0]}. Start another worker.")
