"""Sessions and their transcripts, as rows. None of this is sealed but the recipe: money is in the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.budget.entries import Tags
from actors.context.transcript import Exposed
from actors.errors import UnverifiedRecord
from orchestrator.errors import NotFound, SessionBusy
from orchestrator.record import files, pacing, processes
from orchestrator.record.allowances import BELOW
from orchestrator.record.items import encode_item
from orchestrator.record.sql import Row, Sql, as_bytes

GATEWAY_LABEL = "gateway"
SUMMARY_KEY = "summary"  # The key of the fork that summarises a history for the other children of a fan-out.
ALL_ITEMS = 2**31 - 1

# Values of `erased`, which is 0 before. No one can use a closed session, but its text is still to be removed.
ERASED = 1
CLOSED = 2

News = tuple[int, list[tuple[int, bytes]]]

_BATCH = 100
_UNKNOWN_TIER = encode_item(Exposed("untrusted"))
_COLUMNS = "id, tree, parent, key, created_at_us, base, base_length, agent, recipe, allowance, given_length"
_INSERT = (
    f"INSERT INTO sessions ({_COLUMNS}, erasures, used_at_ms, tags) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, "
    "? || coalesce((SELECT tags FROM sessions WHERE id = ?), ''))"
)
_LISTED = f"SELECT {_COLUMNS}, used_at_ms, title, process, outcome, reason, erased FROM sessions"
_USED = "used_at_ms = CASE WHEN used_at_ms < ? THEN ? ELSE used_at_ms END"  # Machines' clocks differ.


@dataclass(frozen=True, slots=True)
class SessionRow:
    """The part of a session's row that says what and where it is.

    Its history begins with the first `base_length` items of session `base`. `recipe` is its settings' seal.
    `allowance_id` is the nearest allowance over it. The first `given_length` of its own items are messages that its
    caller gave as its history.
    """

    id: str
    tree: str
    parent: str | None
    key: str | None
    created_at_us: int
    base: str | None
    base_length: int
    agent: str
    recipe: str
    allowance_id: str | None = None
    given_length: int = 0

    @property
    def is_gateway(self) -> bool:
        """Whether this is a gateway, which has an account and a row as a session does, but no agent and no
        transcript."""
        return (self.agent, self.recipe) == (GATEWAY_LABEL, "")


@dataclass(frozen=True, slots=True)
class Listed:
    """A session's row, with what a list shows of it."""

    row: SessionRow
    title: str
    state: str
    reason: str | None
    used_at_ms: int


@dataclass(frozen=True, slots=True)
class Scope:
    """The sessions that are under an allowance, at any depth, and have all of some tags. By default, every one."""

    allowance_id: str | None = None
    tags: Tags = ()

    def condition(self) -> tuple[str, list[object]]:
        """This scope as a test on `sessions`, with parameters. The two databases share no other way to find text
        exactly."""
        tests = ["replace(tags, ?, '') <> tags"] * len(self.tags)
        values: list[object] = [_tags_text((tag,)) for tag in self.tags]
        if self.allowance_id:
            tests.append(f"allowance IN ({BELOW} SELECT name FROM below)")
            values.append(self.allowance_id)
        return " AND ".join(tests) or "1 = 1", values


def _tags_text(tags: Tags) -> str:
    return "".join(f"\n{name}={value}\n" for name, value in tags)


