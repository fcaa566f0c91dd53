"""What flags change about an agent's workspace, and what a session keeps when they are left out."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from typing import Any

from actors.errors import UsageError
from actors.messages import Tier, clean_text, lowest
from orchestrator.agent import DEFAULT_OUTPUT_TOKENS, DEFAULT_TURNS, Agent
from orchestrator.workspace.workspace import Workspace

RUN_LIMITS = ("max_turns", "max_tokens", "max_seconds", "max_output_tokens")


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkspaceFlags:
    """The workspace settings that flags have named. None leaves a setting as the agent has it.

    `default_folder` is for an agent with no workspace. A variable in `shell_env` with no value takes the process's.
    """

    folder: str | None = None
    default_folder: str | None = None
    allow: tuple[str, ...] | None = None
    trust: Tier | None = None
    hide_secrets: bool | None = None
    shell_network: bool | None = None
    shell_readable: tuple[str, ...] | None = None
    shell_seconds: float | None = None
    shell_env: dict[str, str | None] = field(default_factory=dict)
    delegate: bool | None = None
    memory: bool | None = None

    def for_another_agent(self) -> "WorkspaceFlags":
        """The flags to carry over to another agent: only those that restrict it in ways that `Reach` doesn't."""
        turned_off: dict[str, Any] = {name: False for name in ("delegate", "memory") if getattr(self, name) is False}
        return WorkspaceFlags(**turned_off)

    def over(self, other: "WorkspaceFlags") -> "WorkspaceFlags":
        """The flags that limit a workspace's reach. Each that isn't set here is taken from `other`."""
        named = {name: value for it in (other, self) for name in _OF_REACH if (value := getattr(it, name)) is not None}
        return WorkspaceFlags(**named)

    def narrowed(self, workspace: Workspace) -> Workspace:
        """The workspace, with no more than these allow."""
        allow, readable = self.allow, self.shell_readable
        return replace(
            workspace,
            allow=tuple(name for name in workspace.allow if allow is None or name in allow),
            trust=lowest(workspace.trust, self.trust or "operator"),
            hide_secrets=workspace.hide_secrets or bool(self.hide_secrets),
            shell_network=workspace.shell_network and self.shell_network is not False,
            shell_readable=tuple(it for it in workspace.shell_readable if readable is None or str(it) in readable),
        )

    def applied_to(self, workspace: Workspace | None) -> Workspace | None:
        changes = {name: value for name in _AS_NAMED if (value := getattr(self, name)) is not None}
        if workspace is None:
            if self.shell_env or self.shell_seconds or self.shell_network or self.shell_readable:
                raise UsageError("The shell's flags need a workspace. Add: -C DIR --allow shell")
            return None
        if self.shell_seconds is not None:
            changes["limits"] = replace(workspace.limits, shell_seconds=self.shell_seconds)
        variables = {name: _variable(name) if value is None else value for name, value in self.shell_env.items()}
        return replace(workspace, **changes, shell_env={**workspace.shell_env, **variables})


_OF_REACH = ("allow", "trust", "hide_secrets", "shell_network", "shell_readable")
_AS_NAMED = ("folder", *_OF_REACH)


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"--shell-env names {name}, which is not set. Set it, or give --shell-env {name}=VALUE.")
    return os.environ[name]


@dataclass(frozen=True, slots=True, kw_only=True)
class Reach:
    """How far a session's agent could go, whether flags or code said so. With no `folder`, it had no workspace."""

    folder: str | None = None
    allow: tuple[str, ...] = ()
    trust: Tier = "workspace"
    hide_secrets: bool = True
    shell_network: bool = False
    shell_readable: tuple[str, ...] = ()
    max_turns: int | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None
    max_output_tokens: int | None = None

    def after(self, agent: Agent[Any, Any]) -> "Reach":
        """The reach of `agent`. If it has no workspace, the last one is remembered."""
        reach = replace(self, **{name: getattr(agent, name) for name in RUN_LIMITS})
        if not isinstance(workspace := agent.workspace, Workspace):
            return reach
        return replace(
            reach,
            folder=clean_text(str(workspace.folder)),
            allow=workspace.allow,
            trust=workspace.trust,
            hide_secrets=workspace.hide_secrets,
            shell_network=workspace.shell_network,
            shell_readable=tuple(clean_text(str(path)) for path in workspace.shell_readable),
        )

    @property
    def as_flags(self) -> WorkspaceFlags:
        return WorkspaceFlags(**{name: getattr(self, name) for name in _OF_REACH if self.folder is not None})

    def narrowed(self, workspace: Workspace) -> Workspace:
        return self.as_flags.narrowed(workspace)

    def lower_limits(self, agent: Agent[Any, Any]) -> dict[str, Any]:
        """The limits here that are below the agent's. The default `max_turns` doesn't count, as nobody chose it."""
        limits = {name: value for name in RUN_LIMITS if (value := getattr(self, name)) is not None}
        if self.max_turns == DEFAULT_TURNS:
            del limits["max_turns"]
        unset = {"max_output_tokens": DEFAULT_OUTPUT_TOKENS}
        own = {name: getattr(agent, name) or unset.get(name, math.inf) for name in limits}
        return {name: value for name, value in limits.items() if value < own[name]}

    def differences(self, other: "Reach") -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) != getattr(other, each.name)]
