"""A job waits when its ceiling is used up or replaced, so the work under it must wait too, and not make do."""

from collections.abc import Mapping
from functools import partial

from actors.budget.admission import Shortfall
from orchestrator.ids import TOP_UP_PREFIX
from orchestrator.record import sessions
from orchestrator.record.jobs import rows
from orchestrator.running import stops
from orchestrator.running.run import Run
from orchestrator.running.state import SessionState


def stop_if_replaced(run: Run) -> None:
    """Stop a run whose ceiling was replaced, before a tool starts: the session that takes over would run it again."""
    if ceiling := run.budget.replaced:
        message = (
            f"A top-up has replaced the ceiling of {ceiling}, so this session does no more. A worker goes on with the "
            f"job. To go on apart from it, run: orchestrator run --from {run.id} --max-usd USD"
        )
        raise stops.OutOfMoney(message, ceiling, None)


async def takes_over(run: Run) -> bool:
    """Whether it goes on under a top-up from a session that, by `stop_if_replaced`, will never run again."""
    if run.row.base is None or not any(account.startswith(TOP_UP_PREFIX) for account in run.state.lineage):
        return False
    base = await run.transact(partial(sessions.find, session_id=run.row.base))
    return (await run.engine.budget.statement(base.tree, base.id)).replaced is not None


async def stop_with_job(met: Mapping[str | None, Shortfall | None], lead: SessionState) -> None:
    """Stop a run whose sub-agents met its job's ceiling. The call stays open, so they go on after a top-up."""
    for ceiling in (each for each in lead.lineage if each in met):
        job = await lead.engine.record.read(partial(rows.of_session, session_id=ceiling))
        if job or ceiling.startswith(TOP_UP_PREFIX):
            raise stops.out_of_money(lead.row.id, ceiling, met[ceiling])
