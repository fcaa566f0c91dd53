"""What a job's state says of its plan: that it has paused after its sample, with the estimate, or when it starts."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import partial
from typing import Literal

from actors.budget.accounts import Statement
from actors.cost import Cost, KnownCost, add_costs, bound_microusd, known_microusd
from actors.errors import UnverifiedRecord
from actors.money import format_usd, to_usd
from orchestrator.clock import moment
from orchestrator.errors import NotFound
from orchestrator.jobs import advice
from orchestrator.jobs.estimate import Estimate, Measured, range_microusd
from orchestrator.jobs.item_sessions import whole_statements
from orchestrator.jobs.job import Job
from orchestrator.jobs.spec import read_spec
from orchestrator.jobs.start_time import starts_at
from orchestrator.plurals import plural
from orchestrator.record.jobs import rows, samples
from orchestrator.record.jobs.rows import JobRow
from orchestrator.running import stops
from orchestrator.running.engine import Engine

_FEW_ITEMS = 10
_ENDED = ("completed", "failed", "budget_exhausted")


async def with_plan(engine: Engine, row: JobRow, job: Job, statement: Statement) -> Job:
    """Add a job's priority, start time and sample. Items that `job` counts as `paused` are shown to callers as
    queued."""
    if row.priority or row.not_before_ms is not None:
        start = None if row.not_before_ms is None else moment(row.not_before_ms)
        job = replace(job, priority=row.priority, not_before=start)
        if job.state == "queued" and row.not_before_ms and row.not_before_ms > engine.clock.now_ms():
            job = replace(job, message=starts_at(row.not_before_ms))
    counts = dict(job.counts)
    if not (held := counts.pop("paused", 0)):
        return job
    is_paused = job.at_rest and counts.keys().isdisjoint(rows.UNFINISHED) and job.reason != "partial_submission"
    counts["queued"] = counts.get("queued", 0) + held
    finished = sum(count for state, count in counts.items() if state not in rows.UNFINISHED)
    job = replace(job, counts=counts, finished=finished)
    if not job.at_rest or job.reason == "partial_submission":
        return job
    estimate, findings = await _findings(engine, row, job, statement)
    if is_paused:
        lines = (*findings, _to_run_the_rest(row, held))
        job = replace(job, state="paused", reason="sampled", stopped_by=None)
    else:
        lines = (job.message or "", *findings) if estimate else (job.message or "",)
    return replace(job, estimate=estimate, message="\n".join(lines))


async def _findings(engine: Engine, row: JobRow, job: Job, whole: Statement) -> tuple[Estimate | None, list[str]]:
    members = await engine.record.read(partial(samples.members, job_id=row.id))
    ended = [(state, session) for state, session in members if state in _ENDED]
    statements = await whole_statements(engine, row.tree, [session for _, session in ended])
    cost: Cost = KnownCost(0)
    measured = []
    for (state, _), statement in zip(ended, statements, strict=True):
        cost = add_costs(cost, statement.cost)
        least, most = known_microusd(statement.cost), bound_microusd(statement.cost)
        if most or (most == 0 and state == "completed"):  # A failure that cost nothing predicts nothing.
            measured.append(Measured(least, most, statement.usage))
    of_all = "" if len(ended) == len(members) else f"{len(ended):,} ended of "
    lines = [f"Cost of the sample ({of_all}{plural(len(members), 'item')}): {cost}."]
    states = [state for state, _ in members]
    if failed := states.count("failed"):
        lines.append(
            f"{failed:,} of them failed. See why: orchestrator jobs results {row.id}. "
            f"To try again: {advice.retry(row.id)}"
        )
    if not measured or whole.cost.reason == "unverified_record":
        why = "none of them was answered" if isinstance(cost, KnownCost) else "their cost is not known"
        hint = " To price later items, sign a card: orchestrator rates sign MODEL"
        return None, [*lines, f"There is no estimate, since {why}." + hint * (cost.reason == "no_verified_rate_card")]
    try:
        each_microusd = (await read_spec(engine.adapters, row.id)).each_microusd
    except (UnverifiedRecord, NotFound):
        each_microusd = None
    remaining = job.total - job.finished
    low, high = range_microusd(measured, remaining, at_once=row.concurrency, each_microusd=each_microusd)
    least, most = known_microusd(whole.cost), bound_microusd(whole.cost)
    tightest = min(whole.ceilings, key=lambda ceiling: ceiling.room_microusd, default=None)
    room = max(0, tightest.room_microusd) if tightest else 0
    fits: Literal["yes", "maybe", "no"] = "yes" if high <= room else "no" if low > room else "maybe"
    estimate = Estimate(
        estimated_low_usd=to_usd(least + low),
        estimated_high_usd=None if most is None else to_usd(most + high),
        fits_ceiling=fits if tightest else None,
        sampled=len(members),
        measured=len(measured),
        remaining=remaining,
        caveats=_caveats(states, measured),
    )
    top = "an unknown amount" if most is None else _roughly(most + high, ROUND_CEILING)
    lines.append(f"Estimate for all {job.total:,} items: {_roughly(least + low, ROUND_FLOOR)} to {top}.")
    lines += estimate.caveats
    if tightest:
        verb = {"yes": "should fit", "maybe": "may not fit", "no": "won't fit"}[fits]
        is_own = not tightest.account.startswith("allowance:")
        under = "the job's ceiling" if is_own else tightest.account
        lines.append(f"By this estimate, the rest {verb} in the {format_usd(room)} that is left under {under}.")
        if fits != "yes":
            lines[-1] += f" {advice.top_up(row.id) if is_own else stops.raise_allowance(tightest.account)}"
    return estimate, lines


def _roughly(microusd: int, rounding: str) -> str:
    """Format dollars to three digits, since an estimate with more would look like an exact cost."""
    return format_usd(int(Context(3, rounding).create_decimal(microusd)))


def _caveats(states: Sequence[str], measured: Sequence[Measured]) -> tuple[str, ...]:
    caveats = []
    if len(measured) < _FEW_ITEMS:
        caveats.append(f"The estimate rests on only {plural(len(measured), 'item')}. A larger --sample narrows it.")
    if waiting := sum(state in rows.UNFINISHED for state in states):
        caveats.append(f"It leaves out {plural(waiting, 'item')} of the sample still to end, so it may be low.")
    if stopped := states.count("budget_exhausted"):
        caveats.append(
            f"{plural(stopped, 'item')} stopped at a limit on each item. With a higher limit, the job costs more."
        )
    if lost := sum(each.least_microusd != each.most_microusd for each in measured):
        caveats.append(f"{plural(lost, 'item')} lost a request, which counts at its worst case in the high figure.")
    return tuple(caveats)


def _to_run_the_rest(row: JobRow, held: int) -> str:
    start, key = f"To run the other {plural(held, 'item')}, submit the job again without", row.key or ""
    if row.owner is None and os.path.isabs(key):
        return f"{start} --sample: orchestrator jobs submit --each {shlex.quote(key)}"
    call = f"orch.jobs.submit(agent, items=items, key={key!r}{'' if row.owner is None else f', owner={row.owner!r}'})"
    if row.owner is not None:
        return f"{start} sample=: {call}"
    return f"{start} --sample: orchestrator jobs submit --name {shlex.quote(key)} --each FILE\nIn Python: {call}"
