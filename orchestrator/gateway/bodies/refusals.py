"""The ways in which a body is refused."""

from orchestrator.gateway.refusal import Refusal


def malformed(message: str) -> Refusal:
    return Refusal(400, "bad_body", message)


def ambiguous(what: str, next_step: str) -> Refusal:
    return malformed(f"The body has {what}, so the provider might read it otherwise than the gateway. {next_step}")


def unbounded(part: str, next_step: str = "Leave it out.") -> Refusal:
    return Refusal(
        400, "unpriced_usage", f"The gateway can't bound the cost of {part}, so it sent nothing. {next_step}"
    )


def server_tool(name: object) -> Refusal:
    """For a tool that the provider runs, and for one of a type that is not known, which it might."""
    return unbounded(f"the provider-side tool {quoted(name)}", "Turn it off, or use a tool that your program runs.")


def unpriced(what: str, command: str) -> Refusal:
    message = f"The request has {what}, which its rate card doesn't price. Leave that out, or run: {command}"
    return Refusal(400, "unpriced_usage", message)


def quoted(value: object) -> str:
    """A client's own text, fit to go in a message."""
    return ascii(value[:80] if isinstance(value, str) else value)[:100]
