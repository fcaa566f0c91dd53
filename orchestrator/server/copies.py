"""The dollars in a run's stored events, which are copies of the ledger's.

A copy is sealed when it is saved. It is shown only if that seal and the session's ledger both verify.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import orjson

from actors.budget.accounts import UNVERIFIED, Statement
from actors.errors import UnverifiedRecord
from actors.ports import Trust
from orchestrator.record import sessions
from orchestrator.record.run_rows import Chunk, RunEvents, RunRow
from orchestrator.result import cost_fields, max_usd_of
from orchestrator.running.engine import Engine
from orchestrator.serialise import to_json
from orchestrator.server.advice import RUN_AGAIN
from orchestrator.server.refusals import Problem, not_found
from orchestrator.server.views import Aborted

_AMOUNT_OF = {"replied": "cost_usd", "request_lost": "bound_usd"}
_WITH_DOLLARS = (*_AMOUNT_OF, "finished")
# A known cost has no reason, and nothing ever prices a request that had no card.
_FINAL_REASONS = (None, "no_verified_rate_card")
_CUT_BY = {
    "death": Problem("interrupted", f"The run's process stopped. {RUN_AGAIN}"),
    "erasure": not_found("run").problem,
}
_ENDING = 0  # Other events are numbered from 1.


def sealed_chunk(trust: Trust, run: RunRow, chunk: Chunk) -> Chunk:
    numbered = enumerate(chunk.events, chunk.last_number - len(chunk.events) + 1)
    events = [_sealed(trust, run, number, event) for number, event in numbered]
    return Chunk(chunk.run_id, chunk.last_number, chunk.end_byte, events)


def sealed_ending(trust: Trust, run: RunRow) -> RunRow:
    return run.ended(run.events, _sealed(trust, run, _ENDING, run.ending)) if run.ending else run


async def checked_runs(engine: Engine, runs: Sequence[RunRow]) -> list[RunRow]:
    """One session's runs, as the record gave them, made fit to show."""
    runs = [with_ending(run) for run in runs]
    if not any(run.ending and _has_dollars(run.ending) for run in runs):
        return runs
    statement = await statement_of(engine, runs[0].session_id)
    return [_checked_ending(engine.adapters.trust, run, statement) for run in runs]


async def checked_progress(engine: Engine, run: RunRow, saved: RunEvents) -> RunEvents:
    """Events that the record gave, made fit to show."""
    saved = RunEvents(saved.events, saved.ended and with_ending(saved.ended))
    priced = {number for number, event in saved.events if _has_dollars(event)}
    if not priced and not (saved.ended and saved.ended.ending and _has_dollars(saved.ended.ending)):
        return saved
    trust, statement = engine.adapters.trust, await statement_of(engine, run.session_id)
    events = [
        (number, _checked(trust, run, number, event, statement) if number in priced else event)
        for number, event in saved.events
    ]
    return RunEvents(events, saved.ended and _checked_ending(trust, saved.ended, statement))


def with_ending(run: RunRow) -> RunRow:
    """A run that was cut has none in the record."""
    return replace(run, ending=to_json(Aborted(run.session_id, _CUT_BY[run.cut_by]))) if run.cut_by else run


async def statement_of(engine: Engine, session_id: str) -> Statement:
    row = await engine.record.read(partial(sessions.find, session_id=session_id))
    return await engine.budget.statement(row.tree, row.id)


def _has_dollars(event: bytes) -> bool:
    try:
        return _own(orjson.loads(event))["type"] in _WITH_DOLLARS
    except (ValueError, KeyError, TypeError):
        raise UnverifiedRecord("a run's stored event is damaged") from None


def _own(event: Any) -> Any:
    return event["event"] if event["type"] == "sub_agent" else event


def _content(run: RunRow, number: int, event: bytes) -> bytes:
    return orjson.dumps(("run event", run.id, run.session_id, number)) + event


def _sealed(trust: Trust, run: RunRow, number: int, event: bytes) -> bytes:
    if not _has_dollars(event):
        return event
    return b'%b,"seal":%b}' % (event[:-1], orjson.dumps(trust.seal(_content(run, number, event))))


def _checked_ending(trust: Trust, run: RunRow, statement: Statement) -> RunRow:
    if not (run.ending and _has_dollars(run.ending)):
        return run
    return replace(run, ending=_checked(trust, run, _ENDING, run.ending, statement))


def _checked(trust: Trust, run: RunRow, number: int, stored: bytes, statement: Statement) -> bytes:
    """A result that has no seal, or whose cost was unknown and may have been settled, gets the ledger's figures.

    Those are the whole session's, so a sub-agent's result stays as it was sealed, or else has no cost.
    """
    shown = json.loads(stored, parse_float=Decimal)  # orjson would make floats of the dollars.
    own = _own(shown)
    amount, result, is_sub_agents = _AMOUNT_OF.get(own["type"]), own.get("result"), own is not shown
    if not (amount or isinstance(result, dict)):
        raise UnverifiedRecord("a run's stored result is damaged")
    if (seal := shown.pop("seal", None)) is not None and statement is not UNVERIFIED:
        event = stored.rpartition(b',"seal":')[0] + b"}"
        if not (isinstance(seal, str) and trust.verify(_content(run, number, event), seal)):
            statement = UNVERIFIED
        elif amount or is_sub_agents or result.get("cost_reason") in _FINAL_REASONS:
            return event
    if amount:
        own[amount] = None
    else:
        result.update(_figures(UNVERIFIED if is_sub_agents else statement), warnings=result.get("warnings", []))
    return to_json(shown)


def _figures(statement: Statement) -> dict[str, Any]:
    return {"usage": statement.usage, "max_usd": max_usd_of(statement), **cost_fields(statement.cost)}
