"""An agent's settings as plain data, so that another process can build the agent again.

A stored recipe names an endpoint, code to import and permissions, so it is sealed like the ledger.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from actors.codec import Decoder
from actors.errors import UnverifiedRecord, UsageError
from actors.messages import Tier, clean_text
from actors.ports import Trust
from orchestrator.agent import Agent
from orchestrator.agent import same_provider as same_provider
from orchestrator.recipes.checks import Checks
from orchestrator.recipes.named_code import import_named
from orchestrator.recipes.overrides import RUN_LIMITS, Reach, WorkspaceFlags


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The settings from which an agent is built.

    Either `model`, or `agent` as MODULE:NAME, imported from `import_folder`. Other fields, where set, override it.
    `deps` is also MODULE:NAME, imported from `deps_folder`, or else from `import_folder`. `needs_python` marks an agent
    that was built in code, with parts that no recipe can name. `folder`, `allow` and `workspace_trust` are a whole
    workspace, which replaces the agent's; `workspace` changes single settings. `reach` and `checks` are filled in by
    `build_agent`. An agent that took over another's session is `within_reach`: only a flag lets it go further than that
    one could.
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
    wrap_up: bool | None = None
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
    # The names that lead from `agent` down to this one, through `delegate(agents=)` and `handoff`.
    specialist: tuple[str, ...] = ()
    # Where each specialist's workspace was when the session began, by those names joined with "/".
    specialist_folders: dict[str, str] = field(default_factory=dict)
    # The flags of the agents above it, which can only narrow its workspace.
    flags_above: WorkspaceFlags = field(default_factory=WorkspaceFlags)
    # The model for which the agent had a key of its own, in place of the environment's.
    own_key_for: str | None = None

    def has_lost_key(self, agent: Agent[Any, Any]) -> bool:
        """Whether `agent` would use the environment's key where the recorded one had its own."""
        return bool(self.own_key_for and same_provider(self.own_key_for, agent.model) and not agent.has_own_key)

    def check_key(self, agent: Agent[Any, Any]) -> None:
        if self.has_lost_key(agent):
            raise UsageError(
                f"This session ran on {self.own_key_for} with a key of its own, and its agent now has none. Give the "
                "agent an api_key again. To use the environment's key, start anew: `orch.start(agent, history=id)`."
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


PLAIN_SETTINGS = (
    "model",
    "instructions",
    "base_url",
    "max_output_tokens",
    "max_turns",
    "max_tokens",
    "max_seconds",
    "wrap_up",
    "context_window",
    "fallback",
)
_decode: Decoder[Recipe] = Decoder(Recipe, "the recorded settings")


def built_from(agent: Agent[Any, Any]) -> Recipe | None:
    return agent.recipe if isinstance(agent.recipe, Recipe) else None


def recipe_of(agent: Agent[Any, Any]) -> Recipe:
    """The agent's settings as they are recorded. They hold no key and no header, which only code can give again."""
    recipe = _without_credentials(agent)
    if (agent.api_key is not None or agent.headers) and not recipe.agent:
        recipe = Recipe(model=agent.model, needs_python=True, reach=recipe.last_reach().after(agent))
    own_key_for = agent.model if agent.has_own_key else None
    return recipe if recipe.own_key_for == own_key_for else replace(recipe, own_key_for=own_key_for)


def _without_credentials(agent: Agent[Any, Any]) -> Recipe:
    if recipe := built_from(agent):
        return recipe
    plain = Agent[Any, Any](agent.model)
    in_code = ("output", "workspace", "settings", "retry", "compaction", "approval_seconds")
    has_code = agent.tools or agent.sources or agent.fallback or agent.hooks
    if has_code or callable(agent.instructions) or any(getattr(agent, n) != getattr(plain, n) for n in in_code):
        return Recipe(model=agent.model, needs_python=True, reach=Reach().after(agent))
    recipe = Recipe(**{name: getattr(agent, name) for name in PLAIN_SETTINGS})
    return replace(recipe, instructions=clean_text(agent.instructions), fallback=())


def seal_recipe(recipe: Recipe, trust: Trust) -> tuple[str, bytes]:
    body = orjson.dumps(recipe)
    return trust.seal(b"recipe" + body), body


def unseal_recipe(seal: str, body: bytes, trust: Trust) -> Recipe:
    if not trust.verify(b"recipe" + body, seal):
        raise UnverifiedRecord("the recorded settings don't match their seal")
    return _decode(body)
