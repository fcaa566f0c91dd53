"""The web search that a model's provider runs for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from actors.errors import UsageError

MAX_USES = 1_000
MAX_DOMAINS = 100  # OpenAI's limit.

_DOMAIN = re.compile(r"[^\s/:@,*]+\.[^\s/:@,*]+(?:/\S*)?")


@dataclass(frozen=True, slots=True, kw_only=True)
class WebSearch:
    """A tool that the provider runs itself, at most `max_uses` times in one request.

    With `allowed_domains`, such as "example.com", results come only from those sites and their subdomains.
    """

    max_uses: int = 3
    allowed_domains: Sequence[str] = ()

    def __post_init__(self) -> None:
        if type(self.max_uses) is not int or not 1 <= self.max_uses <= MAX_USES:
            raise UsageError(
                f"max_uses must be a whole number from 1 to {MAX_USES:,}, since it bounds what a request can cost. "
                f"Got {repr(self.max_uses)[:64]}."
            )
        given: object = self.allowed_domains
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple | set | frozenset) or len(names) > MAX_DOMAINS:
            raise UsageError(f'allowed_domains must be a list of at most {MAX_DOMAINS} sites, as in ["example.com"].')
        # Sorted, so that a set gives the same request in every process.
        object.__setattr__(self, "allowed_domains", tuple(sorted(set(map(_domain, names)))))


def _domain(name: object) -> str:
    """Check a domain and drop its scheme, as providers require."""
    text = re.sub(r"(?i)^https?://", "", name.strip()).rstrip("/") if isinstance(name, str) else ""
    if not (len(text) <= 512 and text.isprintable() and _DOMAIN.fullmatch(text)):
        raise UsageError(
            f'Each of allowed_domains must be one site, such as "example.com", which covers its subdomains too. '
            f"Got {repr(name)[:80]}."
        )
    host, slash, path = text.partition("/")
    return host.lower() + slash + path
