"""A ceiling above many conversations, which starts afresh each UTC month or day."""

from dataclasses import dataclass, field

from actors.budget.entries import Period
from actors.cost import Cost
from actors.errors import UnverifiedRecord, UsageError
from orchestrator.result import Ceiling
from orchestrator.running.engine import Engine

# An allowance's id is twice in one index row, and PostgreSQL's hold 2,704 bytes.
MAX_KEY_BYTES = 1_024


@dataclass(frozen=True, slots=True)
class Allowance:
    """A handle on a limit that many sessions share.

    `id` is what a result's `stopped_by` says when the allowance stopped it.
    """

    id: str
    key: str
    period: Period | None
    _engine: Engine = field(repr=False, compare=False)

    async def cost(self) -> Cost:
        """Of all its conversations, in the current period."""
        return (await self._engine.budget.statement(self.id, self.id)).cost

    async def ceiling(self) -> Ceiling:
        ceilings = (await self._engine.budget.statement(self.id, self.id)).ceilings
        if not ceilings:
            raise UnverifiedRecord(f"The record of {self.id} can't be verified. Check the HMAC key, or restore it.")
        return Ceiling.of(ceilings[0])


def id_of(allowance: Allowance | None) -> str | None:
    if allowance is not None and not isinstance(allowance, Allowance):
        raise UsageError("allowance takes what `await orch.allowance(key, max_usd=...)` gives.")
    return allowance.id if allowance else None
