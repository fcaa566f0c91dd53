"""A session: one conversation, its account, and the sessions below it."""

from collections.abc import Awaitable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from actors.cost import Cost
from actors.errors import UsageError
from actors.messages import Message, Tier
from actors.money import Dollars, optional_usd, to_usd
from orchestrator.agent import Agent, check_agent
from orchestrator.events import EventStream, OnEvent
from orchestrator.result import Ceiling, Output, Result
from orchestrator.running import opening
from orchestrator.running.compacting import compact_now
from orchestrator.running.context_report import ContextReport, report_context
from orchestrator.running.deps import deps_for
from orchestrator.running.engine import Engine
from orchestrator.running.fan_out import ChildTask, FanOut
from orchestrator.running.gateways import Gateway, OnRefusal
from orchestrator.running.hooks import hooks_of
from orchestrator.running.journal import load_messages
from orchestrator.running.listing import SessionInfo, list_sessions
from orchestrator.running.loop import output_of, prompted_body
from orchestrator.running.prompts import DocumentArg, ImageArg, PromptArg, make_prompts
from orchestrator.running.run import Body, Run
from orchestrator.running.state import SessionState
from orchestrator.settings import ModelSettings
from orchestrator.tools.tool import Deps, RunContext

T = TypeVar("T")
D = TypeVar("D")
Schema = Mapping[str, Any]


class _PromptOptions(TypedDict, total=False):
    """The arguments that go with any prompt, named once for the overloads."""

    images: Sequence[ImageArg]
    documents: Sequence[DocumentArg]
    trust: Tier


class _RunOptions(_PromptOptions, total=False):
    """The arguments of `run` and `stream` that don't decide their type."""

    once: bool
    settings: ModelSettings | None


class _FanOutOptions(_PromptOptions, total=False):
    """The arguments of `fan_out` that don't decide its type."""

    max_usd: Dollars | None
    max_usd_each: Dollars | None
    concurrency: int | None
    fresh: bool
    key: str | None
    on_event: OnEvent | None


