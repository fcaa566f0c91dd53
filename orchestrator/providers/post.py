"""A request as it is written to a server, but for its body."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit


@dataclass(frozen=True, slots=True)
class Post:
    """A request but for its body. `head` is its first line and `headers` as they are written to the server itself.

    `sign` gives the request with the headers that vouch for one body. `has_own_key` says that the key is one of
    the application's, which may have many.
    """

    method: str
    url: str
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    head: bytes = field(repr=False)
    sign: "Sign | None" = field(default=None, repr=False)
    has_own_key: bool = False

    @classmethod
    def to(
        cls,
        url: str,
        headers: dict[str, str],
        method: str = "POST",
        sign: "Sign | None" = None,
        has_own_key: bool = False,
    ) -> Self:
        """Build a request to an already quoted URL. A header from outside is a checked key, or has passed an HTTP
        parser."""
        parts = urlsplit(url)
        fields = (("host", parts.netloc), *headers.items())
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields), ""]
        return cls(method, url, fields, "\r\n".join(lines).encode("latin-1"), sign, has_own_key)


Sign = Callable[[Post, bytes], Post]
