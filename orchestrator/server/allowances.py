"""The allowance that the service keeps for a caller."""

from contextlib import suppress
from decimal import Decimal

from actors.budget.accounts import Statement
from actors.budget.entries import OnLoss, Period
from actors.errors import UsageError
from actors.money import Dollars, parse_usd
from orchestrator.errors import NotFound
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.orchestrator import Orchestrator
from orchestrator.running.allowance import Allowance

# Told from an amount that was named by its identity.
DEFAULT_ALLOWANCE = Decimal("20.00")


def allowance_key(caller: str, period: Period | None, parent: Allowance | str | None = None) -> str:
    """The key of a caller's allowance. It includes the period and parent, which can't change, so new ones give a new
    allowance."""
    above = "" if parent is None else f"@{parent.key if isinstance(parent, Allowance) else parent}"
    return f"{period or 'total'}{above}/{caller}"


def is_recorded(statement: Statement, key: str, max_usd: Dollars, on_loss: OnLoss | None) -> bool:
    """Whether that allowance is over the statement's account, and `allowance_of` would leave it as it is."""
    for ceiling in statement.ceilings:
        if ceiling.account == ALLOWANCE_PREFIX + key and on_loss in (None, ceiling.on_loss):
            recorded, wanted = ceiling.max_microusd, parse_usd(max_usd)
            return recorded <= wanted if max_usd is DEFAULT_ALLOWANCE else recorded == wanted
    return False


async def allowance_of(
    orch: Orchestrator,
    caller: str,
    max_usd: Dollars,
    period: Period | None,
    on_loss: OnLoss | None = None,
    parent: Allowance | str | None = None,
) -> Allowance:
    """Get a caller's allowance, recording `max_usd` and any `on_loss`. The default never raises a recorded limit."""
    key = allowance_key(caller, period, parent)
    if max_usd is DEFAULT_ALLOWANCE:
        with suppress(NotFound):
            found = await orch.allowance(key, period=period, parent=parent, on_loss=on_loss)
            await orch.engine.budget.tighten(found.tree, found.id, parse_usd(max_usd))
            return found
    try:
        return await orch.allowance(key, max_usd=max_usd, period=period, parent=parent, on_loss=on_loss)
    except NotFound as error:  # The operator's fault, so no 404.
        raise UsageError(f"The parent of a caller's allowance is missing. {error}") from None
