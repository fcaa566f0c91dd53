"""Taking items in: all are checked and set aside on disk first, then merged into the job in one transaction."""

import marshal
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field
from hashlib import sha256
from tempfile import SpooledTemporaryFile
from typing import IO

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.errors import NotFound
from orchestrator.jobs import rows
from orchestrator.jobs.rows import JobRow
from orchestrator.opening import check_key, new_id
from orchestrator.prompts import check_prompt
from orchestrator.record import sessions
from orchestrator.record.sql import Row, Sql

MAX_ITEMS = 1_000_000
_BATCH_ITEMS = 500
_BATCH_BYTES = 2**20

Items = Mapping[str, str] | Iterable[str | tuple[str, str]]
_Batch = list[tuple[str, bytes]]

_REQUEUE = (
    "UPDATE job_items SET state = 'queued', claim = NULL, result = NULL, crashes = 0, is_suspect = 0, setbacks = 0"
)


def session_key(position: int, generation: int) -> str:
    """An item that starts over does so in a new session, one generation on."""
    return f"item {position}.{generation}"


def _session_id(job: JobRow, position: int, generation: int) -> str:
    return new_id("s_", job.session, session_key(position, generation))


def digest_key(prompt: str, seen: Counter[str]) -> str:
    """An item with no key is known by its prompt, so that reordering or inserting items repeats none."""
    digest = sha256(prompt.encode(errors="replace")).hexdigest()[:24]
    seen[digest] += 1
    return digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"


def new_spool() -> IO[bytes]:
    return SpooledTemporaryFile(_BATCH_BYTES)


def set_aside(items: Items, spool: IO[bytes]) -> None:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UsageError("items takes a list of prompts, or a mapping from keys to prompts.")
    numbers: dict[str, int] = {}
    unkeyed: Counter[str] = Counter()
    batch: _Batch = []
    size = 0
    for number, item in enumerate(items.items() if isinstance(items, Mapping) else items, 1):
        if number > MAX_ITEMS:
            raise UsageError(f"One submission takes at most {MAX_ITEMS:,} items. Split it.")
        try:
            key, prompt = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
            check_prompt(prompt)
            key = digest_key(str(prompt), unkeyed) if key is None else key
            check_key(key)
            if numbers.setdefault(key, number) != number:
                raise UsageError(f"Its key {key!r} is also that of item {numbers[key]:,}. Give each its own.")
        except UsageError as error:
            raise UsageError(f"Item {number:,}: {error}") from None
        batch.append((str(key), clean_text(str(prompt)).encode()))
        size += len(batch[-1][1])
        if len(batch) == _BATCH_ITEMS or size > _BATCH_BYTES:
            spool.write(_framed(batch))
            batch, size = [], 0
    if not numbers:
        raise UsageError("There are no items. Give at least one.")
    if batch:
        spool.write(_framed(batch))


def _framed(batch: _Batch) -> bytes:
    body = marshal.dumps(batch)
    return len(body).to_bytes(8) + body


def _batches(spool: IO[bytes]) -> Iterator[_Batch]:
    spool.seek(0)
    while size := int.from_bytes(spool.read(8)):
        yield marshal.loads(spool.read(size))


@dataclass(slots=True)
class Merged:
    created: bool
    settings_changed: bool
    was_cancelled: bool
    counts: Counter[str] = field(default_factory=Counter)
    changed_keys: list[str] = field(default_factory=list)


def save_job(sql: Sql, job: JobRow, spec: bytes) -> Merged:
    marks = ", ".join("?" * len(astuple(job)))
    insert = f"INSERT INTO jobs ({rows.COLUMNS}, is_open) VALUES ({marks}, 1) ON CONFLICT DO NOTHING"
    created = bool(sql.execute(insert, astuple(job)))
    rows.lock(sql, job.id)
    old = rows.find(sql, job.id)
    check_same_session(sql, old, job.session)
    sql.execute(
        "UPDATE jobs SET agent = ?, concurrency = ?, seal = ?, cancelled = 0, dry_at_microusd = NULL, "
        "trouble = NULL WHERE id = ?",
        (job.agent, job.concurrency, job.seal, job.id),
    )
    sql.execute("DELETE FROM job_specs WHERE job = ?", (job.id,))
    sql.execute("INSERT INTO job_specs VALUES (?, ?, ?)", (job.id, job.seal, spec))
    return Merged(created, old.seal != job.seal, bool(old.cancelled))


def check_same_session(sql: Sql, job: JobRow, session_id: str) -> None:
    if job.session != session_id:
        raise UsageError(f"Job {job.id} was submitted under another allowance. Give that one, or use another key.")
    if sessions.is_erased(sql, session_id):
        raise NotFound(f"Job {job.id} has been erased. Submit the items under another name.")


