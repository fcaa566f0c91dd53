"""Why a ceiling is closed and what reopens it, in the words that a run and a gateway both give."""

UNVERIFIED_ADVICE = "Check that the HMAC key is the one that wrote it, or restore the record from a copy."

_CLOSURES = {
    "billing_evidence_missing": ("a request ended without usage", "To reopen it, run: {}"),
    "unpriced_usage": (
        "a request had usage that its card doesn't price",
        "Sign a card that does; then, to reopen it, run: {}",
    ),
    "bound_exceeded": (
        "a provider billed more than a request's worst case",
        "Check that it honours the output cap; then, to reopen it, run: {} --write-off",
    ),
}


def closure(reason: str, account: str) -> tuple[str, str]:
    """The cause, as a clause, and the advice. That is empty if nothing reopens the ceiling."""
    cause, advice = _CLOSURES.get(reason, ("a request was sent with no rate card", ""))
    return cause, advice.format(f"orchestrator reconcile {account}")
