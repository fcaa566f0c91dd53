"""Where a job stands, worked out from its items and its ceilings. None of it is stored, so none of it goes stale."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from actors.budget.accounts import UNVERIFIED, Statement
from actors.budget.admission import Refused, Shortfall
from actors.money import format_usd
from actors.ports import Trust
from orchestrator.clock import moment
from orchestrator.ids import nearest_allowance, new_id
from orchestrator.jobs import advice
from orchestrator.jobs.item_sessions import is_closed, is_of_item, whole_statements
from orchestrator.jobs.job import Item, Job
from orchestrator.jobs.pausing import with_plan
from orchestrator.plurals import plural
from orchestrator.record.jobs import arrivals, rows
from orchestrator.record.jobs.intake import item_session_id, successor_id
from orchestrator.record.jobs.results import decode_result
from orchestrator.record.jobs.rows import ItemState, JobRow, JobState
from orchestrator.record.sql import Row, Sql, as_bytes
from orchestrator.result import Result, Stopped, cost_fields, max_usd_of
from orchestrator.running import stops
from orchestrator.running.engine import Engine

PARTIAL = (
    "The job is partial: a submission was cut short, so it lacks items, and none will start. "
    "Repeat that submission to complete it, or cancel the job."
)


def room_microusd(statement: Statement) -> int | None:
    """What is left under the tightest ceiling, leaving aside holds, which come and go."""
    return min((ceiling.room_microusd for ceiling in statement.ceilings), default=None)


def sealed_need(trust: Trust, job_id: str, shortfall: Shortfall) -> str:
    """What a refused request needed and why, as the job's row keeps it. No amount is shown from an unsealed copy."""
    need = f"{shortfall.needed_microusd} {shortfall.advice}"
    return f"{need}\n{trust.seal(_need_content(job_id, need))}"


def _need(trust: Trust, job: JobRow) -> tuple[int, str] | None:
    if job.dry_at_microusd is None or job.dry_need is None:
        return None
    need, _, seal = str(job.dry_need).partition("\n")
    amount, _, remedy = need.partition(" ")
    return (int(amount), remedy) if trust.verify(_need_content(job.id, need), seal) else None


def _need_content(job_id: str, need: str) -> bytes:
    return f"need {job_id} {need}".encode()


def stoppage(job: JobRow, statement: Statement, trust: Trust) -> Stopped | None:
    """Why no item of the job may start now."""
    if statement is UNVERIFIED:
        return stops.unverified(job.session, "its ledger doesn't match its seals")
    for ceiling in reversed(statement.ceilings):
        if ceiling.closed:
            return advice.closed(job, Refused(ceiling.closed, ceiling.account))
    room = room_microusd(statement)
    if room is None or room > max(0, job.dry_at_microusd or 0):
        return None
    tightest = min(statement.ceilings, key=lambda ceiling: ceiling.room_microusd).account
    amounts = f"{format_usd(max(0, room))} is left"
    if need := _need(trust, job):
        needed, remedy = need
        amounts = f"an item's next request needed up to {format_usd(needed)}, and {amounts}"
        amounts += f". {remedy}" if remedy else ""
    if tightest == job.session:
        message = f"The job's ceiling is used up: {amounts}. {advice.top_up(job.id)}"
    else:
        message = f"The limit of {tightest} is used up: {amounts}. {stops.raise_allowance(tightest)}"
        if statement.cost.reason == "billing_evidence_missing":
            message += (
                ". The job's lost requests count at their worst case. "
                f"To settle them, run: orchestrator reconcile {job.session}"
            )
    return Stopped("budget_exhausted", "max_usd", message, tightest)


async def reopened_sessions(engine: Engine, job: JobRow) -> list[str]:
    """The sessions of the items that were parked under a closed ceiling of their own, and can now go on."""
    parked = await engine.record.read(partial(rows.parked_sessions, job_id=job.id))
    statements = await engine.budget.statements([(job.tree, session) for session in parked])
    return [session for session, statement in zip(parked, statements, strict=True) if not is_closed(statement)]


async def items_with_costs(engine: Engine, job: JobRow, page: Sequence[Row]) -> list[Item]:
    """Build items from rows of position, key, state, result and generation, with their costs from the ledger."""
    with_results = [row for row in page if row[3]]
    of_job = await own_statement(engine, job) if with_results else UNVERIFIED
    ended = await _last_sessions(engine, job, of_job, with_results)
    statements = dict(zip(ended, await whole_statements(engine, job.tree, [*ended.values()]), strict=True))

    def result(position: int, body: object) -> Result[Any]:
        statement = _under(of_job, statements[position], ended[position])
        return advice.for_item(decode_result(as_bytes(body), ended[position], statement), job.id)

    return [
        Item(position, key, state, result(position, body) if body else None) for position, key, state, body, _ in page
    ]


async def own_statement(engine: Engine, job: JobRow) -> Statement:
    """The job's statement, summed over all its ceilings."""
    return _if_its_own(job, await engine.budget.statement(job.tree, job.session))


async def _last_sessions(engine: Engine, job: JobRow, of_job: Statement, ended: Sequence[Row]) -> dict[int, str]:
    """Each item's last session, by position. It is empty if the item's row names a session of some other item."""
    if not (ended and of_job.top_ups):
        return {row[0]: item_session_id(job, row[0], row[4]) for row in ended}
    first, last, ceilings = ended[0][0], ended[-1][0], (job.session, *of_job.top_ups)
    read = partial(rows.page, job_id=job.id, after=first - 1, limit=last - first + 1, columns="session")
    named = {row[0]: row[1] for row in await engine.record.read(read)}
    return {row[0]: named[row[0]] if is_of_item(named[row[0]], ceilings, row[0], row[4]) else "" for row in ended}


