"""The callers: runs that grow random trees, spend through the budget's client, and now and then fail or walk away."""

import itertools
import math
from dataclasses import dataclass, field
from functools import partial

import trio

from actors.budget.admission import CardExpired, MustWait, NotAdmitted, Quote, Refused
from actors.budget.entries import Period
from actors.budget.messages import Ended
from actors.context.actor import Assemble, Ready
from actors.context.assembly import Assembled, Preamble
from actors.context.history import History
from actors.dispatch.actor import Permit
from actors.dispatch.endings import Ending, Metered
from actors.errors import CallerFault, NoVerifiedCard, RecordError, ShuttingDown, UnverifiedRecord
from actors.messages import Prompt, ToolResult, ToolResults
from actors.ports import Request
from simulation.audit import ALONE, DURABLE, EVIDENCE, HALF_WRITTEN, REPLAY
from simulation.cards import MODELS
from simulation.invoice import Bill
from simulation.process import Process
from simulation.record import Change
from simulation.world import TICK_SECONDS, World

_PREAMBLE = Preamble("Help.")
_RESULTS = ToolResults((ToolResult("1", "look", "x" * 90),))
_SHARES = [model.share for model in MODELS.values()]
_ROOT_CEILINGS = (None, None, 100_000, 300_000, 600_000, 1_500_000, 4_000_000)
_CHILD_CEILINGS = (None, None, None, None, None, 20_000, 60_000, 200_000)
_MAX_DEPTH = 4
_REFUSALS_BEFORE_A_NEW_TREE = 12


@dataclass(slots=True, eq=False)
class Tree:
    """One tree in use. `parents` are the accounts that take children, with their depths."""

    id: str
    ceiling: int | None
    is_allowance: bool = False
    period: Period | None = None
    parents: list[tuple[str, int]] = field(default_factory=list)
    refusals: int = 0


