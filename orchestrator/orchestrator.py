"""The orchestrator: it owns the actors and the record, and is where sessions start."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self, overload

import anyio

from actors.budget.client import Budget
from actors.budget.entries import OnLoss, Period
from actors.context.transcript import Transcript
from actors.errors import ShuttingDown, UsageError
from actors.messages import Tier, clean_text
from actors.money import Dollars, optional_usd
from actors.ports import Pricing, Trust
from actors.usage import Usage
from orchestrator.admin import deciding, delivering, erasing, reconciling
from orchestrator.admin.losses import list_lost
from orchestrator.admin.reconciling import LostRequest
from orchestrator.admin.replay import Replay, replay
from orchestrator.admin.selection import Names, When, select
from orchestrator.agent import Agent, check_count
from orchestrator.approvals import Approval
from orchestrator.clock import Clock
from orchestrator.home import PathArg, find_home
from orchestrator.hooks import check_hooks
from orchestrator.pricing.cards import load_pricing
from orchestrator.pricing.keys import load_trust
from orchestrator.providers.pool import Providers
from orchestrator.recipes.recipe import Recipe
from orchestrator.record.location import find_record
from orchestrator.record.sql import Database
from orchestrator.result import Output
from orchestrator.running import opening
from orchestrator.running.adapters import Adapters, ProviderPool
from orchestrator.running.alerts import Alerts, OnAlert, check_alerts
from orchestrator.running.allowance import Allowance, check_handle, find_row, get_or_set
from orchestrator.running.allowance_list import AllowanceInfo, list_allowances
from orchestrator.running.building import build_agent
from orchestrator.running.context_report import ContextReport, report_context
from orchestrator.running.engine import Engine
from orchestrator.running.gateways import Gateway, OnRefusal
from orchestrator.running.listing import SessionInfo
from orchestrator.running.read_only import readers_trust
from orchestrator.running.session import Session
from orchestrator.tags import check_tags
from orchestrator.task_groups import ungrouped
from orchestrator.tools.tool import Deps
from orchestrator.waits import Delivery, Wait

if TYPE_CHECKING:
    from datetime import timedelta

    from opentelemetry.trace import TracerProvider

    from orchestrator.admin.api_keys import ApiKeys
    from orchestrator.admin.retention import Retention
    from orchestrator.jobs.jobs import Jobs
    from orchestrator.report.report import Report
    from orchestrator.report.spend import Spend


class Orchestrator:
    """The owner of the actors and the record, from which sessions start.

    Use it with `async with`; inside, from any task. It installs no signal handler and keeps no global state.
    `max_in_flight` bounds the requests to each provider, and by default fits the limit on open files. Past `max_runs`
    at once, a new run raises `Overloaded`. Leaving waits for what is in flight, as `drain` does. `clock` gives the
    seconds since 1970 in place of `time.time`, for a test that needs another date. `hooks` apply to every agent.

    `on_alert`, sync or async, is told when a ceiling closes, and when an allowance passes a share of its limit that
    is in `alert_at`: by default 0.8 and 0.95. Only the process that recorded the cause is told.

    With `read_only`, it needs no right to write to the record or the home folder, and any change raises `UsageError`.
    """

    def __init__(
        self,
        *,
        home: PathArg | None = None,
        record: PathArg | Database | None = None,
        pricing: Pricing | None = None,
        trust: Trust | None = None,
        providers: ProviderPool | None = None,
        drain_seconds: float | None = None,
        max_in_flight: int | None = None,
        max_runs: int = 20_000,
        hooks: Sequence[object] = (),
        tracer_provider: "TracerProvider | None" = None,
        clock: Callable[[], float] | None = None,
        on_alert: OnAlert | None = None,
        alert_at: Sequence[float] | float | None = None,
        read_only: bool = False,
    ) -> None:
        check_count("max_in_flight", max_in_flight)
        check_count("max_runs", max_runs)
        if not (drain_seconds is None or (isinstance(drain_seconds, int | float) and drain_seconds >= 0)):
            raise UsageError(f"drain_seconds must be None or a number, zero or more. Got {drain_seconds!r}.")
        self._home = find_home(home)
        self._clock = Clock(clock)
        self._given = (record, pricing, trust, providers)
        self._read_only = read_only
        self._drain_seconds = drain_seconds
        self._max_in_flight = max_in_flight
        self._max_runs = max_runs
        check_hooks(hooks)
        self._hooks = tuple(hooks) if tracer_provider is None else (*hooks, _span_maker(tracer_provider))
        self._on_alert = on_alert
        self._alert_at = check_alerts(on_alert, alert_at)
        self._running: Engine | None = None
        self._jobs: Jobs | None = None
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if self._running:
            raise UsageError("This orchestrator is already open. Share it between tasks, or make another.")
        record, pricing, trust, providers = self._given
        trust = trust or (readers_trust if self._read_only else load_trust)(self._home)
        pricing = pricing or load_pricing(self._home, trust)
        record = find_record(record, self._home, read_only=self._read_only)
        adapters = Adapters(self._home, record, trust, pricing, providers or Providers(), self._clock, self._read_only)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(adapters.aclose)
            await adapters.record.open(trust)
            self._stack = stack.pop_all()
        tasks = await self._stack.enter_async_context(anyio.create_task_group())
        alerts = None if self._on_alert is None else Alerts(self._on_alert, self._alert_at)
        self._running = Engine(adapters, tasks, Session, self._max_in_flight, self._max_runs, alerts, self._hooks)
        return self

    async def __aexit__(self, *_: object) -> None:
        """Close the orchestrator. The block's own exception is kept from the task group, so it comes out unwrapped."""
        engine = self.engine
        with ungrouped():
            async with self._stack:
                with anyio.CancelScope(shield=True):
                    try:
                        await self.drain()
                        await engine.tell_alerts()  # While `on_alert` can still use the orchestrator.
                    except KeyboardInterrupt:  # A second Ctrl-C waits for no stalled record.
                        engine.record.threads.give_up(anyio.current_time())
                        raise
                    finally:
                        engine.stop()
                        self._running = self._jobs = None
                        await engine.stopped()

    async def drain(self) -> None:
        """Stop sending requests, and wait for those in flight. Unfinished runs end as `cancelled`, and can be resumed.

        `drain_seconds` limits the wait. Without it, tools get 30 s, and a reply is read until it is silent for 30 s.
        """
        await self.engine.drain(self._drain_seconds)

    async def start(
        self,
        agent: Agent[Deps, Output],
        *,
        max_usd: Dollars | None = None,
        key: str | None = None,
        allowance: Allowance | None = None,
        history: str | Iterable[object] | None = None,
        trust: Tier | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Session[Deps, Output]:
        """Start a session. With a `key`, get or create one: a session that is found keeps its own history and tags.

        `history` is messages, ours or those of Chat Completions, which are untrusted unless `trust` names a higher
        tier. Or it is the id of a session to go on from, whose `allowance` and `tags` are then the default. `tags`
        label all that a new session and its descendants spend.
        """
        max_microusd, labels = optional_usd(max_usd), None if tags is None else check_tags(tags)
        check_handle(allowance)
        given = await opening.given_history(history, trust, agent)
        with self._limiting_stalls(agent):
            state = await opening.start(
                self.engine,
                agent,
                max_microusd=max_microusd,
                key=key,
                allowance=allowance,
                history=history if isinstance(history, str) else None,
                given=given,
                tags=labels,
                inherits_allowance=True,
            )
        return Session(state)

    @overload
    async def resume(
        self, session_id: str, agent: Agent[Deps, Output], *, max_usd: Dollars | None = None
    ) -> Session[Deps, Output]: ...
    @overload
    async def resume(
        self, session_id: str, agent: None = None, *, max_usd: Dollars | None = None
    ) -> Session[Any, Any]: ...
    async def resume(
        self, session_id: str, agent: Agent[Any, Any] | None = None, *, max_usd: Dollars | None = None
    ) -> Session[Any, Any]:
        """Reopen a recorded session. `max_usd` can only lower its ceiling. With no agent, the recorded settings are
        used."""
        with self._limiting_stalls(agent):
            state = await opening.resume(self.engine, session_id, agent, build_agent, optional_usd(max_usd))
        return Session(state)

    def gateway(
        self,
        *,
        max_usd: Dollars | None = None,
        allowance: Allowance | None = None,
        tags: Mapping[str, str] | None = None,
        max_output_tokens: int | None = None,
        wait_seconds: float | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> Gateway:
        """A server on loopback that puts any client of a provider under a ceiling. Use it with `async with`.

        `max_output_tokens` is the cap for a request that has none. A request waits for room for up to `wait_seconds`.
        `on_refusal` is called for each request that is turned away, and must not block.
        """
        check_handle(allowance)
        return Gateway(
            self.engine,
            tree=allowance.tree if allowance else None,
            account=allowance.id if allowance else None,
            parent=None,
            max_usd=max_usd,
            tags=tags,
            max_output_tokens=max_output_tokens,
            wait_seconds=wait_seconds,
            on_refusal=on_refusal,
        )

    async def recipe(self, session_id: str) -> Recipe:
        """The settings that the session's agent was recorded with."""
        return await opening.recorded_recipe(self.engine, await opening.find_row(self.engine, session_id))

    async def allowance(
        self,
        key: str,
        *,
        max_usd: Dollars | None = None,
        period: Period | EllipsisType | None = ...,
        parent: Allowance | str | None = None,
        on_loss: OnLoss | None = None,
    ) -> Allowance:
        """Get or create a limit for `start(allowance=)`. With only a key, this reads it, or raises `NotFound`.

        One that exists keeps what is left out. A new `max_usd` or `on_loss` applies at once; `period` and `parent`, an
        allowance or its key, can't change. A new one is monthly, and counts a lost request at its bound.
        """
        return await get_or_set(self.engine, key, optional_usd(max_usd), period, parent, on_loss)

    async def allowances(
        self, *, under: Allowance | str | None = None, limit: int | None = None
    ) -> list[AllowanceInfo]:
        """All allowances, or `under` and those below it, each before its children. `limit` leaves out the deepest."""
        check_count("limit", limit)
        top = None if under is None else (await find_row(self.engine, under)).id
        return await list_allowances(self.engine, top, limit)

    async def sessions(
        self,
        *,
        parent: str | None = None,
        limit: int | None = 100,
        allowance: Allowance | str | None = None,
        tags: Mapping[str, str] | None = None,
        state: Names | None = None,
        since: When | None = None,
        until: When | None = None,
    ) -> list[SessionInfo]:
        """The newest sessions that have no parent, or the children of `parent`, oldest first.

        Each is under the `allowance`, has all the `tags`, is in any `state` named, and began between the two times.
        """
        from orchestrator.jobs.listing import find_sessions

        check_count("limit", limit)
        parent = parent and (await opening.find_row(self.engine, parent)).id
        return await find_sessions(self.engine, parent, limit, allowance, tags, state, since, until)

    async def replay(self, session_id: str, *, trust: bool = True) -> Replay:
        """Verify the session's whole tree and work its cost out again. Without trust the cost is unverified."""
        tree, account = await opening.find_account(self.engine, session_id)
        return await replay(self.engine, tree, account, self.engine.adapters.trust if trust else None)

    async def report(self, session_id: str) -> "Report":
        """Cost by agent and model, and what caching saved, from a verified replay. Takes `allowance.id` too."""
        from orchestrator.report.gather import gather

        return await gather(self.engine, *await opening.find_account(self.engine, session_id))

    async def spend(
        self,
        by: Names = ("allowance", "model"),
        *,
        since: When | None = None,
        until: When | None = None,
        allowance: Allowance | str | None = None,
    ) -> "Spend":
        """Verified spend over the whole record, or under one `allowance`, with a row for each group.

        `by` takes "allowance", "model", "day", "api_key", "tag:NAME" and "request". Both times are included.
        """
        from orchestrator.report.spending import spend

        return await spend(self.engine, by, since, until, allowance)

    async def lost(
        self,
        session_id: str | None = None,
        *,
        all: bool = False,
        since: When | None = None,
        until: When | None = None,
        model: Names | None = None,
        why: Names | None = None,
    ) -> list[LostRequest]:
        """The lost, unpriced and above-bound requests, signed for or not, in a session's tree or under `allowance.id`.

        Where allowances nest, a session has those of its nearest one, and any others that keep it from going on.
        `all=True`, in place of an id, covers the record. A tree that doesn't verify is then logged and passed over.
        """
        return await list_lost(self.engine, session_id, all, select(self._clock.now_ms(), since, until, model, why))

    async def reconcile(
        self,
        session_id: str | None = None,
        *,
        all: bool = False,
        since: When | None = None,
        until: When | None = None,
        model: Names | None = None,
        why: Names | None = None,
        request: Names | None = None,
        write_off: bool = False,
        usage: Usage | None = None,
        not_billed: bool = False,
    ) -> list[LostRequest]:
        """Sign, with the operator's key, one verdict on requests that `lost` lists, and give those that it changed.

        With no `request`, a write-off takes all that have a bound. With `all` or a filter, `not_billed` takes the error
        replies, or the causes that `why` names. Otherwise there must be just one to attest.
        """
        attested = reconciling.attested_usage(write_off, usage, not_billed)
        selection = select(self._clock.now_ms(), since, until, model, why)
        lost = await list_lost(self.engine, session_id, all, selection, to_sign=True)
        chosen = reconciling.choose(lost, request, attested, selection, whole_record=all)
        return await reconciling.reconcile(self.engine, chosen, attested)

    async def erase(self, session_id: str, *, purge: bool = True) -> erasing.Erased:
        """Remove the text of a session and its descendants, or with `allowance.id` of all under it. Accounts stay.

        To `purge`, a SQLite file's text is all rewritten. To erase many, purge only with the last.
        """
        return await erasing.erase(self.engine, *await opening.find_account(self.engine, session_id), purge)

    async def erase_older_than(
        self,
        age: "timedelta | str",
        *,
        allowance: Allowance | str | None = None,
        tags: Mapping[str, str] | None = None,
        dry_run: bool = False,
        purge: bool = True,
    ) -> "Retention":
        """Erase the sessions that were last used more than `age` ago, such as "30d", unless they are still needed."""
        from orchestrator.admin.retention import erase_older_than

        return await erase_older_than(self.engine, age, allowance, tags, dry_run, purge)

    async def context(self, agent: Agent[Any, Any]) -> ContextReport:
        """The context that a new session of this agent would begin with."""
        return await report_context(self.engine, agent, Transcript())

    async def approvals(self, session_id: str | None = None) -> list[Approval]:
        """The calls that wait for a decision: all, or those of one session and its descendants."""
        under = session_id and (await opening.find_row(self.engine, session_id)).id
        return await deciding.list_approvals(self.engine, under)

    async def waits(self, session_id: str | None = None, *, due: bool = False) -> list[Wait]:
        """List the paused tool calls that have not resumed, oldest first. Those that are `due` are ready to resume."""
        under = session_id and (await opening.find_row(self.engine, session_id)).id
        return await deciding.list_waits(self.engine, under, due)

    async def deliver(
        self,
        key: str,
        text: str,
        *,
        allowance: Allowance | str | None = None,
        trust: Tier = "untrusted",
        delivery_id: str | None = None,
    ) -> Delivery:
        """Make `text` the result of the calls that wait for `key`, or else of the next one that does.

        `allowance` says whose key it is, where there are tenants. A repeat is known by `delivery_id`, or by its text.
        """
        return await delivering.deliver(self.engine, key, text, allowance, trust, delivery_id)

    async def decide(self, approval: Approval | str, *, approve: bool, note: str = "") -> Approval:
        """Approve or deny a waiting call, for the session's next `run()` to follow. The model is told the `note`,
        either way."""
        if not isinstance(approve, bool):
            raise UsageError(f"approve must be True or False. Got {approve!r}.")
        approval_id = approval.id if isinstance(approval, Approval) else clean_text(approval).replace("\0", "")
        return await deciding.decide(self.engine, approval_id, "approved" if approve else "denied", clean_text(note))

    @property
    def budget(self) -> Budget:
        """The budget's client, through which code that has no session can spend under a ceiling."""
        return self.engine.budget

    @property
    def jobs(self) -> "Jobs":
        """Work that waits in the record until a worker runs it."""
        from orchestrator.jobs.jobs import Jobs

        engine = self.engine
        self._jobs = self._jobs or Jobs(engine)  # It remembers the types of outputs.
        return self._jobs

    @property
    def api_keys(self) -> "ApiKeys":
        """The keys with which programs use `orchestrator gateway`."""
        from orchestrator.admin.api_keys import ApiKeys

        return ApiKeys(self.engine)

    @property
    def is_open(self) -> bool:
        return self._running is not None

    @property
    def engine(self) -> Engine:
        """What the server and the commands are built on. Programs need none of it, and it may change in any release."""
        if self._running is None:
            raise ShuttingDown("The orchestrator is not open. Use it inside `async with Orchestrator() as orch:`.")
        self._running.budget.check_thread()
        return self._running

    def _limiting_stalls(self, agent: object) -> AbstractContextManager[None]:
        return self.engine.limiting_stalls(agent.max_seconds if isinstance(agent, Agent) else None)


def _span_maker(provider: "TracerProvider") -> object:
    try:
        from orchestrator.telemetry import SpanMaker
    except ImportError:
        raise UsageError('Tracing needs the telemetry extra. In a clone, run: pip install ".[telemetry]"') from None
    return SpanMaker(provider)
