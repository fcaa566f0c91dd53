"""An error that ends a command, as a message, an exit code and, for programs, a JSON object."""

import re
from contextlib import suppress

from actors.errors import NoVerifiedCard, OrchestratorError, UnverifiedRecord, UsageError
from actors.messages import clean_text
from orchestrator.cli.output import OutputFailed, note, say_json


def report(error: OrchestratorError | KeyboardInterrupt, output_format: str) -> int:
    """Say what went wrong, and give the exit code."""
    session_id, message = getattr(error, "session_id", None), str(error)
    code, outcome, reason = 1, "failed", re.sub("(?<=.)(?=[A-Z])", "_", type(error).__name__).lower()
    match error:
        case KeyboardInterrupt():
            code, outcome, reason, message = 130, "cancelled", "cancelled", "The command was interrupted."
        case NoVerifiedCard():
            code, outcome, reason = 4, "cost_unknown", "no_verified_rate_card"
        case UnverifiedRecord():
            code, outcome = 4, "cost_unknown"
            if not message[:1].isupper():  # The record gives only the damage, as a clause.
                advice = "Check that the HMAC key is the one that wrote it, or restore the record from a copy."
                message = f"The record can't be verified: {message}. {advice}"
        case UsageError():
            code, reason = 2, "bad_usage" if type(error) is UsageError else reason
    if session_id and session_id not in message:
        message += f" The session is {session_id}."
    if code != 130 and not isinstance(error.__cause__, BrokenPipeError):
        note(f"error: {message}")
    say_failure(output_format, outcome, reason, message, session_id)
    return code


def say_failure(output_format: str, outcome: str, reason: str, message: str, session_id: str | None = None) -> None:
    """Report a failure. Its fields are those of a result, so that one reader serves both."""
    failure = {"session_id": session_id, "outcome": outcome, "reason": reason, "message": clean_text(message)}
    if output_format in ("json", "stream-json"):
        with suppress(OutputFailed):
            say_json(failure | {"type": "error"})