class Forest:
    """The few trees in use. One that mostly refuses makes way for a new one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._names = itertools.count()
        self.trees = [self._plant() for _ in range(world.random.choice((1, 1, 2, 3)))]

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def pick(self) -> Tree:
        index = self._world.random.randrange(len(self.trees))
        if self.trees[index].refusals > _REFUSALS_BEFORE_A_NEW_TREE:
            self.trees[index] = self._plant()
        return self.trees[index]

    def _plant(self) -> Tree:
        random = self._world.random
        ceiling = random.choice(_ROOT_CEILINGS)
        if ceiling and random.random() < 0.3:
            return Tree(self.name("allowance"), ceiling, True, random.choice(("day", "month", None)))
        return Tree(self.name("tree"), ceiling)


class Run:
    """A new session's one run. It may be at fault itself, and must never be failed for another's fault."""

    def __init__(self, process: Process, forest: Forest) -> None:
        self._process = process
        self._world = world = process.world
        self._tree = forest.pick()
        self._id = forest.name("session")
        self._budget = process.budget.new_run(world.random.choice(process.groups))
        self._endpoint = world.random.choices(process.endpoints, _SHARES)[0]
        self._cap = world.random.choice((100, 300, 1_000, 1_000, 3_000))
        self._is_at_fault = False
        self._has_bad_write = False

    async def perform(self) -> None:
        world, process, completed = self._world, self._process, False
        seconds = world.random.randrange(30) * TICK_SECONDS if world.draws("cancel") else math.inf
        self._task = trio.lowlevel.current_task()
        try:
            with trio.move_on_after(seconds) as scope:
                await self._open()
                completed = await self._converse()
            world.faults["cancel"] += scope.cancelled_caught
        except (RecordError, ShuttingDown, CallerFault) as error:
            world.states[f"caller got {type(error).__name__}"] += 1
            if isinstance(error, CallerFault) and not self._is_at_fault and "Encoding" not in str(error):
                world.fail(ALONE, f"{self._id} did no wrong, and was told: {error}")
        except UnverifiedRecord as error:
            world.fail(REPLAY, str(error))
        finally:
            self._budget.end(lambda change: change.notes.append(self._id), completed=completed)
            if self._budget.process and process.budget.is_open:
                process.notes.append(self._id)

    async def _open(self) -> None:
        tree, random, budget = self._tree, self._world.random, self._process.budget
        if not tree.parents:
            if tree.is_allowance and tree.ceiling:
                await budget.set_allowance(tree.id, tree.ceiling, tree.period)
            else:
                await budget.open_account(tree.id, tree.id, max_microusd=tree.ceiling)
            tree.parents.append((tree.id, 1))
        parent, depth = random.choice(tree.parents)
        await budget.open_account(tree.id, self._id, parent=parent, max_microusd=random.choice(_CHILD_CEILINGS))
        if depth + 1 < _MAX_DEPTH and random.random() < 0.2:
            tree.parents.append((self._id, depth + 1))
        await self._budget.begin(tree.id, self._id)

    async def _converse(self) -> bool:
        world = self._world
        history = History(None, Prompt("p" * world.random.choice((10, 200))))
        for _ in range(world.random.choice((1, 3, 6, 10))):
            verdict = await self._ask(history)
            if isinstance(verdict, CardExpired):
                world.faults["card expiry"] += 1
                continue
            if not isinstance(verdict, Ended):
                world.states[f"refused: {verdict.reason}"] += 1
                self._tree.refusals += 1
                return False
            if isinstance(verdict.ending, Metered):
                history = History(History(history, verdict.ending.reply), _RESULTS)
            await world.pause(0, 0, 0, 1, 4)
            for fault in ("write raises", "write is refused at the flush"):
                if world.injects(fault):
                    self._is_at_fault = self._has_bad_write = True
                    self._budget.write(partial(self._write_badly, fault))
        return True

    def _write_badly(self, fault: str, change: Change) -> None:
        change.notes.append(HALF_WRITTEN)
        if fault == "write raises":
            raise self._world.fault()
        change.is_poisoned = True

    async def _ask(self, history: History) -> Ended | NotAdmitted:
        process, endpoint, world = self._process, self._endpoint, self._world
        ready = await process.context.ask(Assemble(endpoint, _PREAMBLE, history, None, None, cache=False))
        assert isinstance(ready, Ready)
        try:
            terms = process.budget.terms(endpoint.route)
        except NoVerifiedCard:
            terms = None
        input_bound = ready.request.input_bound_tokens(None) if terms and not endpoint.unbounded else None
        if world.injects("quote makes no sense"):
            self._is_at_fault, input_bound = True, 2**70
        bill = process.audit.asking[self._id] = Bill("", process.name, self._budget.process, self._id, endpoint.model)
        can_be_stored = not world.draws("reply can't be stored")
        world.states["asked"] += 1
        try:
            verdict = await self._budget.spend(
                Quote(endpoint.route, terms, input_bound, self._cap, patience_ms=1_500),
                partial(self._send, ready.request),
                keep=partial(self._keep, bill, can_be_stored),
                on_notice=self._hear,
            )
        except trio.Cancelled:
            world.states["caller left " + ("in flight" if bill.sent else "before the first byte")] += 1
            raise
        except CallerFault:
            if bill.state == "held":
                world.fail(ALONE, f"{self._id} was failed before the cost of {bill.id} was booked")
            raise
        self._check(bill, verdict)
        return verdict

    async def _send(self, request: Assembled, permit: Permit) -> Ending:
        if permit.request_id not in self._process.audit.bills:
            self._world.fail(DURABLE, f"{permit.request_id} was started with no hold in the record")
        if self._has_bad_write:
            self._world.fail(ALONE, f"{permit.request_id} was started after a write of its run had failed")
        self._world.states["output cap lowered"] += bool(permit.lowered_by)
        encoded = Request(permit.request_id, request.head, request.messages(), permit.max_output_tokens)
        return await self._endpoint.send(encoded, _Progress(permit))

    def _keep(self, bill: Bill, can_be_stored: bool, change: Change, ending: Ending) -> None:
        if isinstance(ending, Metered):
            change.replies.append(bill.id)
            if not can_be_stored:
                self._is_at_fault = True
                self._world.faults["reply can't be stored"] += 1
                change.notes.append(HALF_WRITTEN)
                raise self._world.fault()

    def _hear(self, notice: MustWait | str) -> None:
        world = self._world
        if trio.lowlevel.current_task() is not self._task:
            world.fail(ALONE, f"the listener of {self._id} ran on another task")
        if isinstance(notice, MustWait):
            world.states["waited at the root" if notice.ceiling == self._tree.id else "waited at a lower ceiling"] += 1
        if world.injects("listener raises"):
            self._is_at_fault = True
            raise world.fault()

    def _check(self, bill: Bill, verdict: Ended | NotAdmitted) -> None:
        if isinstance(verdict, Refused) and verdict.reason == "unverified_record":
            self._world.fail(REPLAY, verdict.cause)
        if bill.state == "held" or (isinstance(verdict, NotAdmitted) and bill.sent):
            self._world.fail(EVIDENCE, f"{bill.id} was answered with {type(verdict).__name__} while {bill.state}")
        if bill.ending == "metered" and bill.id not in self._process.disk.replies:
            self._world.fail(EVIDENCE, f"the reply to {bill.id} was paid for and not stored")


class _Progress:
    """A permit as the provider's port takes it, with text going to the caller as notices."""

    def __init__(self, permit: Permit) -> None:
        self.sending, self.answering, self.text = permit.sending, permit.answering, permit.notify
        self.receiving = permit.receiving
