"""How the processes that share a tree tell each other what they wait for.

Demands go in the tree's chain, which every cycle reads anyway, so they cost nothing until somebody waits. They are no
part of the accounts, and can only make a request wait. A process that is alive but stopped must not keep its turn for
ever, so a demand is renewed while it stands. The first process to see one lapse, by its own clock, withdraws it.
"""

from actors.budget.entries import Demand, Demanded
from actors.budget.stored_ledger import StoredLedger
from actors.ports import Transaction

RENEW_MS = 2_000
LAPSE_MS = 5_000


def demands_of_others(stored: StoredLedger, tx: Transaction, at_ms: int, loop_ms: int) -> list[Demand]:
    standing: list[Demand] = []
    for process, entry in list(stored.chain.demands.items()):
        if not tx.is_alive(process):
            stored.forget_demands(process)
        elif process == tx.process:
            continue
        elif stored.demand_age_ms(entry, loop_ms) < LAPSE_MS:
            standing += entry.demands
        else:
            stored.write(Demanded(at_ms, process, stored.chain.seq, ()))
    return standing


def publish(stored: StoredLedger, process: str, demands: tuple[Demand, ...], at_ms: int, loop_ms: int) -> None:
    last = stored.chain.demands.get(process)
    if last is None and not demands:
        return
    if last is None or last.demands != demands or stored.demand_age_ms(last, loop_ms) >= RENEW_MS:
        stored.write(Demanded(at_ms, process, stored.chain.seq, demands))
