"""Allowances as a list shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from actors.budget.accounts import UNVERIFIED, ClosedReason, Statement
from actors.budget.entries import OnLoss, Period
from actors.cost import Cost
from actors.money import to_usd
from orchestrator.ids import allowance_key
from orchestrator.record import allowances
from orchestrator.record.allowances import AllowanceRow
from orchestrator.running.engine import Engine

# Requests wait while a page's ledgers are read.
_PAGE_ALLOWANCES = 200


@dataclass(frozen=True, slots=True)
class AllowanceInfo:
    """One allowance in a list, in its current period. `parent` is the key of the one that it is under.

    `spent_usd` is what counts against it for good, lost requests' bounds included. `left_usd` is what its own limit has
    left, and `available_usd` the least that it or any above it has left, or 0 if one of them is closed.
    If its record is damaged, `closed` is `unverified_record`, and its settings and amounts are None.
    """

    id: str
    key: str
    parent: str | None
    cost: Cost
    closed: ClosedReason | None
    period: Period | None = None
    on_loss: OnLoss | None = None
    max_usd: Decimal | None = None
    spent_usd: Decimal | None = None
    held_usd: Decimal | None = None
    left_usd: Decimal | None = None
    available_usd: Decimal | None = None


async def list_allowances(engine: Engine, under: str | None = None, limit: int | None = None) -> list[AllowanceInfo]:
    """List allowances, parents before children and siblings by key. A `limit` leaves out the deepest first."""
    rows = await engine.record.read(lambda sql: _arranged(allowances.listed(sql, under), limit))
    return await describe_allowances(engine, rows)


async def describe_allowances(engine: Engine, rows: Sequence[AllowanceRow]) -> list[AllowanceInfo]:
    listed: list[AllowanceInfo] = []
    for start in range(0, len(rows), _PAGE_ALLOWANCES):
        page = rows[start : start + _PAGE_ALLOWANCES]
        listed += map(_described, page, await engine.budget.statements([(row.tree, row.id) for row in page]))
    return listed


def _arranged(rows: Sequence[AllowanceRow], limit: int | None) -> list[AllowanceRow]:
    by_id = {row.id: row for row in rows}

    def path(row: AllowanceRow) -> list[str]:
        ids = [row.id]
        while row.parent in by_id and row.parent not in ids:  # Edited rows may form a ring.
            ids.append((row := by_id[row.parent]).id)
        return ids[::-1]

    paths = sorted(map(path, rows), key=lambda ids: (len(ids), ids))[:limit]
    return [by_id[ids[-1]] for ids in sorted(paths)]


def _described(row: AllowanceRow, statement: Statement) -> AllowanceInfo:
    key = allowance_key(row.id)
    if not statement.ceilings:
        return AllowanceInfo(
            row.id, key, row.parent and allowance_key(row.parent), UNVERIFIED.cost, "unverified_record"
        )
    own, *above = statement.ceilings
    available = min(0 if each.closed else each.left_microusd for each in statement.ceilings)
    amounts = (own.max_microusd, own.charged_microusd, own.held_microusd, own.left_microusd, available)
    parent = allowance_key(above[0].account) if above else None
    return AllowanceInfo(
        row.id, key, parent, statement.cost, own.closed, own.period, own.on_loss, *map(to_usd, amounts)
    )
