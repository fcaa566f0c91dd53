"""The callers: runs that grow random trees, ask for replies, retry, and now and then walk away."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from actors.budget.admission import CardExpired, NotAdmitted, Refused
from actors.budget.messages import Abandon, Admit, Ended, Open, RunEnded, SetAllowance, Write
from actors.context.actor import Assemble, Ready
from actors.context.assembly import Preamble
from actors.context.history import History
from actors.dispatch.endings import Metered
from actors.errors import NoVerifiedCard, RecordError, ShuttingDown, UnverifiedRecord
from actors.messages import Prompt, Reply, ToolResult, ToolResults
from actors.runtime import Answer
from simulation.audit import EVIDENCE, REPLAY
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
    """`parents` are the accounts that take children, with their depths."""

    id: str
    genesis: Open | SetAllowance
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
            return Tree(self.name("allowance"), SetAllowance(ceiling, random.choice(("day", "month", None))))
        return Tree(self.name("tree"), Open(None, ceiling))


class Run:
    """A new session's one run. It is its own requests' `Watcher`."""

    def __init__(self, process: Process, forest: Forest) -> None:
        self._process = process
        self._forest = forest
        self._world = world = process.world
        self._tree = forest.pick()
        self._id = forest.name("session")
        self._rank = next(process.ranks)
        self._owner = process.record.owner
        self._endpoint = world.random.choices(process.endpoints, _SHARES)[0]
        self._cap = world.random.choice((100, 300, 1_000, 1_000, 3_000))

    async def perform(self) -> None:
        world, process = self._world, self._process
        seconds = world.random.randrange(30) * TICK_SECONDS if world.draws("cancel") else math.inf
        try:
            with trio.move_on_after(seconds) as scope:
                await self._open()
                await self._converse()
            world.faults["cancel"] += scope.cancelled_caught
        except (RecordError, ShuttingDown, UnicodeError) as error:
            world.states[f"caller got {type(error).__name__}"] += 1
        except UnverifiedRecord as error:
            world.fail(REPLAY, str(error))
        finally:
            with suppress(ShuttingDown):
                process.mailbox.post(Write(lambda change: change.notes.append(self._id)))
                process.mailbox.post(RunEnded(self._tree.id, self._id))
                process.notes.append(self._id)

    def waiting(self, ceiling: str) -> None:
        self._process.tripwire()
        self._world.states["waited at the root" if ceiling == self._tree.id else "waited at a lower ceiling"] += 1

    def lowered(self, ceiling: str, max_output_tokens: int) -> None:
        self._process.tripwire()
        self._world.states["output cap lowered"] += 1

    def admitted(self, max_output_tokens: int, bound_microusd: int | None) -> None:
        pass

    def answering(self) -> None:
        pass

    def text(self, delta: str) -> None:
        pass

    async def _open(self) -> None:
        tree, random = self._tree, self._world.random
        if not tree.parents:
            await self._process.consult(tree.id, tree.id, tree.genesis)
            tree.parents.append((tree.id, 1))
        parent, depth = random.choice(tree.parents)
        await self._process.consult(tree.id, self._id, Open(parent, random.choice(_CHILD_CEILINGS)))
        if depth + 1 < _MAX_DEPTH and random.random() < 0.2:
            tree.parents.append((self._id, depth + 1))

    async def _converse(self) -> None:
        world = self._world
        history = History(None, Prompt("p" * world.random.choice((10, 200))))
        for turn in range(world.random.choice((1, 3, 6, 10))):
            verdict = await self._ask(history, starts_run=turn == 0)
            if isinstance(verdict, CardExpired):
                world.faults["card expiry"] += 1
                continue
            if not isinstance(verdict, Ended):
                world.states[f"refused: {verdict.reason}"] += 1
                self._tree.refusals += 1
                return
            if isinstance(verdict.ending, Metered):
                history = History(History(history, verdict.ending.reply), _RESULTS)
            await world.pause(0, 0, 0, 1, 4)

    async def _ask(self, history: History, *, starts_run: bool) -> Ended | NotAdmitted:
        process, endpoint = self._process, self._endpoint
        ready = await process.context.ask(Assemble(endpoint, _PREAMBLE, history, None, None, cache=False))
        assert isinstance(ready, Ready)
        try:
            terms = process.cards.terms(endpoint.route, self._world.now_ms())
        except NoVerifiedCard:
            terms = None
        bill = Bill(self._forest.name("request"), process.name, self._owner, self._id, endpoint.model)
        process.audit.bills[bill.id] = bill

        def keep(change: Change, reply: Reply) -> None:
            change.replies.append(bill.id)

        is_replaced = self._world.random.random() < 0.005

        def card_stands() -> bool:
            self._world.faults["card replaced"] += is_replaced
            return not is_replaced

        admit = Admit(
            request_id=bill.id,
            tree=self._tree.id,
            account=self._id,
            owner=self._owner,
            rank=self._rank,
            starts_run=starts_run,
            provider=endpoint,
            terms=terms,
            request=ready.request,
            input_bound_tokens=ready.request.input_bound_tokens(None) if terms and not endpoint.unbounded else None,
            max_output_tokens=self._cap,
            patience_ms=1_500,
            watcher=self,
            keep=keep,
            answer=Answer(),
            card_stands=card_stands,
            expects_microusd=self._world.random.choice((None, None, None, 0, 20_000)),
        )
        process.mailbox.post(admit)
        self._world.states["asked"] += 1
        try:
            verdict = await admit.answer.receive()
        finally:
            if admit.answer.abandoned and process.mailbox.is_open:
                self._world.states["caller left " + ("in flight" if bill.sent else "before the first byte")] += 1
                process.mailbox.post(Abandon(admit.tree, bill.id))
        self._check(bill, verdict)
        return verdict

    def _check(self, bill: Bill, verdict: Ended | NotAdmitted) -> None:
        if isinstance(verdict, Refused) and verdict.reason == "unverified_record":
            self._world.fail(REPLAY, verdict.cause)
        if bill.state == "held" or (isinstance(verdict, NotAdmitted) and bill.sent):
            self._world.fail(EVIDENCE, f"{bill.id} was answered with {type(verdict).__name__} while {bill.state}")
        if bill.ending == "metered" and bill.id not in self._process.disk.replies:
            self._world.fail(EVIDENCE, f"the reply to {bill.id} was paid for and not stored")
