"""A replayed ledger's cost as people and programs see it."""

from orchestrator.admin.replay import Replay
from orchestrator.result import cost_fields


def replayed_costs(replayed: Replay) -> dict[str, object]:
    by_period = [{"period": name} | cost_fields(cost) for name, cost in replayed.by_period]
    return cost_fields(replayed.cost) | {"by_period": by_period}


def replayed_text(replayed: Replay) -> str:
    """The whole cost, and then a line for each period of an allowance."""
    whole = f"{replayed.cost}, over all periods" if replayed.by_period else str(replayed.cost)
    return "\n".join([whole, *(f"  {name}  {cost}" for name, cost in replayed.by_period)])
