"""Giving a text to the calls that wait for its key, or keeping it for the next that does."""

from dataclasses import replace
from functools import partial

from actors.errors import UsageError
from actors.messages import Tier, clean_text
from actors.ports import Trust
from orchestrator.admin.deciding import check_key_fits, settle
from orchestrator.ids import allowance_key, check_key, new_id
from orchestrator.plurals import plural
from orchestrator.record import deliveries, waits
from orchestrator.record.deliveries import ANYONE, KEEP_DAYS, KEEP_MS, Sent
from orchestrator.record.sql import Sql
from orchestrator.record.waits import Status
from orchestrator.redaction import without_own_keys
from orchestrator.running.allowance import Allowance, find_row
from orchestrator.running.engine import Engine
from orchestrator.running.known_secrets import known_secrets
from orchestrator.tools.function import check_tier
from orchestrator.waits import Delivery, time_of

MAX_TEXT_BYTES = 2**20

_KEPT = f"It is kept for {KEEP_DAYS} days, for the next call that waits for it."
_REPEATED = (
    "has come before, so nothing was changed. If it is a new one, give it a new id, with delivery_id= or --delivery-id."
)


async def deliver(
    engine: Engine, key: str, text: str, allowance: Allowance | str | None, tier: Tier, delivery_id: str | None
) -> Delivery:
    check_key(key)
    check_tier(tier)
    if delivery_id is not None:
        check_key(delivery_id)
    text = known_secrets(engine).remove(without_own_keys(_checked(text)))
    named = allowance_key(allowance) if isinstance(allowance, str) else allowance  # A `Wait` has the id.
    scope = (await find_row(engine, named)).id if named else ANYONE if allowance is None else ""
    trust = engine.adapters.trust
    await check_key_fits(engine, await engine.record.read(partial(waits.session_for, key=key)), "delivered")
    sent = Sent(new_id("d_", None, None), key, scope, engine.clock.unique_us(), text, tier)
    return await engine.record.transact(partial(_deliver, trust=trust, sent=sent, delivery_id=delivery_id))


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(f"A delivery is text, not a {type(text).__name__}. Write data as JSON first.")
    if len(text) > MAX_TEXT_BYTES or len((text := clean_text(text)).encode()) > MAX_TEXT_BYTES:
        raise UsageError("A delivery may have up to 1 MiB of text. Send a summary, or say where a tool can read it.")
    return text


def _deliver(sql: Sql, trust: Trust, sent: Sent, delivery_id: str | None) -> Delivery:
    key, now_ms = sent.key, sent.at_us // 1_000
    deliveries.forget_before(sql, now_ms - KEEP_MS)
    known = waits.on_key(sql, trust, key, now_ms - KEEP_MS)
    if sent.allowance_id == ANYONE:
        sent = replace(sent, allowance_id=_only_allowance(key, known))
    known = [each for each in known if (each.wait.allowance_id or "") == sent.allowance_id]
    pending = [each.at(now_ms) for each in known if each.wait.state == "waiting"]
    waiting = [each.settled("delivered", sent.text, sent.tier) for each in pending if each.wait.state == "waiting"]
    ran_out = [each for each in pending if each.wait.state == "expired"]

    mark = deliveries.mark_of(trust, key, sent.text, delivery_id)
    if deliveries.is_repeat(sql, sent, mark):
        return Delivery(key, "duplicate", f"This delivery of {key!r} {_REPEATED}")
    deliveries.add(sql, trust, sent, mark, is_taken=bool(waiting))
    settle(sql, trust, [*waiting, *ran_out], now_ms)  # A run with a slower clock must agree that those ran out.
    if waiting:
        calls = plural(len(waiting), "call")
        return Delivery(key, "delivered", f"Delivered {key!r} to {calls}.", tuple(each.wait for each in waiting))
    if known and (last := known[-1].at(now_ms).wait).state == "expired":
        message = f"Too late: {last.tool} waited for {key!r} until {time_of(last.until or last.since)}. {_KEPT}"
        return Delivery(key, "late", message, (last,))
    return Delivery(key, "kept", f"No call waits for {key!r}. {_KEPT}")


def _only_allowance(key: str, known: list[Status]) -> str:
    """The one allowance that has waited for a key. A model may choose the key, so one that two tenants used is
    refused."""
    used = sorted({each.wait.allowance_id or "" for each in known})
    if len(used) > 1:
        names = ", ".join(allowance_key(each) or "none" for each in used[:5])
        raise UsageError(
            f"Nothing was delivered: calls under several allowances ({names}) have waited for {key!r}. Say whose it "
            'is, with allowance= or --allowance, or with "" for the calls that have none.'
        )
    return used[0] if used else ANYONE
