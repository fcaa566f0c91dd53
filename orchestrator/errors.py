"""The product's errors. Those that cross the kernel's ports are in `actors.errors`, and a run's endings in `result`."""

from collections.abc import Iterator
from contextlib import contextmanager

from actors.errors import OrchestratorError, UnverifiedRecord, UsageError


class NotFound(UsageError):
    """The error for a name that no session, approval or job in the record has."""


class NotYours(NotFound):
    """The error for what a server's caller doesn't have.

    Its one argument says what: a session, a run, a job or an approval.
    """


class UnreadableResult(UsageError):
    """The error for a tool that ran, and returned something that no model can be given."""


class SessionBusy(OrchestratorError):
    """The error for a session that is running already, in this process or another."""


class Overloaded(OrchestratorError):
    """The error for an orchestrator that already has as much work as it takes. Nothing was started."""


@contextmanager
def naming_damage(account: str) -> Iterator[None]:
    """The kernel's `UnverifiedRecord` only says what is wrong. This adds where, and what to do."""
    try:
        yield
    except UnverifiedRecord as error:
        raise UnverifiedRecord(
            f"The record of {account} can't be verified: {error}. Check the HMAC key, or restore the record."
        ) from None
