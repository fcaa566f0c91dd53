"""Recording a person's decision on a call that waits."""

from functools import partial

from actors.errors import UnverifiedRecord
from orchestrator.approvals import Approval, Decision
from orchestrator.record import approvals, sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine


async def decide(engine: Engine, approval_id: str, decision: Decision, note: str) -> Approval:
    """Only once the session's ledger verifies: with another HMAC key, this would seal what no worker then follows."""

    def find_session(sql: Sql) -> SessionRow:
        return sessions.find(sql, approvals.existing(approvals.find(sql, approval_id), approval_id).session_id)

    row = await engine.record.read(find_session)
    work = partial(approvals.decide, trust=engine.adapters.trust, approval_id=approval_id, decision=decision, note=note)
    try:
        decided: Approval = (await engine.budget.report(row.tree, row.id, work)).worked
    except UnverifiedRecord as error:
        raise UnverifiedRecord(
            f"Nothing was decided, since the record of session {row.id} can't be verified: {error}. "
            "Check that the HMAC key is the one that wrote it."
        ) from None
    return decided
