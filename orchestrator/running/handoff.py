"""A tool with which the model hands its conversation to another agent.

The call's result is the only state. It is pinned, so whoever opens the session, after a crash or a compaction too,
finds the same agent in charge.
"""

from collections.abc import Mapping
from typing import Any

import orjson

from actors.context.transcript import Transcript
from actors.errors import UsageError
from actors.messages import ToolSpec, clean_text
from orchestrator.agent import Agent
from orchestrator.running.specialists import HANDED_TO, Handoff, Specialists, checked, handoff_of
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput

_NAME = "handoff"
_HANDED = "This conversation is now with the agent {}. You are that agent: go on with it."


def handoff(*, agents: Mapping[str, Agent[Any, Any]]) -> Tool[object]:
    """A tool that hands the conversation, for this run and later ones, to one of these agents, by its name."""
    team = checked(agents)
    _check_members(team)

    def parse(arguments: str) -> dict[str, Any]:
        try:
            if (name := orjson.loads(arguments)["agent"]) in team:
                return {"agent": name}
        except (ValueError, LookupError, TypeError):
            pass
        raise ToolError(f"agent must be one of: {', '.join(team)}.")

    async def run(ctx: ToolContext[Any], arguments: dict[str, Any]) -> ToolOutput:
        if arguments["agent"] == _in_charge(team, ctx.transcript):
            raise ToolError(f"You are the agent {arguments['agent']} already. Go on yourself.")
        return ToolOutput(_HANDED.format(arguments["agent"]), pinned=True)

    choice = {"type": "string", "enum": list(team)}
    listed = "".join(f"\n- {name}: {agent.description}" for name, agent in team.items() if agent.description)
    spec = ToolSpec(
        _NAME,
        "Hand this conversation to another agent, which sees all of it and answers from here on." + clean_text(listed),
        {"type": "object", "properties": {"agent": choice}, "required": ["agent"]},
    )
    return Handoff(spec, parse, run, lambda ctx, arguments: False, idempotent=True, trust="operator", agents=team)


def acting_agent(first: Agent[Any, Any], transcript: Transcript) -> Agent[Any, Any]:
    """The session's own agent, or the one that its conversation was last handed to."""
    tool = handoff_of(first) if transcript.pinned else None
    name = tool and _in_charge(tool.agents, transcript)
    return tool.members.get(tool.agents[name], HANDED_TO + name, first) if tool and name else first


def _in_charge(team: Specialists, transcript: Transcript) -> str | None:
    """The agent last handed to, if any. A handoff counts once its reply's other calls, the old agent's, have
    results."""
    names = {_HANDED.format(name): name for name in team}
    for result in reversed(transcript.pinned):
        if result.name == _NAME and result.text in names and transcript.call_states.get(result.call_id) is not result:
            return names[result.text]
    return None


def _check_members(team: Specialists) -> None:
    for name, agent in team.items():
        if agent.output is not None:
            raise UsageError(
                f"The agent {name} has an output type, but a run keeps that of the agent it began with. Move it there."
            )
        if handoff_of(agent):
            raise UsageError(f"The agent {name} has a handoff of its own. Put them all in one, which each can use.")
