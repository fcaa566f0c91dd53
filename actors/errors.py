"""The errors that cross the kernel's ports. Each message names the cause and the next step."""


class OrchestratorError(Exception):
    """The base of every error that this library raises on purpose."""


class UsageError(OrchestratorError, ValueError):
    """An argument, a setting or a file is wrong. Nothing was sent."""


class RecordError(OrchestratorError):
    """The record can't be read or written. Nothing is sent until it can."""


class UnverifiedRecord(OrchestratorError):
    """Part of a tree's record is missing or doesn't match its seal."""


class NoVerifiedCard(OrchestratorError):
    """No exact, active, verified rate card covers a route."""


class UnpricedUsage(OrchestratorError):
    """The card that admitted a request has no rate for something that the provider reported."""


class ShuttingDown(OrchestratorError):
    """The orchestrator is not open, so it takes no more work."""


class WrongThread(UsageError):
    """An orchestrator or a session was used outside the event loop that opened it."""


class CallerFault(OrchestratorError):
    """An error in code that ran for one caller, such as its adapter or its write. It fails that caller alone."""

    @classmethod
    def of(cls, what: str, error: BaseException) -> "CallerFault":
        """The message names only the error's type: its text could hold a header, and so a key."""
        fault = cls(f"{what} failed with {type(error).__name__}.")
        fault.__cause__ = error
        return fault
