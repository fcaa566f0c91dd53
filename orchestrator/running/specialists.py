"""An agent's team: the specialists that `delegate` offers, the agents of a `handoff`, and how each is recorded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.agent import Agent, check_agent
from orchestrator.providers.routes import split_model
from orchestrator.recipes.overrides import Reach, WorkspaceFlags
from orchestrator.recipes.recipe import Recipe, built_from, recipe_of
from orchestrator.tools.function import TOOL_NAME
from orchestrator.tools.tool import Tool
from orchestrator.workspace.workspace import Workspace

Specialists = Mapping[str, Agent[Any, Any]]

HANDED_TO = "handoff:"  # In a path through a team, it begins the name of an agent that was handed the conversation.

_MAX_SUMMARY_CHARACTERS = 300
_OF_THE_RUN = ("output", "max_turns", "max_tokens", "max_seconds", "wrap_up")


class Members:
    """A tool's agents as they run for each lead. They are kept, since tools and preambles are made once an object."""

    def __init__(self) -> None:
        self._of_lead: WeakKeyDictionary[Agent[Any, Any], dict[str, Agent[Any, Any]]] = WeakKeyDictionary()

    def get(self, given: Agent[Any, Any], step: str, lead: Agent[Any, Any]) -> Agent[Any, Any]:
        if (above := built_from(lead)) and _after(above.specialist, step) == above.specialist:
            return lead  # It has been handed the conversation already, and this is its fork.
        members = self._of_lead.setdefault(lead, {})
        if step not in members:
            members[step] = _as_member(given, step, lead)
        return members[step]


@dataclass(frozen=True, slots=True, eq=False)
class Handoff(Tool[object]):
    """The tool that `handoff` makes."""

    agents: Specialists = field(default_factory=dict)
    members: Members = field(default_factory=Members)


@dataclass(frozen=True, slots=True, eq=False)
class Delegation(Tool[object]):
    """The tool that `delegate(agents=)` makes."""

    specialists: Specialists = field(default_factory=dict)


def checked(agents: object) -> Specialists:
    """The `agents` of `delegate` or `handoff`."""
    if not (isinstance(agents, Mapping) and agents):
        raise UsageError('agents takes a dict of one or more agents by name, such as {"researcher": researcher}.')
    for name, agent in agents.items():
        if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
            raise UsageError(f"{name!r} can't name an agent. Use up to 64 ASCII letters, digits, _ or -.")
        check_agent(agent)
        for model in agent.models:
            split_model(model.name)
    return dict(agents)


def named(agents: Specialists) -> Specialists:
    """Copy the agents, naming each after its key and dropping any recipe that it copied from another agent."""
    return {name: replace(agent, name=name, recipe=None) for name, agent in agents.items()}


def listing(specialists: Specialists) -> str:
    """What the lead's model is told of them. One with no description goes by the start of its instructions."""
    lines = []
    for name, agent in specialists.items():
        instructions = agent.instructions if isinstance(agent.instructions, str) else ""
        about = agent.description or instructions.strip().partition("\n\n")[0][:_MAX_SUMMARY_CHARACTERS]
        words = [*clean_text(about).split(), *(() if agent.output is None else ["(Answers in JSON.)"])]
        lines.append(f"- {name}{': ' * bool(words)}{' '.join(words)}")
    return "\n".join(lines)


def offered_by(agent: Agent[Any, Any]) -> Specialists:
    return next((each.specialists for each in agent.tools if isinstance(each, Delegation)), {})


def handoff_of(agent: Agent[Any, Any]) -> Handoff | None:
    return next((each for each in agent.tools if isinstance(each, Handoff)), None)


def next_to(agent: Agent[Any, Any]) -> Specialists:
    """The agents that this one may delegate or hand off to, unchanged, keyed by their step in a path."""
    handed = tool.agents if (tool := handoff_of(agent)) else {}
    return {**offered_by(agent), **{HANDED_TO + name: each for name, each in handed.items()}}


