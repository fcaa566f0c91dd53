"""Base URLs: which one was given, and its one spelling."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, urlsplit

from actors.errors import UsageError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]")


def first_set(variables: Iterable[str], environ: Mapping[str, str]) -> tuple[str, str]:
    """The name and value of the first of these variables that is not blank. Two empty strings if all are."""
    values = ((variable, environ.get(variable, "").strip(" \t\r\n\ufeff")) for variable in variables)
    return next((found for found in values if found[1]), ("", ""))


def given_url(base_url: str | None, variables: Iterable[str], environ: Mapping[str, str]) -> tuple[str, str]:
    """Where the base URL was given, and the URL as it was written. The argument comes before the variables."""
    return ("The base URL", base_url.strip()) if base_url and base_url.strip() else first_set(variables, environ)


def host_of(endpoint: str) -> str:
    return urlsplit(endpoint).hostname or ""


def is_loopback(endpoint: str) -> bool:
    host = host_of(endpoint)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def normalised(source: str, url: str) -> str:
    """Check and normalise a base URL. `source` says where it was given. No URL gives an empty string."""
    if not url:
        return ""
    # No message repeats the URL, which may hold a password or a key.
    malformed = UsageError(f"{source} is not a valid http:// or https:// URL. Write it like https://example.com/v1.")
    try:
        parts = urlsplit(url)
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
        if ":" in host or host.replace(".", "").isdigit():
            ipaddress.ip_address(host)
    except ValueError:
        raise malformed from None
    host = f"[{host}]" if ":" in host else host
    if parts.scheme not in _DEFAULT_PORTS or not _HOST.fullmatch(host) or port == 0 or not url.isprintable():
        raise malformed
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            f"{source} has a user name, password, query or fragment, which would be stored in cards and records. "
            "Remove it, and put the key in the provider's key variable."
        )
    authority = host if port in (None, _DEFAULT_PORTS[parts.scheme]) else f"{host}:{port}"
    return f"{parts.scheme}://{authority}{quote(parts.path.rstrip('/'), safe='/%:@!$&()*+,;=')}"
