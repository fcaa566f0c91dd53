"""One run as the budget's client keeps it: its place in the order of waiting, its writes and its requests."""

import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from actors.budget.admission import MustWait, NotAdmitted, Quote, Refused, Unbounded
from actors.budget.door import Door, check_quote, is_name
from actors.budget.messages import (
    Abandon,
    AccountReport,
    Admit,
    Count,
    Ended,
    Keep,
    RunEnded,
    Work,
    Write,
)
from actors.budget.policy import Seniority
from actors.budget.reserves import RunId
from actors.dispatch.actor import CANCELLED, Permit, Send
from actors.dispatch.endings import Ending, Lost, Metered, NeverSent
from actors.errors import CallerFault, NoVerifiedCard, UsageError
from actors.runtime import Answer


class BudgetRun:
    """One piece of work that spends under one account, a request at a time."""

    __slots__ = ("_door", "_id", "_seniority", "has_unchecked_writes", "lineage", "process", "replaced")

    def __init__(self, door: Door, seniority: Seniority) -> None:
        self._door = door
        self._seniority = seniority
        self._id: RunId | None = None
        self.lineage: tuple[str, ...] = ()  # Its account and those above it, up to the tree's root.
        self.has_unchecked_writes = False
        self.process = ""  # The name of the lock under which it began. Once that is lost, it sends nothing more.
        self.replaced: str | None = None  # A ceiling over it that a top-up had replaced when it began.

    @property
    def tree(self) -> str:
        return self._begun().tree

    async def begin(self, tree: str, account: str, work: Work | None = None) -> AccountReport:
        """Begin the run under an account. `work`, such as claiming a session, runs in the same transaction."""
        self._id = RunId(tree, account)
        report = await self.report(work)
        self.replaced = report.statement.replaced
        self._open(report.process, report.lineage)
        return report

    def begin_beside(self, other: "BudgetRun") -> None:
        """Begin under the account and the lock of a run that has begun before, with no trip to the record."""
        self._id = RunId(other.tree, other.lineage[0])
        self._open(other.process, other.lineage)

    def _open(self, process: str, lineage: tuple[str, ...]) -> None:
        run, open_runs = self._begun(), self._door.open_runs
        self.process, self.lineage = process, lineage
        self._seniority.peers = self._seniority.group or self._door.join_single_runs(run.tree)
        above = (each for account in lineage[1:] for each in open_runs.get((run.tree, account), {}).items())
        # A run that is asking for money passes on no priority. Its forks could otherwise go before it for ever.
        if parent := next((each for each in above if not each[1].is_asking), None):
            self._seniority.follow(*parent)
        open_runs.setdefault((run.tree, run.account), {})[run] = self._seniority

    async def spend(
        self,
        quote: Quote,
        send: Send,
        *,
        keep: Keep | None = None,
        count: Count | None = None,
        on_notice: Callable[[Any], object] | None = None,
    ) -> Ended | NotAdmitted:
        """Wait until the quote fits every ceiling and its hold is durable, have `send` called, and book its ending.

        `send` runs on a task of its own. If the caller is cancelled under a ceiling, it goes on, to collect the usage.
        `keep` commits with the ending, whether or not the caller still waits. `on_notice` runs on the caller's task. It
        gets `MustWait` if the request has to wait, and whatever `send` gives to `permit.notify`.
        If `keep` or `on_notice` raises, the cost is booked, and then this raises `CallerFault`.
        `count` runs once, on a task of its own, and only if the quote would have the request wait, shrink or stop.
        """
        run, door, group = self._begun(), self._door, self._seniority.group
        check_quote(quote)
        call = _Spending(door, quote, send, on_notice)
        answer: Answer[Ended | NotAdmitted] = Answer(call.notify if on_notice or group else None)
        request_id = f"r_{secrets.token_hex(10)}"
        door.post(Admit(request_id, run, self.process, self._seniority.priority(), quote, call, keep, answer, count))
        self._seniority.is_asking = True
        try:
            outcome = await answer.receive()
        except CallerFault:
            self.has_unchecked_writes = False
            raise
        finally:
            self._seniority.is_asking = False
            # The supervisor decides what becomes of it, since a request that has left may still have to be paid for.
            if answer.abandoned and door.mailbox.is_open:
                door.post(Abandon(run.tree, request_id, answer))
        if isinstance(outcome, Ended) and isinstance(outcome.ending, Metered | Lost):
            self._seniority.paid(outcome.microusd or 0)
            if group and isinstance(outcome.ending, Metered):
                group.note_reply(*call.seconds(), outcome.ending.usage.output_tokens, quote.max_output_tokens)
        elif isinstance(outcome, Refused | Unbounded):
            door.refusals[outcome.reason] += 1
        if call.fault:
            raise call.fault
        return outcome

    def write(self, work: Work) -> None:
        """Queue a write, which shares a commit and is durable before the run's next request. It must be safe to repeat.

        If it raises, the run's later writes are dropped, and `spend` and `report` raise `CallerFault`.
        """
        run = self._begun()
        self.has_unchecked_writes = True
        self._door.post(Write((run.tree,), work, run))

    async def report(self, work: Work | None = None, *, asks_in_flight: bool = False) -> AccountReport:
        run, self.has_unchecked_writes = self._begun(), False
        return await self._door.consult(run.tree, run.account, None, work, run, asks_in_flight).receive()

    def end(self, work: Work | None = None, *, completed: bool = False) -> None:
        """Give up the run's reserves, after one last write. It only posts, so a cancelled caller waits for nothing."""
        run, door = self._id, self._door
        if run is None:
            return
        if completed:
            self._seniority.completed()
        if (runs := door.open_runs.get((run.tree, run.account))) and runs.pop(run, None):
            if not runs:
                del door.open_runs[run.tree, run.account]
            if not self._seniority.group:
                door.leave_single_runs(run.tree)
        if door.mailbox.is_open and is_name(run.tree):
            if work:
                door.post(Write((run.tree,), work))
            door.post(RunEnded(run))

    def _begun(self) -> RunId:
        if self._id is None:
            raise UsageError("This run has not begun. Use `async with budget.run(tree, account) as run:`.")
        return self._id


