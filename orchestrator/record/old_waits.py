"""What format 1 didn't store with an approval: whether it is open, whose it is, who goes on after it, and a seal."""

from collections.abc import Sequence
from contextlib import suppress

import orjson

from actors.context.transcript import Approved, Deferred, Postponed
from actors.errors import UnverifiedRecord
from actors.messages import ToolResult
from actors.ports import Trust
from orchestrator.record import waits
from orchestrator.record.items import decode_item
from orchestrator.record.sql import Sql, as_bytes


def fill_in(sql: Sql, trust: Trust, body_has: str) -> None:
    """Fill in the waits of an older record. `body_has` is the SQL test that a `body` contains a parameter's bytes."""
    _reopen_awaited(sql)
    _name_delegators(sql, body_has)
    waits.name_callers(sql)
    waits.seal_all(sql, trust)


def _reopen_awaited(sql: Sql) -> None:
    """Reopen the decided approvals whose sessions have not resumed, which only the transcript shows."""
    for (session_id,) in sql.query("SELECT id FROM sessions WHERE outcome = 'awaiting_approval'"):
        for wait_id in _awaited(sql, session_id):
            sql.execute(
                "UPDATE waits SET is_open = 1 WHERE id = ? AND session = ? AND decision <> 'withdrawn'",
                (wait_id, session_id),
            )


def _awaited(sql: Sql, session_id: str) -> set[str]:
    by_call: dict[str, Sequence[str]] = {}
    for (body,) in sql.query("SELECT body FROM transcripts WHERE session = ? ORDER BY position", (session_id,)):
        with suppress(UnverifiedRecord):  # The session says so when it is opened.
            match item := decode_item(as_bytes(body)):
                case Deferred():
                    by_call[item.call_id] = [item.wait_id]
                case Postponed():
                    by_call[item.call_id] = item.wait_ids
                case Approved() | ToolResult():
                    by_call.pop(item.call_id, None)
    return {wait_id for each in by_call.values() for wait_id in each}


def _name_delegators(sql: Sql, body_has: str) -> None:
    """Make each sub-agent's waits resume the session that delegated to it. Only the ledger says which are
    sub-agents."""
    asking = "SELECT tree FROM sessions JOIN waits ON waits.session = sessions.id WHERE parent IS NOT NULL"
    entries = f"SELECT body FROM ledger WHERE tree IN ({asking}) AND {body_has}"
    sub_agents = set()
    for (body,) in sql.query(entries, (b'"parent":"delegate:',)):
        with suppress(ValueError, LookupError, TypeError):
            sub_agents.add(orjson.loads(as_bytes(body))["account"])
    for wait_id, session_id in sql.query("SELECT id, session FROM waits"):
        passed = set()
        while session_id in sub_agents and session_id not in passed:
            passed.add(session_id)
            for (parent,) in sql.query("SELECT parent FROM sessions WHERE id = ?", (session_id,)):
                session_id = parent
        if passed:
            sql.execute("UPDATE waits SET resumes = ? WHERE id = ?", (session_id, wait_id))
