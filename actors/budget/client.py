"""The budget's front door. Whatever spends money does so like this:

    await budget.open_account("job", "job", max_microusd=5_000_000)
    async with budget.run("job", "job") as run:
        outcome = await run.spend(Quote(route, terms, input_bound_tokens, max_output_tokens), send)

The client runs on its caller's task, and is the only sender of the supervisor's messages. It keeps what the order of
waiting needs, and tells the supervisor when a caller has gone. It knows nothing of prompts or transcripts.
"""

import itertools
import math
import secrets
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from types import EllipsisType
from typing import Any
from weakref import WeakValueDictionary

import anyio
import orjson

from actors.budget.accounts import UNVERIFIED, Statement
from actors.budget.admission import MustWait, NotAdmitted, Quote, Refused, Unbounded
from actors.budget.entries import OnLoss, Period, Tags
from actors.budget.messages import (
    Abandon,
    AccountReport,
    Admit,
    Ask,
    Change,
    Consult,
    Count,
    Drain,
    Ended,
    Keep,
    Open,
    Reconcile,
    RunEnded,
    SetAllowance,
    Stop,
    Tighten,
    TopUp,
    Work,
    Write,
)
from actors.budget.policy import RunGroup, Seniority
from actors.budget.reserves import RunId
from actors.dispatch.actor import CANCELLED, Permit, Send
from actors.dispatch.endings import Ending, Lost, Metered, NeverSent
from actors.errors import CallerFault, NoVerifiedCard, UnverifiedRecord, UsageError, WrongThread
from actors.metering.projection import Projection, Terms
from actors.metering.reconciliation import Reconciliation
from actors.ports import Pricing, Route
from actors.runtime import Answer, Mailbox


