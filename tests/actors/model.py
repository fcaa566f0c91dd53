"""The ceiling's rules, written as plainly as can be: every sum is worked out anew, and every waiter judged anew."""

from dataclasses import dataclass
from datetime import UTC, datetime


def worst_case(input_tokens, output_tokens):
    """1 micro-USD for an input token and 1.5 for an output token; both double above 100 input tokens."""
    halves = (2 * input_tokens + 3 * output_tokens) * (2 if input_tokens > 100 else 1)
    return (halves + 1) // 2


@dataclass
class Request:
    id: str
    account: str
    owner: str
    starts_run: bool
    rank: int
    card: str
    input_tokens: int
    cap: int
    state: str = "waiting"
    at_ms: int = 0
    bound: int | None = None
    amount: int = 0
    unpriced: bool = False


class Model:
    def __init__(self, period):
        self.period = period
        self.parents = {}
        self.limits = {}
        self.requests = {}
        self.exceeded = set()

    def lineage(self, account):
        return [account, *self.lineage(self.parents[account])] if account else []

    def ceilings(self, account):
        return [each for each in self.lineage(account) if self.limits[each] is not None]

    def scope(self, account, at_ms):
        if self.parents[account] or not self.period:
            return account
        day = datetime.fromtimestamp(at_ms / 1000, UTC).date()
        return day if self.period == "day" else (day.year, day.month)

    def under(self, account, now_ms, *states):
        return [
            each
            for each in self.requests.values()
            if each.state in states
            and account in self.lineage(each.account)
            and self.scope(account, each.at_ms) == self.scope(account, now_ms)
        ]

    def spent(self, account, now_ms):
        return sum(each.amount for each in self.under(account, now_ms, "booked"))

    def charged(self, account, now_ms):
        return self.spent(account, now_ms) + sum(each.bound for each in self.under(account, now_ms, "written_off"))

    def held(self, account, now_ms):
        return sum(each.bound or 0 for each in self.under(account, now_ms, "held"))

    def reason(self, account, now_ms, *states):
        losses = self.under(account, now_ms, *states)
        if any(not each.unpriced for each in losses):
            return "billing_evidence_missing"
        if losses:
            return "unpriced_usage"
        uncarded = [each for each in self.under(account, now_ms, "held", "unknowable") if each.card == "none"]
        return "no_verified_rate_card" if uncarded else None

    def closed(self, account, now_ms):
        exceeded = self.scope(account, now_ms) in self.exceeded
        return self.reason(account, now_ms, "lost") or ("bound_exceeded" if exceeded else None)

    def cost(self, account, now_ms):
        """The reason, if it is unknown; what is known; and the upper bound."""
        spent = self.spent(account, now_ms)
        unsettled = self.under(account, now_ms, "held", "lost", "written_off", "unknowable")
        reason = self.reason(account, now_ms, "lost", "written_off") or ("usage_pending" if unsettled else None)
        if any(each.bound is None or each.unpriced for each in unsettled):
            return reason, spent, None
        return reason, spent, spent + sum(each.bound for each in unsettled)

    def verdict(self, request, now_ms, blocked):
        """`blocked` are the ceilings at which an older request waits."""
        ceilings = self.ceilings(request.account)
        stops = {"max_usd" if self.limits[each] == 0 else self.closed(each, now_ms) for each in ceilings} - {None}
        if stops:
            return "refused", stops
        if request.card in ("none", "unbounded"):
            unenforceable = "no_verified_rate_card" if request.card == "none" else "unpriced_usage"
            return ("refused", {unenforceable}) if ceilings else ("admitted", (request.cap, None))
        cap = request.cap
        for ceiling in ceilings:
            holds = self.under(ceiling, now_ms, "held")
            left = self.limits[ceiling] - self.charged(ceiling, now_ms) - self.held(ceiling, now_ms)
            fits = worst_case(request.input_tokens, cap) <= left
            if ceiling in blocked or any(each.bound is None for each in holds) or (holds and not fits):
                return "waits", ceiling
            while worst_case(request.input_tokens, cap) > left:
                cap -= 1
                if cap < 256:
                    return "spent", {"max_usd"}
        return "admitted", (cap, worst_case(request.input_tokens, cap))

    def end(self, request, how, amount=0):
        is_first = request.state == "held"
        if not is_first and (request.state not in ("lost", "written_off") or how == "lost"):
            return
        if how == "free":
            request.state = "released"
        elif request.card == "none":
            request.state = "unknowable"
        elif how == "lost":
            request.state = "written_off" if request.card == "write_off" else "lost"
        elif how == "unpriced":
            request.state, request.unpriced = "lost", True
        else:
            request.state, request.amount, request.unpriced = "booked", amount, False
            if request.bound is not None and amount > request.bound:
                self.exceeded.update(self.scope(each, request.at_ms) for each in self.ceilings(request.account))
