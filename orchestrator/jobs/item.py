"""Running one claimed item, and judging what its result means for the item and for the job."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from actors.budget.admission import Refused
from actors.budget.policy import RunGroup
from actors.errors import UnverifiedRecord, UsageError
from actors.messages import Prompt
from orchestrator.events import Event, OwnListener, Replied, Retrying, TextDelta, Waiting
from orchestrator.jobs import advice, agents
from orchestrator.jobs.holdups import Holdup
from orchestrator.jobs.item_sessions import open_session
from orchestrator.jobs.spec import Spec
from orchestrator.jobs.status import room_microusd, sealed_need
from orchestrator.record.jobs.claims import MAX_CRASHES, Claim, ItemEnding
from orchestrator.record.jobs.prompts import decode_prompt, has_files
from orchestrator.record.jobs.results import encode_result
from orchestrator.result import Result, Stopped, make_result
from orchestrator.running import stops
from orchestrator.running.engine import Engine
from orchestrator.running.loop import output_of, run_agent
from orchestrator.running.output import OutputType
from orchestrator.running.prompts import make_prompt
from orchestrator.running.run import Run
from orchestrator.running.state import SessionState
from orchestrator.threads import in_source_thread
from orchestrator.waits import next_step

MAX_SETBACKS = 3
MAX_REFUSALS_IN_A_ROW = 20
# These say nothing about the item: every other one would fail in the same way.
_FAULTS_OF_THE_WORKER = ("authentication", "no_credit", "connection_failed")


class Trouble(Exception):
    """The error for a job that this worker can't run as things stand. The item is not at fault."""


@dataclass(slots=True, eq=False)
class Assignment:
    """What a worker needs to run any item of one job. `session` is the job's own, with the agent that the items use.

    `runs` is the items' group in the budget. `refusals` counts the items that the provider has refused since it last
    answered one. `shared_bytes` is the size of the files that every item's request has. `top_ups` are the
    accounts of the job's later ceilings, as last seen.
    """

    spec: Spec
    session: SessionState
    runs: RunGroup
    shared_bytes: int
    refusals: int = 0
    top_ups: tuple[str, ...] = ()


async def run_item(
    engine: Engine, work: Assignment, claim: Claim, deps: object, holdup: Holdup, on_retry: Callable[[Retrying], None]
) -> ItemEnding:
    job, spec, budget = work.session, work.spec, engine.budget.new_run(work.runs)
    session, has_begun = await open_session(job, spec, claim, is_topped_up=bool(work.top_ups))
    if claim.crashes >= MAX_CRASHES:
        message = (
            f"{claim.crashes} workers died while they ran this item. Fix the cause, then: {advice.retry(claim.job_id)}"
        )
        return await _failed(session, "worker_crashed", message)
    in_outage = False

    def hear(event: Event) -> None:
        nonlocal in_outage
        holdup.goes_on()
        if type(event) is TextDelta:
            return
        if isinstance(event, Waiting):
            holdup.ceiling = event.ceiling
        elif isinstance(event, Retrying):
            holdup.is_retrying = True
            # A refused request that is put right, as by leaving its schema out, is sent again at once.
            in_outage |= event.delay_seconds > 0 or event.reason != "provider_error"
            on_retry(event)
        elif isinstance(event, Replied):
            in_outage, work.refusals = False, 0

    output = output_of(job.agent, None)
    try:
        prompt = None if has_begun else await _prompt(claim, spec, output)
    except (UnverifiedRecord, UsageError):
        return await _failed(session, "unverified_record", "The item's stored prompt is damaged. Submit it again.")
    engine.runs.check_room()
    run = Run(session, OwnListener(hear), budget=budget, deps=deps)
    run.activity.lineage += (job.row.id,)  # A top-up is beside the job's session, whose cancel must still reach this.
    run.needs_cost = False  # A stored result has none.
    holdup.run, run.on_answering = run, holdup.goes_on
    try:
        result = await run.perform(partial(run_agent, prompt=prompt, once=True, output=output))
    finally:
        holdup.run = None
    if not run.is_confirmed:  # Its time went on waiting for the record, which is no fault of the item's.
        return ItemEnding()
    if result.outcome == "failed" and result.reason in _FAULTS_OF_THE_WORKER:
        raise Trouble(result.message)
    if result.outcome == "failed" and result.reason == "provider_error" and not in_outage:
        work.refusals += 1
        # An item is spared only once, so that a job of nothing but bad items still ends.
        if work.refusals > MAX_REFUSALS_IN_A_ROW and not claim.setbacks:
            raise Trouble(f"The provider refused over {MAX_REFUSALS_IN_A_ROW} items in a row. {result.message}")
    retry = job.agent.retry
    if result.outcome == "failed" and in_outage and (retry is agents.PATIENT or retry is agents.FALLING_BACK):
        if retry is agents.FALLING_BACK and result.cost_reason != "billing_evidence_missing":
            raise Trouble(f"Its model and every fallback failed. {result.message}")
        if claim.setbacks < MAX_SETBACKS:
            return ItemEnding(setback=True)
    if result.outcome == "cost_unknown":
        return await _under_unknown_cost(session, result)
    if result.reason == "max_usd" and result.stopped_by != session.row.id:
        statement = await job.statement()
        if result.stopped_by in (job.row.id, *statement.top_ups)[:-1]:  # A top-up has replaced that ceiling.
            work.top_ups = statement.top_ups
            return ItemEnding()
        shortfall = run.stopped.shortfall if isinstance(run.stopped, stops.OutOfMoney) else None
        need = sealed_need(engine.adapters.trust, claim.job_id, shortfall) if shortfall else None
        return ItemEnding(dry_at_microusd=room_microusd(statement), dry_need=need)
    if result.reason == "shutting_down":
        return ItemEnding()
    if result.waits:  # A run's own message says to resume it, which a worker does.
        result = replace(result, message=next_step(result.waits, None))
    try:
        return ItemEnding(result.outcome, encode_result(result))
    except TypeError as error:
        return await _failed(session, "invalid_output", f"The output can't be stored as JSON: {error}.")


async def _prompt(claim: Claim, spec: Spec, output: OutputType[Any] | None) -> Prompt:
    """Build an item's prompt. Its own files are checked again; the job's are sealed, so they are shared as they are."""

    def make() -> Prompt:
        return make_prompt(decode_prompt(claim.prompt), output, spec.trust, spec.files)

    return await in_source_thread(make) if has_files(claim.prompt) else make()


async def _under_unknown_cost(session: SessionState, result: Result[Any]) -> ItemEnding:
    closed = {each.account: each.closed for each in (await session.statement()).ceilings if each.closed}
    if list(closed) == [session.row.id]:
        # The run's own message may give amounts, and a stored result is not sealed.
        message = stops.refused(session.row.id, Refused(closed[session.row.id], session.row.id)).message
        return ItemEnding("cost_unknown", encode_result(replace(result, message=message)))
    if closed or result.reason == "billing_evidence_missing":
        return ItemEnding()
    raise Trouble(result.message)


async def _failed(session: SessionState, reason: str, message: str) -> ItemEnding:
    stopped = Stopped("failed", reason, message)
    return ItemEnding(
        "failed", encode_result(make_result(session.row.id, "", None, stopped, await session.statement(), "operator"))
    )
