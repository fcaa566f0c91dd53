"""What a client is told when the budget turns its request away, or its provider doesn't answer."""

import math
import shlex

from actors.budget.accounts import Statement
from actors.budget.admission import Refused, RouteRests, Shortfall
from actors.dispatch.endings import Failure
from actors.money import format_usd
from orchestrator.closures import UNVERIFIED_ADVICE, closure
from orchestrator.gateway.refusal import Refusal
from orchestrator.ids import ALLOWANCE_PREFIX, allowance_key, api_key_name


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The gateway is shutting down. Nothing was sent.", retry_after_seconds=1)


def revoked() -> Refusal:
    return Refusal(401, "revoked_api_key", "That API key was revoked. Ask the gateway's operator for a new one.")


def record_failed() -> Refusal:
    message = "The gateway can't write to its record, so nothing was sent. Try again; its log has the cause."
    return Refusal(503, "record_failed", message, retry_after_seconds=2)


def waited_in_vain(seconds: float, ceiling: str | None) -> Refusal:
    what = f"requests in flight hold what is left under {ceiling}" if ceiling else "the gateway had no room for it"
    message = (
        f"The request waited for {seconds:g} s, but {what}. Nothing was sent. "
        "Try again, ask for a lower output cap, or send fewer requests at once."
    )
    return Refusal(429, "waited_too_long", message, retry_after_seconds=1)


def route_rests(model: str, rest: RouteRests) -> Refusal:
    status = 429 if rest.reason == "rate_limited" else 503
    return Refusal(status, rest.reason, rest.message(model), retry_after_seconds=rest.seconds)


def unanswered(failure: Failure) -> Refusal:
    retry = math.ceil(failure.retry_after_seconds or 1) if failure.transient else None
    return Refusal(504 if failure.kind == "timeout" else 502, failure.kind, failure.message, retry_after_seconds=retry)


def cut_short(statement: Statement, shortfall: Shortfall, cap: int) -> Refusal:
    cause = f"left room for only {cap:,} output tokens, and a reply was cut there"
    return _spent(statement, shortfall.ceiling, cause)


def refused(refusal: Refused, statement: Statement, account: str) -> Refusal:
    """Turn the budget's refusal into an HTTP one. `account` is the one that the request was charged to."""
    ceiling = refusal.stopped_by or account
    match refusal.reason:
        case "shutting_down":
            return shutting_down()
        case "max_usd" if api_key_name(ceiling):  # Revoking a key gives its account a ceiling of zero.
            return revoked()
        case "max_usd":
            advice = refusal.shortfall.advice if refusal.shortfall else ""
            return _spent(statement, ceiling, _too_little(refusal.shortfall) + f". {advice}" * bool(advice))
        case "unverified_record":
            cause = f"its record can't be verified: {refusal.cause}"
            advice = UNVERIFIED_ADVICE
        case _:
            reconciled = shlex.quote(ceiling if ceiling.startswith(ALLOWANCE_PREFIX) else account)
            cause, advice = closure(refusal.reason, reconciled)
            advice = advice or "Start again under a new limit."
    detail = f" {refusal.cause}" if refusal.cause and refusal.reason != "unverified_record" else ""
    message = f"{_limit(statement, ceiling)} is closed: {cause}.{detail} {advice}"
    return Refusal(402, refusal.reason, message, ceiling=ceiling)


def _too_little(shortfall: Shortfall | None) -> str:
    if shortfall is None:
        return "is spent"
    left, least = format_usd(shortfall.left_microusd), format_usd(shortfall.least_microusd)
    if shortfall.least_microusd <= shortfall.left_microusd:
        return f"has {left} left, and this request could cost {format_usd(shortfall.needed_microusd)}"
    return f"has {left} left, and even with the lowest output cap this request could cost {least}"


def _spent(statement: Statement, ceiling: str, cause: str) -> Refusal:
    advice = "Run the program again with a higher --max-usd, or max_usd in Python."
    if ceiling.startswith(ALLOWANCE_PREFIX):
        key = shlex.quote(allowance_key(ceiling))
        renews = any(each.period for each in statement.ceilings if each.account == ceiling)
        lead = "Wait for its next period, or raise it" if renews else "To raise it, run"
        advice = f"{lead}: orchestrator allowances set {key} --max-usd USD"
    return Refusal(402, "max_usd", f"{_limit(statement, ceiling)} {cause}. {advice}", ceiling=ceiling)


def _limit(statement: Statement, ceiling: str) -> str:
    amount = next((f"{format_usd(each.max_microusd)} " for each in statement.ceilings if each.account == ceiling), "")
    is_allowance = ceiling.startswith(ALLOWANCE_PREFIX)
    return f"The {amount}limit of {ceiling}" if is_allowance else f"The {amount}ceiling (max_usd) of {ceiling}"
