"""A lost request, and the operator's signed word on it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Literal

import anyio

from actors.errors import UsageError
from actors.metering.actor import NoPrice, checked_against, meter
from actors.metering.projection import Projection, Sample
from actors.metering.reconciliation import Reconciliation
from actors.money import parse_usd, to_usd
from actors.usage import NO_USAGE, Usage
from orchestrator.admin.selection import Names, Selection
from orchestrator.errors import NotFound
from orchestrator.pricing.keys import PUBLIC_VARIABLE, Keyring, SigningKey, operator_key
from orchestrator.running.engine import Engine


@dataclass(frozen=True, slots=True)
class LostRequest:
    """A request that had no usage, unpriced `reported_usage`, or a cost above its bound.

    `provider_request_id` is None if no response arrived, or the process died. `attested_usd` is set once attested.
    `reported_usd` is what the provider itself said that it charged, if it said. Where `why` is `bound_exceeded`, the
    cost is known and is `billed_usd`; a write-off then only signs for it, and makes it `accepted`.
    `closes` has the ids of the ceilings that it keeps closed now. An allowance that counts it is not among them.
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
    tree: str = ""
    closes: tuple[str, ...] = ()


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


def choose(
    lost: Sequence[LostRequest], names: Names | None, usage: Usage | None, selection: Selection, *, whole_record: bool
) -> list[LostRequest]:
    """Choose the lost requests that `names` give, by our id or the provider's. A write-off with no names takes all that
    it can."""
    if names is None and usage == NO_USAGE and (whole_record or selection):
        return [each for each in lost if _may_be_unbilled(each, selection)]
    if names is None and usage is not None and whole_record:
        raise UsageError("Attested usage is that of one request. Name it: --request R.")
    if usage is not None:  # The usage of one that passed its bound is known already.
        lost = [each for each in lost if each.billed_usd is None]
    if names is None:
        if usage is None:
            return [each for each in lost if each.state == "open" and each.bound_usd is not None]
        if len(lost) > 1:
            several = " For several that were not billed, give --since, --until, --model or --why."
            raise UsageError(
                f"The tree has {len(lost):,} lost requests. Name the one that you attest: --request R."
                + (several if usage == NO_USAGE else "")
            )
        if not lost:
            raise UsageError("No such request is lost in this tree, so there is nothing to attest.")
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


def _may_be_unbilled(lost: LostRequest, selection: Selection) -> bool:
    """A reply that began, or may have, was probably billed. So only an error reply counts, unless a cause is named."""
    has_no_bill = lost.billed_usd is None and lost.reported_usage is None
    return has_no_bill and bool(selection.causes or lost.why.startswith("http_"))


def price(engine: Engine, lost: LostRequest, usage: Usage) -> Projection:
    """Price attested usage under the card that admitted the request. Unless nothing was billed, the price must reach
    what the provider charged."""
    sample = Sample(lost.request_id, lost.card_digest, engine.clock.now_ms(), usage)
    priced = meter(sample, engine.adapters.pricing, engine.adapters.trust)
    if lost.reported_usd is not None and usage != NO_USAGE:
        priced = checked_against(parse_usd(lost.reported_usd), priced)
    if isinstance(priced, NoPrice):
        raise UsageError(f"That usage can't be priced, so nothing was changed; write it off instead. {priced.why}")
    return priced


async def reconcile(engine: Engine, chosen: Sequence[LostRequest], usage: Usage | None) -> list[LostRequest]:
    """Signs and records, in one commit. A request whose own usage has come in meanwhile is left out."""
    projections = [None if usage is None else price(engine, lost, usage) for lost in chosen]
    signed = await anyio.to_thread.run_sync(_sign, engine, chosen, usage)
    refusals = await engine.budget.reconcile(zip(signed, projections, strict=True))
    done = []
    for lost, projection, refusal in zip(chosen, projections, refusals, strict=True):
        if refusal and len(chosen) == 1:
            raise refusal
        if refusal:
            continue
        if projection:
            done.append(replace(lost, state="attested", closes=(), attested_usd=to_usd(projection.microusd)))
        else:
            done.append(replace(lost, state="written_off" if lost.billed_usd is None else "accepted", closes=()))
    return done


def signing_key(engine: Engine) -> SigningKey:
    """The operator's signing key. Raises `UsageError` unless the home folder has it."""
    trust = engine.adapters.trust
    trusted = {PUBLIC_VARIABLE: ",".join(trust.public_keys)} if isinstance(trust, Keyring) else {}
    return operator_key(engine.adapters.home, trusted)


def _sign(engine: Engine, chosen: Sequence[LostRequest], usage: Usage | None) -> list[Reconciliation]:
    if not chosen:
        return []
    key = signing_key(engine)
    verdicts = (
        Reconciliation(lost.tree, lost.request_id, usage, accepts_excess=lost.billed_usd is not None) for lost in chosen
    )
    signed = [replace(verdict, signature=key.sign(verdict.statement())) for verdict in verdicts]
    if not engine.adapters.trust.verify_operator(signed[0].statement(), signed[0].signature):
        home = engine.adapters.home
        raise UsageError(f"The signing key in {home} is not the operator's. Reconcile where that key is kept.")
    return signed


def _named(matches: Sequence[LostRequest], name: object) -> LostRequest:
    if not matches:
        raise NotFound(
            f"No request {str(name)[:80]!r} is lost here. List those that are with: orchestrator reconcile --all"
        )
    if len(matches) > 1:
        raise UsageError(f"The provider gave the id {name!r} to several requests. Use our id, which begins with r_.")
    return matches[0]
