"""One run's hold on its session: claiming it, writing its transcript, telling its listener, and letting go."""

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import anyio

from actors.budget.accounts import Statement
from actors.budget.client import BudgetRun
from actors.budget.supervisor import POLL_SECONDS
from actors.context.transcript import Exposed, Transcript, TranscriptItem
from actors.cost import KnownCost, UnknownCost
from actors.errors import CallerFault, RecordError, UnverifiedRecord
from actors.messages import Tier, lowest
from actors.money import to_usd
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.events import Event, Finished, OnEvent, OwnListener, SubAgentEvent, check_listener, unwrapped
from orchestrator.hooks import Veto
from orchestrator.record import sessions
from orchestrator.record.items import encode_item
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result, Stopped, make_result
from orchestrator.running.deps import deps_for
from orchestrator.running.handoff import acting_agent
from orchestrator.running.hooks import hooks_of
from orchestrator.running.journal import Journal
from orchestrator.running.partial_output import PartialOutputs
from orchestrator.running.runs import Activity
from orchestrator.running.state import SessionState
from orchestrator.running.stops import cancelled, crashed, limit_reached, unverified, vetoed
from orchestrator.running.toolbox import ResolvedAgent
from orchestrator.task_groups import is_fault
from orchestrator.tools.tool import RunContext

T = TypeVar("T")
Body = Callable[["Run"], Awaitable[None]]

_NO_LIMIT = nullcontext()
_UNCONFIRMED = "The record didn't answer, so this run's cost is unknown, and its last messages may not be stored."


@dataclass(slots=True)
class CallUnderWay:
    """A tool call of `run`. The runs that it starts take its `tier`, and its result takes the lowest of theirs."""

    run: "Run"
    tier: Tier
    call_id: str = ""
    heard: Tier = "operator"


calling: ContextVar[CallUnderWay | None] = ContextVar("calling", default=None)


@dataclass(frozen=True, slots=True)
class _Watcher:
    """A run whose listener hears of a run `depth` sessions below it, which the tool call `call_id` began."""

    run: "Run"
    depth: int
    call_id: str


