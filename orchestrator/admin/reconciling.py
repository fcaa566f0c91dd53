"""Requests that close ceilings, and the operator's signed word on them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Literal

import anyio

from actors.budget.accounts import Excess, Loss
from actors.budget.entries import Booked, Entry, ExcessAccepted, Unpriced, WentMissing
from actors.budget.ledger import Ledger
from actors.errors import UnverifiedRecord, UsageError
from actors.metering.actor import NoPrice, checked_against, meter
from actors.metering.projection import Projection, Sample
from actors.metering.reconciliation import Reconciliation
from actors.money import parse_usd, to_usd
from actors.usage import NO_USAGE, Usage
from orchestrator.admin.replay import replay
from orchestrator.clock import moment
from orchestrator.errors import NotFound
from orchestrator.pricing.keys import PUBLIC_VARIABLE, Keyring, sign_reconciliation
from orchestrator.running.engine import Engine


@dataclass(frozen=True, slots=True)
class LostRequest:
    """A request that closed ceilings: it had no usage, unpriced `reported_usage`, or a cost above its bound.

    `provider_request_id` is None if no response arrived, or the process died. `attested_usd` is set once attested.
    `reported_usd` is what the provider itself said that it charged, if it said. Where `why` is `bound_exceeded`, the
    cost is known and is `billed_usd`; a write-off then only signs for it, and makes it `accepted`.
    """

    request_id: str
    provider_request_id: str | None
    session_id: str
    admitted_at: datetime
    model: str
    card_digest: str
    bound_usd: Decimal | None
    why: str
    reported_usage: Usage | None
    state: Literal["open", "written_off", "attested", "accepted"]
    attested_usd: Decimal | None = None
    reported_usd: Decimal | None = None
    billed_usd: Decimal | None = None


async def lost_requests(engine: Engine, tree: str) -> list[LostRequest]:
    """The whole tree's, oldest first: a loss anywhere in it closes the ceilings that its sessions share."""
    found: dict[str, LostRequest] = {}
    admitted_ms: dict[str, int] = {}
    unpriced: dict[str, Unpriced] = {}

    def on_entry(entry: Entry, ledger: Ledger) -> None:
        request_id = getattr(entry, "request", "")
        excess = ledger.excess(request_id) if isinstance(entry, Booked | ExcessAccepted) else None
        if not (excess or isinstance(entry, WentMissing | Unpriced) or request_id in found):
            return
        found.pop(request_id, None)
        if excess:
            found[request_id], admitted_ms[request_id] = _described_excess(excess), excess.hold.at_ms
        elif loss := ledger.loss(request_id):
            if isinstance(entry, Unpriced):
                unpriced[request_id] = entry
            found[request_id], admitted_ms[request_id] = _described(loss, unpriced.get(request_id)), loss.hold.at_ms

    if problem := (await replay(engine, tree, tree, engine.adapters.trust, on_entry)).problem:
        raise UnverifiedRecord(
            f"The record of {tree} can't be verified: {problem}. Check the HMAC key, or restore the record."
        )
    return sorted(found.values(), key=lambda lost: admitted_ms[lost.request_id])


def attested_usage(write_off: bool, usage: Usage | None, not_billed: bool) -> Usage | None:
    """What the operator signs: usage, or for a write-off none."""
    if {type(write_off), type(not_billed)} != {bool} or write_off + not_billed + (usage is not None) != 1:
        raise UsageError("Give exactly one of write_off=True, usage=Usage(...) and not_billed=True.")
    if usage is None:
        return NO_USAGE if not_billed else None
    if not (isinstance(usage, Usage) and all(type(count) is int for count in astuple(usage)) and usage.is_evidence):
        raise UsageError(
            "Attested usage must be whole token counts, not all zero, with one-hour writes among the cache writes and "
            "reasoning among the output. If the provider billed nothing, attest that: --not-billed."
        )
    return usage


