"""Faults to plant in the kernel, by patching it at run time, to show that every check can fail."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from actors.budget.accounts import Loss, Totals
from actors.budget.cycle import Cycle, _CycleWork
from actors.budget.entries import Held
from actors.budget.ledger import Ledger
from actors.budget.reserves import RunId
from actors.budget.stored_ledger import StoredLedger
from actors.budget.supervisor import Supervisor
from actors.budget.throttle import Throttle
from actors.errors import RecordError
from actors.runtime import Answer
from simulation import audit
from simulation.episode import Outcome, simulate

MAX_SEEDS = 50


@dataclass(frozen=True, slots=True)
class Plant:
    """A fault to plant, and the check that must catch it.

    `faulty` takes the place of `method`, and gets the real one as its first argument.
    """

    name: str
    check: str
    owner: type
    method: str
    faulty: Callable[..., Any]

    def hunt(self, first_seed: int) -> Outcome | None:
        """The first seed on which the expected check fails."""
        real = getattr(self.owner, self.method)
        with patch.object(self.owner, self.method, lambda *arguments: self.faulty(real, *arguments)):
            outcomes = map(simulate, range(first_seed, first_seed + MAX_SEEDS))
            return next((each for each in outcomes if (each.violation or "").startswith(self.check)), None)


def _nothing(*_: object) -> None:
    pass


def _hold_half(real: Any, ledger: Ledger, hold: Held, sign: int) -> Any:
    every: list[Totals] = real(ledger, hold, sign)
    for totals in every:
        totals.held_microusd -= sign * ((hold.bound_microusd or 0) // 2)
    return every


def _write_off_for_free(real: Any, ledger: Ledger, loss: Loss, sign: int) -> None:
    real(ledger, loss, sign)
    for totals in ledger._totals(loss.hold):
        totals.written_off_microusd = 0


def _leave_no_bound(real: Any, ledger: Ledger, loss: Loss, sign: int) -> None:
    real(ledger, loss, sign)
    for totals in ledger._totals(loss.hold):
        totals.lost_microusd = 0


def _write_every_loss_off(real: Any, ledger: Ledger, loss: Loss) -> None:
    real(ledger, replace(loss, state="written_off"))


def _forget_changes(real: Any, book: StoredLedger, in_use: Any) -> None:
    real(book, in_use)
    book.ledger.changed &= {book.tree}


def _ignore_failed_commits(real: Any, supervisor: Supervisor, record: Any, *rest: Any) -> None:
    async def transact(work: Any) -> None:
        with suppress(RecordError):
            await record.transact(work)

    real(supervisor, SimpleNamespace(transact=transact), *rest)


def _drop_endings(real: Any, supervisor: Supervisor, cycle: Cycle, error: RecordError) -> None:
    real(supervisor, replace(cycle, settlements=[]), error)


def _close_in_silence(real: Any, supervisor: Supervisor) -> None:
    supervisor.mailbox.close()


def _notify_at_once(real: Any, answer: Answer[Any], notice: object) -> None:
    real(answer, notice)
    answer._deliver_notices()


def _blame_everyone(real: Any, work: _CycleWork, run: RunId | None) -> Any:
    return next(filter(None, (real(work, each) for each in list(work._faults))), None)


PLANTS = (
    Plant("the ledger counts half of each hold", audit.BRACKETS, Ledger, "_count_hold", _hold_half),
    Plant("the ledger charges nothing for a write-off", audit.CEILING, Ledger, "_count_loss", _write_off_for_free),
    Plant("the ledger counts a loss as free", audit.KNOWN, Ledger, "_lose", _nothing),
    Plant("the ledger leaves losses out of its upper bound", audit.BRACKETS, Ledger, "_count_loss", _leave_no_bound),
    Plant("the ledger writes off losses by itself", audit.AFTER_LOSS, Ledger, "_lose", _write_every_loss_off),
    Plant("a checkpoint leaves out earlier changes", audit.REPLAY, StoredLedger, "end", _forget_changes),
    Plant("the supervisor ignores a failed commit", audit.DURABLE, Supervisor, "__init__", _ignore_failed_commits),
    Plant("the supervisor drops endings when a commit fails", audit.EVIDENCE, Supervisor, "_recover", _drop_endings),
    Plant("the supervisor misses a late loss", audit.AFTER_LOSS, Supervisor, "_closing_ceilings", lambda *_: set()),
    Plant("the supervisor crashes without telling callers", audit.ENDS, Supervisor, "_close", _close_in_silence),
    Plant("the supervisor lets a dead owner's holds stand", audit.EVIDENCE, _CycleWork, "_lose_dead_holds", _nothing),
    Plant("the supervisor withdraws no unsent hold", audit.AFTER_STOP, _CycleWork, "_is_shut_out", _nothing),
    Plant("the supervisor doesn't count the slots it takes", audit.SLOTS, Throttle, "take", _nothing),
    Plant("a listener runs on the actor's task", audit.ALONE, Answer, "notify", _notify_at_once),
    Plant("one run's failed write fails the others", audit.ALONE, _CycleWork, "_fault_of", _blame_everyone),
    Plant("a run goes on after its write has failed", audit.ALONE, _CycleWork, "_fault_of", _nothing),
)  # fmt: skip
