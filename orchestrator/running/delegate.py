"""A tool with which the model hands work to sub-agents."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, make_dataclass, replace
from functools import partial
from inspect import cleandoc
from itertools import takewhile
from typing import Annotated, Any, Literal, cast

import anyio

from actors.budget.admission import Refused, Shortfall
from actors.context.estimate import clip, guess_text
from actors.context.transcript import Exposed
from actors.errors import UsageError
from actors.messages import Reply, lowest
from actors.money import Dollars, optional_usd, parse_usd
from orchestrator.agent import Agent, Model, same_provider
from orchestrator.ids import new_id
from orchestrator.providers.routes import split_model
from orchestrator.recipes.recipe import built_from
from orchestrator.record import sessions
from orchestrator.record.items import decode_item
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result, Stopped
from orchestrator.running import specialists, stops
from orchestrator.running.fan_out import ChildTask, FanOut
from orchestrator.running.job_ceilings import stop_with_job
from orchestrator.running.loop import output_of
from orchestrator.running.prompts import make_prompt
from orchestrator.running.run import Run, calling
from orchestrator.running.specialists import Delegation, Specialists
from orchestrator.running.state import SessionState
from orchestrator.running.waiting import GROUP_PREFIX, CallWaits
from orchestrator.serialise import to_json
from orchestrator.task_groups import ungrouped
from orchestrator.tools.function import tool
from orchestrator.tools.nested_json import unquoted
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput

TOOL = "delegate"

_CANNOT_BE_PRICED = ("no_verified_rate_card", "unpriced_usage")

_FOR_SPECIALISTS = """Hand tasks to specialists, which run in parallel with tools of their own, and get their answers.

    With fork true a specialist sees this conversation; otherwise it sees only its prompt. What they spend comes out of
    your budget; max_usd limits one of them. The specialists are:
    """

# The lowest `max_depth` of the calls that led here, so that a specialist's own tool can't go past its lead's.
_max_depth_above: ContextVar[int | None] = ContextVar("max_depth_above", default=None)


@dataclass(frozen=True)
class SubTask:
    """A task for one sub-agent."""

    prompt: str
    fork: bool = False
    max_usd: float | None = None


def delegate(
    *,
    agents: Specialists | None = None,
    model: str | Model | None = None,
    max_usd_each: Dollars | None = None,
    max_depth: int = 2,
    max_width: int = 8,
    wrap_up: bool = True,
) -> Tool[object]:
    """Make a tool that hands tasks to sub-agents. They are the calling agent again, with its permissions and no more.
    `model` may be a cheaper one.

    With `agents`, they are those specialists instead, by name, each with its own model, tools and output. The model
    is told each one's `description`. `wrap_up` takes the place of an agent's own: a sub-agent that runs out of money
    answers with what it has.
    """
    for name, bound in {"max_depth": max_depth, "max_width": max_width}.items():
        if type(bound) is not int or bound < 1:
            raise UsageError(f"{name} must be a whole number above 0, not {bound!r}.")
    if model is not None and agents is not None:
        raise UsageError("Each specialist has its own model. Give delegate either agents or model.")
    if model is not None:  # Otherwise a mistake would reach only the model, as a tool's error.
        split_model(model.name if isinstance(model, Model) else model)
    offered = {} if agents is None else specialists.named(specialists.checked(agents))
    members = specialists.Members()
    each_microusd = optional_usd(max_usd_each, "max_usd_each")

    def sub_agent(lead: Agent[Any, Any], name: str | None) -> Agent[Any, Any]:
        if name is None:
            return lead if model is None else _on_model(lead, model)
        return members.get(offered[name], name, lead)

    async def hand_over(ctx: ToolContext[Any], tasks: list[SubTask]) -> ToolOutput:
        """Hand tasks to sub-agents, which have your tools and run in parallel, and get their answers.

        With fork true a sub-agent sees this conversation; otherwise it sees only its prompt. What they spend comes
        out of your budget; max_usd limits one of them.
        """
        under_way = calling.get()
        assert under_way  # Only a run calls a tool.
        run, deepest = under_way.run, min(max_depth, _max_depth_above.get() or max_depth)
        if sum(account.startswith(GROUP_PREFIX) for account in run.state.lineage) >= deepest:
            raise ToolError("Sub-agents can't be nested any deeper. Do this task yourself.")
        earlier = list(takewhile(lambda call: call.id != ctx.call_id, run.transcript.calls))
        width = len(tasks)
        for call in earlier:
            if call.name == TOOL and width <= max_width:
                with suppress(ToolError):
                    width += len(made.parse(unquoted(call.arguments, made.spec.parameters))["tasks"])
        if not tasks or width > max_width:
            raise ToolError(f"Give between 1 and {max_width} tasks in one turn. This call was not run.")
        token = _max_depth_above.set(deepest if offered else _max_depth_above.get())
        try:
            call_of = _Call(run, ctx, len(earlier), each_microusd, wrap_up)
            return await call_of.answer(tasks, partial(sub_agent, run.agent))
        finally:
            _max_depth_above.reset(token)

    if offered:
        hand_over.__annotations__ = hand_over.__annotations__ | {"tasks": _tasks_for(list(offered))}
        hand_over.__doc__ = f"{cleandoc(_FOR_SPECIALISTS).rstrip()}\n{specialists.listing(offered)}"
    # Idempotent because the children are keyed by the call: running it again finds them, and repeats no work.
    made = tool(hand_over, name=TOOL, idempotent=True)
    if not offered:
        return made
    needs = (each.deps_type for agent in offered.values() for each in agent.tools if isinstance(each, Tool))
    parts = {each.name: getattr(made, each.name) for each in fields(made)}
    return replace(Delegation(**parts, specialists=offered), deps_type=next(filter(None, needs), None))


def group_of(session_id: str, reply_position: int, call_index: int, specialist: str | None) -> str:
    """The account of the sub-agents that one call started, or of those among them that are one specialist."""
    return new_id(GROUP_PREFIX, session_id, _group_key(reply_position, call_index, specialist))


def _group_key(reply_position: int, call_index: int, specialist: str | None) -> str:
    return f"{reply_position}/{call_index}" + ("" if specialist is None else f"/{specialist}")


def _tasks_for(names: list[str]) -> Any:
    """The type of the tool's argument. With one specialist, the model needn't name it."""
    from pydantic import WithJsonSchema

    # Types that are made at run time mean nothing to a checker.
    annotated, literal, listed = cast(Any, (Annotated, Literal, list))
    # One name would be written as `const`, which not every provider reads.
    choice = annotated[literal[tuple(names)], WithJsonSchema({"type": "string", "enum": names})]
    agent = ("agent", choice, field(default=names[0]) if len(names) == 1 else field())
    rest = [(each.name, each.type, field(default=each.default)) for each in fields(SubTask)]
    about = {"__doc__": "A task for one specialist."}
    return listed[make_dataclass("SpecialistTask", [agent, *rest], namespace=about, frozen=True, kw_only=True)]


def _on_model(agent: Agent[Any, Any], model: str | Model) -> Agent[Any, Any]:
    to = agent.related(model)
    # A recipe keeps the lead's key within a provider, so only code can give this one another key, or none.
    has_another_key = same_provider(to.name, agent.model) and (to.api_key, to.headers) != (agent.api_key, agent.headers)
    recipe = built_from(agent)
    recipe = recipe and replace(recipe, model=to.name, base_url=to.base_url)
    if recipe and has_another_key:  # The rest stays, since its flags hold for the agents below it.
        recipe = replace(recipe, agent=None, needs_python=True)
    return replace(agent, **agent.model_fields(to), settings=to.settings, recipe=recipe)


@dataclass(frozen=True, slots=True)
class _Call:
    """One call of the tool, which is number `index` in its reply."""

    run: Run
    ctx: ToolContext[Any]
    index: int
    each_microusd: int | None
    wrap_up: bool
    shortfalls: dict[str | None, Shortfall | None] = field(default_factory=dict)

    async def answer(
        self, tasks: Sequence[SubTask], agent_named: Callable[[str | None], Agent[Any, Any]]
    ) -> ToolOutput:
        names: list[str | None] = [getattr(task, "agent", None) for task in tasks]
        try:
            results = await self._run_all(tasks, names, {name: agent_named(name) for name in names})
        except UsageError as error:
            if names[0] is None:
                raise
            raise _cannot_run(str(error)) from None
        _stop_with_interrupted(results, self.run.state)
        await stop_with_job(self.shortfalls, self.run.state)
        unpriced = [result for result in results if names[0] is not None and result.reason in _CANNOT_BE_PRICED]
        if unpriced and not any(each.closed for each in (await self.run.state.statement()).ceilings):
            raise _cannot_run(unpriced[0].message)  # A closed ceiling stops the lead itself, with its own reason.
        if waiting := [wait for result in results for wait in result.waits]:
            raise CallWaits(waiting)
        tier = lowest(*(result.tier for result in results))
        if citations := tuple(dict.fromkeys(each for result in results for each in result.citations)):
            self.run.add(Exposed(tier, citations=citations))
        share = self.ctx.max_result_bytes // (2 * len(results))
        told = (_describe(number, *each, share) for number, each in enumerate(zip(names, results, strict=True), 1))
        return ToolOutput("\n\n".join(told), tier)

    async def _run_all(
        self, tasks: Sequence[SubTask], names: Sequence[str | None], agents: dict[str | None, Agent[Any, Any]]
    ) -> list[Result[Any]]:
        """Run the tasks as one fan-out for each agent, all at once."""
        groups: dict[str | None, dict[int, ChildTask]] = defaultdict(dict)
        for place, (name, task) in enumerate(zip(names, tasks, strict=True)):
            groups[name][place] = self._child_task(task, None if name is None else agents[name])
        results: dict[int, Result[Any]] = {}
        errors: list[Exception] = []

        async def run_group(name: str | None, group: dict[int, ChildTask]) -> None:
            try:
                results.update(zip(group, await self._fan_out(name, agents[name], [*group.values()]), strict=True))
            except Exception as error:  # Raised here, it would cancel others whose replies are being paid for.
                errors.append(error)

        with ungrouped():
            async with anyio.create_task_group() as fan_outs:
                for each in groups.items():
                    fan_outs.start_soon(run_group, *each)
        if errors:
            raise errors[0]
        return [results[place] for place in range(len(tasks))]

    def _child_task(self, task: SubTask, specialist: Agent[Any, Any] | None) -> ChildTask:
        output = output_of(specialist, None) if specialist else None
        try:
            asked = None if task.max_usd is None else parse_usd(round(task.max_usd, 6))
            prompt = make_prompt(task.prompt, output, lowest(self.ctx.tier, "workspace"))
        except UsageError as error:
            raise ToolError(str(error)) from None
        limits = (usd for usd in (asked, self.each_microusd) if usd is not None)
        return ChildTask(prompt, task.fork, min(limits, default=None))

    async def _fan_out(self, name: str | None, agent: Agent[Any, Any], tasks: list[ChildTask]) -> list[Result[Any]]:
        parent, position = self.run.state, self.run.journal.reply_position
        output = None if name is None else output_of(agent, None)
        fan_out = FanOut(parent, agent, self.ctx.deps, output, None, wrap_up=self.wrap_up)
        if position < 0:
            groups = partial(_earlier_groups, row=parent.row, index=self.index, specialist=name)
            fan_out.earlier_groups = await parent.engine.record.read(groups)
        results = await fan_out.run(tasks, GROUP_PREFIX, _group_key(position, self.index, name), None, None)
        self.shortfalls.update(fan_out.shortfalls)
        return results


def _earlier_groups(sql: Sql, row: SessionRow, index: int, specialist: str | None) -> list[str]:
    """The groups that an inherited tool call may have made in earlier sessions, newest first."""
    groups: list[str] = []
    position = -1
    while row.base and position < 0:
        stored = reversed(sessions.items(sql, row.base, 0, row.base_length))
        position = next((at for at, body in stored if isinstance(decode_item(body), Reply)), -1)
        groups.append(group_of(row.base, position, index, specialist))
        row = sessions.find(sql, row.base)
    return groups


def _cannot_run(why: str | None) -> Stopped:
    """The stop for a specialist that can't run. The model can't fix that, so the call stays open for the developer."""
    return Stopped("failed", "broken_tool", f"A specialist can't run. {why}")


def _stop_with_interrupted(results: list[Result[Any]], parent: SessionState) -> None:
    """What stops the parent too leaves the call open, so that its sub-agents go on when the parent does."""
    for result in results:
        if result.reason == "shutting_down":
            raise stops.cancelled(parent.row.id, "shutting_down")
        if result.reason == "broken_tool":
            raise Stopped("failed", result.reason, result.message)
        if result.reason == "billing_evidence_missing" and result.stopped_by in parent.lineage:
            raise stops.refused(parent.row.id, Refused("billing_evidence_missing", result.stopped_by))


def _describe(number: int, specialist: str | None, result: Result[Any], max_tokens: int) -> str:
    who = "" if specialist is None else f" ({specialist})"
    ending = "" if result.outcome == "completed" else f" ({result.reason}); any text is partial"
    answer = result.text if result.output is None else to_json(result.output).decode()
    titles = {each.url: " ".join(each.title.split()) for each in result.citations}
    pages = "".join(f"\n- {url} {title}".rstrip() for url, title in titles.items())
    sources = clip(f"\nSources:{pages}", max_tokens // 4) if pages else ""
    return clip(f"Task {number}{who}: {result.outcome}{ending}\n{answer}", max_tokens - guess_text(sources)) + sources
