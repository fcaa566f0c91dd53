"""Claiming items and giving them back. A claim lasts while its worker's lock on the record does: there is no timer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.record import pacing, waits
from orchestrator.record.jobs import rows, samples, waking
from orchestrator.record.jobs.results import EncodedResult
from orchestrator.record.jobs.rows import ItemState, JobRow
from orchestrator.record.sql import Sql, as_bytes

# A worker runs one suspect at a time, so an item that kills workers takes no other item past this count.
SUSPECT_AFTER_CRASHES = 2
MAX_CRASHES = 5

_IS_PARTIAL = "EXISTS (SELECT 1 FROM job_arrivals WHERE job = jobs.id)"
# A longer prompt is read only once its item is known to fit in memory.
_SHORT_PROMPT = "CASE WHEN length(prompt) <= 16384 THEN prompt END"


@dataclass(frozen=True, slots=True)
class Claim:
    """One item that a worker has claimed.

    `crashes` counts the workers that died with the item, and `setbacks` the runs that gave it back. `session` is the
    last that the item had, or will have first, and `base` the one whose history it goes on from.
    """

    job_id: str
    token: str
    position: int
    generation: int
    session: str
    base: str | None
    crashes: int
    setbacks: int
    prompt: bytes

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_AFTER_CRASHES


@dataclass(frozen=True, slots=True)
class ItemEnding:
    """What becomes of a claimed item, and what its run found out about the whole job."""

    state: ItemState = "queued"
    result: EncodedResult | None = None
    setback: bool = False
    dry_at_microusd: int | None = None
    dry_need: str | None = None


@dataclass(frozen=True, slots=True)
class OpenJob:
    """A job with unfinished items, and whether a worker could take one."""

    job: JobRow
    running: int
    has_free_items: bool
    has_parked_items: bool

    @property
    def is_paused(self) -> bool:
        return self.job.sample is not None and not (self.running or self.has_free_items or self.has_parked_items)


def open_jobs(sql: Sql, now_ms: int, only: Sequence[str] = ()) -> list[OpenJob]:
    """The jobs that are due and have unfinished items, in turn. One that lacks part of a submission has none free."""
    where = f"AND id IN ({pacing.marks(only)})" if only else ""
    found = sql.query(
        f"SELECT {rows.COLUMNS}, {rows.if_any('running')}, {rows.if_any('queued')}, {rows.if_any('cost_unknown')}, "
        f"{_IS_PARTIAL} "
        f"FROM jobs WHERE {rows.IS_DUE} {where} ORDER BY created_at_ms",
        (now_ms, *only),
    )
    jobs = []
    for *columns, claimed, queued, parked, is_partial in found:
        job = JobRow(*columns)
        queued = queued and (job.sample is None or samples.has_queued(sql, job.id))
        live, dead = rows.running(sql, job.id) if claimed else (0, {})
        has_free = bool(queued or dead)
        jobs.append(OpenJob(job, live, has_free and not is_partial, bool(parked and not is_partial)))
    return sorted(jobs, key=lambda each: -each.job.priority)


def put_paused_to_sleep(sql: Sql, now_ms: int) -> None:
    """Put paused jobs to sleep, until `update_openness` wakes them for new work. This needs the record to itself."""
    for found in open_jobs(sql, now_ms):
        if found.is_paused:
            sql.defer("UPDATE jobs SET is_asleep = 1 WHERE id = ?", (found.job.id,))


def claim(
    sql: Sql,
    job: JobRow,
    token: str,
    most: int,
    now_ms: int,
    fitting: Callable[[list[int]], int],
    *,
    may_take_suspect: bool,
) -> list[Claim]:
    """Claim a job's next items. `fitting` is given the sizes of the next prompts, and says how many to take.

    None is taken if, since `job` was read, a resubmission has changed it or another worker has used up its money.
    """
    may_start = f"id = ? AND seal = ? AND dry_at_microusd IS NULL AND {rows.IS_DUE} AND NOT {_IS_PARTIAL}"
    if not (found := sql.query(f"SELECT concurrency, sample FROM jobs WHERE {may_start}", (job.id, job.seal, now_ms))):
        return []
    [(concurrency, sample)] = found
    room = max(0, min(most, concurrency - _free_items(sql, job.id)))
    queued = (
        f"SELECT position, generation, session, base, crashes, setbacks, {_SHORT_PROMPT}, length(prompt) "
        f"FROM job_items WHERE state = 'queued' AND job = ? AND is_suspect = ? {samples.only_sampled(sample)} "
        "ORDER BY setbacks, position LIMIT ?"
    )
    chosen = [*sql.query(queued, (job.id, 1, 1))] if room and may_take_suspect else []
    chosen += sql.query(queued, (job.id, 0, room - len(chosen)))
    taken, item = [], "WHERE job = ? AND position = ?"
    for row in sorted(map(tuple, chosen[: fitting([row[-1] or 0 for row in chosen])])):
        position, generation, session, base, crashes, setbacks, prompt, _ = row
        if prompt is None:
            [(prompt,)] = sql.query(f"SELECT prompt FROM job_items {item}", (job.id, position))
        taken.append(Claim(job.id, token, position, generation, session, base, crashes, setbacks, as_bytes(prompt)))
        sql.defer(
            f"UPDATE job_items SET state = 'running', process = ?, claim = ?, result = NULL {item}",
            (sql.process, token, job.id, position),
        )
    return taken


def withdraw(sql: Sql, job_id: str, token: str) -> None:
    """Undo a `claim` whose items were never begun, if it was committed."""
    sql.execute(
        "UPDATE job_items SET state = 'queued', claim = NULL WHERE state = 'running' AND job = ? AND claim = ?",
        (job_id, token),
    )


def _free_items(sql: Sql, job_id: str) -> int:
    """Queue what dead workers held. Gives the number still running."""
    running, dead = rows.running(sql, job_id)
    for worker in dead:
        sql.execute(
            "UPDATE job_items SET state = 'queued', claim = NULL, crashes = crashes + 1, "
            f"is_suspect = CASE WHEN crashes + 1 >= {SUSPECT_AFTER_CRASHES} THEN 1 ELSE 0 END "
            "WHERE state = 'running' AND job = ? AND process = ?",
            (job_id, worker),
        )
    return running


def live_claims(sql: Sql) -> set[tuple[str, int]]:
    """The token and position of every claim that has not been cancelled, replaced or taken over."""
    return {(row[0], row[1]) for row in sql.query("SELECT claim, position FROM job_items WHERE state = 'running'")}


def end(sql: Sql, job_id: str, endings: Sequence[tuple[Claim, ItemEnding]]) -> None:
    """An item whose claim has gone is left as it is, so this is safe to repeat.

    Unless the caller claims more of the job's items, it must then `update_openness`.
    """
    among, positions = "position IN ({}) AND job = ?", [claim.position for claim, _ in endings]
    found = pacing.query_in(sql, f"SELECT position, claim FROM job_items WHERE {among}", positions, (job_id,))
    tokens = {row[0]: row[1] for row in found}
    ours = [(claim, ending) for claim, ending in endings if tokens.get(claim.position) == claim.token]
    if len(ours) < len(endings):
        waits.withdraw_cancelled(sql, job_id)  # A run may have begun one since the cancel.
    for claim, ending in ours:
        body, has_warnings = (ending.result.body, ending.result.has_warnings) if ending.result else (None, False)
        sql.defer(
            "UPDATE job_items SET state = ?, result = ?, has_warnings = ?, setbacks = setbacks + ?, claim = NULL "
            "WHERE job = ? AND position = ?",
            (ending.state, body, int(has_warnings), int(ending.setback), job_id, claim.position),
        )
        if ending.result and ending.state in rows.WAITING:
            waking.park(sql, job_id, claim.position, ending.result.wait_ids)
        if ending.dry_at_microusd is not None:
            dry = (ending.dry_at_microusd, ending.dry_need, job_id)
            sql.defer("UPDATE jobs SET dry_at_microusd = ?, dry_need = ? WHERE id = ?", dry)
    states = {ending.state for _, ending in ours}
    if states - {"queued"}:
        sql.defer("UPDATE jobs SET trouble = NULL WHERE id = ? AND trouble IS NOT NULL", (job_id,))
    if states:
        rows.mark(sql, job_id, has_changed=True, asks="awaiting_approval" in states)


def note_trouble(sql: Sql, job_id: str, message: str, *, needs_person: bool = False) -> None:
    encoded = message.encode(errors="replace")
    if sql.execute("UPDATE jobs SET trouble = ? WHERE id = ? AND is_open = 1", (encoded, job_id)) and needs_person:
        rows.mark(sql, job_id, asks=True)


def refill(sql: Sql, job_id: str, dry_at_microusd: int) -> None:
    """Let a job that ran out of money go on, now that it has more."""
    statement = "UPDATE jobs SET dry_at_microusd = NULL WHERE id = ? AND dry_at_microusd = ?"
    sql.execute(statement, (job_id, dry_at_microusd))


def unpark(sql: Sql, job_id: str, session_ids: Sequence[str]) -> None:
    for session_id in session_ids:
        sql.defer("UPDATE job_items SET state = 'queued' WHERE session = ? AND state = 'cost_unknown'", (session_id,))
