"""Running one claimed item, and judging what its result means for the item and for the job."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import orjson

from actors.budget.admission import Refused
from actors.codec import Decoder
from orchestrator.agent import Agent
from orchestrator.events import Event, Replied, Retrying
from orchestrator.jobs import agents
from orchestrator.jobs.intake import session_key
from orchestrator.jobs.queue import MAX_CRASHES, Claim, Ending
from orchestrator.jobs.spec import Spec
from orchestrator.jobs.standing import room_microusd
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.result import Result, Stopped, make_result
from orchestrator.running import stops
from orchestrator.running.engine import Engine
from orchestrator.running.opening import Place, open_session
from orchestrator.running.seat import Seat
from orchestrator.session import Session

MAX_SETBACKS = 3
MAX_REFUSALS_IN_A_ROW = 20
# These say nothing about the item: every other one would fail in the same way.
_FAULTS_OF_THE_WORKER = ("authentication", "no_credit", "connection_failed")

decode_result: Decoder[Result[Any]] = Decoder(Result[Any], "an item's result")


class Trouble(Exception):
    """This worker can't run the job as things stand. The item is not at fault."""


@dataclass(slots=True)
class Assignment:
    """What a worker needs to run any item of one job. `seat` is that of the job's session.

    `refusals` counts the items that the provider has refused since it last answered one.
    """

    spec: Spec
    agent: Agent[Any, Any]
    seat: Seat
    refusals: int = 0


async def run_item(
    engine: Engine, work: Assignment, claim: Claim, deps: object, on_retry: Callable[[Retrying], None]
) -> Ending:
    begun = await _begun(engine, claim.base) if claim.base else None
    session = await _open(engine, work, claim, begun)
    if claim.crashes >= MAX_CRASHES:
        message = f"{claim.crashes} workers died while they ran this item. Fix the cause, then submit it again."
        return await _failed(session, "worker_crashed", message)
    in_outage = False

    def hear(event: Event) -> None:
        nonlocal in_outage
        if isinstance(event, Retrying):
            in_outage = True
            on_retry(event)
        elif isinstance(event, Replied):
            in_outage, work.refusals = False, 0

    # An item that an earlier job began has its prompt in the history that it goes on from.
    prompt = None if begun else claim.prompt
    images = [] if begun else [base64.b64decode(image.base64) for image in work.spec.images]
    result = await session.run(prompt, deps=deps, images=images, trust=work.spec.trust, once=True, on_event=hear)
    if result.outcome == "failed" and result.reason in _FAULTS_OF_THE_WORKER:
        raise Trouble(result.message)
    if result.outcome == "failed" and result.reason == "provider_error" and not in_outage:
        work.refusals += 1
        # An item is spared only once, so that a job of nothing but bad items still ends.
        if work.refusals > MAX_REFUSALS_IN_A_ROW and not claim.setbacks:
            raise Trouble(f"The provider refused over {MAX_REFUSALS_IN_A_ROW} items in a row. {result.message}")
    retry = work.agent.retry
    if result.outcome == "failed" and in_outage and (retry is agents.PATIENT or retry is agents.FALLING_BACK):
        if retry is agents.FALLING_BACK and result.cost_reason != "billing_evidence_missing":
            raise Trouble(f"Its model and every fallback failed. {result.message}")
        if claim.setbacks < MAX_SETBACKS:
            return Ending(setback=True)
    if result.outcome == "cost_unknown":
        return await _under_unknown_cost(session, result)
    if result.reason == "max_usd" and result.stopped_by != session.id:
        return Ending(
            dry_at_microusd=room_microusd(await engine.budget.statement(work.seat.row.tree, work.seat.row.id))
        )
    if result.reason == "shutting_down":
        return Ending()
    if result.approvals:  # A run's own message says to resume it, which a worker does.
        waiting = result.approvals[0]
        result = replace(
            result, message=f"{waiting.tool} needs approval. Run: orchestrator approvals approve {waiting.id}"
        )
    try:
        return Ending(result.outcome, _stored(result), tuple(approval.id for approval in result.approvals))
    except TypeError as error:
        return await _failed(session, "invalid_output", f"The output can't be stored as JSON: {error}.")


async def _begun(engine: Engine, session_id: str) -> Seat | None:
    """The item's session in an earlier job, if that has the item's prompt: its own, or from a job before it."""

    def find(sql: Sql) -> SessionRow | None:
        return None if sessions.is_erased(sql, session_id) else sessions.find(sql, session_id)

    if (row := await engine.adapters.record.read(find)) is None:
        return None
    journal = await (seat := Seat(engine, row, ())).journal()
    went_on = row.base not in (None, row.parent) and journal.transcript.history is not None
    return seat if journal.prompted or went_on else None


async def _open(engine: Engine, work: Assignment, claim: Claim, begun: Seat | None) -> Session[Any, Any]:
    job, each = work.seat.row, work.spec.each_microusd
    base = begun or (work.seat if work.spec.forked else None)
    place = Place(job.tree, job.id, job.id)
    if base:
        place = replace(place, base=base.row.id, base_length=(await base.journal()).length)
    row, report = await open_session(engine, work.agent, place, each, session_key(claim.position, claim.generation))
    return Session(Seat(engine, row, report.lineage), work.agent, report.statement, report.created, each)


async def _under_unknown_cost(session: Session[Any, Any], result: Result[Any]) -> Ending:
    closed = {ceiling.id: ceiling.closed for ceiling in await session.ceilings() if ceiling.closed}
    if list(closed) == [session.id]:
        # The run's own message may give amounts, and a stored result is not sealed.
        message = stops.refused(session.id, Refused(closed[session.id], session.id)).message
        return Ending("cost_unknown", _stored(replace(result, message=message)))
    if closed or result.reason == "billing_evidence_missing":
        return Ending()
    raise Trouble(result.message)


async def _failed(session: Session[Any, Any], reason: str, message: str) -> Ending:
    stopped = Stopped("failed", reason, message)
    return Ending("failed", _stored(make_result(session.id, "", None, stopped, await session._statement(), "operator")))


def _stored(result: Result[Any]) -> bytes:
    from pydantic_core import to_jsonable_python

    return orjson.dumps(result, default=to_jsonable_python)