def _under(of_job: Statement, of_item: Statement, session_id: str) -> Statement:
    """The item's statement, with the job's ceilings as one above its own."""
    if of_job is UNVERIFIED or of_item is UNVERIFIED:
        return UNVERIFIED
    if not of_job.top_ups:
        return of_item
    own = (each for each in of_item.ceilings if each.account == session_id)
    return replace(of_item, ceilings=(*own, *of_job.ceilings))


def _if_its_own(job: JobRow, statement: Statement) -> Statement:
    """The statement, or `UNVERIFIED` if the job's row names another's account. Its own session's id derives from the
    job's."""
    is_own = job.session == new_id("s_", nearest_allowance(each.account for each in statement.ceilings), job.id)
    return statement if is_own else UNVERIFIED


async def describe(engine: Engine, job_ids: Sequence[str]) -> list[Job]:
    def read(sql: Sql, ids: Sequence[str]) -> list[tuple[JobRow, dict[ItemState, int], arrivals.State | None]]:
        jobs = [rows.find(sql, each) for each in ids]
        return [(job, rows.counts(sql, job.id, job.sample), arrivals.state(sql, job.id)) for job in jobs]

    found = await engine.record.read(partial(read, ids=job_ids))
    statements = await engine.budget.statements([(job.tree, job.session) for job, *_ in found])
    jobs, trust = [], engine.adapters.trust
    for (job, counts, arriving), statement in zip(found, statements, strict=True):
        # Items and money are read one after the other. Work done in between must not pass for a job that has stopped.
        while "queued" in counts and "running" not in counts and stoppage(job, statement, trust):
            [again] = await engine.record.read(partial(read, ids=[job.id]))
            if again == (job, counts, arriving):
                break
            (job, counts, arriving), statement = again, await engine.budget.statement(job.tree, job.session)
        if "cost_unknown" in counts and (reopened := len(await reopened_sessions(engine, job))):
            counts["cost_unknown"] = max(0, counts["cost_unknown"] - reopened)
            counts["queued"] = counts.get("queued", 0) + reopened
        own = _if_its_own(job, statement)
        jobs.append(await with_plan(engine, job, _job(job, counts, own, arriving, trust), own))
    return jobs


def _job(
    job: JobRow, counts: Mapping[ItemState, int], statement: Statement, arriving: arrivals.State | None, trust: Trust
) -> Job:
    counts = {state: count for state, count in counts.items() if count}
    stopped = None if arriving else _at_rest(job, counts, statement, trust)
    if arriving == "cut_short" and "running" not in counts:
        stopped = Stopped("failed", "partial_submission", PARTIAL)
    state: JobState = stopped.outcome if stopped else "running" if "running" in counts else "queued"
    trouble = as_bytes(job.trouble).decode(errors="replace") if job.trouble else None
    if arriving:
        trouble = PARTIAL if arriving == "cut_short" else "Its items are still going in. None starts until all are in."
    return Job(
        job_id=job.id,
        session_id=job.session,
        key=job.key,
        owner=job.owner,
        agent=job.agent,
        created_at=moment(job.created_at_ms),
        state=state,
        reason=stopped.reason if stopped else None,
        message=stopped.message if stopped else trouble,
        total=sum(counts.values()),
        finished=sum(count for state, count in counts.items() if state not in rows.UNFINISHED),
        counts=counts,
        usage=statement.usage,
        max_usd=max_usd_of(statement),
        stopped_by=stopped.stopped_by if stopped else None,
        **cost_fields(statement.cost),
        top_ups=len(statement.top_ups),
    )


def _at_rest(job: JobRow, counts: Mapping[ItemState, int], statement: Statement, trust: Trust) -> Stopped | None:
    if "running" in counts:
        return None
    if "queued" in counts:
        return stoppage(job, statement, trust)
    items = {state: plural(number, "item") for state, number in counts.items()}
    if "cost_unknown" in counts:
        message = f"{items['cost_unknown']} stopped under a closed ceiling. Run: orchestrator reconcile "
        return Stopped("cost_unknown", statement.cost.reason, message + job.session)
    if "awaiting_approval" in counts:
        message = f"{items['awaiting_approval']} stopped for approval. See: orchestrator approvals list {job.id}"
        return Stopped("awaiting_approval", None, message)
    if "suspended" in counts:
        message = f"{items['suspended']} stopped for a delivery or a time, after which a worker goes on."
        return Stopped("suspended", None, f"{message} See: orchestrator waits {job.id}")
    see, retry = f"See why: orchestrator jobs results {job.id}", advice.retry(job.id)
    if "cancelled" in counts:
        return Stopped("cancelled", "cancelled", f"The job was cancelled. To go on: {retry}")
    if job.cancelled:
        return Stopped("cancelled", "cancelled", "The job was cancelled.")
    failed = f"{items['failed']} failed. {see}. To try again: {retry}" if "failed" in counts else ""
    if "moved" in counts:
        follow = f"To follow that: orchestrator jobs watch {successor_id(job.id)}"
        message = f"{items['moved']} moved to another job, under a new ceiling. {follow}"
        return Stopped("cancelled", "moved", f"{message}. {failed}" if failed else message)
    if failed:
        return Stopped("failed", "items_failed", failed)
    if "budget_exhausted" in counts:
        message = (
            f"{items['budget_exhausted']} reached a limit of their own. {see}. To go on: {retry}. "
            f"If the limit was their ceiling, give a higher one: {advice.retry(job.id, with_more_each=True)}"
        )
        return Stopped("budget_exhausted", "item_limit", message)
    return Stopped("completed", None, None)
