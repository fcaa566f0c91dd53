"""Offering a person at a terminal to write off the losses that stopped a run, so that it can go on."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import Any

import anyio

from actors.errors import UsageError
from orchestrator.admin import reconciling
from orchestrator.admin.losses import find_losses
from orchestrator.admin.reconciling import LostRequest
from orchestrator.admin.selection import Selection
from orchestrator.cli.confirming import has_person, offered
from orchestrator.cli.output import note
from orchestrator.cli.reconcile_views import by_cause, counted
from orchestrator.result import Ceiling, Result
from orchestrator.running import opening
from orchestrator.running.engine import Engine


def stopped_by_loss(result: Result[Any]) -> bool:
    return (result.outcome, result.reason) == ("cost_unknown", "billing_evidence_missing")


async def reopened(
    engine: Engine, results: Sequence[Result[Any]], ask: Callable[[str], Awaitable[bool]] | None = None
) -> bool:
    """Whether the runs that a loss stopped can now go on. With no terminal or no signing key, nothing is asked."""
    stopped = [result for result in results if stopped_by_loss(result)]
    if not (stopped and has_person()) or engine.draining.is_set():
        return False
    try:
        await anyio.to_thread.run_sync(reconciling.signing_key, engine)
    except UsageError:
        return False
    first = stopped[0].session_id
    tree = (await opening.find_row(engine, first)).tree
    statements = await engine.budget.statements([(tree, result.session_id) for result in stopped])
    ceilings = [[Ceiling.of(state) for state in statement.ceilings] for statement in statements if statement.ceilings]
    shown = await _in_the_way(engine, tree, first, ceilings)
    # Unpriced usage and a bill above the bound would only happen again, so their cause must be found first.
    if not shown or any(each.reported_usage or each.billed_usd or each.bound_usd is None for each in shown):
        return False
    note(f"{counted(shown)} ended without usage ({by_cause(shown)}), so the ceiling is closed.")
    left = _left_afterwards(ceilings, shown)
    note(f"A write-off counts the worst case against it, which leaves ${left}. The cost stays unknown.")
    question = f"Write off ${sum(each.bound_usd or 0 for each in shown)} and go on?"
    if not await (ask(question) if ask else offered(question, engine.draining)):
        return False
    still_open = set(await _in_the_way(engine, tree, first, ceilings))  # Usage may have come meanwhile.
    await reconciling.reconcile(engine, [each for each in shown if each in still_open], None)
    return True


async def _in_the_way(
    engine: Engine, tree: str, session_id: str, ceilings: Sequence[Sequence[Ceiling]]
) -> list[LostRequest]:
    """The lost requests that close a ceiling over these runs. An allowance's tree has other conversations' too."""
    above = {ceiling.id for of_run in ceilings for ceiling in of_run}
    losses = await find_losses(engine, tree, Selection(), session_id)
    return [each for each in losses.requests if above.intersection(each.closes)]


def _left_afterwards(ceilings: Sequence[Sequence[Ceiling]], lost: Sequence[LostRequest]) -> Decimal:
    """The most that one of these runs could spend. A request whose cap was lowered to fit leaves almost nothing."""
    taken: dict[str, Decimal] = defaultdict(Decimal)
    for each in lost:
        for ceiling_id in each.closes:
            taken[ceiling_id] += each.bound_usd or 0
    rooms = [min(each.left_usd - taken[each.id] for each in of_run) for of_run in ceilings]
    return max([Decimal(0), *rooms])
