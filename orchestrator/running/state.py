"""What an orchestrator knows of one session. Only `opening.py` makes these."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from actors.budget.accounts import Statement
from actors.budget.messages import AccountReport
from actors.errors import UnverifiedRecord
from orchestrator.agent import Agent
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.running.engine import Engine
from orchestrator.running.journal import Journal


@dataclass(slots=True, eq=False)
class SessionState:
    """An open session: its row, its agent and its transcript, once that is loaded. A `Session` is a handle on one.

    `lineage` is its account and those above it. `max_microusd` is its own ceiling when it was opened, and `notice` says
    if that was kept instead of the one that was asked for. `damage` is why its ledger could not be verified.
    """

    engine: Engine
    row: SessionRow
    agent: Agent[Any, Any]
    lineage: tuple[str, ...]
    created: bool = False
    max_microusd: int | None = None
    notice: str | None = None
    loaded: Journal | None = None
    damage: str | None = None

    @property
    def top_session_id(self) -> str:
        """This session, or the one above it that has no parent."""
        return next(account for account in reversed(self.lineage) if not account.startswith(ALLOWANCE_PREFIX))

    async def statement(self) -> Statement:
        return await self.engine.budget.statement(self.row.tree, self.row.id)

    async def journal(self) -> Journal:
        if self.damage:
            raise UnverifiedRecord(self.damage)
        if self.loaded is None:
            journal = await self.engine.journals.load(self.row)
            self.loaded = self.loaded or journal
        return self.loaded

    async def known_journal(self) -> Journal:
        """The session's journal, from memory if it was read lately, so it may be stale. Don't change it."""
        known = None if self.loaded or self.damage else self.engine.journals.known(self.row.id)
        return known or await self.journal()

    async def current_journal(self) -> Journal:
        """The session's journal, including what other handles and processes have added."""
        with self.engine.limiting_stalls(self.agent.max_seconds):
            journal = await self.known_journal()
            news = partial(sessions.news, session_id=self.row.id, known_length=journal.length)
            return await self.caught_up(journal, await self.engine.budget.report(self.row.tree, self.row.id, news))

    async def caught_up(self, known: Journal, report: AccountReport) -> Journal:
        """Update a journal from `known_journal`, using a report whose work read the session's newer items."""
        erasures, newer = report.worked
        if known is not self.loaded:
            self.loaded = self.engine.journals.caught_up(self.row.id, known, report.process, report.worked)
        elif erasures != known.erasures:
            self.loaded = None
        else:
            known.absorb_stored(newer)
        return await self.journal()
