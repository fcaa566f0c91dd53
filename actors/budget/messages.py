"""The supervisor's messages: what the client asks of it, and what it answers."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from actors.budget.accounts import Loss, Statement
from actors.budget.admission import NotAdmitted, Quote, Refused, Shortfall
from actors.budget.entries import OnLoss, Period, Tags
from actors.budget.policy import Priority
from actors.budget.reserves import RunId
from actors.dispatch.actor import Send
from actors.dispatch.endings import Ending
from actors.metering.projection import Projection
from actors.metering.reconciliation import Reconciliation
from actors.runtime import Answer

# Something to read or write in the same transaction as the ledger. The record's adapter decides the argument's type.
# It may run twice, if a transaction is rolled back. To refuse, it raises an `OrchestratorError` before it writes.
Work = Callable[[Any], Any]
# A write that commits together with a request's ending.
Keep = Callable[[Any, Ending], object]
# Asks the provider, at no cost, for a tighter bound on a request's input tokens. It gives None if there is none.
Count = Callable[[], Awaitable[int | None]]


@dataclass(frozen=True, slots=True)
class Ended:
    """The answer to a request that was admitted, once its ending is durable.

    `shortfall` is set if its output cap was lowered, and `closed` if its ending closed a ceiling. `microusd` is what it
    cost, and None if that is unknown. `loss` is what the ledger then has in its place.
    """

    ending: Ending
    shortfall: Shortfall | None
    closed: Refused | None
    microusd: int | None
    loss: Loss | None = None


@dataclass(frozen=True, slots=True)
class Admit:
    """A request to be admitted. `process` names the lock under which its run began, which we must still hold."""

    request_id: str
    run: RunId
    process: str
    priority: Priority
    quote: Quote
    send: Send
    keep: Keep | None
    answer: Answer[Ended | NotAdmitted]
    count: Count | None = None


@dataclass(frozen=True, slots=True)
class Abandon:
    """A notice that the caller of an `Admit` has gone."""

    tree: str
    request_id: str
    answer: Answer[Ended | NotAdmitted]


@dataclass(frozen=True, slots=True)
class Open:
    """A change that gets or creates an account. One that exists is tightened to `max_microusd`, never widened."""

    parent: str | None
    max_microusd: int | None
    tags: Tags = ()
    follows: str | None = None


@dataclass(frozen=True, slots=True)
class TopUp:
    """A change that opens `account` with a ceiling for the rest of the work. `top_ups.py` has the rules.

    `cap_microusd` is the most that the work may cost under all its ceilings. Unless the account's id `is_keyed`, the
    newest top-up's amount is taken for a repeat of it, until no more than `used_up_at_microusd` is left.
    """

    account: str
    max_microusd: int
    cap_microusd: int | None = None
    is_keyed: bool = False
    used_up_at_microusd: int | None = None


@dataclass(frozen=True, slots=True)
class Tighten:
    """A change that lowers a ceiling, or sets one where there was none."""

    max_microusd: int


@dataclass(frozen=True, slots=True)
class SetAllowance:
    """A change that gets or creates an allowance, whose limit may move either way. Its period and parent can't.

    One that exists keeps what is left out, which for `period` is `...`. A new one is monthly, and counts losses.
    """

    max_microusd: int | None
    period: Period | EllipsisType | None = ...
    on_loss: OnLoss | None = None
    parent: str | None = None
    may_create: bool = True


@dataclass(frozen=True, slots=True)
class Reconcile:
    """A change that records the operator's verdict. `projection` is the price of attested usage."""

    reconciliation: Reconciliation
    projection: Projection | None


Change = Open | TopUp | Tighten | SetAllowance | Reconcile


@dataclass(frozen=True, slots=True)
class AccountReport:
    """The answer to a `Consult`. `lineage` is the account and those above it, and `worked` what the work returned.

    `process` names this process's lock on the record. `in_flight` says, if that was asked, whether a request of the
    account's own has yet to end, in any process. `tags` are those that its requests have from it and from above.
    """

    statement: Statement
    lineage: tuple[str, ...]
    created: bool
    worked: Any
    process: str
    in_flight: bool = False
    tags: Tags = ()


@dataclass(frozen=True, slots=True)
class Consult:
    """A request for a report on an account, after `change` if there is one.

    With `Open` or `TopUp`, `work` runs only if an account is opened. If it raises, the change is not made.
    """

    tree: str
    account: str
    answer: Answer[AccountReport]
    change: Change | None = None
    work: Work | None = None
    run: RunId | None = None
    asks_in_flight: bool = False


@dataclass(frozen=True, slots=True)
class Write:
    """Some work on the rows of `trees`, which are locked for it.

    With no `answer` it outlives a failed commit, so it must be safe to repeat. If it is at fault, its `run` fails.
    """

    trees: tuple[str, ...]
    work: Work
    run: RunId | None = None
    answer: Answer[Any] | None = None


@dataclass(frozen=True, slots=True)
class RunEnded:
    """A notice that a run will make no more requests."""

    run: RunId


@dataclass(frozen=True, slots=True)
class Drain:
    """An order to admit nothing more, which is answered once nothing is in flight.

    With `cut`, what is in flight is stopped, and lost. So is a request that then gets no byte for `silence_seconds`.
    """

    answer: Answer[None]
    cut: bool = False
    silence_seconds: float = math.inf


@dataclass(frozen=True, slots=True)
class Stop:
    """An order to record what is still in flight as lost, and to end."""


Ask = Admit | Abandon | Consult | Write | RunEnded | Drain | Stop
