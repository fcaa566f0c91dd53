"""Whom a request is charged to."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from actors.budget.client import Budget, BudgetRun
from orchestrator.gateway.refusal import Refusal


@dataclass(eq=False, slots=True)
class Payer:
    """The account behind a client's key.

    `allows` takes a model as PROVIDER:MODEL. `fixed_tags` are the names that a client's header can't set. `stop` is
    why a ceiling first got in the way of its requests; an unknown cost goes before a lack of money.
    """

    tree: str
    account: str
    allows: Callable[[str], bool] | None = None
    fixed_tags: Collection[str] = ()
    stop: Refusal | None = field(default=None, init=False)
    _first_run: BudgetRun | None = field(default=None, init=False)

    async def begin(self, budget: Budget) -> BudgetRun:
        """Begin a budget run for one request. Only the first needs a trip to the record."""
        run = budget.new_run()
        if self._first_run:
            run.begin_beside(self._first_run)
            return run
        try:
            await run.begin(self.tree, self.account)
        except BaseException:
            run.end()
            raise
        self._first_run = run
        return run

    def forget_lock(self) -> None:
        """Make the next run begin in the record. After a failure there, this process may hold a different lock."""
        self._first_run = None

    def note_stop(self, stop: Refusal) -> None:
        if self.stop is None or (self.stop.reason == "max_usd" and stop.reason != "max_usd"):
            self.stop = replace(stop)  # A copy, since a traceback would keep the request's body in memory.
