"""Making a job that has stopped go on: under a new ceiling, or with another try at the items that failed."""

from dataclasses import replace
from functools import partial

from actors.budget.admission import Refused
from actors.budget.messages import TopUp
from actors.budget.top_ups import MAX_TOP_UPS, TopUpRefused
from actors.errors import UnverifiedRecord
from actors.money import format_usd
from orchestrator import log
from orchestrator.ids import top_up_id
from orchestrator.jobs import advice
from orchestrator.jobs.spec import read_spec, seal_spec
from orchestrator.jobs.status import describe, own_statement
from orchestrator.record.jobs import intake, retrying
from orchestrator.record.jobs.retrying import Retried
from orchestrator.record.jobs.rows import JobRow
from orchestrator.running import stops
from orchestrator.running.engine import Engine


async def top_up(
    engine: Engine,
    job: JobRow,
    max_microusd: int,
    key: str | None = None,
    cap_microusd: int | None = None,
    *,
    warns: bool = True,
) -> bool:
    """Whether a ceiling was opened. For a repeat, none is. It is one commit, whatever the job's size."""
    account = top_up_id(job.session, key)
    if (await own_statement(engine, job)).cost.reason == "unverified_record":
        raise UnverifiedRecord(stops.unverified(job.session, "its ledger doesn't match its seals").message)
    change = TopUp(account, max_microusd, cap_microusd, key is not None, max(0, job.dry_at_microusd or 0))
    refill = partial(intake.refill, job=job, now_ms=engine.clock.now_ms())
    try:
        is_new = (await engine.budget.top_up(job.tree, job.session, change, refill)).created
    except TopUpRefused as refusal:
        raise TopUpRefused(refusal.reason, refusal.microusd, await _explained(engine, job, refusal)) from None
    if warns and key is None and not is_new:
        log.warn("top_up_repeated", job=job.id, effect="nothing was changed; for another of this amount, give a key")
    return is_new


async def _explained(engine: Engine, job: JobRow, refusal: TopUpRefused) -> str:
    ceilings, usd = (await own_statement(engine, job)).ceilings, format_usd(refusal.microusd)
    [now] = await describe(engine, [job.id])
    is_stuck = now.state in ("budget_exhausted", "cost_unknown", "failed", "cancelled")
    match refusal.reason:
        case "no_ceiling" | "has_more_left" if is_stuck and now.stopped_by != job.session:
            has = "no ceiling of its own" if refusal.reason == "no_ceiling" else f"{usd} left"
            return f"Job {job.id} has {has}, and a top-up would not make it go on. {now.message}"
        case "no_ceiling" if ceilings:
            tightest = min(ceilings, key=lambda each: each.room_microusd).account
            return f"Job {job.id} has no ceiling of its own, only an allowance. {stops.raise_allowance(tightest)}"
        case "no_ceiling":
            return f"Job {job.id} has no ceiling, so it needs no top-up. See: orchestrator jobs show {job.id}"
        case "closed":
            for each in reversed(ceilings):
                if each.closed:
                    cause = advice.closed(job, Refused(each.closed, each.account)).message
                    return f"Job {job.id} can't be topped up while its cost is unknown. {cause}"
            return f"Job {job.id} was closed, and has just reopened. {advice.top_up(job.id)}"
        case "has_more_left":
            return (
                f"Job {job.id} still has {usd} left, and a top-up replaces that. "
                f"Give more than {usd}: orchestrator jobs top-up {job.id} --max-usd USD"
            )
        case "key_in_use":
            return f"That key has topped job {job.id} up already, with {usd}. For another top-up, give another key."
        case "over_cap":
            return f"The cap on job {job.id} leaves {usd} for a top-up."
        case "too_many":
            return f"A job takes at most {MAX_TOP_UPS:,} top-ups. Submit what is left as a new job."


async def retry(engine: Engine, job: JobRow, each_microusd: int | None = None) -> Retried:
    """Retry a job's stopped items. `each_microusd` becomes each item's ceiling, and those at their old one go on
    too."""
    adapters, settings = engine.adapters, None
    if each_microusd is not None:
        spec = replace(await read_spec(adapters, job.id), each_microusd=each_microusd)
        settings = seal_spec(job.id, spec, adapters.trust)
    return await retrying.in_parts(engine.record, job, settings, engine.clock.now_ms())
