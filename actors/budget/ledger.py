"""The ledger: a fold from entries to accounts, with no clock, key or I/O of its own.

- A hold counts against its account and every account above it, in the period that admitted it.
- A hold ends once: booked, released, unpriced or lost. The last two leave a loss, which closes every ceiling above.
- An allowance whose `on_loss` is "count" stays open after a lost request, and counts its bound instead.
- A write-off reopens those ceilings and counts the loss's bound against them. The cost stays unknown.
- An unpriced request's bound is never below what its provider says that it charged.
- Evidence that comes later replaces a loss, written off or not, once.
- An amount above its hold is booked in full, and closes the ceilings above it until that excess is accepted.
- A request that was sent with no card leaves the cost unknown, however it ends.
- A top-up is a new account beside the one whose ceiling it replaces. The first one's statement adds them all up.
- What closes a replaced ceiling closes the newest too. No top-up is granted until both have reopened.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from actors.budget.accounts import (
    Account,
    CeilingState,
    Excess,
    Loss,
    Part,
    PastPeriod,
    Statement,
    Totals,
    committed_microusd,
)
from actors.budget.entries import (
    Booked,
    CeilingSet,
    Entry,
    ExcessAccepted,
    Held,
    Opened,
    Released,
    Unpriced,
    WentMissing,
    WrittenOff,
)
from actors.errors import UnverifiedRecord
from actors.usage import Usage

_EXCESS = "excess:"  # A request may have both a loss and an excess, so their keys differ.
_RECENT_PERIODS = 2


class Ledger:
    """The accounts and open holds of one tree.

    `recall` gives a part as it stood before the first entry applied here, so a large tree is never whole in memory.
    `revision` moves whenever a ceiling is set or closes, which is when waiters must be judged again.
    """

    def __init__(
        self, recall: Callable[[str], Part | None] = lambda key: None, holds: Iterable[Held] = (), revision: int = 0
    ) -> None:
        self._recall = recall
        self.holds = {hold.request: hold for hold in holds}
        self.processes = dict(Counter(hold.owner for hold in self.holds.values()))  # How many holds each one has.
        self.revision = revision
        self.parts: dict[str, Part] = {}
        self.changed: set[str] = set()

    def apply(self, entry: Entry) -> None:
        match entry:
            case Held():
                self._hold(entry)
            case Booked():
                self._book(entry)
            case Opened():
                if entry.account in self.parts:
                    raise UnverifiedRecord(f"the account of {entry.account} is opened twice")
                if entry.parent is not None:
                    self._mark(entry.parent)
                account = Account(entry.account, entry.parent, entry.max_microusd, entry.period, on_loss=entry.on_loss)
                account.tags, account.follows = entry.tags, entry.follows
                if entry.replaces is not None:
                    self.account(entry.replaces).replaced_by = entry.account
                    self.changed.add(entry.replaces)
                    self.revision += 1
                self._put(entry.account, account)
            case Released():
                hold, _ = self._end(entry.request)
                if hold.card_digest is None:
                    for totals in self._totals(hold):
                        totals.uncarded -= 1
            case WentMissing():
                hold, _ = self._end(entry.request)
                at_once = hold.write_off_lost and hold.bound_microusd is not None
                self._lose(
                    Loss(hold, entry.why, entry.provider_request_id, False, "written_off" if at_once else "open")
                )
            case Unpriced():
                hold, counted = self._end(entry.request)
                self._count_usage(hold, entry.usage, counted)
                if hold.bound_microusd is not None and (entry.reported_microusd or 0) > hold.bound_microusd:
                    hold = replace(hold, bound_microusd=entry.reported_microusd)
                self._lose(Loss(hold, entry.why, entry.provider_request_id, True, "open"))
            case WrittenOff():
                loss = self._take_loss(entry.request)
                self._lose(replace(loss, state="written_off"))
            case ExcessAccepted():
                excess = self.excess(entry.request)
                if excess is None or excess.is_accepted:
                    raise UnverifiedRecord(f"request {entry.request} has no excess to accept")
                self._put_excess(replace(excess, is_accepted=True))
                self._mark(excess.hold.account)
            case CeilingSet():
                account = self.account(entry.account)
                account.max_microusd, account.on_loss = entry.max_microusd, entry.on_loss
                self._mark(entry.account)
                self.revision += 1

    def is_held_by_others(self, process: str) -> bool:
        """Whether another process has a hold in the tree."""
        return len(self.processes) > (process in self.processes)

    def find_account(self, account_id: str) -> Account | None:
        part = self._find(account_id)
        return part if isinstance(part, Account) else None

    def account(self, account_id: str) -> Account:
        account = self.parts.get(account_id) or self._find(account_id)
        if not isinstance(account, Account):
            raise UnverifiedRecord(f"the ledger has no account for {account_id}")
        return account

    def loss(self, request: str) -> Loss | None:
        """The request's loss, unless it has none or evidence has replaced it."""
        part = self._find(request)
        return part if isinstance(part, Loss) and part.state != "replaced" else None

    def excess(self, request: str) -> Excess | None:
        part = self._find(_EXCESS + request)
        return part if isinstance(part, Excess) else None

    def path(self, account_id: str) -> list[Account]:
        """The account and those above it, lowest first."""
        path = [self.account(account_id)]
        while (parent := path[-1].parent) is not None:
            path.append(self.account(parent))
        return path

    def ceilings(self, account_id: str) -> list[Account]:
        return [account for account in self.path(account_id) if account.max_microusd is not None]

    def with_top_ups(self, account_id: str) -> list[Account]:
        """The account and then its top-ups, oldest first."""
        series = [self.account(account_id)]
        while (later := series[-1].replaced_by) is not None:
            series.append(self.account(later))
        return series

    def whole(self, account_id: str) -> Account:
        """The account and its top-ups as one, for reading. Its ceiling is the most that they can cost together."""
        if (first := self.account(account_id)).replaced_by is None:
            return first
        *earlier, newest = self.with_top_ups(account_id)
        most = committed_microusd(earlier) + (newest.max_microusd or 0)
        return replace(first, max_microusd=most, totals=sum((each.totals for each in earlier), newest.totals))

    def ceiling_states(self, account_id: str, at_ms: int) -> tuple[CeilingState, ...]:
        """The ceilings over the account, lowest first. The account's own includes its top-ups."""
        states, path = [], self.path(account_id)
        path[0] = self.whole(account_id)
        for account in path:
            if account.max_microusd is not None:
                totals, on_loss = account.under_ceiling(at_ms), account.on_loss
                amounts = (account.max_microusd, totals.charged_microusd(on_loss), totals.held_microusd)
                states.append(CeilingState(account.id, *amounts, totals.closed(on_loss), on_loss, account.period))
        return tuple(states)

    def statement(self, account_id: str, at_ms: int) -> Statement:
        whole, (_, *top_ups) = self.whole(account_id), self.with_top_ups(account_id)
        own = whole.under_ceiling(at_ms)
        return Statement(
            own.cost,
            own.usage,
            self.ceiling_states(account_id, at_ms),
            top_ups=tuple(each.id for each in top_ups),
            replaced_holds=whole.totals.holds - top_ups[-1].totals.holds if top_ups else 0,
            follows=whole.follows,
            replaced=next((each.id for each in self.path(account_id) if each.replaced_by), None),
        )

    def take_changed_parts(self) -> dict[str, Part]:
        """Take the parts that the next checkpoint must store. Old periods are split off, to keep accounts small."""
        parts = {key: self.parts[key] for key in self.changed}
        self.changed.clear()
        for account in [part for part in parts.values() if isinstance(part, Account) and part.period]:
            account.recall = self._recall
            for name in sorted(account.periods)[:-_RECENT_PERIODS]:
                parts[account.period_key(name)] = PastPeriod(account.periods.pop(name))
        return parts

    def _hold(self, hold: Held) -> None:
        if hold.request in self.holds:
            raise UnverifiedRecord(f"request {hold.request} is held twice")
        for totals in self._count_hold(hold, +1):
            totals.uncarded += hold.card_digest is None
        self.holds[hold.request] = hold

    def _book(self, entry: Booked) -> None:
        hold, counted = self._end(entry.request)
        microusd = entry.projection.microusd
        for totals in self._count_usage(hold, entry.projection.usage, counted):
            totals.spent_microusd += microusd
        is_excess = hold.bound_microusd is not None and microusd > hold.bound_microusd
        if is_excess and (ceilings := self.ceilings(hold.account)):
            ceilings += self._newest_top_ups(hold)
            self._put_excess(Excess(hold, microusd, tuple(account.id for account in ceilings)))
            self.revision += 1

    def _put_excess(self, excess: Excess) -> None:
        for account in [self.account(each) for each in excess.ceilings]:
            account.under_ceiling(excess.hold.at_ms).open_excesses += -1 if excess.is_accepted else 1
            self.changed.add(account.id)
        self._put(_EXCESS + excess.hold.request, excess)

    def _end(self, request: str) -> tuple[Held, bool]:
        """Take back a request's hold or its loss, and say whether its usage is already counted."""
        if hold := self.holds.get(request):
            self._count_hold(hold, -1)
            del self.holds[request]
            return hold, False
        loss = self._take_loss(request)
        self._put(request, replace(loss, state="replaced"))
        return loss.hold, loss.unpriced

    def _take_loss(self, request: str) -> Loss:
        loss = self.loss(request)
        if loss is None:
            raise UnverifiedRecord(f"request {request} ends twice, or was never held")
        self._count_loss(loss, -1)
        return loss

    def _lose(self, loss: Loss) -> None:
        if loss.hold.card_digest is None:
            return  # Counted as uncarded since its hold, and nothing can ever price it.
        self._put(loss.hold.request, loss)
        self._count_loss(loss, +1)
        if loss.state == "open" and any(each.closed(loss.hold.at_ms) for each in self.ceilings(loss.hold.account)):
            self.revision += 1

    def _count_hold(self, hold: Held, sign: int) -> list[Totals]:
        every = self._totals(hold)  # First, so that an account which can't be recalled leaves nothing half done.
        if holds := self.processes.pop(hold.owner, 0) + sign:
            self.processes[hold.owner] = holds
        for totals in every:
            totals.holds += sign
            if hold.bound_microusd is None:
                totals.unbounded_holds += sign
            else:
                totals.held_microusd += sign * hold.bound_microusd
        return every

    def _count_usage(self, hold: Held, usage: Usage, counted: bool) -> list[Totals]:
        every = self._totals(hold)
        if not counted:
            for totals in every:
                totals.usage += usage
        return every

    def _count_loss(self, loss: Loss, sign: int) -> None:
        bound = loss.hold.bound_microusd
        is_open = loss.state == "open"
        for newest in self._newest_top_ups(loss.hold) if is_open else ():
            newest.totals.open_unpriced += sign * loss.unpriced
            newest.totals.open_lost += sign * (not loss.unpriced)
            self.changed.add(newest.id)
        for totals in self._totals(loss.hold):
            if loss.unpriced:
                totals.unpriced += sign
                totals.open_unpriced += sign * is_open
            else:
                totals.lost += sign
                totals.open_lost += sign * is_open
            if bound is None:
                totals.unbounded_losses += sign
            else:
                totals.lost_microusd += sign * bound
                totals.written_off_microusd += 0 if is_open else sign * bound

    def _newest_top_ups(self, hold: Held) -> list[Account]:
        """The newest top-up of each replaced ceiling over the request."""
        return [self.with_top_ups(each.id)[-1] for each in self.path(hold.account) if each.replaced_by]

    def _totals(self, hold: Held) -> list[Totals]:
        """Every sum that a request counts in, marked as about to change."""
        every = []
        for account in self.path(hold.account):
            self.changed.add(account.id)
            every.append(account.totals)
            if account.period:
                name = account.period_name(hold.at_ms)
                every.append(account.find_period(name) or account.periods.setdefault(name, Totals()))
        return every

    def _mark(self, account_id: str) -> None:
        """Mark an account and those above it as changed, so their stretches cover an entry that moves no money."""
        self.changed.update(each.id for each in self.path(account_id))

    def _find(self, key: str) -> Part | None:
        part = self.parts.get(key)
        if part is None and (part := self._recall(key)) is not None:
            self.parts[key] = part
            if isinstance(part, Account):
                part.recall = self._recall
        return part

    def _put(self, key: str, part: Part) -> None:
        self.parts[key] = part
        self.changed.add(key)
