"""Merging submitted items into a job. Very many go in by parts, since all other writers wait for each commit."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from hashlib import sha256
from itertools import islice
from typing import Protocol

import anyio

from actors.budget.accounts import UNVERIFIED
from actors.budget.client import Budget
from actors.errors import UnverifiedRecord, UsageError
from orchestrator.errors import NotFound
from orchestrator.ids import new_id
from orchestrator.record import pacing, sessions
from orchestrator.record.jobs import arrivals, rows
from orchestrator.record.jobs.results import decode_result
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Database, Row, Sql, as_bytes

LEFT_STATES = (*rows.UNFINISHED, "cancelled")
PART_ITEMS = 50_000
_PART_BYTES = 128 * 2**20
_PAUSE_SECONDS = 0.25  # A writer that waits for a SQLite file looks ten times a second.
_PAGE_ITEMS = 2_000
_BATCH_BYTES = 2**20
_ROW_BYTES = 200
_KEYS_NAMED = 5
# These leave a whole reply at the end of the transcript, which going on would only judge again.
_FAILED_ANSWERS = ("refusal", "vetoed", "invalid_output")
# A row's `session` is the last that the item had, which may be of an earlier generation.
_HAS_SESSION = (
    "EXISTS (SELECT 1 FROM sessions WHERE sessions.id = job_items.session "
    "AND sessions.key = 'item ' || job_items.position || '.' || job_items.generation)"
)
_HISTORY = (
    f"CASE WHEN {_HAS_SESSION} AND EXISTS (SELECT 1 FROM transcripts WHERE transcripts.session = job_items.session) "
    "THEN session ELSE base END"
)
_STOPPED_RESULT = "CASE WHEN state IN ('failed', 'budget_exhausted') THEN result END"
_ITEM = "WHERE job = ? AND position = ?"
_REQUEUE = (
    "UPDATE job_items SET state = 'queued', claim = NULL, result = NULL, crashes = 0, is_suspect = 0, setbacks = 0"
)


def session_key(position: int, generation: int) -> str:
    """An item that starts over, or goes back before its answer, does so in a new session, one generation on."""
    return f"item {position}.{generation}"


def item_session_id(job: JobRow, position: int, generation: int) -> str:
    """The id of an item's session under the job's first ceiling."""
    return new_id("s_", job.session, session_key(position, generation))


def successor_id(job_id: str) -> str:
    """The id of the job that takes over this job's unfinished items."""
    return new_id("j_", job_id, "carried on")


class Prompts(Protocol):
    """The items of one submission. `numbers` has the key of each that is still to go in, with its number."""

    numbers: dict[str, int]

    def prompt(self, number: int) -> bytes: ...


@dataclass(slots=True)
class Merged:
    """What a submission has done so far.

    `position` is that of the last item dealt with. `is_repeat` says that some were submitted to the job before.
    `is_partial` says that the job still lacks the rest of another submission.
    """

    created: bool
    settings_changed: bool
    was_cancelled: bool
    is_repeat: bool = False
    is_partial: bool = False
    position: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    changed_keys: list[str] = field(default_factory=list)


def _save_job(sql: Sql, job: JobRow, spec: bytes, equal_seal: str | None) -> Merged:
    marks = ", ".join("?" * len(astuple(job)))
    insert = f"INSERT INTO jobs ({rows.COLUMNS}, is_open) VALUES ({marks}, 1) ON CONFLICT DO NOTHING"
    created = bool(sql.execute(insert, astuple(job)))
    old = rows.find(sql, job.id)
    check_same_session(sql, old, job.session)
    sessions.mark_used(sql, job.session, job.created_at_ms)
    sql.execute(
        "UPDATE jobs SET agent = ?, concurrency = ?, cancelled = 0, dry_at_microusd = NULL, "
        "trouble = NULL WHERE id = ?",
        (job.agent, job.concurrency, job.id),
    )
    save_spec(sql, job.id, job.seal, spec)
    settings_changed = old.seal not in (job.seal, equal_seal) or arrivals.had_new_settings(sql, job.id)
    return Merged(created, settings_changed, bool(old.cancelled))


def save_spec(sql: Sql, job_id: str, seal: str, spec: bytes) -> None:
    sql.execute("UPDATE jobs SET seal = ? WHERE id = ?", (seal, job_id))
    sql.execute("DELETE FROM job_specs WHERE job = ?", (job_id,))
    sql.execute("INSERT INTO job_specs VALUES (?, ?, ?)", (job_id, seal, spec))


def wake(sql: Sql, job: JobRow, now_ms: int) -> None:
    """Mark the session of a job that is to go on as used, after checking that the job still has it."""
    check_same_session(sql, job, job.session)
    sessions.mark_used(sql, job.session, now_ms)


def refill(sql: Sql, job: JobRow, now_ms: int) -> None:
    """Forget that a job ran out of money, as it gets a new ceiling."""
    wake(sql, job, now_ms)
    sql.execute("UPDATE jobs SET dry_at_microusd = NULL, dry_need = NULL WHERE id = ?", (job.id,))


