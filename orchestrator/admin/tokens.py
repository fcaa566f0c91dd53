"""Bearer tokens: what may be one, and the operator's own, which `serve` and every `/metrics` ask for."""

import hmac
import os
import re
import secrets
from hashlib import sha256
from pathlib import Path

from actors.errors import UsageError
from orchestrator.pricing.files import changing, read_text, replace_file

TOKEN_VARIABLE = "ORCHESTRATOR_SERVER_TOKEN"
TOKEN_FILE = "server-token.key"

_TOKEN = re.compile(r"[!-~]{16,1024}")


class Token:
    """One token, against which others are checked in a time that tells nothing about it."""

    def __init__(self, token: str, name: str = "A token") -> None:
        self.digest = digest_of(_check(token, name))

    def matches(self, given: str) -> bool:
        return hmac.compare_digest(self.digest, digest_of(given))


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


def digest_of(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _check(token: str, name: str) -> str:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise UsageError(
            f"{name} must be 16 to 1,024 ASCII characters with no space. To make one, run: openssl rand -hex 32"
        )
    return token