class Session(Generic[Deps, Output]):
    """A handle on one conversation. The record has the session, and dropping the handle frees its memory."""

    __slots__ = ("_state",)

    def __init__(self, state: SessionState) -> None:
        self._state = state

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    @property
    def id(self) -> str:
        return self._state.row.id

    @property
    def parent_id(self) -> str | None:
        """The session that it was forked or spawned from."""
        return self._state.row.parent

    @property
    def agent(self) -> Agent[Deps, Output]:
        return self._state.agent

    @agent.setter
    def agent(self, agent: Agent[Deps, Output]) -> None:
        self._state.agent = agent

    @property
    def created(self) -> bool:
        """Whether the session is new. It is False if a key or an id found an existing one."""
        return self._state.created

    @property
    def notice(self) -> str | None:
        """A message saying that the session's recorded ceiling was kept, if it was."""
        return self._state.notice

    @property
    def max_usd(self) -> Decimal | None:
        """The session's own ceiling when this handle was made. `ceilings()` gives all that apply now."""
        return None if self._state.max_microusd is None else to_usd(self._state.max_microusd)

    # fmt: off
    @overload
    async def run(
        self, prompt: PromptArg | None = None, *, deps: Deps | None = None, output: None = None,
        on_event: OnEvent | None = None, **options: Unpack[_RunOptions],
    ) -> Result[Output]: ...
    @overload
    async def run(
        self, prompt: PromptArg | None = None, *, deps: Deps | None = None, output: type[T],
        on_event: OnEvent | None = None, **options: Unpack[_RunOptions],
    ) -> Result[T]: ...
    @overload
    async def run(
        self, prompt: PromptArg | None = None, *, deps: Deps | None = None, output: Schema,
        on_event: OnEvent | None = None, **options: Unpack[_RunOptions],
    ) -> Result[Any]: ...
    # fmt: on
    async def run(
        self,
        prompt: PromptArg | None = None,
        *,
        deps: Deps | None = None,
        output: type[Any] | Schema | None = None,
        images: Sequence[ImageArg] = (),
        documents: Sequence[DocumentArg] = (),
        trust: Tier = "operator",
        once: bool = False,
        on_event: OnEvent | None = None,
        settings: ModelSettings | None = None,
    ) -> Result[Any]:
        """Run the agent until it answers or is stopped. With no prompt, continue a cut turn or give the last answer.

        A prompt is text or a list of parts. `images` and `documents` go before it.
        `once` sends the prompt only if the session has had none, so code that restarts can repeat the call.
        `on_event` is called for each event and must not block. `settings` change the agent's, for this run alone.
        """
        self._engine.runs.check_room()
        body = prompted_body(self.agent, prompt, output, images, trust, once, documents, settings)
        return await self._perform(body, deps, on_event)

    # fmt: off
    @overload
    def stream(
        self, prompt: PromptArg | None = None, *, deps: Deps | None = None, output: None = None,
        **options: Unpack[_RunOptions],
    ) -> EventStream[Output]: ...
    @overload
    def stream(
        self, prompt: PromptArg | None = None, *, deps: Deps | None = None, output: type[T],
        **options: Unpack[_RunOptions],
    ) -> EventStream[T]: ...
    @overload
    def stream(
        self, prompt: PromptArg | None = None, *, deps: Deps | None = None, output: Schema,
        **options: Unpack[_RunOptions],
    ) -> EventStream[Any]: ...
    # fmt: on
    def stream(
        self,
        prompt: PromptArg | None = None,
        *,
        deps: Deps | None = None,
        output: type[Any] | Schema | None = None,
        images: Sequence[ImageArg] = (),
        documents: Sequence[DocumentArg] = (),
        trust: Tier = "operator",
        once: bool = False,
        settings: ModelSettings | None = None,
    ) -> EventStream[Any]:
        """Run the agent as `run` does, and stream its events: `async with session.stream(prompt) as events: async for
        event in events: ...`"""
        self._state.engine.runs.check_room()  # Any thread may make a stream, for the event loop to open.
        body = prompted_body(self.agent, prompt, output, images, trust, once, documents, settings)
        return EventStream(self._state.engine.tasks, partial(self._perform, body, deps))

    # fmt: off
    @overload
    async def fork(
        self, *, at: int | None = None, agent: None = None, max_usd: Dollars | None = None, key: str | None = None
    ) -> "Session[Deps, Output]": ...
    @overload
    async def fork(
        self, *, at: int | None = None, agent: Agent[D, T], max_usd: Dollars | None = None, key: str | None = None
    ) -> "Session[D, T]": ...
    # fmt: on
    async def fork(
        self,
        *,
        at: int | None = None,
        agent: Agent[Any, Any] | None = None,
        max_usd: Dollars | None = None,
        key: str | None = None,
    ) -> "Session[Any, Any]":
        """Make a child session that begins with this one's history and spends from its ceiling. With a `key`, get or
        create it.

        `at` keeps only the first so many of `messages()`, or one fewer if that would part a call from its result.
        """
        return await self._child(agent, max_usd, key, await opening.fork_base(self._state, at))

    # fmt: off
    @overload
    async def spawn(
        self, *, agent: None = None, max_usd: Dollars | None = None, key: str | None = None
    ) -> "Session[Deps, Output]": ...
    @overload
    async def spawn(
        self, *, agent: Agent[D, T], max_usd: Dollars | None = None, key: str | None = None
    ) -> "Session[D, T]": ...
    # fmt: on
    async def spawn(
        self, *, agent: Agent[Any, Any] | None = None, max_usd: Dollars | None = None, key: str | None = None
    ) -> "Session[Any, Any]":
        """Make a child session as `fork` does, but with no history."""
        return await self._child(agent, max_usd, key, None)

    # fmt: off
    @overload
    async def fan_out(
        self, prompts: Iterable[PromptArg], *, agent: None = None, output: None = None, deps: Deps | None = None,
        **options: Unpack[_FanOutOptions],
    ) -> list[Result[Output]]: ...
    @overload
    async def fan_out(
        self, prompts: Iterable[PromptArg], *, agent: Agent[D, T], output: None = None, deps: D | None = None,
        **options: Unpack[_FanOutOptions],
    ) -> list[Result[T]]: ...
    @overload
    async def fan_out(
        self, prompts: Iterable[PromptArg], *, agent: None = None, output: type[T], deps: Deps | None = None,
        **options: Unpack[_FanOutOptions],
    ) -> list[Result[T]]: ...
    @overload
    async def fan_out(
        self, prompts: Iterable[PromptArg], *, agent: Agent[D, Any], output: type[T], deps: D | None = None,
        **options: Unpack[_FanOutOptions],
    ) -> list[Result[T]]: ...
    @overload
    async def fan_out(
        self, prompts: Iterable[PromptArg], *, agent: None = None, output: Schema, deps: Deps | None = None,
        **options: Unpack[_FanOutOptions],
    ) -> list[Result[Any]]: ...
    @overload
    async def fan_out(
        self, prompts: Iterable[PromptArg], *, agent: Agent[D, Any], output: Schema, deps: D | None = None,
        **options: Unpack[_FanOutOptions],
    ) -> list[Result[Any]]: ...
    # fmt: on
    async def fan_out(
        self,
        prompts: Iterable[PromptArg],
        *,
        agent: Agent[Any, Any] | None = None,
        output: type[Any] | Schema | None = None,
        deps: object = None,
        max_usd: Dollars | None = None,
        max_usd_each: Dollars | None = None,
        concurrency: int | None = None,
        images: Sequence[ImageArg] = (),
        documents: Sequence[DocumentArg] = (),
        fresh: bool = False,
        trust: Tier = "operator",
        key: str | None = None,
        on_event: OnEvent | None = None,
    ) -> list[Result[Any]]:
        """Run one fork for each prompt, as many at once as the ceiling allows, and give the results in order.

        `max_usd` caps the group. `fresh` children have no history. With a `key`, a repeated call finds the same
        children, and runs only what is unfinished. `images` and `documents` go with every prompt.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise UsageError("fan_out takes a list of prompts. For one prompt, use fork() and run().")
        agent, each = agent or self.agent, optional_usd(max_usd_each, "max_usd_each")
        check_agent(agent)
        typed = output_of(agent, output)
        made = await make_prompts(prompts, typed, trust, images, documents)
        tasks = [ChildTask(prompt, not fresh, each) for prompt in made]
        fan_out = FanOut(self._state, agent, deps, typed, on_event)
        work = partial(fan_out.run, tasks, "fan_out:", key, optional_usd(max_usd), concurrency)
        if hooks := hooks_of(self._engine.hooks, agent.hooks):
            return await hooks.around("around_fan_out", work, RunContext(deps_for(agent, deps), self), len(tasks))
        return await work()

    def gateway(
        self,
        *,
        max_usd: Dollars | None = None,
        tags: Mapping[str, str] | None = None,
        max_output_tokens: int | None = None,
        wait_seconds: float | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> Gateway:
        """Make a gateway, as `Orchestrator.gateway` does, that is a child of this session. Another framework or program
        can then be a sub-agent."""
        return Gateway(
            self._engine,
            tree=self._state.row.tree,
            account=self.id,
            parent=self.id,
            max_usd=max_usd,
            tags=tags,
            max_output_tokens=max_output_tokens,
            wait_seconds=wait_seconds,
            on_refusal=on_refusal,
            sessions_above=self._state.lineage,
        )

    async def cancel(self) -> None:
        """End this orchestrator's runs of the session and its descendants. Each returns as `cancelled`."""
        self._engine.runs.cancel_under(self.id, "cancelled")

    async def cost(self) -> Cost:
        """The cost so far of the session and its descendants."""
        return (await self._state.statement()).cost

    async def ceilings(self) -> list[Ceiling]:
        """Every ceiling over the session, its own first."""
        return [Ceiling.of(state) for state in (await self._state.statement()).ceilings]

    async def messages(self) -> list[Message]:
        """The whole conversation, with what it was forked from and what compaction has replaced."""
        await self._state.statement()  # What this orchestrator has posted is durable after this.
        return await self._engine.record.read(partial(load_messages, row=self._state.row))

    async def children(self) -> list[SessionInfo]:
        return await list_sessions(self._engine, self.id, None)

    async def context(self) -> ContextReport:
        journal = await self._state.current_journal()
        return await report_context(self._engine, self.agent, journal.transcript, self._state.row.allowance_id)

    async def compact(self, *, deps: Deps | None = None, on_event: OnEvent | None = None) -> Result[None]:
        """Replace the older messages with a lossy summary, which is metered like any request."""
        self._state.engine.budget.check_thread()
        return await Run(self._state, on_event, session=self, deps=deps).perform(compact_now, records_outcome=False)

    @property
    def _engine(self) -> Engine:
        self._state.engine.budget.check_thread()
        return self._state.engine

    def _perform(self, body: Body, deps: object, on_event: OnEvent | None) -> Awaitable[Result[Any]]:
        return Run(self._state, on_event, session=self, deps=deps).perform(body)

    async def _child(
        self, agent: Agent[Any, Any] | None, max_usd: Dollars | None, key: str | None, base: opening.Base | None
    ) -> "Session[Any, Any]":
        agent, max_microusd = agent or self.agent, optional_usd(max_usd)
        return Session(await opening.child(self._state, agent, base=base, max_microusd=max_microusd, key=key))