def choose(lost: Sequence[LostRequest], names: str | Sequence[str] | None, usage: Usage | None) -> list[LostRequest]:
    """Those that `names` give, by our id or the provider's. A write-off with no names takes all that it can."""
    if usage is not None:  # The usage of one that passed its bound is known already.
        lost = [each for each in lost if each.billed_usd is None]
    if names is None:
        if usage is None:
            return [each for each in lost if each.state == "open" and each.bound_usd is not None]
        if len(lost) > 1:
            raise UsageError(f"The tree has {len(lost):,} lost requests. Name the one that you attest: --request R.")
        if not lost:
            raise UsageError("No request is lost in this tree, so there is nothing to attest.")
        return list(lost)
    if isinstance(names, str) or not isinstance(names, Sequence):
        names = [names]
    by_name: dict[str | None, list[LostRequest]] = {}
    for each in lost:
        for key in {each.request_id, (each.provider_request_id or "").lower() or None}:
            by_name.setdefault(key, []).append(each)
    chosen = list(dict.fromkeys(_named(by_name.get(str(name).strip().lower(), []), name) for name in names))
    if usage not in (None, NO_USAGE) and len(chosen) != 1:
        raise UsageError("Attested usage is that of one request. Name exactly one.")
    for each in chosen:
        if usage is None and each.bound_usd is None:
            raise UsageError(f"Request {each.request_id} has no bound to write off. Attest its usage instead.")
    return [each for each in chosen if usage is not None or each.state == "open"]


def price(engine: Engine, lost: LostRequest, usage: Usage) -> Projection:
    """Under the card that admitted the request. Unless nothing was billed, it must reach what the provider charged."""
    sample = Sample(lost.request_id, lost.card_digest, engine.clock.now_ms(), usage)
    priced = meter(sample, engine.adapters.pricing, engine.adapters.trust)
    if lost.reported_usd is not None and usage != NO_USAGE:
        priced = checked_against(parse_usd(lost.reported_usd), priced)
    if isinstance(priced, NoPrice):
        raise UsageError(f"That usage can't be priced, so nothing was changed; write it off instead. {priced.why}")
    return priced


async def reconcile(engine: Engine, tree: str, chosen: Sequence[LostRequest], usage: Usage | None) -> list[LostRequest]:
    """Signs and records, in one commit. A request whose own usage has come in meanwhile is left out."""
    projections = [None if usage is None else price(engine, lost, usage) for lost in chosen]
    signed = await anyio.to_thread.run_sync(_sign, engine, tree, chosen, usage)
    refusals = await engine.budget.reconcile(zip(signed, projections, strict=True))
    done = []
    for lost, projection, refusal in zip(chosen, projections, refusals, strict=True):
        if refusal and len(chosen) == 1:
            raise refusal
        if refusal:
            continue
        if projection:
            done.append(replace(lost, state="attested", attested_usd=to_usd(projection.microusd)))
        else:
            done.append(replace(lost, state="written_off" if lost.billed_usd is None else "accepted"))
    return done


def _sign(engine: Engine, tree: str, chosen: Sequence[LostRequest], usage: Usage | None) -> list[Reconciliation]:
    home, trust = engine.adapters.home, engine.adapters.trust
    trusted = {PUBLIC_VARIABLE: ",".join(trust.public_keys)} if isinstance(trust, Keyring) else {}
    verdicts = (
        Reconciliation(tree, lost.request_id, usage, accepts_excess=lost.billed_usd is not None) for lost in chosen
    )
    signed = [sign_reconciliation(home, verdict, trusted) for verdict in verdicts]
    if signed and not trust.verify_operator(signed[0].statement(), signed[0].signature):
        raise UsageError(f"The signing key in {home} is not the operator's. Reconcile where that key is kept.")
    return signed


def _named(matches: Sequence[LostRequest], name: object) -> LostRequest:
    if not matches:
        raise NotFound(
            f"No request {str(name)[:80]!r} is lost in this tree. List those that are with: orchestrator reconcile ID"
        )
    if len(matches) > 1:
        raise UsageError(f"The provider gave the id {name!r} to several requests. Use our id, which begins with r_.")
    return matches[0]


def _described_excess(excess: Excess) -> LostRequest:
    lost = _described(Loss(excess.hold, "bound_exceeded", "", False, "open"), None)
    return replace(lost, state="accepted" if excess.is_accepted else "open", billed_usd=to_usd(excess.microusd))


def _described(loss: Loss, unpriced: Unpriced | None) -> LostRequest:
    hold, reported = loss.hold, unpriced.reported_microusd if unpriced else None
    assert hold.card_digest is not None  # A request with no card leaves no loss.
    return LostRequest(
        request_id=hold.request,
        provider_request_id=loss.provider_request_id or None,
        session_id=hold.account,
        admitted_at=moment(hold.at_ms),
        model=hold.model,
        card_digest=hold.card_digest,
        bound_usd=None if hold.bound_microusd is None else to_usd(hold.bound_microusd),
        why=loss.why,
        reported_usage=unpriced.usage if unpriced else None,
        state="open" if loss.state == "open" else "written_off",
        reported_usd=None if reported is None else to_usd(reported),
    )
