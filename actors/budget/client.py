"""The budget's front door. Whatever spends money does so like this:

    await budget.open_account("job", "job", max_microusd=5_000_000)
    async with budget.run("job", "job") as run:
        outcome = await run.spend(Quote(route, terms, input_bound_tokens, max_output_tokens), send)

The client runs on its caller's task, and is the only sender of the supervisor's messages. It keeps what the order of
waiting needs, and tells the supervisor when a caller has gone. It knows nothing of prompts or transcripts.
Its runs are in `run.py`, and what they share with it in `door.py`.
"""

import itertools
import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from types import EllipsisType
from typing import Any

from actors.budget.accounts import UNVERIFIED, Statement
from actors.budget.door import Door, are_tags, is_name
from actors.budget.entries import OnLoss, Period, Tags
from actors.budget.messages import (
    AccountReport,
    Ask,
    Drain,
    Open,
    Reconcile,
    SetAllowance,
    Stop,
    Tighten,
    TopUp,
    Work,
    Write,
)
from actors.budget.policy import RunGroup, Seniority
from actors.budget.run import BudgetRun
from actors.errors import UnverifiedRecord, UsageError
from actors.metering.projection import Projection, Terms
from actors.metering.reconciliation import Reconciliation
from actors.ports import Pricing, Route
from actors.runtime import Answer, Mailbox

__all__ = ["Budget", "BudgetRun", "check_allowance"]


class Budget:
    """The client of one supervisor. An account is named by its tree and its id; a tree has its root's id.

    Each method that is awaited returns once its effect is durable, and with it all that was asked for before.
    """

    def __init__(self, mailbox: Mailbox[Ask], pricing: Pricing, now_ms: Callable[[], int]) -> None:
        self._door = Door(mailbox, pricing, now_ms)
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
        """The terms of the route's current card, for a `Quote`. Raises `NoVerifiedCard`."""
        return self._door.terms(route)

    def group(self) -> RunGroup:
        """A group for runs that do similar work. Those that have ended show what the others are likely to cost."""
        return RunGroup(next(self._ranks))

    def new_run(self, group: RunGroup | None = None) -> BudgetRun:
        """Make a run whose age in the queue counts from this call. The caller must `begin` and `end` it."""
        return BudgetRun(self._door, Seniority(next(self._ranks), group))

    @asynccontextmanager
    async def run(self, tree: str, account: str, group: RunGroup | None = None) -> AsyncIterator[BudgetRun]:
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
        if not are_tags(tags):
            raise UsageError("An account's tags must be a tuple of pairs of printable text.")
        change = Open(None if account == tree else parent or tree, max_microusd, tags, follows)
        return await self._door.consult(tree, account, change, work).receive()

    async def top_up(self, tree: str, account: str, change: TopUp, work: Work | None = None) -> AccountReport:
        """Apply a top-up, and report on `account`. The report says `created` unless this was a repeat. Raises
        `TopUpRefused`."""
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
        """Report on an account, and run `work` in the same transaction. Raises `UnverifiedRecord` for a damaged
        tree."""
        return await self._door.consult(tree, account, None, work).receive()

    async def statement(self, tree: str, account: str) -> Statement:
        return (await self.statements([(tree, account)]))[0]

    async def statements(self, accounts: Sequence[tuple[str, str]]) -> list[Statement]:
        """Read each (tree, account)'s statement in one commit. A damaged one says so, and the rest are still read."""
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
        self._door.post(Write(tuple(filter(is_name, trees)), work, None, answer))
        return await answer.receive()

    def drain(self, *, cut: bool = False, silence_seconds: float = math.inf) -> Answer[None]:
        """Stop admitting requests. The answer comes once none is in flight.

        With `cut`, that is stopped, and lost. So is a request that from now on gets no byte for `silence_seconds`.
        """
        self._door.post(Drain(landed := Answer[None](), cut, silence_seconds))
        return landed

    def stop(self) -> None:
        """Record what is still in flight as lost, and end the supervisor."""
        if self.is_open:
            self._door.post(Stop())


def check_allowance(period: object, on_loss: object = None) -> None:
    if period not in ("month", "day", None, ...):
        raise UsageError(f'period must be "month", "day" or None. Got {period!r}.')
    if on_loss not in ("count", "close", None):
        raise UsageError(f'on_loss must be "count" or "close". Got {on_loss!r}.')
