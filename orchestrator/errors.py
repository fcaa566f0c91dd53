"""Errors of the product. Those that cross the kernel's ports are in `actors.errors`."""

from typing import TYPE_CHECKING, Any

from actors.errors import OrchestratorError, UsageError

if TYPE_CHECKING:
    from orchestrator.result import Result


class NotFound(UsageError):
    """The record has no session, approval or job of that name."""


class NotYours(NotFound):
    """A server's caller has no such thing. Its one argument says what: a session, a run, a job or an approval."""


class UnreadableResult(UsageError):
    """A tool ran, and returned something that no model can be given."""


class SessionBusy(OrchestratorError):
    """The session is running, in this process or another."""


class Overloaded(OrchestratorError):
    """The orchestrator already has as much work as it takes. Nothing was started."""


class RunNotCompleted(OrchestratorError):
    """Raised by `Result.raise_for_outcome`. Its one argument is the result's reason; its text adds the message."""

    def __init__(self, reason: str | None, result: "Result[Any] | None" = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.result = result

    def __str__(self) -> str:
        return f"{self.reason}: {self.result.message}" if self.result and self.result.message else super().__str__()


class RunFailed(RunNotCompleted):
    pass


class BudgetExhausted(RunNotCompleted):
    pass


class CostUnknown(RunNotCompleted):
    pass


class AwaitingApproval(RunNotCompleted):
    pass


class RunCancelled(RunNotCompleted):
    pass
