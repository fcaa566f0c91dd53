"""Finding a request's caller by its bearer token."""

from collections.abc import Mapping

from starlette.requests import Request

from orchestrator.admin.tokens import Token, digest_of
from orchestrator.server.policy import Authenticate, Caller


def bearer_tokens(callers: Mapping[str, Caller]) -> Authenticate:
    """Finds the caller by `Authorization: Bearer TOKEN`. Only digests are compared, so timing reveals no token."""
    known = {Token(token).digest: caller for token, caller in callers.items()}

    async def authenticate(request: Request) -> Caller | None:
        return known.get(digest_of(bearer_of(request)))

    return authenticate


def bearer_of(request: Request) -> str:
    """The request's bearer token, or "" if it has none."""
    scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
