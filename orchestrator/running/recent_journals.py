"""The transcripts that were read lately, so that resuming a conversation reads and encodes only what is new in it.

Only what was read from the record is kept, never what a run has added in memory, which might not get stored. The record
is asked at each use, so what is kept decides only how much is read.
"""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import anyio

from actors.errors import RecordError
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Database
from orchestrator.running.journal import Journal, load_journal

MAX_SESSIONS = 1_000
MAX_STORED_BYTES = 32 * 2**20
IDLE_SECONDS = 300
TIDY_SECONDS = 30


@dataclass(frozen=True, slots=True)
class _Kept:
    """A journal that nobody adds to. `process` names the lock under which it was read."""

    journal: Journal
    process: str
    used_at: float


class RecentJournals:
    """One orchestrator's recent transcripts. Idle and erased ones leave memory while some task runs `keep_tidy`."""

    def __init__(self, record: Database) -> None:
        self._record = record
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._stored_bytes = 0
        self._has_some = anyio.Event()
        self._tidying = anyio.CancelScope()

    def known(self, session_id: str) -> Journal | None:
        """The session's journal as it was last read, if kept. It may be stale, and the caller must not add to it."""
        return kept.journal if (kept := self._kept.get(session_id)) else None

    def caught_up(self, session_id: str, known: Journal, process: str, news: sessions.News) -> Journal | None:
        """A journal of the caller's own, from a `known` one and the news since. None if it must be read afresh."""
        kept, (erasures, newer) = self._take(session_id), news
        # After a lost lock, the record may be another server's older copy.
        if not (kept and kept.journal is known and kept.process == process and erasures == known.erasures):
            return None
        (journal := known.snapshot()).absorb_stored(newer)
        return self._keep(session_id, process, journal)

    async def load(self, row: SessionRow) -> Journal:
        """A journal of the caller's own, as the record has it now."""
        if known := self.known(row.id):
            read = await self._record.read(lambda sql: (sql.process, sessions.news(sql, row.id, known.length)))
            if journal := self.caught_up(row.id, known, *read):
                return journal
        return self._keep(row.id, *await self._record.read(lambda sql: (sql.process, load_journal(sql, row))))

    async def drop_erased(self) -> None:
        """Forget each transcript of which any process has erased a part, or all of them if the record can't say."""
        ids = list(self._kept)
        try:
            erasures = await self._record.read(partial(sessions.erasures_of, session_ids=ids)) if ids else {}
        except RecordError:
            erasures = {}
        for session_id in ids:
            if (kept := self._kept.get(session_id)) and kept.journal.erasures != erasures.get(session_id):
                self._take(session_id)

    async def keep_tidy(self) -> None:
        """Drop idle journals from memory, until `close`."""
        with self._tidying:
            while True:
                await self._has_some.wait()
                await anyio.sleep(TIDY_SECONDS)
                idle_since = anyio.current_time() - IDLE_SECONDS
                for session_id in [each for each, kept in self._kept.items() if kept.used_at <= idle_since]:
                    self._take(session_id)
                await self.drop_erased()
                if not self._kept:
                    self._has_some = anyio.Event()

    def close(self) -> None:
        self._tidying.cancel()
        self._kept.clear()
        self._stored_bytes = 0

    def _keep(self, session_id: str, process: str, journal: Journal) -> Journal:
        self._take(session_id)
        if journal.stored_bytes <= MAX_STORED_BYTES:
            self._kept[session_id] = _Kept(journal.snapshot(), process, anyio.current_time())
            self._stored_bytes += journal.stored_bytes
            self._has_some.set()
        while len(self._kept) > MAX_SESSIONS or self._stored_bytes > MAX_STORED_BYTES:
            self._take(next(iter(self._kept)))
        return journal

    def _take(self, session_id: str) -> _Kept | None:
        if kept := self._kept.pop(session_id, None):
            self._stored_bytes -= kept.journal.stored_bytes
        return kept
