"""The errors that cross the kernel's ports. Each message names the cause and the next step."""


class OrchestratorError(Exception):
    """The base of every error that this library raises on purpose."""


class UsageError(OrchestratorError, ValueError):
    """The error for a wrong argument, setting or file. Nothing was sent."""


class RecordError(OrchestratorError):
    """The error for a record that can't be read or written. Nothing is sent until it can."""


class UnverifiedRecord(OrchestratorError):
    """The error for a tree whose record has a part that is missing or doesn't match its seal."""


class NoVerifiedCard(OrchestratorError):
    """The error for a route with no exact, active, verified rate card."""


class UnpricedUsage(OrchestratorError):
    """The error for usage that the card which admitted the request has no rate for."""


class ShuttingDown(OrchestratorError):
    """The error for work that is given to an orchestrator which is not open."""


class WrongThread(UsageError):
    """The error for using an orchestrator or a session outside the event loop that opened it."""


class CallerFault(OrchestratorError):
    """An error in code that ran for one caller, such as its adapter or its write. It fails that caller alone."""

    @classmethod
    def of(cls, what: str, error: BaseException) -> "CallerFault":
        """Make the fault for `error`. The message names only its type, as its text could hold a header with a key."""
        fault = cls(f"{what} failed with {type(error).__name__}.")
        fault.__cause__ = error
        return fault
