"""What a process has written to ledgers, for its metrics and alerts. It is worked out only if someone watches."""

from collections.abc import Callable
from dataclasses import dataclass

from actors.budget.accounts import CeilingState
from actors.budget.entries import CeilingSet, Entry, Held, Opened, Released
from actors.budget.ledger import Ledger
from actors.budget.stored_ledger import StoredLedger


@dataclass(frozen=True, slots=True)
class Written:
    """An entry that this process has made durable.

    `hold` is that of the entry's request, if it has one. `lineage` is its account and those above it.
    An entry that `follows_ending` is a later word on a request that had ended, such as a lost one's usage.
    `before` and `after` are the ceilings over that account, lowest first, in the period that the entry counts in. They
    are empty for an entry that can neither charge nor close one.
    """

    entry: Entry
    hold: Held | None
    lineage: tuple[str, ...]
    follows_ending: bool = False
    before: tuple[CeilingState, ...] = ()
    after: tuple[CeilingState, ...] = ()


# It runs on the supervisor's task, so it must be quick, and never a user's code.
Watcher = Callable[[Written], object]


def write_watched(stored: StoredLedger, entry: Entry) -> Written:
    ledger = stored.ledger
    subject = entry if isinstance(entry, Opened | CeilingSet | Held) else _hold_of(ledger, entry.request)
    hold = subject if isinstance(subject, Held) else None
    follows_ending = hold is not None and hold is not entry and hold.request not in ledger.holds
    charged = None if isinstance(entry, Opened | Held | Released) else subject
    before = ledger.ceiling_states(charged.account, charged.at_ms) if charged else ()
    stored.write(entry)
    after = ledger.ceiling_states(charged.account, charged.at_ms) if charged else ()
    lineage = tuple(account.id for account in ledger.path(subject.account)) if subject else ()
    return Written(entry, hold, lineage, follows_ending, before, after)


def _hold_of(ledger: Ledger, request: str) -> Held | None:
    if hold := ledger.holds.get(request):
        return hold
    part = ledger.loss(request) or ledger.excess(request)
    return part.hold if part else None
