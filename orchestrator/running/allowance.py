"""Allowances: limits above many conversations, which nest, and start afresh each UTC month or day."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from shlex import quote
from types import EllipsisType

from actors.budget.accounts import Statement
from actors.budget.entries import OnLoss, Period
from actors.budget.messages import AccountReport
from actors.cost import Cost
from actors.errors import UnverifiedRecord, UsageError
from orchestrator.errors import NotFound, naming_damage
from orchestrator.ids import ALLOWANCE_PREFIX, allowance_key, check_key
from orchestrator.record import allowances
from orchestrator.record.allowances import AllowanceRow
from orchestrator.record.sql import Sql
from orchestrator.result import Ceiling
from orchestrator.running.engine import Engine

# An allowance's id is twice in one index row, and PostgreSQL's hold 2,704 bytes.
MAX_KEY_BYTES = 1_024


@dataclass(frozen=True, slots=True)
class Allowance:
    """A handle on a limit that many sessions share.

    `id` is what a result's `stopped_by` says when the allowance stopped it. `parent` is the key of the allowance that
    it is under, and `tree` the id of the top one, whose ledger it shares.
    """

    id: str
    key: str
    period: Period | None
    parent: str | None
    tree: str
    _engine: Engine = field(repr=False, compare=False)

    async def cost(self) -> Cost:
        """The cost of everything under this allowance, in its current period."""
        return (await self._statement()).cost

    async def ceiling(self) -> Ceiling:
        return (await self.ceilings())[0]

    async def ceilings(self) -> list[Ceiling]:
        """This allowance's ceiling, then those of the allowances above it. A request must fit them all."""
        if not (ceilings := (await self._statement()).ceilings):
            raise UnverifiedRecord(f"The record of {self.id} can't be verified. Check the HMAC key, or restore it.")
        return [Ceiling.of(each) for each in ceilings]

    async def _statement(self) -> Statement:
        return await self._engine.budget.statement(self.tree, self.id)


class _KeyTaken(UsageError):
    """The refusal of a new allowance whose key another caller has just used in another tree."""


def check_handle(allowance: object) -> None:
    if allowance is not None and not isinstance(allowance, Allowance):
        raise UsageError("allowance takes what `await orch.allowance(key, max_usd=...)` gives.")


def check_parent(parent: object) -> None:
    if not isinstance(parent, Allowance | str | None):
        raise UsageError(f"parent takes an Allowance, or its key. Got a {type(parent).__name__}.")


async def find_row(engine: Engine, allowance: Allowance | str) -> AllowanceRow:
    """Find an allowance's row by its handle or its key."""
    key = allowance.key if isinstance(allowance, Allowance) else allowance
    if (row := await _look_up(engine, key)) is None:
        raise _not_found(key)
    return row


async def find_named(engine: Engine, allowance: object) -> AllowanceRow:
    """Find the allowance that a filter names: by its handle, its key, or `allowance:KEY` as other commands take it."""
    key = allowance.key if isinstance(allowance, Allowance) else allowance
    if not isinstance(key, str):
        raise UsageError(f"allowance takes an allowance or its key. Got a {type(key).__name__}.")
    if key.lower().startswith(ALLOWANCE_PREFIX):
        return await _look_up(engine, key) or await find_row(engine, key[len(ALLOWANCE_PREFIX) :])
    return await find_row(engine, key)


async def get_or_set(
    engine: Engine,
    key: str,
    max_microusd: int | None = None,
    period: Period | EllipsisType | None = ...,
    parent: Allowance | str | None = None,
    on_loss: OnLoss | None = None,
) -> Allowance:
    """Get an allowance, or set what is given and keep the rest. With no `max_microusd`, none is created."""
    check_parent(parent)
    row, above = await _look_up(engine, key), None if parent is None else await find_row(engine, parent)
    set_in = partial(
        engine.budget.set_allowance,
        max_microusd=max_microusd,
        period=period,
        on_loss=on_loss,
        account=(account := ALLOWANCE_PREFIX + key),
        parent=above.id if above else None,
    )
    with naming_damage(account):
        if row is None and max_microusd is not None:
            new = AllowanceRow(account, above.tree, above.id) if above else AllowanceRow(account, account, None)
            with suppress(_KeyTaken):
                return _handle(engine, await set_in(new.tree, work=partial(_claim, new)))
        row = row or await find_row(engine, key)
        return _handle(engine, await set_in(row.tree, may_create=False))


async def _look_up(engine: Engine, key: str) -> AllowanceRow | None:
    check_key(key)
    if len(key.encode()) > MAX_KEY_BYTES:
        raise UsageError(f"An allowance's key can be at most {MAX_KEY_BYTES:,} bytes of UTF-8. Use a shorter one.")
    return await engine.record.read(partial(allowances.look_up, allowance_id=ALLOWANCE_PREFIX + key))


def _claim(row: AllowanceRow, sql: Sql) -> None:
    if not allowances.claim(sql, row):
        raise _KeyTaken


def _handle(engine: Engine, report: AccountReport) -> Allowance:
    account, *above = report.lineage
    period, parent = report.statement.ceilings[0].period, allowance_key(above[0]) if above else None
    return Allowance(account, allowance_key(account), period, parent, report.lineage[-1], engine)


def _not_found(key: str) -> NotFound:
    if key.lower().startswith(ALLOWANCE_PREFIX):
        return NotFound(f"No allowance has the key {key[:80]!r}. Give its key without {ALLOWANCE_PREFIX!r} before it.")
    return NotFound(
        f"No allowance has the key {key[:80]!r}. Letter case counts, and `orchestrator allowances` lists them. "
        f"To make it, run: orchestrator allowances set {quote(key) if len(key) <= 80 else 'KEY'} --max-usd USD"
    )
