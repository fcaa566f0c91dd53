"""Lost requests, and what is signed for them, as people see them."""

from collections import Counter
from collections.abc import Sequence

from actors.budget.accounts import CeilingState
from actors.money import format_usd
from orchestrator.admin.reconciling import LostRequest
from orchestrator.admin.replay import Replay
from orchestrator.admin.selection import Selection
from orchestrator.cli.output import table
from orchestrator.cli.replay_views import replayed_text
from orchestrator.clock import moment
from orchestrator.plurals import plural


def counted(requests: Sequence[LostRequest]) -> str:
    return plural(len(requests), "request")


def by_cause(requests: Sequence[LostRequest]) -> str:
    causes = Counter("unpriced_usage" if each.reported_usage else each.why for each in requests)
    return ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())


def lost_table(requests: Sequence[LostRequest]) -> str:
    """A table of lost requests. CLOSES has the highest ceiling that each keeps closed."""
    rows = [("REQUEST", "PROVIDER'S ID", "ADMITTED (UTC)", "MODEL", "BOUND", "STATE", "CLOSES", "WHY")]
    rows += [
        (
            lost.request_id,
            " ".join((lost.provider_request_id or "-").split()),
            f"{lost.admitted_at:%Y-%m-%d %H:%M:%S}",
            lost.model,
            "none" if lost.bound_usd is None else f"${lost.bound_usd}",
            lost.state.replace("_", " "),
            lost.closes[-1] if lost.closes else "nothing",
            " ".join(lost.why.split()) + ("" if lost.billed_usd is None else f": ${lost.billed_usd} was billed"),
        )
        for lost in requests
    ]
    return table(rows)


def times_text(selection: Selection) -> str:
    """How the times were read. Empty if none was given."""
    ends = (("from", selection.since_ms), ("up to", selection.until_ms))
    said = " ".join(f"{word} {moment(at_ms):%Y-%m-%d %H:%M:%S}" for word, at_ms in ends if at_ms is not None)
    return said and f"Requests admitted {said} UTC."


def write_off_question(requests: Sequence[LostRequest]) -> str:
    return _written_off(requests, "write off", "accept", " in all")


def signed_text(done: Sequence[LostRequest]) -> str:
    if not done:
        return "There was nothing to sign."
    if done[0].state == "attested":
        return f"Attested {counted(done)}, at ${sum(each.attested_usd or 0 for each in done)}."
    return f"{_written_off(done, 'wrote off', 'accepted', '')}."


def standing_text(replayed: Replay, ceilings: Sequence[CeilingState]) -> str:
    lines = [f"Cost of {replayed.session_id}: {replayed_text(replayed)}"]
    for ceiling in ceilings:
        state = f"closed ({ceiling.closed})" if ceiling.closed else f"open, {format_usd(ceiling.left_microusd)} left"
        when = ", in the current period" if replayed.by_period else ""
        lines.append(f"Ceiling of {ceiling.account}: {format_usd(ceiling.max_microusd)}, {state}{when}")
    return "\n".join(lines)


def next_steps(still_open: Sequence[LostRequest], command: str, *, in_bulk: bool) -> str:
    """Advice on the requests that are still open. A write-off is offered only where it would reopen something."""
    closing = [each for each in still_open if each.closes]
    lines = []
    if closed := len({ceiling for each in closing for ceiling in each.closes}):
        lines.append(f"{plural(closed, 'ceiling is', 'ceilings are')} closed by {counted(closing)}.")
    if others := [each for each in still_open if not each.closes]:
        close = "closes" if len(others) == 1 else "close"
        lines.append(f"{counted(others)} {close} no ceiling. Attesting replaces a bound with the real cost.")
    lines.append("To reconcile, run one of:")
    if any(each.bound_usd is not None for each in closing):
        lines.append(f"  {command} --write-off")
    if any(each.billed_usd is None for each in still_open):
        lines.append(f"  {command} --request R --input-tokens N --output-tokens N [--web-searches N]")
        lines.append(f"  {command} --request R --not-billed")
    if in_bulk and any(each.why.startswith("http_") for each in still_open):
        lines.append(f"  {command} --not-billed")
    return "\n".join(lines)


def _written_off(requests: Sequence[LostRequest], write_off: str, accept: str, in_all: str) -> str:
    parts = []
    if lost := [each for each in requests if each.billed_usd is None]:
        parts.append(f"{write_off} {counted(lost)}, at ${sum(each.bound_usd or 0 for each in lost)}{in_all}")
    if above := [each for each in requests if each.billed_usd is not None]:
        billed, held = sum(each.billed_usd or 0 for each in above), sum(each.bound_usd or 0 for each in above)
        parts.append(f"{accept} a bill of ${billed} for {counted(above)} that held ${held}")
    return ", and ".join(parts).capitalize()
