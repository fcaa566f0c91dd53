"""The supervisor's messages: what it is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from actors.budget.accounts import Statement
from actors.budget.admission import NotAdmitted, Refused
from actors.budget.entries import Period
from actors.context.assembly import Assembled
from actors.dispatch.endings import Ending
from actors.messages import Reply
from actors.metering.projection import Projection, Terms
from actors.metering.reconciliation import Reconciliation
from actors.ports import Provider
from actors.runtime import Answer

# Something to read or write in the same transaction as the ledger. The record's adapter decides the argument's type.
Work = Callable[[Any], Any]


class Watcher(Protocol):
    """Hears how a request is getting on. No method blocks."""

    def waiting(self, ceiling: str) -> None: ...

    def lowered(self, ceiling: str, max_output_tokens: int) -> None: ...

    def admitted(self, max_output_tokens: int, bound_microusd: int | None) -> None: ...

    def answering(self) -> None: ...

    def text(self, delta: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Ended:
    """A request left, and its ending is durable. `closed` is set if that ending closed a ceiling."""

    ending: Ending
    lowered_by: str | None
    closed: Refused | None
    microusd: int | None


@dataclass(frozen=True, slots=True)
class Admit:
    """`rank` orders runs by age. `starts_run` marks a run that has paid for nothing yet, and yields to the rest.

    Of runs that are equally old, the one with the most `progress_microusd` goes first.
    `owner` is the lock under which the run began; once that is lost, the run sends nothing more.
    `keep` stores a whole reply in the transaction that books it, even if its caller has gone.
    `patience_ms` is how long a resting route may take.
    `card_stands` says whether `terms` still apply. `expects_microusd` is a fan-out's child's guess at the rest of its
    run, for which it keeps room from other such children.
    """

    request_id: str
    tree: str
    account: str
    owner: str
    rank: int
    starts_run: bool
    provider: Provider
    terms: Terms | None
    request: Assembled
    input_bound_tokens: int | None
    max_output_tokens: int
    patience_ms: int
    watcher: Watcher
    keep: Callable[[Any, Reply], None]
    answer: Answer[Ended | NotAdmitted]
    card_stands: Callable[[], bool] = lambda: True
    expects_microusd: int | None = None
    progress_microusd: int = 0


@dataclass(frozen=True, slots=True)
class Abandon:
    """The caller of an `Admit` has gone."""

    tree: str
    request_id: str


@dataclass(frozen=True, slots=True)
class Open:
    """Get or create an account. One that exists is tightened to `max_microusd`, never widened."""

    parent: str | None
    max_microusd: int | None


@dataclass(frozen=True, slots=True)
class Tighten:
    max_microusd: int


@dataclass(frozen=True, slots=True)
class SetAllowance:
    """Get or create a tree's root, whose limit may move either way."""

    max_microusd: int
    period: Period | None


@dataclass(frozen=True, slots=True)
class Reconcile:
    """`projection` is the price of attested usage."""

    reconciliation: Reconciliation
    projection: Projection | None


@dataclass(frozen=True, slots=True)
class AccountReport:
    """`lineage` is the account and those above it. `worked` is what the ask's work returned.

    `in_flight` says, if that was asked, whether a request of the account's own has yet to end, in any process.
    """

    statement: Statement
    lineage: tuple[str, ...]
    created: bool
    worked: Any
    in_flight: bool = False


@dataclass(frozen=True, slots=True)
class Consult:
    """AccountReport on an account, after `change` if there is one.

    With `Open`, `work` runs only if the account is new. If it raises, the change is not made.
    """

    tree: str
    account: str
    answer: Answer[AccountReport]
    change: Open | Tighten | SetAllowance | Reconcile | None = None
    work: Work | None = None
    asks_in_flight: bool = False


@dataclass(frozen=True, slots=True)
class Write:
    """Unlike a `Consult`, this outlives a failed commit, so `work` must be safe to repeat. `tree` is locked for it."""

    work: Work
    tree: str = ""


@dataclass(frozen=True, slots=True)
class RunEnded:
    tree: str
    account: str


@dataclass(frozen=True, slots=True)
class Drain:
    """Admit nothing more, and answer once nothing is in flight. With `cut`, what is in flight is stopped, and lost."""

    answer: Answer[None]
    cut: bool = False


@dataclass(frozen=True, slots=True)
class Stop:
    """Record what is still in flight as lost, and end."""


Ask = Admit | Abandon | Consult | Write | RunEnded | Drain | Stop