class Run:
    """One run of a session. `text`, `output` and `warnings` are what the result will say, however the run ends."""

    __slots__ = (
        "_first_statement",
        "_on_event",
        "_session",
        "_watchers",
        "activity",
        "agent",
        "budget",
        "caller",
        "deadline",
        "deps",
        "engine",
        "hears_sub_agents",
        "hooks",
        "id",
        "is_confirmed",
        "is_watched",
        "journal",
        "key_was_refused",
        "listener_is_ours",
        "needs_cost",
        "on_answering",
        "output",
        "partials",
        "resolved",
        "secrets",
        "state",
        "stopped",
        "streamed",
        "streamed_tier",
        "text",
        "warnings",
    )
    resolved: ResolvedAgent

    def __init__(
        self,
        state: SessionState,
        on_event: OnEvent | None,
        *,
        budget: BudgetRun | None = None,
        session: object = None,
        deps: object = None,
    ) -> None:
        check_listener(on_event)
        self.state = state
        self.engine = engine = state.engine
        self.id = state.row.id
        self.agent = state.agent
        self.deps = deps
        self.hooks = hooks_of(engine.hooks, self.agent.hooks)
        self._session = session
        self.deadline = math.inf
        self._first_statement: Statement | None = None
        self.budget = budget or engine.budget.new_run()
        self.journal = Journal()
        self.on_answering: Callable[[], None] | None = None
        # False for a caller that reads no cost from a completed run's result, and commits a write of its own next.
        self.needs_cost = True
        self.is_confirmed = True  # False if the record didn't answer at the end of the run.
        self.text = ""
        self.streamed: list[str] = []
        self.streamed_tier: Tier = "operator"
        self.output: object = None
        self.partials: PartialOutputs | None = None
        self.stopped: Stopped | None = None
        self.warnings: list[str] = []
        self.secrets: tuple[str, ...] = ()  # The keys and tokens that it has been given for its requests.
        self.key_was_refused = False
        self.activity = Activity(state.lineage)
        self.caller = calling.get()
        self._watchers = self._find_watchers(self.caller) if self.caller else ()
        ours = on_event if isinstance(on_event, OwnListener) else None
        self._on_event = ours.hear if ours else on_event
        self.is_watched = on_event is not None or bool(self._watchers)
        self.hears_sub_agents = ours.hears_sub_agents if ours else on_event is not None
        # True if no listener that gets this run's events, here or above, is the user's.
        self.listener_is_ours: bool = (on_event is None or ours is not None) and all(
            watcher.run.listener_is_ours for watcher in self._watchers
        )

    @property
    def session(self) -> Any:
        """The handle that tools get: the caller's own, if it has one."""
        self._session = self._session or self.engine.make_session(self.state)
        return self._session

    @property
    def context(self) -> RunContext[Any]:
        return RunContext(deps_for(self.state.agent, self.deps), self.session)

    @property
    def row(self) -> SessionRow:
        return self.state.row

    @property
    def transcript(self) -> Transcript:
        return self.journal.transcript

    @property
    def tier(self) -> Tier:
        """The text of a cut reply is in the result too, and may come from a provider's own search."""
        return lowest(self.transcript.tier, self.streamed_tier) if self.streamed else self.transcript.tier

    def perform(self, body: Body, *, records_outcome: bool = True) -> Awaitable[Result[Any]]:
        work = partial(self._perform, body, records_outcome)
        return self.hooks.around("around_run", work, self.context) if self.hooks else work()

    async def _perform(self, body: Body, records_outcome: bool) -> Result[Any]:
        runs = self.engine.runs
        runs.claim(self.id, self.activity)
        if self.agent.max_seconds:
            self.deadline = anyio.current_time() + self.agent.max_seconds
        recorded: tuple[str | None, str | None] = ("cancelled", "cancelled")
        with runs.tracking(self.activity):
            try:
                stopped = self.stopped = await self._attempt(body)
                recorded = (stopped.outcome, stopped.reason) if stopped else ("completed", None)
            except Exception:
                recorded = (None, None)
                raise
            finally:
                self.hears_sub_agents = False  # A tool may have left one running.
                self._let_go(*recorded if records_outcome else (None, None))
            may_skip = not (self.needs_cost or self.stopped or self.hooks or self._watchers)
            statement = (may_skip and self._first_statement) or await self._last_statement()
        text = self.text + "".join(self.streamed)
        citations = () if self.stopped and self.stopped.reason == "vetoed" else self.transcript.citations
        result = make_result(self.id, text, self.output, self.stopped, statement, self.tier, self.warnings, citations)
        if not self.is_confirmed and self.state.max_microusd is not None:
            result = replace(result, max_usd=to_usd(self.state.max_microusd))
        if self.hooks:
            await self.hooks.after_run(self.context, result)
        self.emit(Finished(self.id, result))
        return result

    async def become(self, agent: Agent[Any, Any]) -> None:
        """Take up the tools, the hooks and the tier of the agent that is in charge of the conversation."""
        base, calls = self.row.base, [call.name for call in self.transcript.open_calls]
        self.resolved = await self.engine.toolbox.resolve(agent, (self.id, base) if base else (self.id,), calls)
        if agent is not self.agent:
            self.agent, self.hooks = agent, hooks_of(self.engine.hooks, agent.hooks)
        self.take_tier(lowest(self.resolved.tier, self.caller.tier) if self.caller else self.resolved.tier)

    def take_tier(self, tier: Tier) -> None:
        if lowest(tier, self.transcript.tier) != self.transcript.tier:
            self.add(Exposed(tier))

    def add(self, item: TranscriptItem, *works: Callable[[Sql], None]) -> None:
        """Append to the transcript. It is durable before the run's next request, without a commit of its own.

        `works` commit with it.
        """
        position = self.journal.length
        self.budget.write(partial(self._store, position, encode_item(item), works))
        self.journal.absorb(position, item)

    async def take_set_aside(self) -> bool:
        """Take what an earlier run paid for and didn't wait for, once it has landed. Whether there was such a reply."""
        length = self.journal.length
        take = partial(sessions.take_set_aside, session_id=self.id, position=length)
        while True:
            report = await self.budget.report(take, asks_in_flight=True)
            self.journal.absorb_stored(report.worked)
            if report.worked or not report.in_flight:
                return self.journal.length > length
            await anyio.sleep(POLL_SECONDS)

    async def transact(self, work: Callable[[Sql], T]) -> T:
        """Do `work` after the run's earlier writes, and give its value once they are all durable."""
        worked: T = (await self.budget.report(work)).worked
        return worked

    def emit(self, event: Event) -> None:
        """Tell the run's own listener, and those of the runs above it."""
        if self.partials and (earlier := self.partials.before(event)):
            self.emit(earlier)
        self.tell(event)
        for watcher in self._watchers:
            if watcher.run.hears_sub_agents:
                row, own = self.row, unwrapped(event)
                watcher.run.tell(
                    SubAgentEvent(row.id, row.parent or "", row.agent, watcher.call_id, watcher.depth, own)
                )
        if self.partials and (later := self.partials.after(event)):
            self.emit(later)

    def show_partial_outputs(self, schema: dict[str, Any]) -> None:
        """Turn on partial outputs if a listener shows its events to somebody. One that only keeps a job's accounts
        doesn't, and hears no sub-agents."""
        if self.hears_sub_agents or self._watchers:
            self.partials = PartialOutputs(self.id, schema)

    def tell(self, event: Event) -> None:
        """Tell only its own listener, whose fault is logged. It must not end a run that is being paid for."""
        if self._on_event:
            try:
                self._on_event(event)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                log.warn("on_event_failed", session=self.id, error=repr(error))

    def _find_watchers(self, caller: CallUnderWay) -> tuple[_Watcher, ...]:
        """The runs whose tool calls led to this one, whose sessions are above its own, and which have a listener."""
        watchers: list[_Watcher] = []
        call: CallUnderWay | None = caller
        while call and call.run.engine is self.engine:  # Another orchestrator's may be on another thread.
            if call.run.hears_sub_agents and call.run.id in self.state.lineage[1:]:
                sessions_up = [account for account in self.state.lineage if account.startswith("s_")]
                watchers.append(_Watcher(call.run, sessions_up.index(call.run.id), caller.call_id))
            call = call.run.caller
        return tuple(watchers)

    def _is_due(self) -> bool:
        return bool(self.activity.cancelled_because) or anyio.current_time() >= self.deadline

    async def _last_statement(self) -> Statement:
        """A run that is cancelled or out of time doesn't wait for a stalled record, and then knows no cost."""
        try:
            with self.engine.record.threads.unless_stalled(self._is_due):
                return await self.state.statement()
        except RecordError:
            if not self._is_due():
                raise
        self.is_confirmed = False
        self.warnings.append(_UNCONFIRMED)
        self.state.loaded = None  # It may have items that will never be stored.
        first = self._first_statement or Statement(KnownCost(0))
        cost = UnknownCost("usage_pending", first.cost.microusd) if isinstance(first.cost, KnownCost) else first.cost
        return replace(first, cost=replace(cost, upper_bound_microusd=None))

    async def _attempt(self, body: Body) -> Stopped | None:
        limit = self.engine.record.threads.unless_stalled(self._is_due) if self.agent.max_seconds else _NO_LIMIT
        try:
            with self.activity.scope, limit:
                await self._begin()
                await body(self)
                return None
        except Stopped as stopped:
            return stopped.with_traceback(None)
        except Veto as veto:
            return vetoed(veto)
        except UnverifiedRecord as error:
            return unverified(self.id, str(error))
        except BaseException as error:
            # A stray cancellation or exit, as from a tool's `needs_approval`, would end the tasks around this one.
            if not (isinstance(error, CallerFault) or (is_fault(error) and not isinstance(error, Exception))):
                raise
            return self._crashed(error)
        if self.activity.cancelled_because or not self._is_due():
            return cancelled(self.id, self.activity.cancelled_because or "cancelled")
        if self._first_statement:
            return limit_reached(self.id, "max_seconds", self.agent.max_seconds or 0)
        message = "The run reached max_seconds while it waited for the record, and sent nothing. Run it again."
        return Stopped("budget_exhausted", "max_seconds", message)

    def _crashed(self, error: BaseException) -> Stopped:
        self.state.loaded = None  # It may have items that were never stored.
        fault = error if isinstance(error, CallerFault) else CallerFault.of("Code that the run called", error)
        log.warn("run_crashed", session=self.id, error=str(fault), at=log.place_of(fault.__cause__ or fault))
        return crashed(self.id, fault)

    async def _begin(self) -> None:
        known = await self.state.known_journal()  # It may have been erased since, so no result may draw on it yet.
        report = await self.budget.begin(self.row.tree, self.id, partial(self._claim, known.length))
        self._first_statement = report.statement
        self.journal = await self.state.caught_up(known, report)
        await self.become(acting_agent(self.agent, self.transcript))

    def _claim(self, known_length: int, sql: Sql) -> tuple[int, list[tuple[int, bytes]]]:
        return sessions.claim(sql, self.id, self.engine.clock.now_ms(), known_length)

    def _store(self, position: int, body: bytes, works: tuple[Callable[[Sql], None], ...], sql: Sql) -> None:
        for work in works:
            work(sql)
        sessions.append_item(sql, self.id, self.budget.process, position, body)

    def _let_go(self, outcome: str | None, reason: str | None) -> None:
        """Release the session. This only posts messages, so a cancelled caller doesn't wait, and a later claim queues
        behind them."""
        self.engine.runs.release(self.id)
        if caller := self.caller:
            caller.heard = lowest(caller.heard, self.tier)
        process, now_ms = self.budget.process, self.engine.clock.now_ms()
        release = partial(
            sessions.release, session_id=self.id, process=process, outcome=outcome, reason=reason, now_ms=now_ms
        )
        self.budget.end(release, completed=outcome == "completed")
