"""A run's figures as Markdown tables."""

from collections import Counter

from benchmarks.faults.provider import FAULTS, KILL, invoice_usd
from benchmarks.tables import markdown


def tenants_table(tenants, script, seconds):
    def dollars(group, field):
        return f"${sum(each.spending['cost'][field] or 0 for each in group):.2f}"

    def column(group):
        attempts = [script.of_tenant(each.number) for each in group]
        shares = [invoice_usd(own) / each.limit_usd for each, own in zip(group, attempts, strict=True)]
        endings = Counter(session.ending for each in group for session in each.sessions)
        return {
            "Tenants": f"{len(group)}, with ${group[0].limit_usd:.2f} each",
            "Messages answered": f"{sum(each.answered for each in group):,}",
            "Refused, as the allowance was spent": f"{sum(each.spent for each in group):,}",
            "Unanswered for any other reason": f"{sum(len(each.unanswered) for each in group):,}",
            "Runs that the kill interrupted": str(sum(each.interruptions for each in group)),
            "Conversations that went on from a closed `max_usd`": str(endings["cost_unknown"]),
            "Conversations that went on from a spent one": str(endings["budget_exhausted"]),
            "Known cost": dollars(group, "known_usd"),
            "Invoice": f"${sum(map(invoice_usd, attempts)):.2f}",
            "Upper bound": dollars(group, "upper_bound_usd"),
            "Invoice / limit": f"{min(shares):.3f} to {max(shares):.3f}",
        }

    roomy, tight = (column([each for each in tenants if each.is_tight == is_tight]) for is_tight in (False, True))
    body = [[name, roomy[name], tight[name]] for name in roomy]
    return markdown([f"In {seconds:.0f} s", "Enough money", "Too little"], body)


def faults_table(attempts):
    counts = Counter((each.fault, each.is_real_loss) for each in attempts)
    body = [[name, str(counts[name, False]), str(counts[name, True])] for name in (*FAULTS, KILL)]
    return markdown([f"Faults in {len(attempts):,} requests", "Unbilled", "Billed: a real loss"], body)
