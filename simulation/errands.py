"""The provider's free answers: a request's input tokens before it is sent, and its usage after it is lost."""

from typing import Any

import trio

from actors.dispatch.endings import Metered
from actors.usage import NO_USAGE
from simulation.audit import Audit
from simulation.cards import price_microusd
from simulation.checks import COUNT
from simulation.invoice import Bill
from simulation.verdicts import is_short
from simulation.world import World


async def count(world: World, audit: Audit, bill: Bill) -> Any:
    if bill.count != "offered":
        world.fail(COUNT, f"{bill.account} was counted twice")
    caller, bill.count = audit.waits.callers.get(bill.account), "running"
    try:
        await _check_need(world, audit, bill)
        if caller:
            caller.is_stuck = True
        if not await _answers(world, "count"):
            return None
        if world.injects("count gives nonsense"):
            return world.random.choice((0, -5, True, 1.5, "12", 2**70))
        world.states["request counted"] += 1
        bill.counted = bill.tokens
        return bill.tokens
    finally:
        bill.count = "ended"
        if caller:
            caller.is_stuck = False
            audit.waits.stirred(caller.tree)


async def look_up(world: World, bill: Bill) -> Any:
    if not await _answers(world, "look-up"):
        return None
    if world.injects("look-up gives nonsense"):
        return world.random.choice((7, Metered(NO_USAGE), Metered(bill.usage, reported_microusd=2**70)))
    microusd = price_microusd(bill.usage)
    world.states["usage found after an attestation"] += bill.state == "booked"
    if world.injects("look-up finds unpriced usage"):
        bill.found = "above its bound" if microusd > bill.bound else "unpriced"
        return Metered(bill.usage, modifiers=("service_tier=rush",), reported_microusd=microusd)
    bill.found = "priced"
    return Metered(bill.usage)


async def _answers(world: World, errand: str) -> bool:
    await (world.pause(20, 100) if world.injects(f"{errand} is slow") else world.pause(0, 1, 3))
    if world.injects(f"{errand} hangs"):
        await trio.sleep_forever()
    if world.injects(f"{errand} raises"):
        raise world.fault()
    return not world.injects(f"{errand} fails")


async def _check_need(world: World, audit: Audit, bill: Bill) -> None:
    """A request that waits for money is told so, unless it also waits for its route."""
    ceilings, host = audit.ceilings_as_judged(bill), audit.waits.hosts[bill.process]
    if ceilings is None or is_short(bill, ceilings):
        return
    has_lost_lock = bill.owner != bill.process  # Then the record doesn't show all the slots that it has taken.
    has_just_woken = trio.current_time() < host.paused_until + 0.5  # Its cycle goes by the time before the pause.
    if ceilings and (host.may_rest(bill.model) or host.is_full(bill.model) or has_lost_lock or has_just_woken):
        return
    await trio.lowlevel.checkpoint()  # Its caller hears of the wait in this same instant.
    if audit.waits.is_waiting(bill) and not bill.has_waited:
        world.fail(COUNT, f"{bill.account} was counted, and had no need to wait")
