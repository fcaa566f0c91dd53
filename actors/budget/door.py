"""The way from a caller's task to the supervisor's mailbox, and the checks on the way.

The supervisor serves every caller, and one transaction holds the work of many. So a value that it couldn't compute with
or store is refused here, on its caller's task, where it harms nobody else.
"""

import threading
from collections import Counter
from collections.abc import Callable

import orjson

from actors.budget.admission import Quote
from actors.budget.messages import (
    AccountReport,
    Ask,
    Change,
    Consult,
    Work,
)
from actors.budget.policy import RunGroup, Seniority
from actors.budget.reserves import RunId
from actors.errors import CallerFault, UnverifiedRecord, UsageError, WrongThread
from actors.metering.projection import Terms
from actors.ports import Pricing, Route
from actors.runtime import Answer, Mailbox


class Door:
    """What a client and its runs share: the supervisor's mailbox, the cards, and the runs that are open."""

    def __init__(self, mailbox: Mailbox[Ask], pricing: Pricing, now_ms: Callable[[], int]) -> None:
        self.mailbox = mailbox
        self.open_runs: dict[tuple[str, str], dict[RunId, Seniority]] = {}
        self._single_runs: dict[str, RunGroup] = {}
        self.refusals: Counter[str] = Counter()
        self._pricing = pricing
        self._now_ms = now_ms
        self._thread = threading.get_ident()

    def check_thread(self) -> None:
        """Refuse a call from another thread: its message would wake no actor, and its caller would wait for ever."""
        if threading.get_ident() != self._thread:
            raise WrongThread(
                "A session was used from another thread's event loop, such as asyncio.run() makes. Make the tool "
                "`async def` and await the method, or in a sync tool call anyio.from_thread.run(session.method)."
            )

    def join_single_runs(self, tree: str) -> RunGroup:
        """Join the group that a tree's ungrouped runs share for cost forecasts. It lasts while any of them is open."""
        if (peers := self._single_runs.get(tree)) is None:
            peers = self._single_runs[tree] = RunGroup(0)
        peers.single_runs += 1
        return peers

    def leave_single_runs(self, tree: str) -> None:
        peers = self._single_runs[tree]
        peers.single_runs -= 1
        if not peers.single_runs:
            del self._single_runs[tree]

    def post(self, ask: Ask) -> None:
        self.check_thread()
        self.mailbox.post(ask)

    def terms(self, route: Route) -> Terms:
        return self._pricing.terms(route, self._now_ms())

    def consult(
        self,
        tree: str,
        account: str,
        change: Change | None = None,
        work: Work | None = None,
        run: RunId | None = None,
        asks_in_flight: bool = False,
    ) -> Answer[AccountReport]:
        limit = getattr(change, "max_microusd", None)
        if not (limit is None or _is_count(limit)):
            raise UsageError(f"A ceiling must be a whole number of micro-USD, zero or more. Got {limit!r}.")
        answer: Answer[AccountReport] = Answer()
        if is_name(tree) and is_name(account) and is_name(getattr(change, "parent", None) or tree):
            self.post(Consult(tree, account, answer, change, work, run, asks_in_flight))
        elif change:
            raise UsageError("The id of an account must be printable text.")
        else:
            answer.fail(UnverifiedRecord("an account's id is not printable text"))
        return answer


def check_quote(quote: Quote) -> None:
    try:
        terms, input_tokens = quote.terms, quote.input_bound_tokens or 0
        counts = [input_tokens, quote.max_output_tokens, abs(quote.patience_ms)]
        if terms:
            counts += terms.valid_until_ms, terms.worst_case_microusd(input_tokens, quote.max_output_tokens)
            orjson.dumps((terms.card_digest + "", 0 in terms.unbilled_statuses))
        orjson.dumps((quote.route.name, hash(quote.route)))
        if not all(map(_is_count, counts)):
            raise ValueError("A quote's sizes and its worst case must be whole numbers, zero or more.")
        if not are_tags(quote.tags):
            raise ValueError("A quote's tags must be a tuple of pairs of printable text.")
    except Exception as error:
        raise CallerFault.of("Checking the request's quote", error) from error


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def are_tags(value: object) -> bool:
    return isinstance(value, tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and all(map(is_name, pair)) for pair in value
    )
