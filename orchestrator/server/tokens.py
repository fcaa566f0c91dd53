"""Bearer tokens: checking them, and the one that `orchestrator serve` makes."""

import hmac
import os
import re
import secrets
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from starlette.requests import Request

from actors.errors import UsageError
from orchestrator.pricing.files import changing, read_text, replace_file
from orchestrator.server.policy import Authenticate, Caller

TOKEN_VARIABLE = "ORCHESTRATOR_SERVER_TOKEN"
TOKEN_FILE = "server-token.key"

_TOKEN = re.compile(r"[!-~]{16,1024}")


def bearer_tokens(callers: Mapping[str, Caller]) -> Authenticate:
    """Finds the caller by `Authorization: Bearer TOKEN`, in a time that tells nothing about any token."""
    for token in callers:
        _check(token, "A token")
    known = [(sha256(token.encode()).digest(), caller) for token, caller in callers.items()]

    async def authenticate(request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
        given = sha256(token.strip().encode()).digest()
        matches = [caller for digest, caller in known if hmac.compare_digest(digest, given)]
        return matches[0] if matches and scheme.lower() == "bearer" else None

    return authenticate


def operator_token(home: Path) -> tuple[str, str]:
    """The token and where it is kept. With none in the environment, one is made on first use."""
    if token := os.environ.get(TOKEN_VARIABLE, "").lstrip("\ufeff").strip():
        return _check(token, TOKEN_VARIABLE), TOKEN_VARIABLE
    path = home / TOKEN_FILE
    if not os.path.exists(path):
        try:
            with changing(home):
                if not os.path.exists(path):
                    replace_file(path, f"{secrets.token_urlsafe(32)}\n".encode())
        except UsageError as error:
            raise UsageError(f"{error} Or give the bearer token in {TOKEN_VARIABLE}.") from None
    token = (read_text(path, 4096) or "").strip()
    if path.stat().st_mode & 0o077:
        raise UsageError(f"Other users can reach {path}. Delete it to get a new token, or run: chmod 600 {path}")
    return _check(token, f"The token in {path}"), str(path)


def _check(token: str, name: str) -> str:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise UsageError(
            f"{name} must be 16 to 1,024 ASCII characters with no space. To make one, run: openssl rand -hex 32"
        )
    return token
