"""An item's result as it is stored. It has no seal, so it has no dollars: those are read from the ledger."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NotRequired

import orjson
from typing_extensions import TypedDict

from actors.budget.accounts import Statement
from actors.codec import Decoder
from actors.messages import Citation, Tier
from orchestrator.approvals import Approval
from orchestrator.record.items import StoredCitation, stored_citations
from orchestrator.record.jobs.stored_waits import StoredWait, stored_waits
from orchestrator.result import Outcome, Result, Stopped, make_result
from orchestrator.waits import Wait, as_approval


class StoredApproval(TypedDict):
    """An `Approval` as format 1 stored it."""

    id: str
    session_id: str
    tool: str
    arguments: str
    asked_at: datetime


class StoredResult(TypedDict):
    """What is stored of a `Result`. Format 1 has more fields, which are not read."""

    text: str
    output: Any
    outcome: Outcome
    reason: str | None
    message: str | None
    stopped_by: str | None
    tier: Tier
    approvals: NotRequired[list[StoredApproval]]
    waits: NotRequired[list[StoredWait]]
    warnings: NotRequired[tuple[str, ...]]
    citations: NotRequired[list[StoredCitation]]


@dataclass(frozen=True, slots=True)
class EncodedResult:
    """A result's JSON, and what its item's row notes beside that."""

    body: bytes
    has_warnings: bool
    wait_ids: tuple[str, ...]


_decode: Decoder[StoredResult] = Decoder(StoredResult, "an item's result")


def encode_result(result: Result[Any]) -> EncodedResult:
    """Encode an item's result for storage. Raises `TypeError` for an output that JSON can't hold."""
    stored = StoredResult(
        text=result.text,
        output=result.output,
        outcome=result.outcome,
        reason=result.reason,
        message=result.message,
        stopped_by=result.stopped_by,
        tier=result.tier,
        warnings=result.warnings,
    )
    if result.waits:
        stored["waits"] = stored_waits(result.waits)
    if result.citations:
        stored["citations"] = stored_citations(result.citations)
    return EncodedResult(_dump(stored), bool(result.warnings), tuple(wait.id for wait in result.waits))


def stored_output(output: object) -> Any:
    """The JSON data that an output comes back as. Raises `TypeError`."""
    return orjson.loads(_dump(output))


def _dump(value: object) -> bytes:
    from pydantic_core import to_jsonable_python

    return orjson.dumps(value, default=to_jsonable_python, option=orjson.OPT_NON_STR_KEYS)


def decode_result(body: bytes, session_id: str, statement: Statement) -> Result[Any]:
    """Decode an item's stored result, taking its cost and usage from its session's statement."""
    it = _decode(body)
    waits = tuple(Wait(**wait) for wait in it.get("waits", ()))
    approvals = tuple(as_approval(wait) for wait in waits if wait.kind == "approval")
    approvals += tuple(Approval(**approval) for approval in it.get("approvals", ()))
    stopped = Stopped(it["outcome"], it["reason"], it["message"], it["stopped_by"], approvals, waits)
    warnings, citations = it.get("warnings", ()), (Citation(**each) for each in it.get("citations", ()))
    return make_result(session_id, it["text"], it["output"], stopped, statement, it["tier"], warnings, citations)
