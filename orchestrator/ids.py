"""The ids of sessions, jobs and allowances, and the keys from which they are made."""

import secrets
from collections.abc import Iterable
from hashlib import sha256

import orjson

from actors.errors import UsageError

ALLOWANCE_PREFIX = "allowance:"
API_KEY_PREFIX = "api_key:"
TOP_UP_PREFIX = "top_up:"
MAX_KEY_CHARACTERS = 512


def check_key(key: object) -> None:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_CHARACTERS and key.isprintable()):
        raise UsageError(f"A key must be a string of 1 to {MAX_KEY_CHARACTERS} printable characters.")


def new_id(prefix: str, scope: str | None, key: str | None) -> str:
    """Make an id, random or from `key`. A key always gives the same id, so racing processes meet at one account."""
    if key is None:
        return prefix + secrets.token_hex(8)
    check_key(key)
    return prefix + sha256(orjson.dumps((scope, key))).hexdigest()[:32]


def allowance_key(allowance_id: str) -> str:
    return allowance_id.removeprefix(ALLOWANCE_PREFIX)


def nearest_allowance(lineage: Iterable[str]) -> str | None:
    """The first allowance in `lineage`, which is an account and those above it, lowest first."""
    return next((account for account in lineage if account.startswith(ALLOWANCE_PREFIX)), None)


def top_up_id(job_session_id: str, key: str | None) -> str:
    return new_id(f"{TOP_UP_PREFIX}{job_session_id}:", job_session_id, key)


def topped_up(account: str) -> str:
    """The session of a top-up's job, or the account itself if it is no top-up."""
    return account.split(":")[1] if account.startswith(TOP_UP_PREFIX) else account


def new_api_key_account(name: str) -> str:
    """Make an account id for an API key. It has a random part, as a revoked key's name may be reused, perhaps under
    another allowance."""
    return f"{API_KEY_PREFIX}{secrets.token_hex(8)}:{name}"


def api_key_name(account: str) -> str | None:
    """The name of the gateway API key that has this account, or None if it is no key's."""
    return account.split(":", 2)[2] if account.startswith(API_KEY_PREFIX) else None