def create(sql: Sql, row: SessionRow, tags: Tags = ()) -> None:
    """Store a new session, with its parent's tags too. Raises `NotFound` if its base or its parent has been erased."""
    if row.parent not in (None, row.base) or row.key is not None:
        statement = "SELECT id, erased FROM sessions WHERE id IN (?, ?)"  # One, since each new session waits for it.
        erased = {found[0]: found[1] for found in sql.query(statement, (row.id, row.parent))}
        if row.parent and erased.get(row.parent) != 0:
            raise _erased(row.parent)
        if row.id in erased:
            raise UnverifiedRecord(f"session {row.id} is in the record, but its account is missing from the ledger")
    values = [*(getattr(row, name) for name in row.__slots__), erasures(sql, row.base) if row.base else 0]
    values += [row.created_at_us // 1_000, _tags_text(tags), row.parent]
    sql.defer(_INSERT, values)


def find(sql: Sql, session_id: str) -> SessionRow:
    rows = sql.query(f"SELECT {_COLUMNS} FROM sessions WHERE id = ?", (session_id,)) if session_id.isprintable() else ()
    if not rows:
        raise NotFound(f"No session {session_id[:80]!r} is in the record. List them with: orchestrator sessions")
    return SessionRow(*rows[0])


def exists(sql: Sql, session_id: str) -> bool:
    return bool(sql.query("SELECT 1 FROM sessions WHERE id = ?", (session_id,)))


def ids_beginning(sql: Sql, digits: str, limit: int) -> list[str]:
    """The session ids that begin with these hexadecimal `digits` after `s_`."""
    rows = sql.query("SELECT id FROM sessions WHERE id LIKE ? ORDER BY id LIMIT ?", (f"s_{digits}%", limit))
    return [session_id for (session_id,) in rows]


def has_ledger(sql: Sql, tree: str) -> bool:
    return tree.isprintable() and bool(sql.entries(tree, 0, 1))


def listed(
    sql: Sql,
    parent: str | None,
    limit: int | None = None,
    condition: str = "1 = 1",
    values: Sequence[object] = (),
    after: SessionRow | None = None,
) -> list[Listed]:
    """A session's children, oldest first, or with no parent the newest sessions that have none."""
    whose, beyond, order = ("IS NULL", "<", "DESC") if parent is None else ("= ?", ">", "ASC")
    if after:
        condition = f"created_at_us {beyond}= ? AND (created_at_us {beyond} ? OR id {beyond} ?) AND {condition}"
        values = (after.created_at_us, after.created_at_us, after.id, *values)
    rows = sql.query(
        f"{_LISTED} WHERE parent {whose} AND {condition} ORDER BY created_at_us {order}, id {order} LIMIT ?",
        (*([] if parent is None else [parent]), *values, limit or 2**31),
    )
    return [_listed(sql, row) for row in rows]


def with_ids(sql: Sql, ids: Sequence[str]) -> list[Listed]:
    return [_listed(sql, row) for row in pacing.query_in(sql, f"{_LISTED} WHERE id IN ({{}})", ids)]


def with_id(sql: Sql, session_id: str) -> Listed:
    """A session that is known to exist."""
    return _listed(sql, sql.query(f"{_LISTED} WHERE id = ?", (session_id,))[0])


def _listed(sql: Sql, row: Row) -> Listed:
    *columns, used_at_ms, title, process, outcome, reason, erased = row
    if process:
        outcome, reason = "running" if processes.is_live(sql, process) else "interrupted", None
    state = "erased" if erased else outcome or "new"
    return Listed(SessionRow(*columns), as_bytes(title or b"").decode(errors="replace"), state, reason, used_at_ms)


def claim(sql: Sql, session_id: str, now_ms: int, known_length: int = ALL_ITEMS) -> News:
    """Mark the session as running, and give its `news`. A claim of our own is stale: we know what we run."""
    process, found = _unerased(sql, session_id, known_length)
    if processes.claim_of(sql, process) == "held":
        raise SessionBusy(f"Session {session_id} is running in another process. Wait for it, or fork it.")
    # Straight after a query, so it goes out before any release that is deferred later.
    sql.defer(f"UPDATE sessions SET process = ?, {_USED} WHERE id = ?", (sql.process, now_ms, now_ms, session_id))
    return found


def mark_used(sql: Sql, session_id: str, now_ms: int) -> None:
    """Note a use that is no run, such as a submission to the session's job. Retention counts from the last use."""
    sql.defer(f"UPDATE sessions SET {_USED} WHERE id = ?", (now_ms, now_ms, session_id))


def erasures(sql: Sql, session_id: str) -> int:
    """How often history that the session inherits has been erased. Raises `NotFound` if it is erased itself."""
    return news(sql, session_id, ALL_ITEMS)[0]


def erasures_of(sql: Sql, session_ids: Sequence[str]) -> dict[str, int]:
    """Each session's count of erasures. Sessions that are erased themselves are left out."""
    rows = pacing.query_in(sql, "SELECT id, erasures FROM sessions WHERE id IN ({}) AND erased = 0", session_ids)
    return {row[0]: row[1] for row in rows}


def news(sql: Sql, session_id: str, known_length: int, end: int = ALL_ITEMS) -> News:
    """The session's `erasures`, and its items after the first `known_length`."""
    return _unerased(sql, session_id, known_length, end)[1]


def _unerased(sql: Sql, session_id: str, known_length: int, end: int = ALL_ITEMS) -> tuple[str | None, News]:
    """The process that has claimed it, and its news. It is one statement, since each run waits for it."""
    rows = sql.query(
        "SELECT process, erasures, position, body FROM sessions LEFT JOIN transcripts ON session = id "
        "AND position >= ? AND position < ? WHERE id = ? AND erased = 0 ORDER BY position",
        (known_length, end, session_id),
    )
    if not rows:
        raise _erased(session_id)
    newer = [] if rows[0][2] is None else _items(sql, rows)
    return rows[0][0], (int(rows[0][1]), newer)


def _erased(session_id: str) -> NotFound:
    return NotFound(f"Session {session_id} has been erased. Start a new one.")


def release(
    sql: Sql, session_id: str, process: str | None, outcome: str | None, reason: str | None, now_ms: int
) -> None:
    """Release a process's claim on a session. With no `outcome`, the last one stands."""
    sql.defer(
        "UPDATE sessions SET process = NULL, reason = CASE WHEN CAST(? AS TEXT) IS NULL THEN reason ELSE ? END, "
        f"outcome = coalesce(?, outcome), {_USED} WHERE id = ? AND process = ?",
        (outcome, reason, outcome, now_ms, now_ms, session_id, process or sql.process),
    )


def set_title(sql: Sql, session_id: str, title: str) -> None:
    sql.defer("UPDATE sessions SET title = ? WHERE id = ? AND erased = 0", (title.encode(), session_id))


def save_recipe(sql: Sql, seal: str, body: bytes) -> None:
    sql.defer_common("INSERT INTO recipes VALUES (?, ?) ON CONFLICT DO NOTHING", (seal, body))


def set_agent(sql: Sql, session_id: str, agent: str, recipe: str) -> None:
    sql.execute("UPDATE sessions SET agent = ?, recipe = ? WHERE id = ?", (agent, recipe, session_id))


def recipe(sql: Sql, seal: str) -> bytes:
    rows = sql.query("SELECT body FROM recipes WHERE seal = ?", (seal,))
    return as_bytes(rows[0][0]) if rows else b""


def append_item(sql: Sql, session_id: str, process: str, position: int, body: bytes) -> None:
    """Append an item, which is safe to repeat. A run that lost its lock writes only until another takes the session."""
    if process == sql.process or sql.query(
        "SELECT 1 FROM sessions WHERE id = ? AND process = ?", (session_id, process)
    ):
        body = files.take_out(sql, session_id, body)
        sql.defer("INSERT INTO transcripts VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (session_id, position, body))


def add_given(sql: Sql, session_id: str, bodies: Sequence[bytes]) -> None:
    """The first items of a session that is being made."""
    for position, body in enumerate(bodies):
        sql.defer(
            "INSERT INTO transcripts VALUES (?, ?, ?)", (session_id, position, files.take_out(sql, session_id, body))
        )


def set_aside(sql: Sql, session_id: str, position: int, body: bytes) -> None:
    """Keep an item that came for `position` after its run had gone. It is no part of the transcript yet."""
    sql.defer(
        "INSERT INTO set_aside SELECT id, ?, ? FROM sessions WHERE id = ? AND erased = 0 ON CONFLICT DO NOTHING",
        (position, body, session_id),
    )


def take_set_aside(sql: Sql, session_id: str, position: int) -> list[tuple[int, bytes]]:
    """Move the item that was set aside for `position` into the transcript, and give the items from there on."""
    which = "FROM set_aside WHERE session = ? AND position = ?"
    if not items(sql, session_id, position) and sql.execute(
        f"INSERT INTO transcripts SELECT session, position, body {which}", (session_id, position)
    ):
        sql.execute(f"DELETE {which}", (session_id, position))
    return items(sql, session_id, position)


def drop_set_aside(sql: Sql, session_id: str) -> None:
    sql.defer("DELETE FROM set_aside WHERE session = ?", (session_id,))


def items(
    sql: Sql, session_id: str, start: int, end: int = ALL_ITEMS, *, with_files: bool = True
) -> list[tuple[int, bytes]]:
    """Read a session's items. Unless `with_files`, an image or a PDF has a reference in place of its content."""
    rows = sql.query(
        "SELECT position, body FROM transcripts WHERE session = ? AND position >= ? AND position < ? ORDER BY position",
        (session_id, start, end),
    )
    return _items(sql, rows, with_files=with_files)


def _items(sql: Sql, rows: Sequence[Row], *, with_files: bool = True) -> list[tuple[int, bytes]]:
    """The (position, body) pairs from rows that end with those two columns."""
    bodies = [as_bytes(row[-1]) for row in rows]
    return list(zip([row[-2] for row in rows], files.put_back(sql, bodies) if with_files else bodies, strict=True))


def inherited_items(sql: Sql, row: SessionRow, *, with_files: bool = True) -> list[bytes]:
    """The history that a session began with, oldest first."""
    bodies = [body for _, stretch in inherited_stretches(sql, row) for body in stretch]
    return files.put_back(sql, bodies) if with_files else bodies


def inherited_stretches(sql: Sql, row: SessionRow) -> list[tuple[str, list[bytes]]]:
    """The inherited history, without files, as each earlier session's items. An erased one gives only its tier."""
    stretches: list[tuple[str, list[bytes]]] = []
    seen = {row.id}
    while row.base is not None:
        found = sql.query(f"SELECT erased, {_COLUMNS} FROM sessions WHERE id = ?", (row.base,))
        if found and found[0][0] == ERASED:
            tiers = [body for _, body in items(sql, row.base, 0, max(1, row.base_length))]
            stretches.append((row.base, tiers or [_UNKNOWN_TIER]))
            break
        stretch = [body for _, body in items(sql, row.base, 0, row.base_length, with_files=False)]
        if not found or len(stretch) != row.base_length or row.base in seen:
            raise UnverifiedRecord(f"part of the transcript of session {row.base} is missing")
        seen.add(row.base)
        stretches.append((row.base, stretch))
        row = SessionRow(*found[0][1:])
    return stretches[::-1]


def mentioning(sql: Sql, session_ids: Sequence[str], text: bytes) -> set[str]:
    """The sessions whose own items have `text`. The search is in Python, as the databases share no way to search
    bytes."""
    found: set[str] = set()
    for start in range(0, len(session_ids), _BATCH):
        batch = session_ids[start : start + _BATCH]
        statement = f"SELECT session, body FROM transcripts WHERE session IN ({', '.join('?' * len(batch))})"
        found.update(session_id for session_id, body in sql.query(statement, batch) if text in as_bytes(body))
    return found


def is_fork(sql: Sql, row: SessionRow) -> bool:
    """Whether its history is its parent's, or a sibling's summary of that. If not, it goes on from another session."""
    if row.base is None or row.parent is None:
        return False
    return row.parent == row.base or ((base := find(sql, row.base)).parent, base.key) == (row.parent, SUMMARY_KEY)


def is_running(sql: Sql, session_id: str) -> bool:
    rows = sql.query("SELECT process FROM sessions WHERE id = ? AND process IS NOT NULL", (session_id,))
    return bool(rows) and processes.is_live(sql, rows[0][0])


def is_erased(sql: Sql, session_id: str) -> bool:
    return bool(sql.query("SELECT 1 FROM sessions WHERE id = ? AND erased <> 0", (session_id,)))
