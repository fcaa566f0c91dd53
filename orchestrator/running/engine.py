"""One orchestrator's running actors and adapters, and the order in which they start and stop."""

import itertools
import math
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from actors.budget.accounts import UNVERIFIED, Statement
from actors.budget.messages import AccountReport, Ask, Consult, Drain, Open, Reconcile, SetAllowance, Stop, Tighten
from actors.budget.supervisor import Supervisor
from actors.context.actor import context_actor
from actors.dispatch.actor import Flight
from actors.errors import UnverifiedRecord
from actors.metering.actor import metering_actor
from actors.runtime import Answer, shutting_down
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.errors import WrongThread
from orchestrator.machine import descriptors_for_requests, now_ms
from orchestrator.recipe import recipe_of, seal_recipe
from orchestrator.record.sql import Sql
from orchestrator.running.adapters import Adapters
from orchestrator.running.runs import Runs
from orchestrator.tools.toolbox import Toolbox

DEFAULT_IN_FLIGHT = 10_000
_WIND_DOWN_SECONDS = 10


class Engine:
    def __init__(self, adapters: Adapters, tasks: TaskGroup, max_in_flight: int | None, max_runs: int) -> None:
        self.adapters = adapters
        self.tracer = adapters.tracer
        self.context = context_actor()
        self.toolbox = Toolbox(adapters.home, adapters.record.location, tasks)
        self.runs = Runs(max_runs)
        self.draining = anyio.Event()
        self.interrupted = False
        self.secrets: list[str] = []  # Kept out of tool results, beside the keys in the environment.
        self._thread = threading.get_ident()
        self._tasks = tasks
        self._metering = metering_actor(adapters.pricing, adapters.trust)
        slots = (max_in_flight, sys.maxsize) if max_in_flight else (DEFAULT_IN_FLIGHT, descriptors_for_requests())
        self._supervisor = Supervisor(adapters.record, adapters.trust, self._metering, now_ms, *slots)
        self._supervisor_ended = anyio.Event()
        self._recipes: WeakKeyDictionary[Agent[Any, Any], tuple[str, bytes]] = WeakKeyDictionary()
        self._last_created_us = 0
        self._drain_deadline = math.inf
        self.ranks = itertools.count(1)
        _keep_ctrl_c_from_actors()
        for actor in (self.context.run, self._metering.run, self._supervise):
            tasks.start_soon(_shielded, actor)

    @property
    def is_open(self) -> bool:
        return self._supervisor.mailbox.is_open

    def check_thread(self) -> None:
        """From another event loop, a message would wake no actor, and its caller would wait for ever."""
        if threading.get_ident() != self._thread:
            raise WrongThread(
                "A session was used from another thread's event loop, such as asyncio.run() makes. Make the tool "
                "`async def` and await the method, or in a sync tool call anyio.from_thread.run(session.method)."
            )

    def tasks(self) -> TaskGroup:
        self.check_thread()
        if not self.is_open:
            raise shutting_down()
        return self._tasks

    def post(self, ask: Ask) -> None:
        self.check_thread()
        self._supervisor.mailbox.post(ask)

    async def consult(
        self,
        tree: str,
        account: str,
        change: Open | Tighten | SetAllowance | Reconcile | None = None,
        work: Callable[[Sql], object] | None = None,
        *,
        asks_in_flight: bool = False,
    ) -> AccountReport:
        """Answered once it is durable, and with it all that was posted before."""
        answer: Answer[AccountReport] = Answer()
        self.post(Consult(tree, account, answer, change, work, asks_in_flight))
        return await answer.receive()

    async def statement(self, tree: str, account: str) -> Statement:
        return (await self.statements([(tree, account)]))[0]

    async def statements(self, accounts: Sequence[tuple[str, str]]) -> list[Statement]:
        """For each tree and account, in one commit. One that is damaged says so, and the others are still read."""
        answers: list[Answer[AccountReport]] = [Answer() for _ in accounts]
        for (tree, account), answer in zip(accounts, answers, strict=True):
            self.post(Consult(tree, account, answer))
        statements = []
        for answer in answers:
            try:
                statements.append((await answer.receive()).statement)
            except UnverifiedRecord:
                statements.append(UNVERIFIED)
        return statements

    def sealed_recipe(self, agent: Agent[Any, Any]) -> tuple[str, bytes]:
        if agent not in self._recipes:
            self._recipes[agent] = seal_recipe(recipe_of(agent), self.adapters.trust)
        return self._recipes[agent]

    def creation_time_us(self) -> int:
        """Never the same twice, so that children list in the order in which they were made."""
        self._last_created_us = max(self._last_created_us + 1, time.time_ns() // 1_000)
        return self._last_created_us

    def interrupt(self) -> None:
        """For Ctrl-C: tools stop now, and a run that awaits a reply keeps it and goes no further."""
        self.interrupted = True
        self.draining.set()
        self.post(Drain(Answer()))
        self.runs.cancel_between_requests("shutting_down")

    async def drain(self, seconds: float) -> None:
        """Admit nothing more, give runs and requests `seconds` to end, then cancel the runs and cut the requests."""
        self.draining.set()
        self._drain_deadline = min(self._drain_deadline, anyio.current_time() + seconds)
        if self.is_open:
            with anyio.CancelScope(deadline=self._drain_deadline):
                landed: Answer[None] = Answer()
                self.post(Drain(landed))
                await landed.receive()
                await self.runs.wait_until_none()
        self.runs.cancel_under(None, "shutting_down")
        with anyio.move_on_after(_WIND_DOWN_SECONDS):
            if self.is_open:
                self.post(Drain(booked := Answer[None](), cut=True))
                await booked.receive()
            await self.runs.wait_until_none()

    def stop(self) -> None:
        """What is still in flight is recorded as lost, and the actors end."""
        self.toolbox.close()
        if self.is_open:
            self.post(Stop())

    async def stopped(self) -> None:
        await self._supervisor_ended.wait()

    async def _supervise(self) -> None:
        try:
            await self._supervisor.run()
            if error := self._supervisor.unwritten:
                log.warn("record_failed_at_exit", error=str(error), effect="open holds will count as lost")
        finally:
            self.context.close()
            self._metering.close()
            self._supervisor_ended.set()


def _keep_ctrl_c_from_actors() -> None:
    """trio raises KeyboardInterrupt in whatever code is running. In an actor that would lose requests' usage."""
    if trio := sys.modules.get("trio"):
        for entry in (_shielded, Flight.run):
            trio.lowlevel.enable_ki_protection(entry)


async def _shielded(actor: Callable[[], Awaitable[None]]) -> None:
    """The actors outlive a cancellation of the block around them, so that it can still drain."""
    with anyio.CancelScope(shield=True):
        await actor()
