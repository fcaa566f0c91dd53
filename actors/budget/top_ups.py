"""Whether a top-up is granted. It opens an account beside the first, whose ceiling replaces the one before it.

No recorded ceiling changes. A replaced one admits nothing more, so what it had left lapses. These checks run under the
tree's lock, so top-ups from several processes are judged one after the other.
"""

from typing import Literal

from actors.budget.accounts import Account, committed_microusd
from actors.budget.entries import CeilingSet, Opened
from actors.budget.ledger import Ledger
from actors.budget.messages import TopUp
from actors.errors import UsageError

MAX_TOP_UPS = 1_000

Reason = Literal["no_ceiling", "closed", "has_more_left", "over_cap", "too_many", "key_in_use"]


class TopUpRefused(UsageError):
    """The error for a top-up that was not granted.

    `microusd` is what is left for `has_more_left`, what the cap leaves for `over_cap`, and the amount that the key was
    used with for `key_in_use`.
    """

    def __init__(self, reason: Reason, microusd: int = 0, message: str | None = None) -> None:
        super().__init__(message or reason)
        self.reason = reason
        self.microusd = microusd


def opening(change: TopUp, account_id: str, ledger: Ledger, at_ms: int) -> Opened | None:
    """The entry that opens a top-up, or None if it repeats an earlier one. Raises `TopUpRefused`."""
    first, *_ = series = ledger.with_top_ups(account_id)
    newest, amount = series[-1], change.max_microusd
    if same := ledger.find_account(change.account):
        if same.max_microusd != amount:
            raise TopUpRefused("key_in_use", same.max_microusd or 0)
        return None
    if newest.max_microusd is None:
        raise TopUpRefused("no_ceiling")
    if any(each.closed(at_ms) for each in ledger.ceilings(newest.id)):
        raise TopUpRefused("closed")
    left = newest.max_microusd - newest.charged_microusd(at_ms)
    is_used_up = change.used_up_at_microusd is not None and left <= change.used_up_at_microusd
    has_the_same = newest is not first and newest.max_microusd == amount
    if has_the_same and not (change.is_keyed or is_used_up):
        return None
    room = None if change.cap_microusd is None else change.cap_microusd - committed_microusd(series)
    if room is not None and (amount > room or room <= left):  # First, or a larger top-up is advised in vain.
        raise TopUpRefused("over_cap", room if room > left else 0)
    if amount <= left:
        raise TopUpRefused("has_more_left", left)
    if len(series) > MAX_TOP_UPS:
        raise TopUpRefused("too_many")
    return Opened(at_ms, change.account, first.parent, amount, tags=first.tags, replaces=newest.id)


def tightening(series: list[Account], max_microusd: int, at_ms: int) -> CeilingSet | None:
    """Lower the newest ceiling, so that the whole series keeps within `max_microusd` if it still can."""
    *earlier, newest = series
    lowered = max(0, max_microusd - committed_microusd(earlier))
    return CeilingSet(at_ms, newest.id, lowered) if lowered < (newest.max_microusd or 0) else None
