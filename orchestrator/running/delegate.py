"""A tool with which the model hands work to sub-agents."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from actors.budget.admission import Refused
from actors.context.estimate import clip
from actors.errors import UsageError
from actors.messages import Reply, lowest
from actors.money import Dollars, optional_usd, parse_usd
from orchestrator.agent import Agent, Model
from orchestrator.ids import new_id
from orchestrator.providers.routes import split_model
from orchestrator.recipes.recipe import built_from
from orchestrator.record import sessions
from orchestrator.record.items import decode_item
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result, Stopped
from orchestrator.running import stops
from orchestrator.running.fan_out import ChildTask, FanOut
from orchestrator.running.prompts import make_prompt
from orchestrator.running.run import calling
from orchestrator.running.state import SessionState
from orchestrator.running.tool_calls import ApprovalsPending
from orchestrator.tools.function import tool
from orchestrator.tools.nested_json import unquoted
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput

GROUP_PREFIX = "delegate:"


@dataclass(frozen=True)
class SubTask:
    """A task for one sub-agent."""

    prompt: str
    fork: bool = False
    max_usd: float | None = None


def delegate(
    *,
    model: str | Model | None = None,
    max_usd_each: Dollars | None = None,
    max_depth: int = 2,
    max_width: int = 8,
    wrap_up: bool = True,
) -> Tool[object]:
    """Sub-agents are the calling agent again, with its permissions and no more. `model` may be a cheaper one.

    `wrap_up` takes the place of the calling agent's own: a sub-agent that runs out of money answers with what it has.
    """
    for name, bound in {"max_depth": max_depth, "max_width": max_width}.items():
        if type(bound) is not int or bound < 1:
            raise UsageError(f"{name} must be a whole number above 0, not {bound!r}.")
    if model is not None:  # Otherwise a mistake would reach only the model, as a tool's error.
        split_model(model.name if isinstance(model, Model) else model)
    each_microusd = optional_usd(max_usd_each, "max_usd_each")

    def sub_agent(agent: Agent[Any, Any]) -> Agent[Any, Any]:
        if model is None:
            return agent
        to = agent.related(model)
        recipe = built_from(agent)
        recipe = recipe and replace(recipe, model=to.name, base_url=to.base_url)
        return replace(agent, model=to.name, base_url=to.base_url, settings=to.settings, recipe=recipe)

    def as_task(task: SubTask, ctx: ToolContext[Any]) -> ChildTask:
        try:
            asked = None if task.max_usd is None else parse_usd(round(task.max_usd, 6))
            prompt = make_prompt(task.prompt, None, lowest(ctx.tier, "workspace"))
        except UsageError as error:
            raise ToolError(str(error)) from None
        return ChildTask(
            prompt, task.fork, min((usd for usd in (asked, each_microusd) if usd is not None), default=None)
        )

    # Idempotent because the children are keyed by the call: running it again finds them, and repeats no work.
    @tool(name="delegate", idempotent=True)
    async def hand_over(ctx: ToolContext[Any], tasks: list[SubTask]) -> ToolOutput:
        """Hand tasks to sub-agents, which have your tools and run in parallel, and get their answers.

        With fork true a sub-agent sees this conversation; otherwise it sees only its prompt. What they spend comes
        out of your budget; max_usd limits one of them.
        """
        under_way = calling.get()
        assert under_way  # Only a run calls a tool.
        parent, journal = under_way.run.state, under_way.run.journal
        if sum(account.startswith(GROUP_PREFIX) for account in parent.lineage) >= max_depth:
            raise ToolError("Sub-agents can't be nested any deeper. Do this task yourself.")
        earlier = list(takewhile(lambda call: call.id != ctx.call_id, journal.transcript.calls))
        width = len(tasks)
        for call in earlier:
            with suppress(ToolError):
                arguments = unquoted(call.arguments, hand_over.spec.parameters)
                width += len(hand_over.parse(arguments)["tasks"]) if call.name == "delegate" else 0
        if not tasks or width > max_width:
            raise ToolError(f"Give between 1 and {max_width} tasks in one turn. This call was not run.")
        fan_out = FanOut(parent, sub_agent(parent.agent), ctx.deps, None, None, wrap_up=wrap_up)
        key = _group_key(journal.reply_position, len(earlier))
        if journal.reply_position < 0:
            groups = partial(_earlier_groups, row=parent.row, index=len(earlier))
            fan_out.earlier_groups = await parent.engine.record.read(groups)
        results = await fan_out.run([as_task(task, ctx) for task in tasks], GROUP_PREFIX, key, None, None)
        _stop_with_interrupted(results, parent)
        if waiting := [approval for result in results for approval in result.approvals]:
            raise ApprovalsPending(waiting)
        share = ctx.max_result_bytes // (2 * len(results))
        text = "\n\n".join(clip(_describe(number, result), share) for number, result in enumerate(results, 1))
        return ToolOutput(text, lowest(*(result.tier for result in results)))

    return hand_over


def _group_key(reply_position: int, call_index: int) -> str:
    return f"{reply_position}/{call_index}"


def _earlier_groups(sql: Sql, row: SessionRow, index: int) -> list[str]:
    """For a call that came with the history: the groups that it may have made in earlier sessions, newest first."""
    groups: list[str] = []
    position = -1
    while row.base and position < 0:
        stored = reversed(sessions.items(sql, row.base, 0, row.base_length))
        position = next((at for at, body in stored if isinstance(decode_item(body), Reply)), -1)
        groups.append(new_id(GROUP_PREFIX, row.base, _group_key(position, index)))
        row = sessions.find(sql, row.base)
    return groups


def _stop_with_interrupted(results: list[Result[Any]], parent: SessionState) -> None:
    """What stops the parent too leaves the call open, so that its sub-agents go on when the parent does."""
    for result in results:
        if result.reason == "shutting_down":
            raise stops.cancelled(parent.row.id, "shutting_down")
        if result.reason == "broken_tool":
            raise Stopped("failed", result.reason, result.message)
        if result.reason == "billing_evidence_missing" and result.stopped_by in parent.lineage:
            raise stops.refused(parent.row.id, Refused("billing_evidence_missing", result.stopped_by))


def _describe(number: int, result: Result[Any]) -> str:
    ending = "" if result.outcome == "completed" else f" ({result.reason}); any text is partial"
    return f"Task {number}: {result.outcome}{ending}\n{result.text}"
