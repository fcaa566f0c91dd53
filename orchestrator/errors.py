"""The product's errors. Those that cross the kernel's ports are in `actors.errors`, and a run's endings in `result`."""

from actors.errors import OrchestratorError, UsageError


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