def _after(path: tuple[str, ...], step: str) -> tuple[str, ...]:
    """An agent that hands the conversation on gives up its place."""
    return (
        (*path[:-1], step) if path and path[-1].startswith(HANDED_TO) and step.startswith(HANDED_TO) else (*path, step)
    )


def team_of(agent: Agent[Any, Any]) -> Iterator[Agent[Any, Any]]:
    """The agent and all that it may pass work to, by `delegate` or `handoff`, however far down."""
    yield agent
    for other in next_to(agent).values():
        yield from team_of(other)


def folders_below(agent: Agent[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The entries of `Recipe.specialist_folders` for the team of the agent that is at `path`."""
    for step, other in next_to(agent).items():
        if isinstance(other.workspace, Workspace):
            yield "/".join(_after(path, step)), clean_text(str(other.workspace.folder))
        yield from folders_below(other, _after(path, step))


def parts_of_team(agent: Agent[Any, Any]) -> tuple[object, ...]:
    """The tools and sources of the agents above, beside and below it. No workspace of theirs may change their files."""
    return agent.beside or tuple(part for each in team_of(agent) for part in (*each.tools, *each.sources))


def allowed_to_team(agent: Agent[Any, Any]) -> list[str]:
    """The workspace-changing tools that are allowed to the agent, or to any agent that it can pass work to."""
    flags = _flags_for_team(built_from(agent) or Recipe())
    workspaces = [each.workspace for each in team_of(agent) if isinstance(each.workspace, Workspace)]
    return list(dict.fromkeys(name for each in workspaces for name in flags.narrowed(each).allow))


def _flags_for_team(recipe: Recipe) -> WorkspaceFlags:
    flags = recipe.workspace.over(recipe.flags_above)
    return flags.over(recipe.last_reach().as_flags) if recipe.within_reach else flags


def at_path(agent: Agent[Any, Any], path: Sequence[str]) -> Agent[Any, Any] | None:
    """The member of its team, as that runs."""
    for step in path:
        if (other := next_to(agent).get(step)) is None:
            return None
        agent = _as_member(other, step, agent)
    return agent


def _as_member(given: Agent[Any, Any], step: str, lead: Agent[Any, Any]) -> Agent[Any, Any]:
    """The agent as it runs for `lead`, with a recipe that builds it and never its lead.

    The lead's flags can only narrow its workspace. One that is handed the conversation can hand it on, and keeps the
    lead's hooks and limits.
    """
    above = built_from(lead) or Recipe()
    path, flags = _after(above.specialist, step), _flags_for_team(above)
    member = replace(given, beside=parts_of_team(lead), recipe=None)
    if step.startswith(HANDED_TO) and (tool := handoff_of(lead)):
        hooks = (*(hook for hook in given.hooks if hook not in lead.hooks), *lead.hooks)
        kept = {setting: getattr(lead, setting) for setting in _OF_THE_RUN}
        name = given.name or step.removeprefix(HANDED_TO)
        member = replace(member, tools=(*given.tools, tool), hooks=hooks, name=name, **kept)
    if isinstance(workspace := given.workspace, Workspace):
        # `Workspace(".")` would be wherever this process was started.
        folder = Path(above.specialist_folders.get("/".join(path), workspace.folder))
        member = replace(member, workspace=flags.narrowed(replace(workspace, folder=folder)))
    if above.agent is None:
        recipe = recipe_of(member)
    else:
        recipe = Recipe(
            agent=above.agent,
            import_folder=above.import_folder,
            deps=above.deps,
            deps_folder=above.deps_folder,
            reach=Reach().after(member),
            checks=replace(above.checks, servers=None),
        )
    recipe = replace(recipe, specialist=path, specialist_folders=above.specialist_folders, flags_above=flags)
    return replace(member, recipe=recipe)


def agent_for(given: Agent[Any, Any], recorded: Recipe) -> Agent[Any, Any]:
    """The agent with which a session goes on. A specialist's session that is given its lead gets the specialist."""
    if (recipe := built_from(given)) and recipe.specialist == recorded.specialist:
        return given
    members = (at_path(given, recorded.specialist[start:]) for start in range(len(recorded.specialist)))
    return next(filter(None, members), given)
