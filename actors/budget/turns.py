"""How lanes take turns at a ceiling that they share.

A process has two lanes: the runs of its fan-outs and jobs, and its single runs. `policy.py` orders the requests within
a lane. Between lanes, in one process or in several, each states a `Demand`, and these rules hold:

1. The lane that has waited longest goes next. Others leave room for its first request, and may use the rest.
2. A lane that has been served goes to the back. Small requests share a turn, up to what another lane wants.
   A request that must wait for something else takes the turn along.
3. A run starts only if what is left covers both its request and the work that other lanes have under way. Until then
   it keeps its turn against other new runs, but not against that work.
4. A lane that has work under way also leaves what the others expect to need. So every lane keeps one run going.
5. That one run gives way too, as a new one does, if it needs more to finish than all the other lanes together.
"""

from collections.abc import Sequence

from actors.budget.entries import Demand

NO_TURN = 2**62


def room_for_others(own: Demand, others: Sequence[Demand], left_microusd: int, *, is_under_way: bool) -> int:
    """How much of what is left the request that `own` describes must not use."""
    expected = own.expected_microusd + sum(other.expected_microusd for other in others)

    def may_go(demand: Demand) -> bool:
        rest = expected - demand.expected_microusd
        gives_way = demand.starts_run or demand.expected_microusd > rest
        return not (gives_way and rest and rest + demand.wanted_microusd > left_microusd)

    ahead, new_runs_go = 0, True
    for other in sorted((each for each in others if _place(each) < _place(own)), key=_place):
        # A new run that stands behind one that must wait can't go either, so work under way must not wait for it.
        new_runs_go = new_runs_go and may_go(other)
        if own.starts_run or (new_runs_go if other.starts_run else may_go(other)):
            ahead += other.wanted_microusd
    return ahead + (expected - own.expected_microusd if is_under_way or not may_go(own) else 0)


def _place(demand: Demand) -> tuple[int, str]:
    return demand.turn, demand.process
