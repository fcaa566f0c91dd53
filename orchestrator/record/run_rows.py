"""Runs and their recent events in the record, through which any worker can show, follow or cancel any run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import orjson

from orchestrator.errors import NotYours
from orchestrator.record import processes
from orchestrator.record.sql import Row, Sql, as_bytes

_COLUMNS = "id, session, created_at_us, process, events, ending"
_SELECT = f"SELECT {_COLUMNS} FROM runs"
_CHUNKS_PER_READ = 64


@dataclass(frozen=True, slots=True)
class RunRow:
    """One run of the HTTP service. `ending` is the JSON of its last event, and `events` counts those before that.

    `cut_by` says why a run that is over has no ending: its process died, or its session was erased.
    """

    id: str
    session_id: str
    created_at_us: int
    events: int = 0
    ending: bytes | None = None
    cut_by: Literal["death", "erasure"] | None = None

    def ended(self, events: int, ending: bytes) -> "RunRow":
        return RunRow(self.id, self.session_id, self.created_at_us, events, ending)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some events that were saved together, as lines of JSON. `end_byte` counts all of the run's so far."""

    run_id: str
    last_number: int
    end_byte: int
    events: Sequence[bytes]


@dataclass(frozen=True, slots=True)
class RunEvents:
    """Some of a run's events, with their numbers. `ended` is given only once there are no more to read."""

    events: Sequence[tuple[int, bytes]]
    ended: RunRow | None = None


@dataclass(frozen=True, slots=True)
class ChatTurn:
    """The place in a chat at which a run writes, and the ids by which pages know the prompt and its answer.

    `prompt_index` is the prompt's among the session's messages, and `begins_at` that of the run's first own message.
    `text_digest` is of the prompt's text as it was sent, and `request_digest` of the request that began the run.
    `prompt_position` is how many items the run's session had before the prompt, if it can be read from there on.
    """

    prompt_id: str
    answer_id: str
    prompt_index: int
    begins_at: int
    text_digest: str
    request_digest: str
    prompt_position: int | None = None


@dataclass(frozen=True, slots=True)
class ChatRun:
    """A run of the chat whose session is `chat`, or of one of its forks. A chat's runs are numbered from 0."""

    row: RunRow
    chat: str
    number: int
    turn: ChatTurn


def create(sql: Sql, row: RunRow, caller: str) -> bool:
    return bool(
        sql.execute(
            "INSERT INTO runs (id, session, caller, created_at_us, process) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT DO NOTHING",
            (row.id, row.session_id, caller, row.created_at_us, sql.process),
        )
    )


def create_in_chat(sql: Sql, run: ChatRun, caller: str) -> bool:
    """Store a chat's run. Returns False if its number is taken, so only one of two racing requests starts a run."""
    row = run.row
    return bool(
        sql.execute(
            "INSERT INTO runs (id, session, caller, created_at_us, process, chat, chat_number, chat_turn) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (
                row.id,
                row.session_id,
                caller,
                row.created_at_us,
                sql.process,
                run.chat,
                run.number,
                orjson.dumps(run.turn),
            ),
        )
    )


def of_chat(sql: Sql, chat: str, most: int = 2**31) -> list[ChatRun]:
    """The newest, oldest first."""
    rows = sql.query(
        f"SELECT {_COLUMNS}, chat_number, chat_turn FROM runs WHERE chat = ? ORDER BY chat_number DESC LIMIT ?",
        (chat, most),
    )
    return [
        ChatRun(_row(sql, row), chat, number, ChatTurn(**orjson.loads(as_bytes(turn))))
        for *row, number, turn in reversed(rows)
    ]


def forget(sql: Sql, row: RunRow) -> None:
    """Delete this run's row. One that another request with the same key stored under the same id stays."""
    sql.execute("DELETE FROM runs WHERE id = ? AND created_at_us = ?", (row.id, row.created_at_us))


def exists(sql: Sql, run_id: str) -> bool:
    return bool(sql.query("SELECT 1 FROM runs WHERE id = ?", (run_id,)))


def find(sql: Sql, run_id: str, caller: str) -> RunRow:
    rows = run_id.isprintable() and sql.query(f"{_SELECT} WHERE id = ? AND caller = ?", (run_id, caller))
    if not rows:
        raise NotYours("run")
    return _row(sql, rows[0])


def newest(sql: Sql, session_id: str, caller: str, after: str, limit: int) -> list[RunRow]:
    start = find(sql, after, caller).created_at_us if after else 2**62
    rows = sql.query(
        f"{_SELECT} WHERE session = ? AND (created_at_us, id) < (?, ?) ORDER BY created_at_us DESC, id DESC LIMIT ?",
        (session_id, start, after, limit),
    )
    return [_row(sql, row) for row in rows]


def ask_to_cancel(sql: Sql, run_id: str) -> None:
    sql.execute("UPDATE runs SET cancelling = 1 WHERE id = ? AND ending IS NULL", (run_id,))


def cancelling(sql: Sql) -> list[str]:
    return [run_id for (run_id,) in sql.query("SELECT id FROM runs WHERE cancelling = 1")]


def save(sql: Sql, chunks: Sequence[Chunk], ended: Sequence[RunRow], now_ms: int, max_bytes: int) -> None:
    """Save runs' events. It is safe to repeat, and writes nothing for an erased session's run, whose row is gone."""
    for chunk in chunks:
        sql.defer(
            "INSERT INTO run_events SELECT id, ?, ?, ?, ? FROM runs WHERE id = ? ON CONFLICT DO NOTHING",
            (chunk.last_number, chunk.end_byte, now_ms, b"\n".join(chunk.events), chunk.run_id),
        )
        if (excess := chunk.end_byte - max_bytes) > 0:
            sql.defer("DELETE FROM run_events WHERE run = ? AND end_byte <= ?", (chunk.run_id, excess))
    for row in ended:
        sql.defer(
            "UPDATE runs SET events = ?, ending = ?, cancelling = 0 WHERE id = ?", (row.events, row.ending, row.id)
        )


def expire(sql: Sql, before_ms: int) -> None:
    sql.execute("DELETE FROM run_events WHERE saved_at_ms < ?", (before_ms,))


def progress(sql: Sql, run: RunRow, after: int) -> RunEvents:
    rows = sql.query(f"{_SELECT} WHERE id = ?", (run.id,))
    if not rows:
        return RunEvents((), RunRow(run.id, run.session_id, run.created_at_us, cut_by="erasure"))
    chunks = sql.query(
        "SELECT last_number, body FROM run_events WHERE run = ? AND last_number > ? ORDER BY last_number LIMIT ?",
        (run.id, after, _CHUNKS_PER_READ),
    )
    events: list[tuple[int, bytes]] = []
    for last_number, body in chunks:
        lines = as_bytes(body).split(b"\n")
        events += enumerate(lines, last_number - len(lines) + 1)
    row = _row(sql, rows[0])
    return RunEvents(events, row if (row.ending or row.cut_by) and len(chunks) < _CHUNKS_PER_READ else None)


def _row(sql: Sql, row: Row) -> RunRow:
    run_id, session_id, created_at_us, process, events, ending = row
    is_cut = ending is None and not processes.is_live(sql, process)
    return RunRow(run_id, session_id, created_at_us, events, ending and as_bytes(ending), "death" if is_cut else None)
