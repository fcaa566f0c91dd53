"""Making a job, or finding the one that a key names, and saying what the submission changed."""

from dataclasses import replace
from functools import partial
from typing import Any

from actors.errors import UnverifiedRecord, UsageError
from actors.money import Dollars, format_usd, parse_usd
from orchestrator.agent import Agent, label
from orchestrator.jobs import advice
from orchestrator.jobs.job import Submission
from orchestrator.jobs.spec import Spec, read_spec, seal_spec
from orchestrator.jobs.status import PARTIAL
from orchestrator.record.jobs import arrivals, intake, rows
from orchestrator.record.jobs.intake import Merged
from orchestrator.record.jobs.rows import JobRow
from orchestrator.running import opening
from orchestrator.running.adapters import Adapters
from orchestrator.running.engine import Engine
from orchestrator.running.state import SessionState


def check_cards(adapters: Adapters, agent: Agent[Any, Any], *, has_ceiling: bool) -> None:
    """Check the agent's routes and cards. This needs no provider's key, which belongs with the workers."""
    for model in agent.models:
        route = adapters.providers.route(model.name, model.base_url, model.settings)
        if has_ceiling:
            adapters.pricing.terms(route, adapters.clock.now_ms())


async def settings_to_keep(adapters: Adapters, job_id: str) -> Spec | None:
    """The settings of a job that exists. Damaged ones give None, and are then replaced whole."""
    try:
        return await read_spec(adapters, job_id)
    except UnverifiedRecord:
        return None


def job_row(
    job_id: str, session: SessionState, key: str | None, concurrency: int, spec: Spec, adapters: Adapters
) -> tuple[JobRow, bytes]:
    seal, body = seal_spec(job_id, spec, adapters.trust)
    agent, tree = label(session.agent), session.row.tree
    return JobRow(
        job_id,
        session.row.id,
        tree,
        key,
        spec.owner,
        spec.agent_name or agent,
        adapters.clock.now_ms(),
        concurrency,
        seal,
    ), body


async def carry_on(engine: Engine, old: JobRow, max_usd: Dollars) -> Submission:
    adapters = engine.adapters
    spec = await read_spec(adapters, old.id)
    if old.tree != old.session:
        raise UsageError(f"Job {old.id} is under an allowance, so its items stay with it. {advice.top_up(old.id)}")
    if await adapters.record.read(partial(arrivals.state, job_id=old.id)):
        raise UsageError(f"Job {old.id} lacks part of a submission. Let that finish, or repeat it, first.")
    counts = await adapters.record.read(partial(rows.counts, job_id=old.id))
    if "running" in counts:
        raise UsageError(f"Job {old.id} is still running, so its items can't move. {advice.top_up(old.id)}")
    if not counts.keys() & {*intake.LEFT_STATES, "moved"}:
        raise UsageError(f"Job {old.id} has no unfinished item. To try failed ones again: {advice.retry(old.id)}")
    job_id = intake.successor_id(old.id)
    stand_in = Agent[Any, Any](spec.recipe.model or old.agent, name=old.agent, recipe=spec.recipe)
    history = old.session if spec.forked else None
    tags = await opening.tags_of(engine, await opening.find_row(engine, old.session))
    session = await opening.start(
        engine, stand_in, max_microusd=parse_usd(max_usd), key=job_id, history=history, tags=tags, is_job=True
    )
    job, body = job_row(job_id, session, None, old.concurrency, replace(spec, session_id=session.row.id), adapters)
    job = replace(job, priority=old.priority, not_before_ms=old.not_before_ms)
    move = partial(intake.move, old=old, job=job)
    return submission(job, session, await intake.in_parts(adapters.record, engine.budget, job, body, move))


def submission(job: JobRow, session: SessionState, merged: Merged, *remarks: str) -> Submission:
    notices = [*remarks, PARTIAL] if merged.is_partial else [*remarks]
    if session.notice:
        notices.append(
            f"The recorded ceiling of {format_usd(session.max_microusd or 0)} stays. {advice.top_up(job.id)}"
        )
    if merged.was_cancelled:
        notices.append("The job had been cancelled, and now goes on.")
    if merged.settings_changed:
        notices.append(
            "The settings have changed, for the items still to run. For a separate job, give another --name."
        )
    if changed := merged.counts["changed"]:
        keys = ", ".join(merged.changed_keys) + (", ..." if changed > len(merged.changed_keys) else "")
        notices.append(
            f"{changed:,} had begun with another prompt, and are left as they are ({keys}). "
            "To start them over, submit with --rerun-changed; for a separate job, give another --name."
        )
    fates = (merged.counts[fate] for fate in ("added", "pending", "skipped", "retried", "replaced", "changed"))
    added, pending, skipped, retried, replaced, changed = fates
    return Submission(
        job.id, job.session, merged.created, added, pending, skipped, retried, replaced, changed, tuple(notices)
    )