def merge(sql: Sql, job: JobRow, spec: bytes, spool: IO[bytes], *, rerun_changed: bool) -> Merged:
    merged = save_job(sql, job, spec)
    last = sql.query("SELECT coalesce(max(position), 0) FROM job_items WHERE job = ?", (job.id,))[0][0]
    for batch in _batches(spool):
        found = sql.query(
            "SELECT key, position, generation, digest, state, "
            "EXISTS (SELECT 1 FROM sessions WHERE id = job_items.session) "
            f"FROM job_items WHERE job = ? AND key IN ({', '.join('?' * len(batch))})",
            (job.id, *(key for key, _ in batch)),
        )
        known = {row[0]: row[1:] for row in found}
        for key, prompt in batch:
            if key in known:
                fate = _resubmit(sql, job, known[key], prompt, merged.settings_changed, rerun_changed)
            else:
                fate, last = "added", last + 1
                _add(sql, job, last, key, prompt)
            merged.counts[fate] += 1
            if fate == "changed" and len(merged.changed_keys) < 5:
                merged.changed_keys.append(key)
    rows.update_openness(sql, job.id)
    return merged


def _add(sql: Sql, job: JobRow, position: int, key: str, prompt: bytes) -> None:
    sql.defer(
        "INSERT INTO job_items (job, position, key, session, digest, prompt) VALUES (?, ?, ?, ?, ?, ?)",
        (job.id, position, key, _session_id(job, position, 0), sha256(prompt).hexdigest(), prompt),
    )


def _resubmit(sql: Sql, job: JobRow, old: Row, prompt: bytes, settings_changed: bool, rerun_changed: bool) -> str:
    position, generation, old_digest, state, has_session = old
    digest, where = sha256(prompt).hexdigest(), "WHERE job = ? AND position = ?"
    if state in ("erased", "moved"):
        return "skipped"
    changed = digest != old_digest
    # An item that has begun may have used its tools, so it is not started over unasked.
    if changed and (has_session or state == "running") and state != "failed" and not rerun_changed:
        return "changed"
    if changed or (state == "budget_exhausted" and settings_changed):
        rows.withdraw_approvals(sql, job.id, position)
        sql.defer(
            f"{_REQUEUE}, generation = ?, session = ?, digest = ?, prompt = ?, base = NULL {where}",
            (generation + 1, _session_id(job, position, generation + 1), digest, prompt, job.id, position),
        )
        return "replaced" if changed else "retried"
    if state in ("failed", "cancelled"):
        sql.defer(f"{_REQUEUE} {where}", (job.id, position))
        return "retried"
    return "pending" if state in rows.UNFINISHED else "skipped"


def job_with_any(sql: Sql, items: Iterable[tuple[str, str]]) -> JobRow | None:
    """A job with no owner that has one of these items already, under the same key and with the same prompt."""
    for key, prompt in items:
        for (job_id,) in sql.query(
            "SELECT id FROM jobs WHERE owner IS NULL AND key IS NOT NULL AND EXISTS "
            "(SELECT 1 FROM job_items WHERE job = jobs.id AND job_items.key = ? AND digest = ?) LIMIT 1",
            (key, sha256(clean_text(prompt).encode()).hexdigest()),
        ):
            return rows.find(sql, job_id)
    return None


def move(sql: Sql, old: JobRow, job: JobRow, spec: bytes) -> Merged:
    """Hand the items that `old` has not finished to `job`."""
    rows.lock(sql, old.id)
    merged = save_job(sql, job, spec)
    last = sql.query("SELECT coalesce(max(position), 0) FROM job_items WHERE job = ?", (job.id,))[0][0]
    left = f"({rows.IS_UNFINISHED} OR state = 'cancelled') AND job = ?"
    rows.withdraw_approvals(sql, old.id)
    for (position,) in sql.query(f"SELECT position FROM job_items WHERE {left} ORDER BY position", (old.id,)):
        merged.counts["added"] += 1
        last += 1
        sql.defer(
            "INSERT INTO job_items (job, position, session, key, digest, prompt, base) "
            "SELECT ?, ?, ?, key, digest, prompt, CASE WHEN EXISTS (SELECT 1 FROM transcripts "
            "WHERE transcripts.session = job_items.session) THEN session ELSE base END "
            "FROM job_items WHERE job = ? AND position = ?",
            (job.id, last, _session_id(job, last, 0), old.id, position),
        )
    sql.execute(
        f"UPDATE job_items SET state = 'moved', claim = NULL, prompt = NULL, result = NULL WHERE {left}", (old.id,)
    )
    rows.update_openness(sql, old.id)
    rows.update_openness(sql, job.id)
    return merged
