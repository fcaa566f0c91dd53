"""An agent's settings as plain data, so that another process can build the agent again.

A stored recipe names an endpoint, code to import and permissions, so it is sealed like the ledger.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote
from typing import Any

import orjson

from actors.codec import Decoder
from actors.errors import UnverifiedRecord, UsageError
from actors.messages import Tier, clean_text, lowest
from actors.ports import Trust
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.models import EXAMPLE
from orchestrator.named_code import import_named, open_to_libraries
from orchestrator.overrides import RUN_LIMITS, Reach, WorkspaceFlags
from orchestrator.recipe_checks import Checks
from orchestrator.tools.mcp import McpServer, load_mcp_servers
from orchestrator.tools.tool import Tool
from orchestrator.workspace import Workspace


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """Either `model`, or `agent` as MODULE:NAME, imported from `import_folder`. Other fields, where set, override it.

    `deps` is also MODULE:NAME, imported from `deps_folder`, or else from `import_folder`.
    `needs_python` marks an agent that was built in code, with parts that no recipe can name.
    `folder`, `allow` and `workspace_trust` are a whole workspace, which replaces the agent's; `workspace` changes
    single settings. `reach` and `checks` are filled in by `build`. An agent that took over another's session is
    `within_reach`: only a flag lets it go further than that one could.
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
    workspace: WorkspaceFlags = field(default_factory=WorkspaceFlags)
    reach: Reach | None = None
    within_reach: bool = False
    checks: Checks = field(default_factory=Checks)

    def build(self) -> Agent[Any, Any]:
        if self.needs_python:
            raise UsageError(
                "This session's agent was built in Python, with parts that can't be recorded. "
                "Pass the agent again: --agent MODULE:NAME, or `orch.resume(id, agent)`."
            )
        if not (self.agent or self.model):
            raise UsageError(f"Name a model with --model, such as {EXAMPLE}, or use --agent.")
        self.checks.verify(*self._naming_flags())
        own = _import_agent(self.agent, self.import_folder) if self.agent else Agent(self.model or "")
        self.load_deps()  # A wrong reference is found before a session is made.
        agent = self._overridden(own)
        servers = load_mcp_servers(self.mcp_config) if self.mcp_config else ()
        checks, workspace = self.checks, _workspace_of(agent)
        if workspace:
            in_code = [each for each in own.tools if isinstance(each, McpServer)]
            checks = checks.after_loading(workspace, in_code, servers, self._naming_flags())
        open_to_libraries([*checks.writable, *([workspace.folder] if workspace else ())])
        # A workspace that flags bring comes with sub-agents and notes, unless they say otherwise.
        by_default = bool(workspace and not own.workspace and not self.folder)
        return replace(
            agent,
            tools=(*own.tools, *servers, *self._delegation(own, by_default)),
            sources=(*own.sources, *self._notes(own, workspace, by_default)),
            recipe=replace(self, checks=checks, reach=self.last_reach().after(agent)),
        )

    def load_deps(self) -> object:
        """The object that `deps` names, for tools that take a `ToolContext`. None if there is none."""
        if self.deps is None:
            return None
        return import_named("--deps", self.deps, self.deps_folder or self.import_folder)

    def last_reach(self) -> Reach:
        if self.reach:
            return self.reach
        limits = {name: getattr(self, name) for name in RUN_LIMITS}
        return Reach(folder=self.folder, allow=self.allow, trust=self.workspace_trust, **limits)

    def _overridden(self, agent: Agent[Any, Any]) -> Agent[Any, Any]:
        changes: dict[str, Any] = {name: value for name in _PLAIN if (value := getattr(self, name)) not in (None, ())}
        if self.model and not same_provider(self.model, agent.model):
            changes["base_url"] = self.base_url  # One provider's key must not go to another's endpoint.
        if self.output_schema is not None:
            changes["output"] = self.output_schema
        if self.compaction_model:
            changes["compaction"] = replace(agent.compaction, model=self.compaction_model)
        workspace = self._before_flags(_workspace_of(agent))
        changes["workspace"] = self.workspace.applied_to(workspace)
        wanted = replace(agent, **changes, settings=replace(agent.settings, **self.settings))
        if not self.within_reach:
            return wanted
        reach = self.last_reach()
        changes["workspace"] = self.workspace.applied_to(workspace and reach.narrowed(workspace))
        kept = replace(wanted, **reach.lower_limits(agent) | changes)
        if names := reach.after(kept).differences(reach.after(wanted)):
            log.warn("narrower_settings_kept", settings=",".join(names), to_change="give their flags")
        return kept

    def _before_flags(self, own: Workspace | None) -> Workspace | None:
        flags = self.workspace
        # The recorded folder, since `Workspace(".")` in the agent's code would be wherever this process was started.
        folder = flags.folder or self.last_reach().folder
        if self.folder:
            trust = lowest(self.workspace_trust, own.trust) if own else self.workspace_trust
            return Workspace(flags.folder or self.folder, self.allow, trust)
        if own:
            return replace(own, folder=Path(folder)) if folder else own
        return Workspace(folder or flags.default_folder or "") if flags.folder or flags.default_folder else None

    def _naming_flags(self) -> tuple[str, str]:
        code = [f"{flag} {quote(value)}" for flag, value in (("--agent", self.agent), ("--deps", self.deps)) if value]
        place = f", in {self.import_folder or self.deps_folder}" if code else ""
        return " ".join(code) + place, f"--mcp-config {quote(self.mcp_config or '')}"

    def _delegation(self, agent: Agent[Any, Any], by_default: bool) -> list[Any]:
        from orchestrator.tools.delegate import delegate

        has_own = any(isinstance(tool, Tool) and tool.spec.name == "delegate" for tool in agent.tools)
        wanted = (self.delegate or by_default) if self.workspace.delegate is None else self.workspace.delegate
        return [delegate()] if wanted and not has_own else []

    def _notes(self, agent: Agent[Any, Any], workspace: Workspace | None, by_default: bool) -> list[Any]:
        from orchestrator.sources.memory import Memory

        has_own = any(isinstance(source, Memory) for source in agent.sources)
        wanted = (self.memory or by_default) if self.workspace.memory is None else self.workspace.memory
        is_named = by_default or self.folder or self.workspace.folder
        scope = str(workspace.folder) if workspace and is_named else "default"
        return [Memory(scope=scope, per_allowance=True)] if wanted and not has_own else []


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
        return Recipe(model=agent.model, needs_python=True, reach=Reach().after(agent))
    recipe = Recipe(**{name: getattr(agent, name) for name in _PLAIN})
    return replace(recipe, instructions=clean_text(agent.instructions), fallback=())


def seal_recipe(recipe: Recipe, trust: Trust) -> tuple[str, bytes]:
    body = orjson.dumps(recipe)
    return trust.seal(b"recipe" + body), body


def unseal_recipe(seal: str, body: bytes, trust: Trust) -> Recipe:
    if not trust.verify(b"recipe" + body, seal):
        raise UnverifiedRecord("the recorded settings don't match their seal")
    return _decode(body)


def _workspace_of(agent: Agent[Any, Any]) -> Workspace | None:
    return agent.workspace if isinstance(agent.workspace, Workspace) else None


def _import_agent(reference: str, folder: str | None) -> Agent[Any, Any]:
    agent = import_named("--agent", reference, folder)
    if not isinstance(agent, Agent):
        raise UsageError(f"{reference} is a {type(agent).__name__}. --agent must name an Agent.")
    return agent
