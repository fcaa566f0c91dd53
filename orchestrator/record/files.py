"""The content of transcripts' images and PDFs. A tree stores each once, however many of its sessions have it.

In a stored item, `@ID:BYTES` stands where a file's base64 was. Items of format 1 still have their images in them.
"""

import re
from collections.abc import Sequence
from hashlib import sha256

from actors.errors import UnverifiedRecord
from orchestrator.record import pacing
from orchestrator.record.sql import Row, Sql, as_bytes

_FIELD = b'"base64":"'  # Inside a string, these quotes would be escaped.
_REFERENCE = re.compile(rb'"base64":"@([0-9a-f]{64}):\d+')


def take_out(sql: Sql, session_id: str, body: bytes) -> bytes:
    """Stores the files of a session's item, and gives the item with references to them."""
    pieces, end = [], 0
    while (found := body.find(_FIELD, end)) >= 0:
        pieces.append(body[end : (start := found + len(_FIELD))])
        content = body[start : (end := body.index(b'"', start))]
        size_bytes = len(content) * 3 // 4 - content[-2:].count(b"=")
        pieces.append(f"@{_store(sql, session_id, content)}:{size_bytes}".encode())
    return b"".join((*pieces, body[end:])) if pieces else body


def put_back(sql: Sql, bodies: list[bytes]) -> list[bytes]:
    """Stored items as they were before `take_out`. Raises `UnverifiedRecord`."""
    if not (ids := {found.decode() for body in bodies if _FIELD in body for found in _REFERENCE.findall(body)}):
        return bodies
    rows = pacing.query_in(sql, "SELECT id, base64 FROM files WHERE id IN ({})", list(ids))
    if len(contents := {row[0]: as_bytes(row[1]) for row in rows}) < len(ids):
        raise UnverifiedRecord("a file of the transcript is missing")
    return [_REFERENCE.sub(lambda found: _FIELD + contents[found[1].decode()], body) for body in bodies]


def referred_bytes(base64: str) -> int | None:
    """The size of a file that was read without its content. None for one that has it."""
    return int(found[1]) if (found := re.fullmatch(r"@\w+:(\d{1,18})", base64)) else None


def erase(sql: Sql, uses: Sequence[Row]) -> None:
    """Delete these uses, each a row that begins with a session and a file. A file is deleted with its last use."""
    for use in uses:
        sql.defer("DELETE FROM file_uses WHERE session = ? AND file = ?", use[:2])
    sql.flush()
    for file_id in {use[1] for use in uses}:
        sql.defer(
            "DELETE FROM files WHERE id = ? AND NOT EXISTS (SELECT 1 FROM file_uses WHERE file = ?)", (file_id, file_id)
        )


def _store(sql: Sql, session_id: str, content: bytes) -> str:
    """Store a file and return its id, which includes the tree, since only one tree's writers wait for each other."""
    [(tree,)] = sql.query("SELECT tree FROM sessions WHERE id = ?", (session_id,))
    digest = sha256(f"{tree}\n".encode())
    digest.update(content)
    file_id = digest.hexdigest()
    if not sql.query("SELECT 1 FROM files WHERE id = ?", (file_id,)):
        sql.execute("INSERT INTO files VALUES (?, ?)", (file_id, content))
    sql.defer("INSERT INTO file_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (session_id, file_id))
    return file_id
