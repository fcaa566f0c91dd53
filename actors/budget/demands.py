"""How the processes that share a tree tell each other what they wait for.

Demands go in the tree's chain, which every cycle reads anyway, so they cost nothing until somebody waits. They are no
part of the accounts, and can only make a request wait. A process that is alive but stopped must not keep its turn for
ever, so a demand is renewed while it stands. The first process to see one lapse, by its own clock, withdraws it.
"""

from collections import OrderedDict

from actors.budget.entries import Demand, Demanded
from actors.budget.stored_ledger import StoredLedger
from actors.ports import Transaction

RENEW_MS = 2_000
LAPSE_MS = 5_000
_REMEMBER_MS = 60_000


class Demands:
    """One process's reading and writing of demands.

    It remembers when it first saw each entry. A ledger can't, since it is read anew after every rollback.
    """

    def __init__(self) -> None:
        self._first_seen_ms: OrderedDict[tuple[str, str, int], int] = OrderedDict()

    def of_others(self, stored: StoredLedger, tx: Transaction, at_ms: int, loop_ms: int) -> list[Demand]:
        standing: list[Demand] = []
        for process, entry in list(stored.chain.demands.items()):
            if not tx.is_alive(process):
                stored.forget_demands(process)
            elif process == tx.process:
                continue
            elif self._age_ms(stored.tree, entry, loop_ms) < LAPSE_MS:
                standing += entry.demands
            else:
                stored.write(Demanded(at_ms, process, stored.chain.seq, ()))
        return standing

    def publish(self, stored: StoredLedger, process: str, own: tuple[Demand, ...], at_ms: int, loop_ms: int) -> None:
        last = stored.chain.demands.get(process)
        if last is None and not own:
            return
        if last is None or last.demands != own or self._age_ms(stored.tree, last, loop_ms) >= RENEW_MS:
            stored.write(Demanded(at_ms, process, stored.chain.seq, own))

    def _age_ms(self, tree: str, entry: Demanded, loop_ms: int) -> int:
        age_ms = loop_ms - self._first_seen_ms.setdefault((tree, entry.process, entry.after_seq), loop_ms)
        while self._first_seen_ms and next(iter(self._first_seen_ms.values())) < loop_ms - _REMEMBER_MS:
            self._first_seen_ms.popitem(last=False)
        return age_ms
