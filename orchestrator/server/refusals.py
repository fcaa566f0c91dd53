"""Errors as clients see them. The library's own messages name paths and endpoints, so they go only to the log."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from actors.errors import OrchestratorError, RecordError, ShuttingDown, UnverifiedRecord
from orchestrator import log
from orchestrator.errors import NotFound, NotYours, Overloaded, SessionBusy

RETRY_SOON = {"Retry-After": "1"}


@dataclass(frozen=True, slots=True)
class Problem:
    """What went wrong with a request. `code` is for programs, and `message` for people."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Failure:
    """The body of an error response."""

    error: Problem


class Refusal(OrchestratorError):
    """An error whose words were written for the client."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.problem = Problem(code, message)
        self.headers = headers


def not_found(what: str) -> Refusal:
    """The 404 refusal, which is the same whether the thing is missing or is another caller's."""
    return Refusal(404, "not_found", f"You have no such {what}.")


def invalid(message: str) -> Refusal:
    return Refusal(422, "invalid_request", message)


def key_in_use(agent: str) -> Refusal:
    return Refusal(409, "key_in_use", f"You have used that key with the agent {agent}. Use another key.")


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The server is shutting down. Try again.", RETRY_SOON)


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            codes = {401: "unauthenticated", 403: "forbidden", 404: "not_found", 405: "method_not_allowed"}
            return Refusal(error.status_code, codes.get(error.status_code, "refused"), str(error.detail), error.headers)
        case NotYours():
            return not_found(str(error))
        case NotFound():
            return not_found("session")
        case SessionBusy():
            return Refusal(409, "session_busy", "The session is running. Wait for that run, cancel it, or fork.")
        case Overloaded():
            return Refusal(503, "overloaded", "The server has as much work as it takes. Try again.", RETRY_SOON)
        case ShuttingDown():
            return shutting_down()
        case RecordError():
            log.warn("record_failed", error=str(error))
            return Refusal(503, "record_unavailable", "The server can't reach its record. Try again.", RETRY_SOON)
        case UnverifiedRecord():
            log.warn("record_unverified", error=str(error))
            return Refusal(500, "unverified_record", "The server can't verify its record. Tell its operator.")
        case OrchestratorError():
            log.warn("request_failed", error=str(error))
        case _:
            log.warn("request_crashed", error=type(error).__name__, at=log.place_of(error))
    return Refusal(500, "server_error", "The server failed. Its operator's log says why.")
