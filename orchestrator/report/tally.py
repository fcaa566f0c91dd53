"""Adding up one tree's verified entries by group.

It follows the ledger's rules for what a request cost, and knows nothing of ceilings. The ledger's own fold, with an
object for each entry and a sum for each account, takes several times as long. A seeded test holds the two equal.
"""

from collections.abc import Callable, Iterable
from typing import Any

import orjson

from actors.budget.accounts import Account, Loss
from actors.budget.stored_ledger import DAY_MS
from actors.cost import Cost, KnownCost, UnknownCost, UnknownReason, add_costs
from actors.usage import Usage
from orchestrator.report.figures import Share
from orchestrator.report.grouping import Grouping, Payer

# An entry as its JSON has it. Its seal has been checked, so it has the shape that we wrote.
Json = dict[str, Any]
# A payer, a model, a day and a request. The last three are False where they are not grouped by.
Key = tuple[Payer, Any, Any, Any]

MAX_PAYERS = 100_000


class Sum:
    """The running totals of one group. The time and the provider's id are of use only where it is one request."""

    __slots__ = (
        "at_ms",
        "cache_read",
        "cache_write",
        "cache_write_1h",
        "input",
        "microusd",
        "output",
        "priced",
        "provider_request_id",
        "reasoning",
        "requests",
        "searches",
        "uncached_microusd",
        "unknown",
        "unknown_cost",
    )

    def __init__(self, at_ms: int = 0) -> None:
        self.at_ms = at_ms
        self.provider_request_id = ""
        self.requests = self.priced = self.unknown = self.microusd = self.uncached_microusd = 0
        self.input = self.cache_read = self.cache_write = self.cache_write_1h = self.output = self.reasoning = 0
        self.searches = 0
        self.unknown_cost: Cost | None = None

    def add_usage(self, usage: Json) -> None:
        self.input += usage["input_tokens"]
        self.cache_read += usage["cache_read_tokens"]
        self.cache_write += usage["cache_write_tokens"]
        self.cache_write_1h += usage["cache_write_1h_tokens"]
        self.output += usage["output_tokens"]
        self.reasoning += usage["reasoning_tokens"]
        self.searches += usage.get("web_searches", 0)

    def add_unknown(self, cost: Cost, requests: int = 1) -> None:
        self.unknown += requests
        self.unknown_cost = add_costs(self.unknown_cost, cost) if self.unknown_cost else cost

    def add(self, other: "Sum") -> None:
        self.requests += other.requests
        self.priced += other.priced
        self.microusd += other.microusd
        self.uncached_microusd += other.uncached_microusd
        self.input += other.input
        self.cache_read += other.cache_read
        self.cache_write += other.cache_write
        self.cache_write_1h += other.cache_write_1h
        self.output += other.output
        self.reasoning += other.reasoning
        self.searches += other.searches
        if other.unknown_cost:
            self.add_unknown(other.unknown_cost, other.unknown)

    def share(self) -> Share:
        known = KnownCost(self.microusd)
        cost = add_costs(known, self.unknown_cost) if self.unknown_cost else known
        tokens = (self.input, self.cache_read, self.cache_write, self.cache_write_1h, self.output, self.reasoning)
        usage = Usage(*tokens, self.searches)
        return Share(cost, usage, self.requests, self.priced, self.unknown, self.uncached_microusd - self.microusd)


