"""Judges a run of the tenants by the provider's own account. Each check gives the cases that break it."""

from decimal import Decimal

from benchmarks.faults.provider import KILL, invoice_usd
from benchmarks.faults.tenants import WORKERS

# At the simulated prices, with 4,000 tokens of input: the default cap of 8,192 tokens, and the least one of 256.
LARGEST_HOLD_USD, LEAST_HOLD_USD = Decimal("0.147"), Decimal("0.028")


def locked_out(tenant, attempts):
    if closed := tenant.spending["allowance"]["closed"]:
        yield f"its allowance is closed as {closed}"
    if tenant.unanswered:
        yield f"{len(tenant.unanswered)} messages got no answer, the first: {tenant.unanswered[0]}"
    if tenant.spent:
        # An unbilled hold of the killed worker, and the unbilled part of a loss, use up money too.
        unbilled_usd = tenant.interruptions * LARGEST_HOLD_USD
        unbilled_usd += sum(each.is_real_loss for each in attempts) * LEAST_HOLD_USD
        if tenant.limit_usd - tenant.invoice_when_spent_usd > unbilled_usd + LEAST_HOLD_USD:
            yield f"refused as spent with an invoice of ${tenant.invoice_when_spent_usd} of ${tenant.limit_usd}"


def limits_passed(tenant, attempts):
    if invoice_usd(attempts) > tenant.limit_usd:
        yield f"an invoice of ${invoice_usd(attempts)} under an allowance of ${tenant.limit_usd}"
    for session in tenant.sessions:
        if session.max_usd is not None and invoice_usd(session.attempts) > session.max_usd:
            yield f"an invoice of ${invoice_usd(session.attempts)} under a max_usd of ${session.max_usd}"


def outside_bounds(tenant, attempts):
    known, upper = (tenant.spending["cost"][name] for name in ("known_usd", "upper_bound_usd"))
    if upper is None or not known <= invoice_usd(attempts) <= upper:
        yield f"an invoice of ${invoice_usd(attempts)}, with ${known} known and an upper bound of ${upper}"


def wrongly_closed_or_open(tenant, attempts):
    for session in tenant.sessions:
        if session.max_usd is not None:
            is_closed = session.ending == "cost_unknown"
            yield from closure_faults(session.attempts, is_closed, may_be_closed=session.was_interrupted)


def closure_faults(attempts, is_closed, may_be_closed=False):
    """`attempts` went one after another under one `max_usd`. A killed worker's hold may be lost unseen."""
    if early := next((each for each in attempts[:-1] if each.is_real_loss), None):
        yield f"a request was sent after a real loss ({_described(early)})"
    elif attempts and attempts[-1].is_real_loss:
        if not is_closed:
            yield f"open after a real loss ({_described(attempts[-1])})"
    elif is_closed and not may_be_closed:
        yield f"closed with no real loss (last request: {_described(attempts[-1]) if attempts else 'none'})"


def _described(attempt):
    return f"{attempt.request.protocol}, {attempt.fault or 'answered'}"


CHECKS = {
    "No tenant is locked out": locked_out,
    "No limit is passed": limits_passed,
    "Each invoice lies within its bounds": outside_bounds,
    "A conversation's max_usd closes at its first real loss, and at nothing else": wrongly_closed_or_open,
}
EXERCISED = "The run reached its limits, met real losses, and used each worker"


def judge(tenants, script):
    """Each check's name, with the cases that break it."""
    verdicts = {
        name: [
            f"tenant {each.number}: {case}" for each in tenants for case in check(each, script.of_tenant(each.number))
        ]
        for name, check in CHECKS.items()
    }
    return verdicts | {EXERCISED: list(_not_exercised(tenants, script))}


def _not_exercised(tenants, script):
    """What would let the other checks pass without meaning anything."""
    yield from (f"tenant {each.number} never reached its limit" for each in tenants if each.is_tight and not each.spent)
    yield from (f"{name} sent nothing" for name in set(WORKERS) - {each.worker for each in script.attempts})
    if not any(each.fault == KILL for each in script.attempts):
        yield "the kill caught no request"
    sessions = [session for tenant in tenants for session in tenant.sessions]
    if not any(each.is_real_loss for session in sessions if session.max_usd is None for each in session.attempts):
        yield "no request was lost under an allowance alone"
    for ending in {"cost_unknown", "budget_exhausted"} - {session.ending for session in sessions}:
        yield f"no conversation's own ceiling ended it as {ending}"
