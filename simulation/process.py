"""One orchestrator: the real actors, wired to the simulated ports, and the ways in which it can end."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable

import trio

from actors.budget.client import Budget
from actors.budget.ledger import Ledger
from actors.budget.supervisor import Supervisor
from actors.context.actor import context_actor
from actors.errors import ShuttingDown
from actors.metering.actor import metering_actor
from simulation.audit import Audit
from simulation.cards import MODELS, Cards, Keys
from simulation.checks import EVIDENCE
from simulation.provider import Endpoint
from simulation.record import Change, Connection, Disk
from simulation.waiting import Host
from simulation.world import Crash, World


class Process:
    """One simulated orchestrator.

    After an actor's crash nothing cancels the callers, so one that the kernel leaves hanging is seen.
    """

    def __init__(self, name: str, world: World, disk: Disk, writing: trio.Lock, audit: Audit) -> None:
        self.name = name
        self.world = world
        self.audit = audit
        self.disk = disk
        self.max_in_flight = world.random.choice((2, 6, 1_000, 1_000))
        self.host = audit.waits.hosts[name] = Host(self.max_in_flight)
        self.record = Connection(world, disk, writing, name, self.host, self._landed)
        self.in_flight: Counter[str] = Counter()
        self.notes: list[str] = []
        self.takes_runs = True
        self.is_ending = False
        self.silence: tuple[float, float] | None = None  # Since when a drain limits it, and to what.
        self._drained_at = math.inf
        self._doomed: str | None = None
        self._calls_before_crash = 0
        self._crashed = False
        self._life = trio.CancelScope()
        self._callers = trio.CancelScope()

        keys = Keys(self.tripwire)
        self.cards = Cards(world, keys)
        self.endpoints = [Endpoint(self, model) for model in MODELS.values()]
        self.context = context_actor()
        self._metering = metering_actor(self.cards, keys)
        self._supervisor = Supervisor(self.record, keys, self._metering, self._now_ms, self.max_in_flight)
        self.budget = Budget(self._supervisor.mailbox, self.cards, self._now_ms)
        self.groups = (None, None, None, self.budget.group(), self.budget.group())

    @property
    def takes_work(self) -> bool:
        return self.takes_runs and trio.current_time() > self.host.paused_until

    async def live(self, callers: Callable[["Process"], Awaitable[None]]) -> None:
        with self._life:
            async with trio.open_nursery() as actors:
                actors.start_soon(self._act, "context", self.context.run, name="context")
                actors.start_soon(self._act, "metering", self._metering.run, name="metering")
                actors.start_soon(self._act, "supervisor", self._supervisor.run, name="supervisor")
                with self._callers:
                    await callers(self)
                self._stop()
        self.record.drop_lock()
        if not (self._life.cancel_called or self._crashed or self._supervisor.unwritten):
            self.world.states["clean exit"] += 1
            self.audit.left_cleanly(self.name, self.cards.failed)
            if missing := set(self.notes) - self.disk.notes:
                self.world.fail(EVIDENCE, f"the write {min(missing)} was dropped")

    def die(self) -> None:
        self.takes_runs, self.is_ending = False, True
        self._life.cancel()
        self.record.drop_lock()

    def pause(self, seconds: float) -> None:
        """Its supervisor stops at the next transaction, so it neither renews its demands nor withdraws them."""
        self.host.paused_until = self.host.silent_until = max(self.host.paused_until, trio.current_time() + seconds)

    async def drain(self, seconds: float, silence_seconds: float = math.inf) -> None:
        self.takes_runs = False
        self._drained_at = min(self._drained_at, trio.current_time())
        landed = self.budget.drain(silence_seconds=silence_seconds)
        if silence_seconds < math.inf:
            self.silence = (trio.current_time(), silence_seconds)
        with trio.move_on_after(seconds) as patience:
            await landed.receive()
        if patience.cancelled_caught:
            self.world.states["drain ran out of time"] += 1
            if self.budget.is_open and self.world.random.random() < 0.5:
                self.is_ending = True
                self.budget.drain(cut=True)
            else:
                self._callers.cancel()

    def doom(self, actor: str) -> None:
        """The actor will crash in one of its next few calls to a port."""
        self._doomed, self._calls_before_crash = actor, self.world.random.randrange(20)

    def tripwire(self) -> None:
        if self._doomed and trio.lowlevel.current_task().name == self._doomed:
            self._calls_before_crash -= 1
            if self._calls_before_crash < 0:
                self.world.faults[f"{self._doomed} crash"] += 1
                self._doomed, self._crashed, self.takes_runs, self.is_ending = None, True, False, True
                raise Crash

    def _now_ms(self) -> int:
        self.tripwire()
        return self.world.now_ms()

    def _stop(self) -> None:
        self.takes_runs, self.is_ending = False, True
        self.budget.stop()

    async def _act(self, name: str, actor: Callable[[], Awaitable[None]]) -> None:
        try:
            await actor()
        except* (Crash, ShuttingDown):
            if not self._crashed and not self._life.cancel_called:
                raise
        finally:
            if name == "supervisor":
                self.host.silent_until = math.inf
                self.context.close()
                self._metering.close()

    def _landed(self, change: Change, asked_at: float) -> None:
        self.audit.committed(change, self.name, draining=asked_at > self._drained_at, live=self._live_ledger)

    def _live_ledger(self, tree: str) -> Ledger:
        return self._supervisor.cycles.ledgers[tree].ledger
