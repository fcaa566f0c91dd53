"""Where a session stands in its orchestrator: its row, its place in the tree, and its transcript once loaded."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from actors.budget.messages import AccountReport
from actors.errors import UnverifiedRecord
from orchestrator.agent import Agent
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine
from orchestrator.running.journal import Journal, load_journal
from orchestrator.running.opening import Place, open_session


@dataclass(slots=True, eq=False)
class Seat:
    """`lineage` is the session's account and those above it. `damage` is why its ledger could not be verified."""

    engine: Engine
    row: SessionRow
    lineage: tuple[str, ...]
    loaded: Journal | None = None
    damage: str | None = None

    async def journal(self) -> Journal:
        if self.damage:
            raise UnverifiedRecord(self.damage)
        if self.loaded is None:
            journal = await self.engine.adapters.record.read(partial(load_journal, row=self.row))
            self.loaded = self.loaded or journal
        return self.loaded

    async def current_journal(self) -> Journal:
        """With what other handles and processes have added."""
        journal = await self.journal()
        report = await self.engine.budget.report(self.row.tree, self.row.id, partial(self._newer, journal.length))
        return await self.caught_up(journal, *report.worked)

    async def caught_up(self, journal: Journal, erasures: int, newer: list[tuple[int, bytes]]) -> Journal:
        if erasures != journal.erasures:
            self.loaded = None
            return await self.journal()
        journal.absorb_stored(newer)
        return journal

    async def child(
        self,
        agent: Agent[Any, Any],
        account: str,
        base: Journal | None,
        max_microusd: int | None,
        key: str | None,
        base_id: str | None = None,
    ) -> tuple["Seat", AccountReport]:
        """A fork of `base`, which is ours or `base_id`'s, or with none a fresh child. It is charged under `account`."""
        row = self.row
        journal = base.fork() if base else Journal()
        place = Place(row.tree, account, row.id, (base_id or row.id) if base else None, base.length if base else 0)
        child, report = await open_session(self.engine, agent, place, max_microusd, key)
        return Seat(self.engine, child, report.lineage, journal if report.created else None), report

    def _newer(self, known_length: int, sql: Sql) -> tuple[int, list[tuple[int, bytes]]]:
        return sessions.erasures(sql, self.row.id), sessions.items(sql, self.row.id, known_length)
