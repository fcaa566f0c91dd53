"""An agent's settings as plain data, so that another process can build the agent again.

A stored recipe names an endpoint, code to import and permissions, so it is sealed like the ledger.
"""

import importlib
import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from actors.codec import Decoder
from actors.errors import OrchestratorError, UnverifiedRecord, UsageError
from actors.messages import Tier, clean_text
from actors.ports import Trust
from orchestrator.agent import Agent
from orchestrator.models import EXAMPLE
from orchestrator.tools.tool import Tool
from orchestrator.workspace import Workspace


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """Either `model`, or `agent` as MODULE:NAME, imported from `import_folder`. Other fields, where set, override it.

    `deps` is also MODULE:NAME, imported from `deps_folder`, or else from `import_folder`.
    `needs_python` marks an agent that was built in code, with parts that no recipe can name.
    """

    model: str | None = None
    agent: str | None = None
    import_folder: str | None = None
    deps: str | None = None
    deps_folder: str | None = None
    needs_python: bool = False
    instructions: str | None = None
    base_url: str | None = None
    max_output_tokens: int | None = None
    max_turns: int | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None
    context_window: int | None = None
    fallback: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    compaction_model: str | None = None
    folder: str | None = None
    allow: tuple[str, ...] = ()
    workspace_trust: Tier = "workspace"
    delegate: bool = False
    memory: bool = False
    mcp_config: str | None = None
    output_schema: dict[str, Any] | None = None

    def build(self) -> Agent[Any, Any]:
        if self.needs_python:
            raise UsageError(
                "This session's agent was built in Python, with parts that can't be recorded. "
                "Pass the agent again: --agent MODULE:NAME, or `orch.resume(id, agent)`."
            )
        if not (self.agent or self.model):
            raise UsageError(f"Name a model with --model, such as {EXAMPLE}, or use --agent.")
        agent = _import_agent(self.agent, self.import_folder) if self.agent else Agent(self.model or "")
        self.load_deps()  # A wrong reference is found before a session is made.
        changes: dict[str, Any] = {name: value for name in _PLAIN if (value := getattr(self, name)) not in (None, ())}
        if self.model and not same_provider(self.model, agent.model):
            changes["base_url"] = self.base_url  # One provider's key must not go to another's endpoint.
        if self.output_schema is not None:
            changes["output"] = self.output_schema
        if self.compaction_model:
            changes["compaction"] = replace(agent.compaction, model=self.compaction_model)
        if self.folder:
            changes["workspace"] = Workspace(self.folder, allow=self.allow, trust=self.workspace_trust)
        return replace(
            agent,
            **changes,
            settings=replace(agent.settings, **self.settings),
            tools=(*agent.tools, *self._tools(agent)),
            sources=(*agent.sources, *self._sources(agent)),
            recipe=self,
        )

    def load_deps(self) -> object:
        """The object that `deps` names, for tools that take a `ToolContext`. None if there is none."""
        if self.deps is None:
            return None
        return _import("--deps", self.deps, self.deps_folder or self.import_folder)

    def _tools(self, agent: Agent[Any, Any]) -> list[Any]:
        from orchestrator.tools.delegate import delegate
        from orchestrator.tools.mcp import load_mcp_servers

        servers = load_mcp_servers(self.mcp_config) if self.mcp_config else ()
        has_own = any(isinstance(tool, Tool) and tool.spec.name == "delegate" for tool in agent.tools)
        return [*servers, delegate()] if self.delegate and not has_own else [*servers]

    def _sources(self, agent: Agent[Any, Any]) -> list[Any]:
        from orchestrator.sources.memory import Memory

        has_own = any(isinstance(source, Memory) for source in agent.sources)
        return [Memory(scope=self.folder or "default")] if self.memory and not has_own else []


_PLAIN = (
    "model",
    "instructions",
    "base_url",
    "max_output_tokens",
    "max_turns",
    "max_tokens",
    "max_seconds",
    "context_window",
    "fallback",
)
_decode: Decoder[Recipe] = Decoder(Recipe, "the recorded settings")


def same_provider(model: str, other: str) -> bool:
    return model.partition(":")[0].strip().lower() == other.partition(":")[0].strip().lower()


def recipe_of(agent: Agent[Any, Any]) -> Recipe:
    if agent.recipe:
        return agent.recipe
    plain = Agent[Any, Any](agent.model)
    in_code = ("output", "workspace", "settings", "retry", "compaction")
    if agent.tools or agent.sources or agent.fallback or any(getattr(agent, n) != getattr(plain, n) for n in in_code):
        return Recipe(model=agent.model, needs_python=True)
    recipe = Recipe(**{name: getattr(agent, name) for name in _PLAIN})
    return replace(recipe, instructions=clean_text(agent.instructions), fallback=())


def seal_recipe(recipe: Recipe, trust: Trust) -> tuple[str, bytes]:
    body = orjson.dumps(recipe)
    return trust.seal(b"recipe" + body), body


def unseal_recipe(seal: str, body: bytes, trust: Trust) -> Recipe:
    if not trust.verify(b"recipe" + body, seal):
        raise UnverifiedRecord("the recorded settings don't match their seal")
    return _decode(body)


def _import_agent(reference: str, folder: str | None) -> Agent[Any, Any]:
    agent = _import("--agent", reference, folder)
    if not isinstance(agent, Agent):
        raise UsageError(f"{reference} is a {type(agent).__name__}. --agent must name an Agent.")
    return agent


def _import(flag: str, reference: str, folder: str | None) -> object:
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise UsageError(f"{flag} takes MODULE:NAME, such as app.agents:support. Got {reference!r}.")
    module_name = os.path.normpath(os.path.expanduser(module_name)).removesuffix(".py")
    if os.path.isabs(module_name) or module_name.startswith(os.pardir + os.sep):
        # A file outside the folder is in none of its packages, so it is imported as a script would be.
        folder, module_name = os.path.split(os.path.normpath(os.path.join(folder or "", module_name)))
    module_name = module_name.replace(os.sep, ".")
    if folder and folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return getattr(importlib.import_module(module_name), name)
    except OrchestratorError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"Can't load {reference}: {type(error).__name__}: {error}. Check MODULE:NAME.") from error
