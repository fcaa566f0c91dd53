"""The ways in which a body is refused."""

from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.wire_json import dump


def malformed(message: str) -> Refusal:
    return Refusal(400, "bad_body", message)


def ambiguous(what: str, next_step: str) -> Refusal:
    return malformed(f"The body has {what}, so the provider might read it otherwise than the gateway. {next_step}")


def unbounded(part: str, next_step: str = "Leave it out.") -> Refusal:
    return Refusal(
        400, "unpriced_usage", f"The gateway can't bound the cost of {part}, so it sent nothing. {next_step}"
    )


def unpriced(what: str, command: str) -> Refusal:
    message = f"The request has {what}, which its rate card doesn't price. Leave that out, or price it with: {command}"
    return Refusal(400, "unpriced_usage", message)


def quoted(value: object) -> str:
    """A client's own text, fit to go in a message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return ascii(value[:80]) if isinstance(value, str) else dump(value).decode()
