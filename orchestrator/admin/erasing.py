"""Removing what was said in sessions, while their accounts stay."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from actors.context.briefing import Briefing
from actors.context.transcript import Deferred, Exposed, Transcript
from actors.errors import UnverifiedRecord
from orchestrator.admin.erasing_notes import erase_notes
from orchestrator.errors import SessionBusy
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.record import deliveries, erasing, processes, sessions, waits
from orchestrator.record.items import decode_item, encode_item
from orchestrator.record.jobs import copies as job_copies
from orchestrator.record.jobs import erasing as job_erasing
from orchestrator.record.sql import Row, Sql
from orchestrator.running.engine import Engine


@dataclass(frozen=True, slots=True)
class Erased:
    """What an erasure did.

    `continued_in` are sessions that went on from the erased ones. They keep only their own messages. `purged` is False
    if the database's own files may still hold copies, as PostgreSQL's do until it vacuums.
    """

    session_ids: tuple[str, ...]
    continued_in: tuple[str, ...]
    purged: bool


async def erase(engine: Engine, tree: str, account: str, purge: bool) -> Erased:
    await engine.budget.statement(tree, account)  # Runs that have ended here have let go of their sessions after this.
    family, heirs = await engine.record.transact(partial(_erase, account=account, home=engine.adapters.home))
    await engine.journals.drop_erased()
    return Erased(family, heirs, purge and await engine.record.purge())


def _erase(sql: Sql, account: str, home: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    same_items = job_copies.sessions_of_same_items(sql, account)
    found = [row for each in (account, *same_items) for row in erasing.family_and_readers(sql, each)]
    members = {session_id for session_id, *_, in_family in found if in_family}
    rows: list[Row] = list({row[0]: (*row[:-1], row[0] in members) for row in found}.values())
    for session_id, process, *_ in rows:
        if processes.is_live(sql, process):
            raise SessionBusy(
                f"Session {session_id} is running with text that would be erased, so nothing was. "
                "Wait for it or cancel it, then erase again."
            )
        erasing.count_erasure(sql, session_id)
    family = tuple(session_id for session_id, *_, in_family in rows if in_family)
    unerased = [session_id for session_id, _, _, erased, in_family in rows if in_family and erased != sessions.ERASED]
    heirs = {session_id: base for session_id, _, base, _, in_family in rows if not in_family}
    bases = set(heirs.values())
    kept = [(each, *item) for each in unerased if each in bases for item in _kept_for_heirs(sql, each)]
    if heirs:
        inherited = {base for _, _, base, *_ in rows}
        _blank_waits(sql, [each for each in unerased if each in inherited])
    # First, since only the transcripts say which notes they are.
    erase_notes(sql, unerased, home)
    jobs = dict.fromkeys(job_erasing.jobs_of(sql, family), 0)
    while jobs:
        jobs = job_erasing.erase_some(sql, jobs)
    waits.erase_deliveries(sql, unerased)
    if account.startswith(ALLOWANCE_PREFIX):
        deliveries.erase_under(sql, account)
    erasing.remove_text(sql, family, unerased)
    job_erasing.erase_items(sql, same_items)  # An item that waits to begin has its prompt, and no session yet.
    erasing.leave_items(sql, kept)
    return family, (*heirs, *job_copies.sessions_of_later_jobs(sql, account))


def _kept_for_heirs(sql: Sql, session_id: str) -> list[tuple[int, bytes]]:
    """What a session that went on from this one still needs: each fall in tier, and where its notes are saved.

    A damaged transcript keeps nothing, and such sessions then count as untrusted.
    """
    transcript, notes, kept = Transcript(), None, dict[int, Exposed]()
    try:
        inherited = sessions.inherited_items(sql, sessions.find(sql, session_id), with_files=False)
        own = sessions.items(sql, session_id, 0, with_files=False)
        for position, body in (*((0, body) for body in inherited), *own):
            transcript.apply(item := decode_item(body))
            if isinstance(item, Briefing | Exposed):
                notes = item.notes or notes
            if (now := Exposed(transcript.tier, notes)) != next(reversed(kept.values()), None):
                kept[position] = now
    except UnverifiedRecord:
        return []
    return [(position, encode_item(item)) for position, item in (kept or {0: Exposed(transcript.tier)}).items()]


def _blank_waits(sql: Sql, session_ids: Sequence[str]) -> None:
    """Blank the waits of these sessions' calls. A wait keeps its arguments even after another session takes it over."""
    for session_id in session_ids:
        for _, body in sessions.items(sql, session_id, 0, with_files=False):
            with suppress(UnverifiedRecord):
                if isinstance(item := decode_item(body), Deferred):
                    waits.blank(sql, item.wait_id)
