"""What really happened to each request and what it really cost, kept apart from the kernel and sharing no code."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from actors.usage import NO_USAGE, Usage
from simulation.cards import Model

State = Literal["asked", "held", "lost", "written off", "booked", "released"]
NO_BOUND = 10**18


@dataclass(slots=True, eq=False)
class Node:
    """An account."""

    id: str
    tree: str
    parent: "Node | None"
    limit: int | None
    period: str | None
    pools: dict[object, "Pool"] = field(default_factory=dict)

    def pools_above(self, at_ms: int) -> list["Pool"]:
        key: object = None
        if self.period:
            day = datetime.fromtimestamp(at_ms // 1000, UTC).date()
            key = day if self.period == "day" else day.replace(day=1)
        if key not in self.pools:
            self.pools[key] = Pool(self, at_ms)
        return [self.pools[key], *(self.parent.pools_above(at_ms) if self.parent else ())]


@dataclass(slots=True, eq=False)
class Pool:
    """One account in the period of `at_ms`. Amounts are micro-USD.

    `excess` is the part of the invoice for which the provider broke the bound, which no ceiling promises to stop.
    `committed` is what the entries say is spent, held or written off. `unbooked_losses` are not in the entries yet.
    """

    node: Node
    at_ms: int
    invoice: int = 0
    excess: int = 0
    committed: int = 0
    closing_requests: int = 0
    excesses: set[str] = field(default_factory=set)
    limit_at_last_admission: int | None = None
    unbooked_losses: dict["Bill", float] = field(default_factory=dict)

    @property
    def closed(self) -> bool:
        return bool(self.closing_requests or self.excesses)


@dataclass(slots=True, eq=False)
class Bill:
    """One request. `state` follows the record; the fields from `sent` on follow the provider."""

    id: str
    process: str
    owner: str
    account: str
    model: Model
    state: State = "asked"
    bound: int = 0
    committed: int = 0
    closes: bool = False
    pools: list[Pool] = field(default_factory=list)
    ceilings: list[Pool] = field(default_factory=list)
    barred: tuple[float, str] | None = None

    sent: bool = False
    usage: Usage = NO_USAGE
    ending: Literal["metered", "free", "lost"] | None = None

    def become(self, state: State, committed: int) -> None:
        closes = state == "lost" if self.model.carded else state != "released"
        for pool in self.pools:
            pool.committed += committed - self.committed
            pool.closing_requests += closes - self.closes
            pool.unbooked_losses.pop(self, None)
        self.state, self.committed, self.closes = state, committed, closes
