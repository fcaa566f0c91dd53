"""When each session of a format 1 record was last used. That format kept no such time, but its ledger shows it."""

from contextlib import suppress

import orjson

from orchestrator.record.sql import Sql, as_bytes

_PAGE_ENTRIES = 5_000
_PAGE = "SELECT tree, seq, body FROM ledger WHERE (tree, seq) > (?, ?) ORDER BY tree, seq LIMIT ?"
_USE = "UPDATE sessions SET used_at_ms = ? WHERE id = ? AND used_at_ms < ?"


def fill_in(sql: Sql) -> None:
    """Set each session's last use from its newest request or HTTP run. A damaged entry is skipped."""
    sql.execute("UPDATE sessions SET used_at_ms = created_at_us / 1000")
    for session_id, at_ms in sql.query("SELECT session, max(created_at_us) / 1000 FROM runs GROUP BY session"):
        sql.defer(_USE, (at_ms, session_id, at_ms))
    after = ("", 0)
    while True:
        newest: dict[str, int] = {}
        for *_, body in (rows := sql.query(_PAGE, (*after, _PAGE_ENTRIES))):
            with suppress(ValueError, LookupError, TypeError):
                entry = orjson.loads(as_bytes(body))
                if entry["kind"] == "held" and entry["at_ms"] < 2**63 and str.isprintable(entry["account"]):
                    newest[entry["account"]] = max(int(entry["at_ms"]), newest.get(entry["account"], 0))
        for session_id, at_ms in newest.items():
            sql.defer(_USE, (at_ms, session_id, at_ms))
        if len(rows) < _PAGE_ENTRIES:
            return
        after = (rows[-1][0], rows[-1][1])