async def pause() -> None:
    """Sleep between two parts, so that other writers have their turn."""
    await anyio.sleep(_PAUSE_SECONDS)


def check_same_session(sql: Sql, job: JobRow, session_id: str) -> None:
    if job.session != session_id:
        raise UsageError(f"Job {job.id} was submitted under another allowance. Give that one, or use another key.")
    if sessions.is_erased(sql, session_id):
        raise NotFound(f"Job {job.id} has been erased. Submit the items under another name.")


async def in_parts(
    record: Database,
    budget: Budget,
    job: JobRow,
    spec: bytes,
    part: Callable[[Sql, Merged], bool],
    equal_seal: str | None = None,
) -> Merged:
    """Saves the job, and commits one `part` after another until one says that it was the last.

    `equal_seal` is that of the same settings as they were stored before, perhaps by another release.
    """
    arrival = arrivals.Arrival(job.id)

    def marked_part(sql: Sql, merged: Merged) -> bool:
        if is_last := part(sql, merged):
            arrival.finish(sql, is_repeat=merged.is_repeat)
            merged.is_partial = arrivals.state(sql, job.id) == "cut_short"
        else:
            arrival.mark(sql, new_settings=merged.settings_changed)
        return is_last

    def first(sql: Sql) -> tuple[Merged, bool]:
        merged = _save_job(sql, job, spec, equal_seal)
        return merged, marked_part(sql, merged)

    def later(sql: Sql) -> bool:
        check_same_session(sql, now := rows.find(sql, job.id), job.session)
        if now.cancelled:
            raise UsageError(f"Job {job.id} was cancelled while its items went in. To go on, submit it again.")
        return marked_part(sql, merged)

    try:
        merged, is_done = await record.transact(first)
        while not is_done:
            await pause()
            is_done = await record.transact(later)
    except BaseException:
        if arrival.has_marked:
            with record.threads.cleaning_up():  # The budget keeps the write for a stalled record.
                await budget.commit([job.tree], arrival.give_up)
        raise
    return merged


def merge(sql: Sql, merged: Merged, job: JobRow, spool: Prompts, *, rerun_changed: bool) -> bool:
    """Merge spooled items into the job in one pass. A lookup per key is quadratic until PostgreSQL has statistics.

    Each part first reads on from the last, so it meets what another submission has added in between.
    """
    items = written_bytes = flushed_bytes = 0

    def count(fate: str, prompt: bytes) -> None:
        nonlocal items, written_bytes, flushed_bytes
        merged.counts[fate] += 1
        items, written_bytes = items + 1, written_bytes + len(prompt) + _ROW_BYTES
        if written_bytes > flushed_bytes + _BATCH_BYTES:
            sql.flush()
            flushed_bytes = written_bytes

    def has_room() -> bool:
        return items < PART_ITEMS and written_bytes < _PART_BYTES

    columns = f"key, digest, state, {_STOPPED_RESULT}"
    while spool.numbers and has_room() and (page := rows.page(sql, job.id, merged.position, _PAGE_ITEMS, columns)):
        for merged.position, key, *old in page:
            if number := spool.numbers.pop(key, None):
                prompt, merged.is_repeat = spool.prompt(number), True
                fate = _resubmit(sql, job, (merged.position, *old), prompt, merged.settings_changed, rerun_changed)
                count(fate, prompt)
                if fate == "changed" and len(merged.changed_keys) < _KEYS_NAMED:
                    merged.changed_keys.append(key)
    for key, number in list(islice(spool.numbers.items(), PART_ITEMS)):
        if not has_room():
            break
        merged.position += 1
        _add(sql, job, merged.position, key, prompt := spool.prompt(number))
        del spool.numbers[key]
        count("added", prompt)
    rows.update_openness(sql, job.id)
    return not spool.numbers


def _add(sql: Sql, job: JobRow, position: int, key: str, prompt: bytes) -> None:
    sql.defer(
        "INSERT INTO job_items (job, position, key, session, digest, prompt) VALUES (?, ?, ?, ?, ?, ?)",
        (job.id, position, key, item_session_id(job, position, 0), sha256(prompt).hexdigest(), prompt),
    )


def _resubmit(sql: Sql, job: JobRow, old: Row, prompt: bytes, settings_changed: bool, rerun_changed: bool) -> str:
    position, old_digest, state, result = old
    digest = sha256(prompt).hexdigest()
    if state in ("erased", "moved"):
        return "skipped"
    changed = digest != old_digest
    # An item that has begun may have used its tools, so it is not started over unasked.
    if changed and state != "failed" and not rerun_changed:
        begun = sql.query(
            f"SELECT 1 FROM job_items {_ITEM} AND (base IS NOT NULL OR {_HAS_SESSION})", (job.id, position)
        )
        if begun or state == "running":
            return "changed"
    if changed or (state == "budget_exhausted" and settings_changed):
        rows.withdraw_waits(sql, job.id, position)
        sql.defer(
            f"{_REQUEUE}, generation = generation + 1, digest = ?, prompt = ?, base = NULL {_ITEM}",
            (digest, prompt, job.id, position),
        )
        return "replaced" if changed else "retried"
    if state in ("failed", "cancelled"):
        if _reason(result) == "unverified_record":  # Its stored prompt is damaged.
            sql.defer(f"UPDATE job_items SET prompt = ? {_ITEM}", (prompt, job.id, position))
        _try_again(sql, job, position, state, result)
        return "retried"
    return "pending" if state in rows.UNFINISHED else "skipped"