class _Spending:
    """One `spend` under way: the last check before `send`, the guard around `on_notice`, and how long it takes.

    The supervisor calls it in place of `send`.
    """

    __slots__ = ("_door", "_on_notice", "_quote", "_send", "_sent_at", "_waits_since", "fault")

    def __init__(self, door: Door, quote: Quote, send: Send, on_notice: Callable[[Any], object] | None) -> None:
        self._door = door
        self._quote = quote
        self._send = send
        self._on_notice = on_notice
        self._waits_since = self._sent_at = math.inf
        self.fault: CallerFault | None = None

    def seconds(self) -> tuple[float, float]:
        """How long it waited for money, and how long it has taken since."""
        return max(0, self._sent_at - self._waits_since), anyio.current_time() - self._sent_at

    def __call__(self, permit: Permit) -> Awaitable[Ending]:
        self._sent_at = anyio.current_time()
        return _send_nothing() if self.fault or not self._card_stands() else self._send(permit)

    def notify(self, notice: object) -> None:
        if isinstance(notice, MustWait):
            self._waits_since = anyio.current_time()
        try:
            if self._on_notice and not self.fault:
                self._on_notice(notice)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.fault = CallerFault.of("The caller's on_notice", error)

    def _card_stands(self) -> bool:
        """Whether the quote's card is still current. It may have been revoked or replaced during the wait."""
        terms = self._quote.terms
        try:
            return terms is None or self._door.terms(self._quote.route).card_digest == terms.card_digest
        except NoVerifiedCard:
            return False


async def _send_nothing() -> Ending:
    return NeverSent(CANCELLED)
