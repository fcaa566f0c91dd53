"""One seed from start to finish: processes that come and go, an operator who interferes, and the closing audit."""

import itertools
import math
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import trio
import trio.testing

from actors.budget.messages import TopUp
from actors.budget.top_ups import TopUpRefused
from actors.errors import RecordError, ShuttingDown
from actors.metering.projection import Sample
from actors.metering.reconciliation import Reconciliation
from simulation.audit import Audit
from simulation.cards import Keys, project
from simulation.checks import ENDS, EVIDENCE
from simulation.forest import ON_LOSS, Forest, Tree
from simulation.habits import Habit, crowd
from simulation.invoice import NO_BOUND, Bill
from simulation.process import Process
from simulation.record import Disk
from simulation.runs import Run
from simulation.world import Stray, World

REQUESTS_PER_SEED = 400
_WORK_SECONDS = 20
# Far longer than a few counts that hang, and far shorter than the longest Retry-After, which no caller waits for.
_HANG_SECONDS = 900


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one seed went. `digest` covers every ledger entry, with its time and its place."""

    seed: int
    violation: str | None
    digest: str
    faults: Counter[str]
    states: Counter[str]


def simulate(seed: int) -> Outcome:
    episode = _Episode(World(seed))
    world = episode.world
    try:
        # No seed has enough callers to reach the real number of free starts, or to fill one of the real batches.
        with (
            _seeded(seed),
            patch("actors.budget.lines.FREE_STARTS", 4),
            patch("actors.budget.supervisor.BATCH", 3) if seed % 3 == 2 else nullcontext(),
        ):
            trio.run(episode.play, clock=trio.testing.MockClock(autojump_threshold=0))
    except (Exception, Stray, BaseExceptionGroup):
        world.violation = world.violation or f"no actor fails by itself:\n{traceback.format_exc()}"
    if not world.states["sent"]:
        world.violation = world.violation or "work gets done: no request was sent, so the checks prove nothing"
    seals = "".join(entries[-1].seal for entries in episode.disk.ledgers.values() if entries)
    return Outcome(seed, world.violation, sha256(seals.encode()).hexdigest()[:16], +world.faults, +world.states)


def simulate_many(first_seed: int, requests: int) -> Iterator[Outcome]:
    """One seed after another, until that many requests have reached the provider or a check has failed."""
    seed = first_seed
    while requests > 0:
        yield (outcome := simulate(seed))
        if outcome.violation:
            return
        seed, requests = seed + 1, requests - outcome.states["sent"]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The order of tasks and the ids of requests, made repeatable. The first two are as in trio's Hypothesis plugin."""
    numbers = itertools.count()
    with (
        patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
        patch("trio._core._run._r", Random(seed)),
        patch("actors.budget.run.secrets", SimpleNamespace(token_hex=lambda size: str(next(numbers)))),
    ):
        yield