def try_all_again(sql: Sql, job: JobRow, stopped: Sequence[Row], *, has_new_ceiling: bool) -> tuple[int, int]:
    """Requeue the stopped items, given as (position, state) in order. Returns how many were queued and were left."""
    cancelled = "state = 'cancelled' AND job = ? AND position >= ? AND position <= ?"
    queued, left = sql.execute(f"{_REQUEUE} WHERE {cancelled}", (job.id, stopped[0][0], stopped[-1][0])), 0
    with_results = [position for position, state in stopped if state != "cancelled"]
    select = f"SELECT position, state, {_STOPPED_RESULT} FROM job_items WHERE position IN ({{}}) AND job = ?"
    for start in range(0, len(with_results), _PAGE_ITEMS):
        for position, state, result in pacing.query_in(
            sql, select, with_results[start : start + _PAGE_ITEMS], (job.id,)
        ):
            if state in ("failed", "budget_exhausted"):
                is_queued = _try_again(sql, job, position, state, result, has_new_ceiling=has_new_ceiling)
                queued, left = queued + is_queued, left + (not is_queued)
    return queued, left


def _try_again(
    sql: Sql, job: JobRow, position: int, state: str, result: object, *, has_new_ceiling: bool = False
) -> bool:
    """Queue an item to go on from its history. False if that needs a new ceiling of its own, and there is none."""
    reason = _reason(result)
    if (state, reason) == ("budget_exhausted", "max_usd") and not has_new_ceiling:
        return False
    if reason in _FAILED_ANSWERS or (result and has_new_ceiling):
        sql.defer(f"{_REQUEUE}, generation = generation + 1, base = {_HISTORY} {_ITEM}", (job.id, position))
    else:
        sql.defer(f"{_REQUEUE} {_ITEM}", (job.id, position))
    return True


def _reason(result: object) -> str | None:
    with suppress(UnverifiedRecord):
        return decode_result(as_bytes(result), "", UNVERIFIED).reason if result else None
    return None


def go_on_in(sql: Sql, job_id: str, position: int, generation: int, session_id: str, base: str | None) -> None:
    """Note the item's new session, and the one whose history that begins with."""
    statement = f"UPDATE job_items SET session = ?, base = ? {_ITEM} AND generation = ?"
    sql.execute(statement, (session_id, base, job_id, position, generation))


def hand_over_reply(sql: Sql, base: str, length: int, session_id: str) -> None:
    """A reply that was paid for and set aside goes to the session that goes on, so it is not asked for again."""
    statement = "UPDATE set_aside SET session = ?, position = 0 WHERE session = ? AND position = ?"
    sql.execute(statement, (session_id, base, length))


def job_with_any(sql: Sql, items: Iterable[tuple[str, bytes]]) -> JobRow | None:
    """A job with no owner that has one of these items already, under the same key and with the same prompt."""
    for key, prompt in items:
        statement = "SELECT job FROM job_items WHERE digest = ? AND key = ? LIMIT 100"
        for (job_id,) in sql.query(statement, (sha256(prompt).hexdigest(), key)):
            if (job := rows.find(sql, job_id)).owner is None and job.key is not None:
                return job
    return None


def move(sql: Sql, merged: Merged, old: JobRow, job: JobRow) -> bool:
    """Hand the items that `old` has not finished to `job`."""
    last = sql.query("SELECT coalesce(max(position), 0) FROM job_items WHERE job = ?", (job.id,))[0][0]
    rows.withdraw_waits(sql, old.id)
    page = rows.page(sql, old.id, merged.position, PART_ITEMS, "state")
    left = [position for position, state in page if state in LEFT_STATES]
    for new_position, position in enumerate(left, last + 1):
        sql.defer(
            "INSERT INTO job_items (job, position, session, key, digest, prompt, base) "
            f"SELECT ?, ?, ?, key, digest, prompt, {_HISTORY} FROM job_items {_ITEM}",
            (job.id, new_position, item_session_id(job, new_position, 0), old.id, position),
        )
    sql.flush()
    for position in left:
        sql.defer(
            "UPDATE job_items SET state = 'moved', claim = NULL, prompt = NULL, result = NULL "
            "WHERE job = ? AND position = ?",
            (old.id, position),
        )
    merged.counts["added"] += len(left)
    merged.position, merged.is_repeat = merged.position + len(page), True
    rows.update_openness(sql, old.id)
    rows.update_openness(sql, job.id)
    return len(page) < PART_ITEMS
