"""One orchestrator's running actors and adapters, and the order in which they start and stop."""

import math
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from actors.budget.accounts import Loss
from actors.budget.client import Budget
from actors.budget.supervisor import Supervisor
from actors.context.actor import context_actor
from actors.dispatch.actor import Dispatch
from actors.dispatch.errand import Errand
from actors.metering.actor import metering_actor
from actors.money import to_usd
from actors.runtime import shutting_down
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.machine import descriptors_for_requests
from orchestrator.recipes.recipe import recipe_of, seal_recipe
from orchestrator.record.reading import Snapshots
from orchestrator.running.adapters import Adapters
from orchestrator.running.alerts import Alerts
from orchestrator.running.read_only import ReadersMailbox
from orchestrator.running.recent_journals import RecentJournals
from orchestrator.running.runs import ActiveRuns, Activity
from orchestrator.running.toolbox import Toolbox

DEFAULT_IN_FLIGHT = 10_000
# A drain with no time limit gives tools this long, and waits this long for a provider's next byte or for the record.
PATIENCE_SECONDS = 30
_WIND_DOWN_SECONDS = 10


class Engine:
    """The parts of an open orchestrator, for the layers that are built on it: jobs, the server and the commands.

    `make_session` gives the handle that a tool sees as `ctx.session`, for a run whose caller holds none.
    Each function in `watchers` is told of every ledger entry that this process makes durable. `hooks` apply to
    every agent.
    """

    def __init__(
        self,
        adapters: Adapters,
        tasks: TaskGroup,
        make_session: Callable[[Any], Any],
        max_in_flight: int | None,
        max_runs: int,
        alerts: Alerts | None = None,
        hooks: Sequence[object] = (),
    ) -> None:
        self.adapters = adapters
        self.record = adapters.record
        self.clock = adapters.clock
        self.make_session = make_session
        self.hooks = hooks
        self.context = context_actor()
        self.toolbox = Toolbox(adapters.home, adapters.record.location, adapters.clock, tasks)
        self.journals = RecentJournals(self.record)
        self.runs = ActiveRuns(max_runs)
        self.draining = anyio.Event()
        self.interrupted = False
        self.starts_tools = True
        self.secrets: list[str] = []  # Kept out of tool results, beside the keys in the environment.
        self._tasks = tasks
        self._metering = metering_actor(adapters.pricing, adapters.trust)
        slots = (max_in_flight, sys.maxsize) if max_in_flight else (DEFAULT_IN_FLIGHT, descriptors_for_requests())
        parts = (adapters.trust, self._metering, self.clock.now_ms, *slots)
        if adapters.read_only:  # A reader records nothing, so it has no loss or alert to announce.
            self._supervisor, alerts = Supervisor(Snapshots(self.record), *parts, mailbox=ReadersMailbox()), None
        else:
            self._supervisor = Supervisor(self.record, *parts, _log_loss)
        self.watchers = self._supervisor.watchers
        self.budget = Budget(self._supervisor.mailbox, adapters.pricing, self.clock.now_ms)
        self._supervisor_ended = anyio.Event()
        self._recipes: WeakKeyDictionary[Agent[Any, Any], tuple[str, bytes]] = WeakKeyDictionary()
        self._drain_deadline = self._tools_deadline = math.inf
        _keep_ctrl_c_from_actors()
        for actor in (self.context.run, self._metering.run, self._supervise, self.record.threads.watch):
            tasks.start_soon(_shielded, actor)
        tasks.start_soon(self.journals.keep_tidy)
        self._alerts = alerts
        if alerts:
            self.watchers.append(alerts.watch)
            tasks.start_soon(_shielded, alerts.run)

    @property
    def requests_waiting(self) -> int:
        return self._supervisor.requests_waiting

    @property
    def requests_in_flight(self) -> int:
        return self._supervisor.requests_in_flight

    def tasks(self) -> TaskGroup:
        self.budget.check_thread()
        if not self.budget.is_open:
            raise shutting_down()
        return self._tasks

    def sealed_recipe(self, agent: Agent[Any, Any]) -> tuple[str, bytes]:
        if agent not in self._recipes:
            self._recipes[agent] = seal_recipe(recipe_of(agent), self.adapters.trust)
        return self._recipes[agent]

    def interrupt(self) -> None:
        """Handle Ctrl-C: tools stop now, and a run that awaits a reply keeps it and goes no further."""
        self.interrupted = True
        self.draining.set()
        if self.budget.is_open:
            self.budget.drain()
        self._stop_tools()

    async def drain(self, seconds: float | None) -> None:
        """Admit nothing more, let runs and requests end, then cancel the runs and cut the requests that are left.

        `seconds` limits it all. With None, a reply is waited for as long as its bytes keep coming.
        """
        self.draining.set()
        now = anyio.current_time()
        if seconds is None:
            self._tools_deadline = min(self._tools_deadline, now + PATIENCE_SECONDS)
            self.record.threads.give_up(now, PATIENCE_SECONDS)
        else:
            self._drain_deadline = min(self._drain_deadline, now + seconds)
            self.record.threads.give_up(self._drain_deadline)
        if self.budget.is_open:
            with anyio.CancelScope(deadline=self._drain_deadline):
                await self._let_work_end(PATIENCE_SECONDS if seconds is None else math.inf)
        self.runs.cancel_under(None, "shutting_down")
        with anyio.move_on_after(_WIND_DOWN_SECONDS):
            if self.budget.is_open:
                await self.budget.drain(cut=True).receive()
            await self.runs.wait_until_none()

    @contextmanager
    def limiting_stalls(self, seconds: float | None, activity: Activity | None = None) -> Iterator[None]:
        """A block that raises `RecordError` if the record stalls after `seconds` pass or the activity is cancelled."""
        if seconds is None and activity is None:
            yield
            return
        deadline = anyio.current_time() + (seconds or math.inf)
        with self.record.threads.unless_stalled(
            lambda: anyio.current_time() >= deadline or bool(activity and activity.cancelled_because)
        ) as scope:
            yield
        if scope.cancelled_caught:
            raise self.record.threads.stall_error()

    def stop(self) -> None:
        """What is still in flight is recorded as lost, and the actors end."""
        self.toolbox.close()
        self.journals.close()
        self.budget.stop()

    async def stopped(self) -> None:
        try:
            await self._supervisor_ended.wait()
            await self.tell_alerts()
        finally:
            if self._alerts:
                self._alerts.stop()

    async def tell_alerts(self) -> None:
        """Give `on_alert` a last few seconds for those that wait."""
        if self._alerts:
            await self._alerts.catch_up()

    async def _let_work_end(self, silence_seconds: float) -> None:
        with anyio.CancelScope(deadline=self._tools_deadline):
            await self.budget.drain(silence_seconds=silence_seconds).receive()
            await self.runs.wait_until_none()
            return
        self._stop_tools()
        if self.budget.is_open:
            await self.budget.drain().receive()
        with anyio.move_on_after(_WIND_DOWN_SECONDS):
            await self.runs.wait_until_none()

    def _stop_tools(self) -> None:
        self.starts_tools = False
        self.runs.cancel_between_requests("shutting_down")

    async def _supervise(self) -> None:
        try:
            await self._supervisor.run()
            if error := self._supervisor.unwritten:
                log.warn("record_failed_at_exit", error=str(error), effect="open holds will count as lost")
        finally:
            self.context.close()
            self._metering.close()
            self.record.threads.stop_watching()
            self._supervisor_ended.set()


def _log_loss(loss: Loss) -> None:
    hold = loss.hold
    log.warn(
        "request_lost",
        session=hold.account,
        request=hold.request,
        model=hold.model,
        why=loss.why,
        bound_usd=None if hold.bound_microusd is None else to_usd(hold.bound_microusd),
    )


def _keep_ctrl_c_from_actors() -> None:
    """Protect the actors from trio's KeyboardInterrupt, which is raised in any running code and would lose usage."""
    if trio := sys.modules.get("trio"):
        for entry in (_shielded, Dispatch.run, Errand.run):
            trio.lowlevel.enable_ki_protection(entry)


async def _shielded(actor: Callable[[], Awaitable[None]]) -> None:
    """The actors outlive a cancellation of the block around them, so that it can still drain."""
    with anyio.CancelScope(shield=True):
        await actor()
