"""Finding a request's caller by its bearer token."""

from collections.abc import Mapping

from starlette.requests import Request

from orchestrator.admin.tokens import Token
from orchestrator.server.policy import Authenticate, Caller


def bearer_tokens(callers: Mapping[str, Caller]) -> Authenticate:
    """Finds the caller by `Authorization: Bearer TOKEN`, in a time that tells nothing about any token."""
    known = [(Token(token), caller) for token, caller in callers.items()]

    async def authenticate(request: Request) -> Caller | None:
        given = bearer_of(request)
        matches = [caller for token, caller in known if token.matches(given)]
        return matches[0] if matches else None

    return authenticate


def bearer_of(request: Request) -> str:
    """Empty if it has none."""
    scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
