"""Why a run stopped, in words that name the cause and the next step."""

from shlex import quote

from actors.budget.admission import Refused, Shortfall
from actors.dispatch.endings import Failure
from actors.errors import CallerFault
from actors.messages import clean_text
from actors.money import format_usd
from orchestrator.closures import UNVERIFIED_ADVICE, closure
from orchestrator.hooks import Veto
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.result import Stopped

TRY_AGAIN = "To try again, run: orchestrator resume"


class RequestRefused(Stopped):
    """The stop for a request that its provider would refuse again. One that `was_free` added nothing to the cost."""

    def __init__(self, failure: Failure, *, was_free: bool) -> None:
        super().__init__("failed", failure.kind, failure.message)
        self.was_free = was_free


class ContextOverflow(Stopped):
    """The stop for a request that, as its provider says, doesn't fit the window."""


class OutOfMoney(Stopped):
    """The stop for a request that doesn't fit a ceiling."""

    def __init__(self, message: str, ceiling: str | None, shortfall: Shortfall | None) -> None:
        super().__init__("budget_exhausted", "max_usd", message, ceiling)
        self.shortfall = shortfall


def cancelled(session_id: str, reason: str) -> Stopped:
    cause = "The orchestrator is shutting down" if reason == "shutting_down" else "The run was cancelled"
    return Stopped("cancelled", reason, f"{cause}. To go on, run: orchestrator resume {session_id}")


def unverified(session_id: str, damage: str) -> Stopped:
    return Stopped(
        "cost_unknown",
        "unverified_record",
        f"The record of session {session_id} can't be verified: {damage}. {UNVERIFIED_ADVICE}",
    )


def failed(session_id: str, failure: Failure, *, was_free: bool) -> Stopped:
    if failure.kind == "provider_error" and not failure.transient:
        return RequestRefused(failure, was_free=was_free)
    advice = f" {TRY_AGAIN} {session_id}" if failure.transient else ""
    return Stopped("failed", failure.kind, failure.message + advice)


def crashed(session_id: str, fault: CallerFault) -> Stopped:
    return Stopped("failed", "crashed", f"{fault} The log says where. Fix that, then: orchestrator resume {session_id}")


def vetoed(veto: Veto) -> Stopped:
    return Stopped("failed", "vetoed", clean_text(str(veto)) or "One of the application's hooks stopped the run.")


def limit_reached(session_id: str, limit: str, value: float) -> Stopped:
    message = f"The run reached {limit} ({value:,}). To go on, run: orchestrator resume {session_id}"
    if limit == "max_output_tokens":  # A model that spent the cap on thinking would only do so again.
        message += f" --max-output-tokens {int(value) * 2}"
    return Stopped("budget_exhausted", limit, message)


def out_of_money(session_id: str, ceiling: str | None, shortfall: Shortfall | None = None) -> Stopped:
    cause = f"Too little is left under the ceiling of {ceiling} for a whole reply"
    if shortfall:
        needed, least, left = map(
            format_usd, (shortfall.needed_microusd, shortfall.least_microusd, shortfall.left_microusd)
        )
        cause += f": the request needed up to {needed}"
        if shortfall.left_microusd < shortfall.least_microusd < shortfall.needed_microusd:
            cause += f", or {least} with the lowest output cap"
        cause += f", and {left} was left"
        cause += f". {shortfall.advice}" if shortfall.advice else ""
    return _spent(session_id, ceiling, cause, shortfall)


def wrapped_up(session_id: str, shortfall: Shortfall | None, *, has_answer: bool) -> Stopped:
    ending = "so the agent answered with what it had" if has_answer else "and the agent gave no answer when asked"
    cause = f"Too little is left under the ceiling of {session_id} to go on, {ending}"
    if shortfall:
        needed, left = format_usd(shortfall.needed_microusd), format_usd(shortfall.left_microusd)
        cause += f": another turn and then an answer needed an estimated {needed}, and {left} was left"
    return _spent(session_id, session_id, cause, shortfall)


def raise_allowance(allowance_id: str) -> str:
    return (
        "Raise the allowance, or wait for its next period. "
        f"To raise it, run: orchestrator allowances set {quote(allowance_id)} --max-usd USD"
    )


def _spent(session_id: str, ceiling: str | None, cause: str, shortfall: Shortfall | None) -> Stopped:
    if ceiling and ceiling.startswith(ALLOWANCE_PREFIX):
        advice = raise_allowance(ceiling)
    else:
        advice = f"To go on under a new ceiling, run: orchestrator run --from {session_id} --max-usd USD"
    return OutOfMoney(f"{cause}. {advice}", ceiling, shortfall)


def refused(session_id: str, refusal: Refused) -> Stopped:
    """The reason that a run stops when a ceiling refuses its request, or when its request closes a ceiling."""
    ceiling, cause = refusal.stopped_by, f"{refusal.cause} " if refusal.cause else ""
    match refusal.reason:
        case "max_usd":
            return out_of_money(session_id, ceiling, refusal.shortfall)
        case "shutting_down":
            return cancelled(session_id, "shutting_down")
        case "unverified_record":
            return unverified(session_id, refusal.cause)
    what, advice = closure(refusal.reason, session_id)
    advice = advice or f"Sign one, then run: orchestrator run --from {session_id} --max-usd USD"
    message = f"{cause}{what.capitalize()}, so the ceiling of {ceiling} is closed. {advice}"
    return Stopped("cost_unknown", refusal.reason, message, ceiling)
