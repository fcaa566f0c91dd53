"""How a report says amounts, times and events, on the page and in a terminal alike."""

from decimal import Decimal

from actors.cost import Cost
from actors.money import to_usd
from orchestrator import clock
from orchestrator.plurals import plural
from orchestrator.report.figures import CeilingEvent, Figures, RequestLine, Share
from orchestrator.report.spend_rows import SpendRows

NONE = "(none)"
REASONS = {
    "unverified_record": "part of the record can't be verified",
    "billing_evidence_missing": "a request ended with no usage",
    "unpriced_usage": "a card had no rate for some usage",
    "no_verified_rate_card": "a request was sent with no rate card",
    "usage_pending": "a request is still in flight",
    "bound_exceeded": "a request cost more than its hold",
}
UNVERIFIED_ADVICE = "Check that the HMAC key is the one that wrote the record, or restore the record from a copy."
PARTIAL = "Tokens leave out requests that reported no usage, and savings those that have no price."
COLUMNS = ("Requests", "Input", "Cache read", "Cache write", "Output", "Caching saved", "Cost")


def dollars(usd: Decimal, *, aligned: bool = False) -> str:
    """Format dollars without rounding. `aligned` gives all six places, for a column."""
    return f"{'-' if usd < 0 else ''}${usd.copy_abs():{',.6f' if aligned else ',f'}}"


def bounds(cost: Cost) -> str:
    """What can be said of an unknown cost."""
    upper = "no upper bound" if cost.upper_bound_usd is None else f"at most {dollars(cost.upper_bound_usd)}"
    return f"at least {dollars(cost.known_usd)}, {upper}" if cost.known_usd else upper


def amount(cost: Cost) -> str:
    return f"unknown: {bounds(cost)}" if cost.usd is None else dollars(cost.usd, aligned=True)


def cells(share: Share) -> list[str]:
    """A share under all of `COLUMNS` but the cost."""
    usage, saved = share.usage, share.cache_saved_usd
    tokens = (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens)
    unverified = share.cost.reason == "unverified_record"
    uncounted = (share.unknown_requests or unverified) and not usage.total_tokens
    return [
        "unknown" if unverified and not share.requests else f"{share.requests:,}",
        *("unknown" if uncounted else f"{number:,}" for number in tokens),
        "unknown" if saved is None else dollars(saved, aligned=True),
    ]


def searches(share: Share) -> str:
    return plural(share.usage.web_searches, "web search", "web searches")


def saving(share: Share) -> tuple[str, str]:
    """What caching saved, and a remark on it."""
    if (saved := share.cache_saved_usd) is None:
        return "unknown", "no request was priced"
    remark = "writes cost more than reads saved" if saved < 0 else "no tokens were cached"
    if saved >= 0 and (read := share.usage.cache_read_tokens) + share.usage.cache_write_tokens:
        remark = f"{100 * read // share.usage.all_input_tokens}% of input came from the cache"
    return dollars(saved), remark + ("; priced requests only" if share.unknown_requests else "")


def verified(report: Figures) -> str:
    return f"verified to entry {report.entries:,}{', for this session' * report.is_excerpt}"


def ceiling_remark(report: Figures) -> str:
    if (ceiling := report.ceiling) is None:
        return "nothing limits the spend"
    state = f"closed: {REASONS[ceiling.closed]}" if ceiling.closed else f"{dollars(ceiling.left_usd)} left"
    if ceiling.on_loss == "count" and not ceiling.closed and any(each.state == "lost" for each in report.requests):
        state += " with losses counted at their bounds"
    if ceiling.id != report.id:
        state += f"; it belongs to {ceiling.id}"
    elif report.by_period:
        state += ", in the current period"
    tightest = min((ceiling, *report.ceilings_above), key=lambda each: (not each.closed, each.left_usd))
    if tightest is ceiling or ceiling.closed:
        return state
    short = f"is closed: {REASONS[tightest.closed]}" if tightest.closed else f"has {dollars(tightest.left_usd)} left"
    return f"{state}; but {tightest.id}, above it, {short}"


def kind(name: str) -> str:
    """An account's kind, as people read it."""
    return "API key" if name == "api_key" else name.replace("_", "-")


def span(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"


def scope(spend: SpendRows) -> str:
    """Which requests were asked about."""
    since = spend.since and f"{spend.since:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
    until = spend.until and f"{spend.until:%Y-%m-%d %H:%M:%S}".removesuffix(" 23:59:59")
    when = span(since, until) if since and until else f"Since {since}" if since else f"Until {until}"
    under = "" if spend.allowance is None else f", under the allowance {spend.allowance}"
    return (f"{when} UTC" if since or until else "All time") + under


def fate(request: RequestLine) -> str:
    why = f" ({request.why})" if request.why else ""
    return request.state.replace("_", " ") + why + (", written off" if request.written_off else "")


def happening(event: CeilingEvent) -> str:
    usd = dollars(to_usd(event.microusd or 0))
    match event.kind:
        case "closed":
            return f"Closed: {REASONS[event.reason or '']}"
        case "reopened":
            return "Reopened"
        case "written_off":
            return f"Wrote off {usd}"
    return f"{event.kind.replace('_', ' ').capitalize()} to {usd}"


def moment(at_ms: int, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return clock.moment(at_ms).strftime(pattern)


def duration(ms: float) -> str:
    for unit, unit_ms, from_ms in (
        ("d", 86_400_000, 172_800_000),
        ("h", 3_600_000, 7_200_000),
        ("min", 60_000, 120_000),
    ):
        if ms >= from_ms:
            return f"{ms / unit_ms:.1f} {unit}"
    return f"{ms / 1000:.1f} s" if ms >= 1000 else f"{ms:.0f} ms"
