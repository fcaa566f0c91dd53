"""What an orchestrator knows of one session. Only `opening.py` makes these."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from actors.budget.accounts import Statement
from actors.errors import UnverifiedRecord
from orchestrator.agent import Agent
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine
from orchestrator.running.journal import Journal, load_journal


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
            journal = await self.engine.record.read(partial(load_journal, row=self.row))
            self.loaded = self.loaded or journal
        return self.loaded

    async def current_journal(self) -> Journal:
        """With what other handles and processes have added."""
        with self.engine.limiting_stalls(self.agent.max_seconds):
            journal = await self.journal()
            newer = partial(self._newer, journal.length)
            report = await self.engine.budget.report(self.row.tree, self.row.id, newer)
            return await self.caught_up(journal, *report.worked)

    async def caught_up(self, journal: Journal, erasures: int, newer: list[tuple[int, bytes]]) -> Journal:
        if erasures != journal.erasures:
            self.loaded = None
            return await self.journal()
        journal.absorb_stored(newer)
        return journal

    def _newer(self, known_length: int, sql: Sql) -> tuple[int, list[tuple[int, bytes]]]:
        return sessions.erasures(sql, self.row.id), sessions.items(sql, self.row.id, known_length)
