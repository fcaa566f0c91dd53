"""Turns a requested change to an account into a ledger entry, if it needs one."""

from actors.budget import top_ups
from actors.budget.entries import Booked, CeilingSet, Entry, ExcessAccepted, Opened, WrittenOff
from actors.budget.ledger import Ledger
from actors.budget.messages import Change, Open, Reconcile, SetAllowance, TopUp
from actors.errors import UsageError
from actors.ports import Trust

MAX_DEPTH = 1_000
MAX_ALLOWANCE_DEPTH = 8


def entry_for(change: Change, account_id: str, ledger: Ledger, trust: Trust, at_ms: int) -> Entry | None:
    if isinstance(change, Reconcile):
        return _reconciling(change, ledger, trust, at_ms)
    if isinstance(change, SetAllowance):
        return _setting(change, account_id, ledger, at_ms)
    if isinstance(change, TopUp):
        return top_ups.opening(change, account_id, ledger, at_ms)
    if isinstance(change, Open) and ledger.find_account(account_id) is None:
        if change.parent is not None and len(ledger.path(change.parent)) >= MAX_DEPTH:
            raise UsageError(f"Sessions nest at most {MAX_DEPTH:,} deep. Fork from a session nearer the root.")
        return Opened(at_ms, account_id, change.parent, change.max_microusd, tags=change.tags, follows=change.follows)
    account = ledger.account(account_id)
    recorded = account.max_microusd
    if change.max_microusd is not None and (recorded is None or change.max_microusd < recorded):
        if account.replaced_by is not None:
            return top_ups.tightening(ledger.with_top_ups(account_id), change.max_microusd, at_ms)
        return CeilingSet(at_ms, account_id, change.max_microusd, account.on_loss)
    return None


def _setting(change: SetAllowance, account_id: str, ledger: Ledger, at_ms: int) -> Entry | None:
    if change.may_create and change.max_microusd is not None and ledger.find_account(account_id) is None:
        if change.parent is not None and len(ledger.path(change.parent)) >= MAX_ALLOWANCE_DEPTH:
            raise UsageError(f"Allowances nest at most {MAX_ALLOWANCE_DEPTH} deep. Give a parent nearer the top.")
        period = "month" if change.period is ... else change.period
        return Opened(at_ms, account_id, change.parent, change.max_microusd, period, change.on_loss or "count")
    account = ledger.account(account_id)
    if change.period not in (..., account.period):
        raise UsageError(
            f"{account_id} was made with period={account.period!r}, which can't change. "
            "Leave the period out, or use another key."
        )
    if change.parent not in (None, account.parent):
        made = f"under {account.parent}" if account.parent else "with no parent"
        raise UsageError(f"{account_id} was made {made}, which can't change. Leave the parent out, or use another key.")
    limit = account.max_microusd if change.max_microusd is None else change.max_microusd
    on_loss = change.on_loss or account.on_loss
    if limit is None or (limit, on_loss) == (account.max_microusd, account.on_loss):
        return None
    return CeilingSet(at_ms, account_id, limit, on_loss)


def _reconciling(change: Reconcile, ledger: Ledger, trust: Trust, at_ms: int) -> Entry | None:
    signed, projection = change.reconciliation, change.projection
    if not trust.verify_operator(signed.statement(), signed.signature):
        raise UsageError("The reconciliation is not signed by the operator's key. Sign it where that key is kept.")
    if signed.accepts_excess:
        if (excess := ledger.excess(signed.request_id)) is None:
            raise UsageError(f"Request {signed.request_id} has closed no ceiling by costing more than its hold.")
        return None if excess.is_accepted else ExcessAccepted(at_ms, signed.request_id, signed.signature)
    loss = ledger.loss(signed.request_id)
    if loss is None:
        raise UsageError(f"Request {signed.request_id} is not lost. List the lost ones with: orchestrator reconcile ID")
    if projection is not None:
        if (projection.usage, projection.card_digest) != (signed.usage, loss.hold.card_digest):
            raise UsageError("Attested usage must be priced as signed, under the card that admitted the request.")
        return Booked(at_ms, signed.request_id, projection, signed.signature)
    if signed.usage is not None or loss.hold.bound_microusd is None:
        raise UsageError(f"Request {signed.request_id} has no bound to write off. Attest its usage instead.")
    return WrittenOff(at_ms, signed.request_id, signed.signature) if loss.state == "open" else None
