"""The allowance that the service keeps for a caller."""

from contextlib import suppress
from decimal import Decimal

from actors.budget.entries import Period
from actors.errors import UnverifiedRecord
from actors.money import Dollars, parse_usd
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.orchestrator import Orchestrator
from orchestrator.running.allowance import Allowance

# Told from an amount that was named by its identity.
DEFAULT_ALLOWANCE = Decimal("20.00")


def allowance_key(caller: str, period: Period | None) -> str:
    return f"{period or 'total'}/{caller}"


async def allowance_of(orch: Orchestrator, caller: str, max_usd: Dollars, period: Period | None) -> Allowance:
    """Records `max_usd` as its limit. The default never raises a recorded limit."""
    key = allowance_key(caller, period)
    if max_usd is DEFAULT_ALLOWANCE:
        account = ALLOWANCE_PREFIX + key
        with suppress(UnverifiedRecord):  # It has no ledger yet. A damaged one raises again below.
            await orch.engine.budget.tighten(account, account, parse_usd(max_usd))
            return Allowance(account, key, period, orch.engine)
    return await orch.allowance(key, max_usd=max_usd, period=period)
