"""What a report holds. Every amount is one that the ledger stored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from actors.budget.accounts import ClosedReason
from actors.budget.entries import Period
from actors.cost import Cost, KnownCost, add_costs, known_microusd
from actors.money import to_usd
from actors.usage import NO_USAGE, Usage
from orchestrator.ids import ALLOWANCE_PREFIX, allowance_key, api_key_name
from orchestrator.result import Ceiling


@dataclass(frozen=True, slots=True)
class Share:
    """The cost and usage of some requests together.

    `usage` covers those that reported any, and the saving those that were priced.
    """

    cost: Cost
    usage: Usage = NO_USAGE
    requests: int = 0
    priced_requests: int = 0
    unknown_requests: int = 0
    cache_saved_microusd: int = 0

    @property
    def cache_saved_usd(self) -> Decimal | None:
        """What caching saved: negative if writes cost more than reads saved, None if the cost is unknown and nothing
        was priced."""
        return to_usd(self.cache_saved_microusd) if self.priced_requests or self.cost.status == "known" else None

    def __add__(self, other: "Share") -> "Share":
        return Share(
            add_costs(self.cost, other.cost),
            self.usage + other.usage,
            self.requests + other.requests,
            self.priced_requests + other.priced_requests,
            self.unknown_requests + other.unknown_requests,
            self.cache_saved_microusd + other.cache_saved_microusd,
        )


NOTHING = Share(KnownCost(0))


@dataclass(slots=True)
class RequestLine:
    """One request in a report.

    From its admission to its first ending. `why` says what became of one that was not simply booked.
    """

    id: str
    account: str
    model: str
    started_at_ms: int
    bound_microusd: int | None
    share: Share
    ended_at_ms: int | None = None
    state: Literal["in_flight", "booked", "released", "lost", "unpriced"] = "in_flight"
    why: str = ""
    written_off: bool = False


@dataclass(frozen=True, slots=True)
class AccountLine:
    """A session, a gateway, a group of sessions, an allowance or an API key. `total` is `own` and all below.

    Only a session and a gateway have an `agent`, and only an allowance has a `period`.
    """

    id: str
    parent: str | None
    agent: str | None
    state: str | None
    opened_at_ms: int
    max_usd: Decimal | None
    own: Share
    total: Share
    period: Period | None = None
    is_gateway: bool = False

    @property
    def kind(self) -> str:
        return "gateway" if self.is_gateway else self.id.partition(":")[0] if ":" in self.id else "session"

    @property
    def name(self) -> str | None:
        """An allowance's key, or an API key's name."""
        return allowance_key(self.id) if self.kind == "allowance" else api_key_name(self.id)


@dataclass(frozen=True, slots=True)
class Level:
    """What stood against the ceiling from `at_ms` on. Losses count at their holds; `lost` is those not written off."""

    at_ms: int
    max_microusd: int | None
    spent_microusd: int
    written_off_microusd: int
    lost_microusd: int
    held_microusd: int
    closed: ClosedReason | None

    @property
    def top_microusd(self) -> int:
        return self.spent_microusd + self.written_off_microusd + self.lost_microusd + self.held_microusd


@dataclass(frozen=True, slots=True)
class CeilingEvent:
    """Something that happened to a ceiling. `microusd` is the new ceiling, or the bound that was written off.

    After a top-up, the ceiling is the most that the whole job can cost.
    """

    at_ms: int
    kind: Literal["set", "tightened", "raised", "topped_up", "closed", "reopened", "written_off"]
    microusd: int | None = None
    reason: ClosedReason | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Figures:
    """All that a report shows. With a `problem` the record is unverified, and there is no figure.

    `ceiling` is the account's own or the nearest above. `levels` and `events` follow all that is charged to it.
    `ceilings_above` are the others over it, nearest first.
    An allowance's report covers all its periods. `accounts` has parents before their children.

    The report of a session under an allowance `is_excerpt`: other sessions' entries were not read. So where `ceiling`
    is an allowance's, `levels` and `events` follow the session alone.
    """

    id: str
    problem: str | None
    total: Share
    entries: int = 0
    until_ms: int = 0
    ceiling: Ceiling | None = None
    by_agent: tuple[tuple[str, Share], ...] = ()
    by_model: tuple[tuple[str, Share], ...] = ()
    by_period: tuple[tuple[str, Share], ...] = ()
    accounts: tuple[AccountLine, ...] = ()
    requests: tuple[RequestLine, ...] = ()
    levels: tuple[Level, ...] = ()
    events: tuple[CeilingEvent, ...] = ()
    ceilings_above: tuple[Ceiling, ...] = ()
    is_excerpt: bool = False

    def __repr__(self) -> str:
        return f"<Report {self.id}>"

    @property
    def cost(self) -> Cost:
        return self.total.cost

    @property
    def charts_ceiling(self) -> bool:
        """Whether `levels` are those of `ceiling`."""
        return self.ceiling is not None and not (self.is_excerpt and self.ceiling.id.startswith(ALLOWANCE_PREFIX))

    @property
    def unknown_requests(self) -> list[RequestLine]:
        """The requests whose cost is unknown, with those that are written off last."""
        unknown = (request for request in self.requests if request.share.unknown_requests)
        return sorted(unknown, key=lambda request: request.written_off)


def grouped(shares: Iterable[tuple[str, Share]]) -> dict[str, Share]:
    groups: dict[str, Share] = {}
    for name, share in shares:
        groups[name] = groups[name] + share if name in groups else share
    return groups


def dearest_first(shares: Iterable[tuple[str, Share]]) -> tuple[tuple[str, Share], ...]:
    return tuple(sorted(grouped(shares).items(), key=lambda group: (-known_microusd(group[1].cost), group[0])))


def shortened(shares: Sequence[tuple[str, Share]], limit: int) -> list[tuple[str, Share]]:
    """The first `limit`, and then one for the rest."""
    rest = shares[limit:]
    return [*shares[:limit], *([(f"{len(rest):,} more", sum((share for _, share in rest), NOTHING))] if rest else [])]
