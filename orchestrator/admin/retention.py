"""Erasing every session that has not been used for some time, while the record stays in use.

The plan is made from reads, which hold up no one. Then a few sessions at a time are looked at again and closed in one
transaction, so a run either began before that and keeps its session, or finds it erased. Their text goes afterwards.
"""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import get_args

import anyio.to_thread

from actors.errors import UsageError
from orchestrator.admin import keeping
from orchestrator.admin.erasing_notes import SavedNotes, find_notes
from orchestrator.admin.selection import find_scope, unit_ms
from orchestrator.clock import moment
from orchestrator.record import erasing, pacing, retention, waits
from orchestrator.record.jobs import erasing as job_erasing
from orchestrator.record.retention import Old, Reason
from orchestrator.record.sessions import Scope
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine
from orchestrator.sources.notes import NoteFile

BATCH_SESSIONS = 200
# Short spans must be spelled out: m may mean months, and s is next to d.
_AGE = re.compile(r"([0-9]{1,9}) ?(seconds?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)(?: ago)?")


@dataclass(frozen=True, slots=True)
class Retention:
    """What erasing by age did, or in a dry run would do.

    `erased` counts the sessions that were last used before `cutoff`. `kept` counts those that began before it and stay,
    by reason. `deliveries` counts those, erased too, that came before it and no call took. `purged` is as in `Erased`.
    """

    cutoff: datetime
    erased: int
    kept: Mapping[Reason, int]
    deliveries: int
    purged: bool
    dry_run: bool


def age_ms(age: object) -> int:
    if isinstance(age, timedelta):
        span_ms = age // timedelta(milliseconds=1)
    elif isinstance(age, str) and (found := _AGE.fullmatch(" ".join(age.lower().split()))):
        span_ms = int(found[1]) * (unit_ms(found[2]) or 0)
    else:
        raise UsageError(
            f"Nothing was erased, since {str(age)[:40]!r} is not a clear age. Write it in hours, days or weeks, "
            "such as 12h, 30d or 8w. Write months and years as days, and spell out minutes and seconds."
        )
    if span_ms <= 0:
        raise UsageError("Nothing was erased. The age must be more than zero, such as 30d.")
    return span_ms


async def erase_older_than(
    engine: Engine, age: object, allowance: object, tags: object, dry_run: bool, purge: bool
) -> Retention:
    cutoff_ms = max(0, engine.clock.now_ms() - age_ms(age))
    scope = await find_scope(engine, allowance, tags)
    going, kept = await _plan(engine, scope, cutoff_ms)
    deliveries = await engine.record.read(lambda sql: retention.count_old_deliveries(sql, scope, cutoff_ms))
    erased = len(going) if dry_run else 0
    notes = _Notes(engine, planned := set(going))
    for start in () if dry_run else range(0, len(going), BATCH_SESSIONS):
        close = partial(_close, session_ids=going[start : start + BATCH_SESSIONS], planned=planned, cutoff_ms=cutoff_ms)
        closed, reasons = await pacing.step(engine.record.transact, close)
        kept.update(reasons)
        erased += len(closed)
        if closed:
            await notes.erase(closed)  # First, since only the transcripts say which notes they are.
            await _remove_text(engine, closed)
    if deliveries and not dry_run:
        while await pacing.step(
            engine.record.transact, lambda sql: retention.erase_old_deliveries(sql, scope, cutoff_ms)
        ):
            pass
    await engine.journals.drop_erased()
    purged = purge and not dry_run and await engine.record.purge()
    counts = {reason: kept[reason] for reason in get_args(Reason) if kept[reason]}
    return Retention(moment(cutoff_ms), erased, counts, deliveries, purged, dry_run)


async def _plan(engine: Engine, scope: Scope, cutoff_ms: int) -> tuple[list[str], Counter[Reason]]:
    def decide() -> tuple[list[str], Counter[Reason]]:
        reasons = keeping.staying(old)
        return keeping.in_order([each for each in old if each.id not in reasons]), Counter(reasons.values())

    old: list[Old] = []
    next_page = partial(retention.page, scope=scope, cutoff_ms=cutoff_ms)
    while page := await engine.record.read(partial(next_page, after=old[-1] if old else None)):
        old += page
    return await anyio.to_thread.run_sync(decide, abandon_on_cancel=True)


def _close(
    sql: Sql, session_ids: Sequence[str], planned: Container[str], cutoff_ms: int
) -> tuple[list[str], list[Reason]]:
    """Close the sessions that can go. Returns those, which can now lose their text, and why the rest stay after all."""
    old, above = retention.again(sql, session_ids, cutoff_ms)
    reasons = keeping.staying(old, above)
    going = [each.id for each in old if each.id not in reasons]
    waits.erase_deliveries(sql, going, cutoff_ms)
    # A job or a chat closes with its first part, so that it can't be taken up again with some of it gone.
    wholes = [each.id for each in above if each.is_one_piece and each.id in planned and each.id not in reasons]
    retention.close(sql, [*going, *wholes])
    return going, [reasons[each.id] for each in old if each.id in reasons]


@dataclass(slots=True)
class _Notes:
    """The notes of the `planned` sessions. If another session saved the same note, it stays until that one goes."""

    engine: Engine
    planned: Container[str]
    of_others: SavedNotes | None = None

    async def erase(self, session_ids: Sequence[str]) -> None:
        for path, notes in (await self._saved_by(session_ids, {})).items():
            if self.of_others is None:
                self.of_others = await self._saved_by_others()
            await anyio.to_thread.run_sync(NoteFile(path).delete_saved_since, notes, self.of_others.get(path, {}))

    async def _saved_by_others(self) -> SavedNotes:
        found, after = SavedNotes(), ""
        while page := await self.engine.record.read(partial(retention.open_ids, after=after)):
            found, after = await self._saved_by([each for each in page if each not in self.planned], found), page[-1]
        return found

    async def _saved_by(self, session_ids: Sequence[str], known: SavedNotes) -> SavedNotes:
        return await self.engine.record.read(lambda sql: find_notes(sql, session_ids, self.engine.adapters.home, known))


async def _remove_text(engine: Engine, session_ids: Sequence[str]) -> None:
    record = engine.record
    jobs = dict.fromkeys(await record.read(partial(job_erasing.jobs_of, session_ids=session_ids)), 0)
    while jobs:
        jobs = await pacing.step(record.transact, partial(job_erasing.erase_some, jobs=jobs))
    while not await pacing.step(record.transact, partial(erasing.remove_some, session_ids=session_ids)):
        pass