class Tally:
    """The sums of the requests that one tree admitted within `span_ms`. It may begin at any entry.

    `recall` gives an account that was opened before that entry, or that has been forgotten to keep memory bounded.
    """

    __slots__ = ("_grouping", "_held", "_lost", "_payers", "_recall", "_span_ms", "_sums")

    def __init__(self, grouping: Grouping, span_ms: tuple[float, float], recall: Callable[[str], Account]) -> None:
        self._grouping = grouping
        self._span_ms = span_ms
        self._recall = recall
        self._sums: dict[Key, Sum] = {}
        self._payers: dict[str, Payer] = {}
        self._held: dict[str, tuple[Sum, Json]] = {}
        self._lost: dict[str, tuple[Sum, UnknownCost]] = {}

    def take(self, bodies: Iterable[bytes]) -> None:
        """Add entries to the sums. Nearly all are holds or bookings, so those two are dealt with here, with few
        calls."""
        grouping, sums, payers, held = self._grouping, self._sums, self._payers, self._held
        by_model, by_day, by_request = "model" in grouping.by, "day" in grouping.by, "request" in grouping.by
        since_ms, until_ms = self._span_ms
        if len(payers) > MAX_PAYERS:
            payers.clear()
        for entry in map(orjson.loads, bodies):
            kind = entry["kind"]
            if kind == "held":
                at_ms, account, request = entry["at_ms"], entry["account"], entry["request"]
                if since_ms <= at_ms <= until_ms and (payer := payers.get(account) or self._recalled(account))[0]:
                    if grouping.places and (tags := entry.get("tags")):
                        payer = grouping.tagged(payer, tags)
                    key = (payer, by_model and entry["model"], by_day and at_ms // DAY_MS, by_request and request)
                    total = sums.get(key) or sums.setdefault(key, Sum(at_ms))
                    total.requests += 1
                    held[request] = (total, entry)
            elif kind == "booked":
                priced = entry["projection"]
                if pair := held.pop(entry["request"], None):
                    total = pair[0]
                    total.add_usage(priced["usage"])
                elif entry["request"] in self._lost:
                    total = self._take_loss(entry["request"], priced["usage"])
                else:
                    continue
                total.priced += 1
                total.microusd += priced["microusd"]
                total.uncached_microusd += priced["uncached_microusd"]
                if by_request:
                    total.provider_request_id = entry.get("provider_request_id") or total.provider_request_id
            elif kind == "opened":
                account, parent = entry["account"], entry["parent"]
                above = grouping.nobody if parent is None else payers.get(parent) or self._recalled(parent)
                payers[account] = grouping.payer(above, account, entry.get("tags"))
            elif kind in ("released", "lost", "unpriced"):
                self._end_with_no_price(entry)

    def is_settled(self, loss_now: Callable[[str], Loss | None]) -> bool:
        """Whether later entries would change no sum: nothing is held, and no loss has been replaced since."""
        return not self._held and all(
            (loss := loss_now(request)) and loss.unpriced == (cost.reason == "unpriced_usage")
            for request, (_, cost) in self._lost.items()
        )

    def finish(self, is_alive: Callable[[str], bool]) -> dict[Key, Sum]:
        """The hold of a dead process is lost, though no one may have recorded that yet."""
        for total, hold in self._held.values():
            total.add_unknown(
                _unknown(hold, "usage_pending" if is_alive(hold["owner"]) else "billing_evidence_missing")
            )
        for total, cost in self._lost.values():
            total.add_unknown(cost)
        return self._sums

    def _end_with_no_price(self, entry: Json) -> None:
        request, kind = entry["request"], entry["kind"]
        hold: Json | None = None
        if request in self._held:
            total, hold = self._held.pop(request)
        elif request in self._lost:
            total, cost = self._lost.pop(request)
        else:
            return
        if kind == "released":
            return
        total.provider_request_id = entry["provider_request_id"] or total.provider_request_id
        if kind == "unpriced":
            total.add_usage(entry["usage"])
            cost = UnknownCost("unpriced_usage")
        if hold:
            cost = _unknown(hold, "unpriced_usage" if kind == "unpriced" else "billing_evidence_missing")
        if cost.reason == "no_verified_rate_card":
            total.add_unknown(cost)  # Nothing can ever price it, so it need not be remembered.
        else:
            self._lost[request] = (total, cost)

    def _take_loss(self, request: str, usage: Json) -> Sum:
        """Replace a loss with its usage. The provider's own count stands when the operator attests a price for it."""
        total, cost = self._lost.pop(request)
        if cost.reason != "unpriced_usage":
            total.add_usage(usage)
        return total

    def _recalled(self, name: str) -> Payer:
        path = [self._recall(name)]
        while (parent := path[-1].parent) is not None and parent not in self._payers:
            path.append(self._recall(parent))
        payer = self._grouping.nobody if parent is None else self._payers[parent]
        for account in reversed(path):
            payer = self._payers[account.id] = self._grouping.payer(payer, account.id, account.tags)
        return payer


def _unknown(hold: Json, reason: UnknownReason) -> UnknownCost:
    if hold["card_digest"] is None:
        return UnknownCost("no_verified_rate_card")
    return UnknownCost(reason, 0, None if reason == "unpriced_usage" else hold["bound_microusd"])