class _Episode:
    """One seed's processes and operator."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.disk = Disk()
        self._writing = trio.Lock()
        self._audit = Audit(world, self.disk)
        self._forest = Forest(world)
        self._processes: list[Process] = []
        self._callers_each = world.random.choice((4, 12, 24, 40))
        self._had_enough_at = math.inf

    async def play(self) -> None:
        world = self.world
        with world.scope:
            with trio.move_on_after(_HANG_SECONDS) as patience:
                async with trio.open_nursery() as tasks:
                    tasks.start_soon(self._watch)
                    for _ in range(world.random.choice((1, 2, 2, 3))):
                        tasks.start_soon(self._keep_a_process_running)
                    tasks.start_soon(self._interfere, tasks)
                await self._new_process().live(self._close_the_books)
            if patience.cancelled_caught:
                world.fail(ENDS, "a caller or an actor still waits")

    @property
    def _wants_more(self) -> bool:
        """A crowd goes on until all who waited when it had had enough are served, so none is saved by its end."""
        if self.world.states["sent"] < REQUESTS_PER_SEED and trio.current_time() < _WORK_SECONDS:
            return True
        self._had_enough_at = min(self._had_enough_at, trio.current_time())
        return self.world.is_crowded and self._audit.waits.is_any_older(self._had_enough_at)

    async def _watch(self) -> None:
        while self._wants_more or self._processes:
            await self.world.pause(25)
            self._audit.waits.check_stalls()

    def _new_process(self) -> Process:
        return Process(self._forest.name("process"), self.world, self.disk, self._writing, self._audit)

    async def _keep_a_process_running(self) -> None:
        while self._wants_more:
            self._processes.append(process := self._new_process())
            await process.live(self._call)
            self._processes.remove(process)

    async def _call(self, process: Process) -> None:
        async def one_run_after_another(habit: Habit | None) -> None:
            while self._wants_more and process.takes_runs:
                await Run(process, self._forest, habit or Habit.draw(process)).perform()
                await self.world.pause(1, 2, 4)

        async with trio.open_nursery() as callers:
            for habit in crowd(process) if self.world.is_crowded else [None] * self._callers_each:
                callers.start_soon(one_run_after_another, habit)
        with suppress(ShuttingDown):
            await process.drain(_HANG_SECONDS)

    async def _interfere(self, tasks: trio.Nursery) -> None:
        while self._wants_more:
            await self.world.pause(7, 10, 13)
            if processes := [process for process in self._processes if process.takes_work]:
                tasks.start_soon(self._act_as_operator, self.world.random.choice(processes))
                tasks.start_soon(self._harm, self.world.random.choice(processes))

    async def _harm(self, process: Process) -> None:
        world = self.world
        for actor in ("context", "metering", "supervisor"):
            if world.draws(f"{actor} crash"):
                process.doom(actor)
        if world.injects("process death"):
            process.die()
        elif world.injects("lost lock"):
            process.record.drop_lock()
        elif world.injects("process paused"):
            process.pause(world.random.choice((1, 12)))
        elif process.takes_runs and world.injects("drain"):
            await process.drain(*world.random.choice(((0,), (0.03,), (5,), (5, 0.2), (30, 0.2), (30, 0.5))))

    async def _act_as_operator(self, process: Process) -> None:
        world, tree = self.world, self._forest.pick()
        with suppress(RecordError, ShuttingDown):
            if tree.parents and world.injects("tightening"):
                account = world.random.choice(tree.parents)[0]
                invoice = self._audit.nodes[account].pools_above(world.now_ms())[0].invoice
                ceiling = world.random.choice((0, invoice // 2, invoice + 50_000, invoice + 200_000, invoice + 500_000))
                await process.budget.tighten(tree.id, account, ceiling)
            if world.has_top_ups and tree.jobs and world.random.random() < 0.6:
                await self._top_up(process, tree)
            if tree.is_allowance and tree.ceiling and world.injects("allowance change"):
                await process.budget.set_allowance(tree.id, world.random.randrange(2 * tree.ceiling), tree.period)
            if tree.is_allowance and tree.ceiling and world.injects("on_loss switched"):
                on_loss = world.random.choice(ON_LOSS)
                await process.budget.set_allowance(tree.id, tree.ceiling, tree.period, on_loss)
            if tree.nested and world.injects("allowance change"):
                account, limit = world.random.choice(tree.nested)
                limit, on_loss = world.random.randrange(2 * limit), world.random.choice(ON_LOSS)
                await process.budget.set_allowance(tree.id, limit, on_loss=on_loss, account=account, may_create=False)
            if world.is_crowded and tree.parents and tree.ceiling:
                pool = self._audit.nodes[tree.id].pools_above(world.now_ms())[0]
                if pool.left < 0.8 * tree.ceiling:
                    await process.budget.set_allowance(tree.id, pool.charged + tree.ceiling, tree.period)
            while self._audit.losses and world.draws("reconciliation"):
                await self._reconcile(process, self._audit.losses.pop())
            if self._audit.excesses and world.draws("reconciliation"):
                bill = self._audit.excesses.popitem()[0]
                word = Reconciliation(bill.pools[0].node.tree, bill.id, None, accepts_excess=True)
                await process.budget.reconcile(
                    [(replace(word, signature=Keys().sign_as_operator(word.statement())), None)]
                )

    async def _top_up(self, process: Process, tree: Tree) -> None:
        """Half the time, callers go on starting under the ceilings that have been replaced."""
        world = self.world
        busy = [job for job in tree.jobs if any(node.holds for node in self._audit.nodes[job[0]].series)]
        account, depth, first = world.random.choice(busy or tree.jobs)
        cap = self._audit.nodes[account].cap = 3 * first
        change = TopUp(self._forest.name("top-up"), world.random.randrange(first // 2, cap), cap)
        try:
            if (await process.budget.top_up(tree.id, account, change)).created:
                world.states["topped up"] += 1
                kept = tree.parents if world.random.random() < 0.5 else []
                tree.parents, tree.refusals = [*kept, (change.account, depth)], 0
        except TopUpRefused as refused:
            world.states[f"top-up refused: {refused.reason}"] += 1

    async def _reconcile(self, process: Process, bill: Bill) -> None:
        """The operator reads the true usage off the invoice, or writes the request off."""
        world, keys, tree = self.world, Keys(), bill.pools[0].node.tree
        attests = bill.usage.is_evidence and (bill.bound == NO_BOUND or world.random.random() < 0.5)
        word = Reconciliation(tree, bill.id, bill.usage if attests else None)
        word = replace(word, signature=keys.sign_as_operator(word.statement()))
        projection = project(Sample(bill.id, bill.model.name, world.now_ms(), bill.usage), keys) if attests else None
        if any(await process.budget.reconcile([(word, projection)])):
            world.states["reconciliation refused"] += 1
        else:
            world.faults["reconciliation"] += 1

    async def _close_the_books(self, process: Process) -> None:
        """A last process, alone with the record, reports on every tree as a user would see it."""
        process.record.reliable = True
        for node in [node for node in self._audit.nodes.values() if node.id == node.tree or node.cap]:
            before_ms = self.world.now_ms()
            cost = (await process.budget.report(node.tree, node.id)).statement.cost
            if node.pools_above(before_ms)[0] is node.pools_above(self.world.now_ms())[0]:
                self._audit.check_cost(node.with_top_ups(before_ms), cost)
            self._audit.check_reopened(node.tree)
        for bill in self._audit.bills.values():
            if bill.state == "held":
                self.world.fail(EVIDENCE, f"{bill.id} is still held, and its owner is gone")
