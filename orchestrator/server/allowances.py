"""The allowance that the service keeps for a caller."""

from contextlib import suppress
from decimal import Decimal

from actors.budget.entries import OnLoss, Period
from actors.money import Dollars, parse_usd
from orchestrator.errors import NotFound
from orchestrator.orchestrator import Orchestrator
from orchestrator.running.allowance import Allowance

# Told from an amount that was named by its identity.
DEFAULT_ALLOWANCE = Decimal("20.00")


def allowance_key(caller: str, period: Period | None) -> str:
    return f"{period or 'total'}/{caller}"


async def allowance_of(
    orch: Orchestrator, caller: str, max_usd: Dollars, period: Period | None, on_loss: OnLoss | None = None
) -> Allowance:
    """Records `max_usd` as its limit, and any `on_loss`. The default never raises a recorded limit."""
    key = allowance_key(caller, period)
    if max_usd is DEFAULT_ALLOWANCE:
        with suppress(NotFound):
            found = await orch.allowance(key, period=period, on_loss=on_loss)
            await orch.engine.budget.tighten(found.tree, found.id, parse_usd(max_usd))
            return found
    return await orch.allowance(key, max_usd=max_usd, period=period, on_loss=on_loss)