class Budget:
    """The client of one supervisor. An account is named by its tree and its id; a tree has its root's id.

    Each method that is awaited returns once its effect is durable, and with it all that was asked for before.
    """

    def __init__(self, mailbox: Mailbox[Ask], pricing: Pricing, now_ms: Callable[[], int]) -> None:
        self._door = _Door(mailbox, pricing, now_ms)
        self._ranks = itertools.count(1)

    @property
    def refusals(self) -> Mapping[str, int]:
        """How many of this process's requests the ceilings have turned away, by reason."""
        return self._door.refusals

    @property
    def is_open(self) -> bool:
        return self._door.mailbox.is_open

    def check_thread(self) -> None:
        self._door.check_thread()

    def terms(self, route: Route) -> Terms:
        """Of the route's card now, for a `Quote`. Raises `NoVerifiedCard`."""
        return self._door.terms(route)

    def group(self) -> RunGroup:
        """For runs that do like work. They learn from each other what a whole run costs."""
        return RunGroup(next(self._ranks))

    def new_run(self, group: RunGroup | None = None) -> "BudgetRun":
        """A run that is as old as this call. The caller must `begin` and `end` it."""
        return BudgetRun(self._door, Seniority(next(self._ranks), group))

    @asynccontextmanager
    async def run(self, tree: str, account: str, group: RunGroup | None = None) -> AsyncIterator["BudgetRun"]:
        """A run that lasts as long as the block. Its writes are durable once that ends without an error."""
        run, completed = self.new_run(group), False
        try:
            await run.begin(tree, account)
            yield run
            if run.has_unchecked_writes:
                await run.report()
            completed = True
        finally:
            run.end(completed=completed)

    async def open_account(
        self,
        tree: str,
        account: str,
        *,
        parent: str | None = None,
        max_microusd: int | None = None,
        tags: Tags = (),
        follows: str | None = None,
        work: Work | None = None,
    ) -> AccountReport:
        """Get or create an account, by default under the root. One that exists is tightened, never widened.

        `work` commits with a new account, and doesn't run for one that exists.
        """
        if not _are_tags(tags):
            raise UsageError("An account's tags must be a tuple of pairs of printable text.")
        change = Open(None if account == tree else parent or tree, max_microusd, tags, follows)
        return await self._door.consult(tree, account, change, work).receive()

    async def top_up(self, tree: str, account: str, change: TopUp, work: Work | None = None) -> AccountReport:
        """The report is on `account`, and says `created` unless this was a repeat. Raises `TopUpRefused`."""
        return await self._door.consult(tree, account, change, work).receive()

    async def tighten(self, tree: str, account: str, max_microusd: int) -> AccountReport:
        return await self._door.consult(tree, account, Tighten(max_microusd)).receive()

    async def set_allowance(
        self,
        tree: str,
        max_microusd: int | None,
        period: Period | EllipsisType | None = ...,
        on_loss: OnLoss | None = None,
        *,
        account: str | None = None,
        parent: str | None = None,
        may_create: bool = True,
        work: Work | None = None,
    ) -> AccountReport:
        """Get or create an account whose limit may move either way: the tree's root, or `account` under `parent`.

        One that exists keeps what is left out. A new one is monthly, and counts losses. `work` commits with it.
        """
        check_allowance(period, on_loss)
        if may_create and (parent is None) != (account in (None, tree)):
            raise UsageError("An allowance is either its tree's root, or has a parent in that tree.")
        change = SetAllowance(max_microusd, period, on_loss, parent, may_create)
        return await self._door.consult(tree, account or tree, change, work).receive()

    async def reconcile(self, verdicts: Iterable[tuple[Reconciliation, Projection | None]]) -> list[UsageError | None]:
        """Record the operator's signed verdicts in one commit. Gives, for each, why it was refused, if it was."""
        answers = [self._door.consult(each.tree, each.tree, Reconcile(each, price)) for each, price in verdicts]
        refusals: list[UsageError | None] = []
        for answer in answers:
            try:
                await answer.receive()
                refusals.append(None)
            except UsageError as error:
                refusals.append(error)
        return refusals

    async def report(self, tree: str, account: str, work: Work | None = None) -> AccountReport:
        """`work` runs in the same transaction. Raises `UnverifiedRecord` for a damaged tree."""
        return await self._door.consult(tree, account, None, work).receive()

    async def statement(self, tree: str, account: str) -> Statement:
        return (await self.statements([(tree, account)]))[0]

    async def statements(self, accounts: Sequence[tuple[str, str]]) -> list[Statement]:
        """For each tree and account, in one commit. One that is damaged says so, and the others are still read."""
        statements = []
        for answer in [self._door.consult(tree, account) for tree, account in accounts]:
            try:
                statements.append((await answer.receive()).statement)
            except UnverifiedRecord:
                statements.append(UNVERIFIED)
        return statements

    async def commit(self, trees: Iterable[str], work: Work) -> Any:
        """Do `work` on the rows of these trees, in a commit that it shares with all else that is ready."""
        answer: Answer[Any] = Answer()
        self._door.post(Write(tuple(filter(_is_name, trees)), work, None, answer))
        return await answer.receive()

    def drain(self, *, cut: bool = False, silence_seconds: float = math.inf) -> Answer[None]:
        """Admit nothing more. It is answered once nothing is in flight.

        With `cut`, that is stopped, and lost. So is a request that from now on gets no byte for `silence_seconds`.
        """
        self._door.post(Drain(landed := Answer[None](), cut, silence_seconds))
        return landed

    def stop(self) -> None:
        """Record what is still in flight as lost, and end the supervisor."""
        if self.is_open:
            self._door.post(Stop())


