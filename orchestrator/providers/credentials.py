"""What proves who sends a request: a key, a token or a signature."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from actors.dispatch.endings import Ending, Rejected
from actors.errors import UsageError
from orchestrator.providers.urls import first_set

if TYPE_CHECKING:
    from orchestrator.providers.post import Post

_KEY = re.compile(r"[!#-&(-~]{1,16384}")  # Printable ASCII, less spaces and quotes.


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Credential:
    """A secret, and how a request carries it.

    With no `headers` and no `sign`, `key` goes in the header that the route's protocol has for one. `other_secrets`
    are kept out of text too.
    """

    key: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    sign: "Callable[[Post, bytes], Post] | None" = None
    other_secrets: tuple[str, ...] = ()
    is_own: bool = False  # The application gave it, and may have one for each tenant.

    @classmethod
    def bearer(cls, token: str, headers: Mapping[str, str] | None = None) -> "Credential":
        return cls(token, {"authorization": f"Bearer {token}", **(headers or {})})

    @property
    def plain_key(self) -> str:
        """The key, if it is for the protocol's own header."""
        return "" if self.headers or self.sign else self.key


NO_CREDENTIAL = Credential()


def bearer_header(key: str) -> dict[str, str]:
    """The Authorization header for a key, or no header if the key is empty."""
    return {"authorization": f"Bearer {key}"} if key else {}


def checked_key(given: str, source: str) -> str:
    """The key without the blanks around it. `source` says where it came from, and no message repeats the key."""
    if not (key := given.strip(" \t\r\n\ufeff")):
        raise UsageError(f"{source} is empty. Give the key.")
    if not _KEY.fullmatch(key):
        raise UsageError(
            f"{source} holds a space, a quote, a line break or another character that no key has. "
            "Set it to the key alone."
        )
    return key


def key_in(variables: Iterable[str], environ: Mapping[str, str]) -> Credential | None:
    variable, key = first_set(variables, environ)
    return Credential(checked_key(key, variable)) if key else None


def is_stale(ending: Ending) -> bool:
    """Whether the provider refused a credential that may only have expired. AWS says so with a 403."""
    if not isinstance(ending, Rejected) or ending.failure.kind != "authentication":
        return False
    return ending.status == 401 or "expired" in ending.failure.message.lower()
