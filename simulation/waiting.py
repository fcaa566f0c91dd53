"""The checks on waiting. They see who asks, what is admitted and what the provider does, and none of the queues.

A request is passed over when a run that began after it asked is started with money or a slot that it waits for. Older
runs may go first, since they are few and each of them ends. So a limit on passes in a row is a limit on the whole wait.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import trio

from actors.budget.entries import Demanded
from simulation.cards import Model
from simulation.checks import QUIET, STALLS, STARVES
from simulation.invoice import Bill, Node, Pool
from simulation.world import World

# Others may use spare room until a waiter's process next looks, so a few quick passes are no fault.
MAX_PASSES = 30
MAX_PASSED_SECONDS = 3
MAX_STALL_SECONDS = 2
# For the reserves of stuck runs to expire, or the demands of a stopped process to lapse.
_LAPSE_SECONDS = 6
_FORECAST_PER_SPENT = 20
_HOLDS_BEFORE_A_REPLY = 8
# Fewer than the kernel's, which may take endings in another order.
_LOSSES_BEFORE_REST = 3


@dataclass(slots=True, eq=False)
class Host:
    """What can keep one process's requests back, apart from money.

    Until `silent_until`, a pause, a crash or a failed commit kept it from withdrawing its demands.
    """

    max_in_flight: int
    paused_until: float = -1
    silent_until: float = -math.inf
    admitted: dict[str, list[Bill]] = field(default_factory=lambda: defaultdict(list))
    rests_until: dict[str, float] = field(default_factory=dict)
    losses_in_a_row: Counter[str] = field(default_factory=Counter)

    def rest(self, model: Model, seconds: float) -> None:
        heard_at = max(trio.current_time(), self.paused_until) + 0.5
        self.rests_until[model.name] = max(self.rests_until.get(model.name, 0), heard_at + seconds)

    def may_rest(self, model: Model) -> bool:
        is_failing = self.losses_in_a_row[model.name] >= _LOSSES_BEFORE_REST
        return is_failing or trio.current_time() < self.rests_until.get(model.name, 0)

    def is_full(self, model: Model) -> bool:
        bills = self.admitted[model.endpoint]
        if len(bills) >= self.max_in_flight:
            bills[:] = [bill for bill in bills if bill.state == "held" or bill.is_running]
        return len(bills) >= self.max_in_flight


@dataclass(slots=True, eq=False)
class Caller:
    """One open run. Work that is handed down is `born` when the run above it was."""

    host: Host
    lineage: list[Node]
    born: int
    has_started: bool = False
    spent_microusd: int = 0
    worst_microusd: int = 0
    is_stuck: bool = False

    @property
    def tree(self) -> str:
        return self.lineage[0].tree


@dataclass(slots=True, eq=False)
class _Wait:
    """A request that is neither admitted nor refused. Its `number` orders it among the births of runs."""

    bill: Bill
    caller: Caller
    number: int
    asked_at: float
    excused_at: float
    passes: int = 0
    first_passed_at: float = 0
    lapsing_claims: set[object] = field(default_factory=set)


class Waits:
    """The open runs and waiting requests of one seed, each by its account.

    `demands_in` gives the demands that stand in a tree, of the processes that are alive.
    """

    def __init__(self, world: World, demands_in: Callable[[str], Iterable[Demanded]]) -> None:
        self.callers: dict[str, Caller] = {}
        self.hosts: dict[str, Host] = {}
        self._world = world
        self._demands_in = demands_in
        self._waits: dict[str, _Wait] = {}
        self._numbers = itertools.count()
        self._moved_at: dict[str, float] = {}
        self._idle_entries: dict[str, tuple[float, Counter[str]]] = {}

    def is_any_older(self, instant: float) -> bool:
        """Whether a request has waited since then, other than for its own process or for a token count."""
        return any(wait.asked_at <= instant and not self._is_away(wait) for wait in self._waits.values())

    def next_number(self) -> int:
        return next(self._numbers)

    def began(self, host: Host, node: Node, born: int) -> Caller:
        lineage = [pool.node for pool in node.pools_above(self._world.now_ms())]
        parents = [self.callers.get(each.id) for each in lineage if each.id not in self._waits]
        above = [each.born for each in parents if each and each.host is host]
        caller = self.callers[node.id] = Caller(host, lineage, min([born, *above]))
        return caller

    def asked(self, bill: Bill) -> None:
        caller, now = self.callers[bill.account], trio.current_time()
        caller.worst_microusd = bill.worst_microusd(bill.input_bound or 0, bill.cap)
        self._waits[bill.account] = _Wait(bill, caller, self.next_number(), now, now)
        self.stirred(caller.tree)

    def is_waiting(self, bill: Bill) -> bool:
        return bill.account in self._waits and self._waits[bill.account].bill is bill

    def left(self, account: str) -> None:
        if wait := self._waits.pop(account, None):
            self.stirred(wait.caller.tree)

    def stirred(self, tree: str) -> None:
        """Something has happened that may change a demand."""
        self._idle_entries.pop(tree, None)

    def route_changed(self, bill: Bill) -> None:
        """A request began or ended, so those that share its slots may join a ceiling's queue or leave it."""
        for wait in self._waits.values() if self._idle_entries else ():
            if (wait.bill.process, wait.bill.model.endpoint) == (bill.process, bill.model.endpoint):
                self.stirred(wait.caller.tree)

    def moved(self, tree: str) -> None:
        self._moved_at[tree] = trio.current_time()
        self.stirred(tree)

    def demanded(self, tree: str, process: str) -> None:
        since, entries = self._idle_entries.setdefault(tree, (trio.current_time(), Counter()))
        entries[process] += 1
        self._world.states["demand written"] += 1
        movers = sum(wait.caller.tree == tree and wait.bill.process == process for wait in self._waits.values())
        if entries[process] > 8 + movers + 2 * (trio.current_time() - since):  # Each may move up to another ceiling.
            self._world.fail(QUIET, f"{process} wrote {entries[process]} demands while nothing happened in {tree}")

    def admitted(self, bill: Bill) -> None:
        host = self.hosts[bill.process]
        host.admitted[bill.model.endpoint].append(bill)
        self.route_changed(bill)
        if not (own := self._waits.pop(bill.account, None)):
            return
        starts_run, own.caller.has_started = not own.caller.has_started, True
        working = [each for account, each in self.callers.items() if each.has_started and account not in self._waits]
        in_use = {node for each in working for node in each.lineage} if starts_run and self._waits else set()
        for wait in self._waits.values():
            if own.caller.born < wait.number:
                if wait.caller.host is host:
                    wait.passes = 0
            elif starts_run and self._competes(wait, bill, in_use):
                self._pass_over(wait, working)

    def check_stalls(self) -> None:
        now = trio.current_time()
        for wait in self._waits.values():
            tree, bill = wait.caller.tree, wait.bill
            still_since = max(wait.asked_at, self._moved_at.get(tree, 0), wait.caller.host.paused_until)
            if (
                now - still_since < 0.5
                or self._is_away(wait)
                or self._waits_for_route(wait)
                or (self._claims_that_lapse(tree) and now - self._lapsing_since(tree, still_since) < _LAPSE_SECONDS)
                or not self._has_room(wait)
            ):
                wait.excused_at = now
            elif now - wait.excused_at > MAX_STALL_SECONDS:
                self._world.fail(STALLS, f"{bill.account} could go, and {tree} has been still since {still_since:.2f}")

    def _pass_over(self, wait: _Wait, working: list[Caller]) -> None:
        now, bill = trio.current_time(), wait.bill
        if self._is_away(wait) or wait.caller.host.may_rest(bill.model):
            wait.passes = 0
            return
        if not wait.passes:
            wait.first_passed_at, wait.lapsing_claims = now, set()
        wait.passes += 1
        wait.lapsing_claims |= self._claims_that_lapse(wait.caller.tree)
        self._world.states["waiter passed over"] += 1
        seconds = now - wait.first_passed_at
        if wait.passes <= MAX_PASSES or seconds <= MAX_PASSED_SECONDS:
            return
        # An older run of its process that is in a request or a tool has a reserve, which it must leave.
        if any(each.host is wait.caller.host and each.born < wait.number for each in working):
            wait.passes = 0
        elif seconds > MAX_PASSED_SECONDS + _LAPSE_SECONDS * len(wait.lapsing_claims):
            self._world.fail(STARVES, f"{bill.account} was passed by {wait.passes} new runs in {seconds:.2f} s")

    def _competes(self, wait: _Wait, admitted: Bill, in_use: set[Node]) -> bool:
        bill = wait.bill
        if wait.caller.host.is_full(bill.model):
            return (admitted.process, admitted.model.endpoint) == (bill.process, bill.model.endpoint)
        # Work elsewhere in the tree is no rival while a lower ceiling is in use.
        ceilings = (node for node in wait.caller.lineage if node.limit is not None)
        busy = next((node for node in ceilings if node.holds or node in in_use), None)
        return any(pool.node is busy for pool in admitted.ceilings)

    def _is_away(self, wait: _Wait) -> bool:
        return wait.bill.count == "running" or trio.current_time() <= wait.caller.host.paused_until

    def _waits_for_route(self, wait: _Wait) -> bool:
        return wait.caller.host.may_rest(wait.bill.model) or wait.caller.host.is_full(wait.bill.model)

    def _claims_that_lapse(self, tree: str) -> set[object]:
        """One claim for each silent process, and one for all the runs that are stuck."""
        claims: set[object] = {each.process for each in self._silent_demands(tree)}
        self._world.states["waited for a silent process's turn to lapse"] += bool(claims)
        if any(caller.is_stuck and caller.tree == tree for caller in self.callers.values()):
            claims.add("stuck runs")
        return claims

    def _lapsing_since(self, tree: str, still_since: float) -> float:
        """A process may renew its demands in a tree where nothing moves, and only then fall silent."""
        return max([still_since, *(self._world.instant(each.at_ms) for each in self._silent_demands(tree))])

    def _silent_demands(self, tree: str) -> list[Demanded]:
        return [
            each
            for each in self._demands_in(tree)
            if self.hosts[each.process.rstrip("+")].silent_until >= self._world.instant(each.at_ms)
        ]

    def _has_room(self, wait: _Wait) -> bool:
        """Whether each ceiling over it holds nothing, or has room for it and for all that other runs could claim."""
        if any(
            bill.is_running and bill.state != "held" for bill in itertools.chain(*wait.caller.host.admitted.values())
        ):
            return False  # A lost lock has ended its hold, but its run is still under way.
        ceilings = wait.caller.lineage[0].ceilings_above(self._world.now_ms())
        return all(not pool.node.holds or pool.held + self._claims(pool) <= pool.left for pool in ceilings)

    def _claims(self, pool: Pool) -> int:
        """A request that waits for its route has none, and nor has a paused process."""
        microusd = 0
        for account, caller in self.callers.items():
            wait = self._waits.get(account)
            if pool.node in caller.lineage and trio.current_time() > caller.host.paused_until:
                if not wait:
                    holds = 2 if caller.spent_microusd else _HOLDS_BEFORE_A_REPLY
                    microusd += holds * caller.worst_microusd + _FORECAST_PER_SPENT * caller.spent_microusd
                elif not caller.host.is_full(wait.bill.model):
                    microusd += 2 * caller.worst_microusd
        return microusd
