"""The allowance that the service keeps for a caller."""

from contextlib import suppress
from decimal import Decimal

from actors.budget.entries import OnLoss, Period
from actors.errors import UnverifiedRecord
from actors.money import Dollars, parse_usd, to_usd
from orchestrator.ids import ALLOWANCE_PREFIX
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
        account = ALLOWANCE_PREFIX + key
        with suppress(UnverifiedRecord):  # It has no ledger yet. A damaged one raises again below.
            (recorded,) = (await orch.engine.budget.tighten(account, account, parse_usd(max_usd))).statement.ceilings
            if on_loss in (None, recorded.on_loss):
                return Allowance(account, key, period, orch.engine)
            max_usd = to_usd(recorded.max_microusd)
    return await orch.allowance(key, max_usd=max_usd, period=period, on_loss=on_loss)