class BudgetRun:
    """One piece of work that spends under one account, a request at a time."""

    __slots__ = ("_door", "_id", "_seniority", "has_unchecked_writes", "lineage", "process", "replaced")

    def __init__(self, door: "_Door", seniority: Seniority) -> None:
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
        """`work` runs in the same transaction, as to claim a session."""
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
        self._seniority.peers = self._seniority.group or self._door.single_runs.setdefault(run.tree, RunGroup(0))
        above = (each for account in lineage[1:] for each in open_runs.get((run.tree, account), {}).items())
        # A run that has asked for money hands nothing down. Its forks could otherwise go before it for ever.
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
        _check_quote(quote)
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
        """Durable before the run's next request, with no commit of its own. It must be safe to repeat.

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
        if (runs := door.open_runs.get((run.tree, run.account))) and runs.pop(run, None) and not runs:
            del door.open_runs[run.tree, run.account]
        if door.mailbox.is_open and _is_name(run.tree):
            if work:
                door.post(Write((run.tree,), work))
            door.post(RunEnded(run))

    def _begun(self) -> RunId:
        if self._id is None:
            raise UsageError("This run has not begun. Use `async with budget.run(tree, account) as run:`.")
        return self._id


class _Door:
    """What a client and its runs share: the supervisor's mailbox, the cards, and the runs that are open."""

    def __init__(self, mailbox: Mailbox[Ask], pricing: Pricing, now_ms: Callable[[], int]) -> None:
        self.mailbox = mailbox
        self.open_runs: dict[tuple[str, str], dict[RunId, Seniority]] = {}
        self.single_runs: WeakValueDictionary[str, RunGroup] = WeakValueDictionary()
        self.refusals: Counter[str] = Counter()
        self._pricing = pricing
        self._now_ms = now_ms
        self._thread = threading.get_ident()

    def check_thread(self) -> None:
        """From another event loop, a message would wake no actor, and its caller would wait for ever."""
        if threading.get_ident() != self._thread:
            raise WrongThread(
                "A session was used from another thread's event loop, such as asyncio.run() makes. Make the tool "
                "`async def` and await the method, or in a sync tool call anyio.from_thread.run(session.method)."
            )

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
        """What the ledger couldn't store is refused here, where it harms no other caller."""
        limit = getattr(change, "max_microusd", None)
        if not (limit is None or _is_count(limit)):
            raise UsageError(f"A ceiling must be a whole number of micro-USD, zero or more. Got {limit!r}.")
        answer: Answer[AccountReport] = Answer()
        if _is_name(tree) and _is_name(account) and _is_name(getattr(change, "parent", None) or tree):
            self.post(Consult(tree, account, answer, change, work, run, asks_in_flight))
        elif change:
            raise UsageError("The id of an account must be printable text.")
        else:
            answer.fail(UnverifiedRecord("an account's id is not printable text"))
        return answer


class _Spending:
    """One `spend` under way: the last check before `send`, the guard around `on_notice`, and how long it takes.

    The supervisor calls it in place of `send`.
    """

    __slots__ = ("_door", "_on_notice", "_quote", "_send", "_sent_at", "_waits_since", "fault")

    def __init__(self, door: _Door, quote: Quote, send: Send, on_notice: Callable[[Any], object] | None) -> None:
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
        """It may have been revoked or replaced while the request waited."""
        terms = self._quote.terms
        try:
            return terms is None or self._door.terms(self._quote.route).card_digest == terms.card_digest
        except NoVerifiedCard:
            return False


async def _send_nothing() -> Ending:
    return NeverSent(CANCELLED)


def check_allowance(period: object, on_loss: object = None) -> None:
    if period not in ("month", "day", None, ...):
        raise UsageError(f'period must be "month", "day" or None. Got {period!r}.')
    if on_loss not in ("count", "close", None):
        raise UsageError(f'on_loss must be "count" or "close". Got {on_loss!r}.')


def _check_quote(quote: Quote) -> None:
    """The supervisor computes with these and stores them, so a wrong one must fail here, on its caller's task."""
    try:
        terms, input_tokens = quote.terms, quote.input_bound_tokens or 0
        counts = [input_tokens, quote.max_output_tokens, abs(quote.patience_ms)]
        if terms:
            counts += terms.valid_until_ms, terms.worst_case_microusd(input_tokens, quote.max_output_tokens)
            orjson.dumps((terms.card_digest + "", 0 in terms.unbilled_statuses))
        orjson.dumps((quote.route.name, hash(quote.route)))
        if not all(map(_is_count, counts)):
            raise ValueError("A quote's sizes and its worst case must be whole numbers, zero or more.")
        if not _are_tags(quote.tags):
            raise ValueError("A quote's tags must be a tuple of pairs of printable text.")
    except Exception as error:
        raise CallerFault.of("Checking the request's quote", error) from error


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _are_tags(value: object) -> bool:
    return isinstance(value, tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and all(map(_is_name, pair)) for pair in value
    )
