"""Proxies: which one the environment names for an endpoint, and how it is asked to reach a server."""

import re
import ssl
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import responses
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

import anyio

from actors.errors import UsageError
from orchestrator.providers import socks
from orchestrator.providers.post import Post
from orchestrator.providers.response import MAX_FRAMING_BYTES, BadResponse
from orchestrator.providers.tls import Stream
from orchestrator.providers.urls import is_loopback, normalised

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# Not `urlsplit`, which refuses a password that has a bracket.
_URL = re.compile(r"(?:(?P<scheme>\w+)://)?(?:(?P<user>[^:/?#]*):?(?P<password>[^/?#]*)@)?(?P<address>[^/?#]*)")
_STATUS_LINE = re.compile(rb"HTTP/1\.\d +([1-9]\d\d)\b")


class ProxyRefused(Exception):
    """The proxy opened no tunnel. The message is its answer, in our own words."""

    def __init__(self, answer: str, *, may_pass: bool) -> None:
        super().__init__(answer)
        self.may_pass = may_pass


@dataclass(frozen=True, slots=True)
class Proxy:
    """An HTTP, HTTPS or SOCKS5 proxy. `tls` is for the connection to the proxy itself."""

    host: str
    port: int
    is_socks: bool
    tls: ssl.SSLContext | None
    login: tuple[bytes, bytes] | None = field(repr=False)

    def head_of(self, post: Post) -> bytes:
        """The head of a request that the proxy reads and passes on."""
        headers = post.head.partition(b"\r\n")[2]
        return f"{post.method} {post.url} HTTP/1.1\r\n".encode("latin-1") + headers + self._login_header()

    async def open_tunnel(self, stream: Stream, host: str, port: int) -> None:
        """Ask the proxy to connect `stream` to the server. The proxy resolves the server's name."""
        try:
            await (self._ask_in_socks if self.is_socks else self._ask_in_http)(stream, host, port)
        except anyio.EndOfStream:
            raise ConnectionError("the proxy hung up") from None

    async def _ask_in_socks(self, stream: Stream, host: str, port: int) -> None:
        if refusal := await socks.connect(stream, host, port, self.login):
            raise ProxyRefused(refusal.words, may_pass=refusal.may_pass)

    async def _ask_in_http(self, stream: Stream, host: str, port: int) -> None:
        target = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()
        await stream.send(b"CONNECT %b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (target, target, self._login_header()))
        if (status := await _status_on(stream)) >= 300:
            raise ProxyRefused(f"{status} {responses.get(status, '')}".strip(), may_pass=status // 100 != 4)

    def _login_header(self) -> bytes:
        return b"proxy-authorization: Basic %b\r\n" % b64encode(b":".join(self.login)) if self.login else b""


async def _status_on(stream: Stream) -> int:
    """Reads the head of an answer to CONNECT. Its headers mean nothing to a tunnel, so no slip in them is refused."""
    status, unread, read_bytes = 0, b"", 0
    while read_bytes <= MAX_FRAMING_BYTES:
        read_bytes += len(piece := await stream.feed(bytes))
        *lines, unread = (unread + piece).split(b"\n")
        for line in lines:
            if not status:
                if not (found := _STATUS_LINE.match(line)):
                    raise BadResponse("the proxy's answer is not valid HTTP")
                status = int(found[1])
            elif line in (b"", b"\r"):
                if status >= 200:
                    return status
                status = 0  # It was provisional, and another follows.
    raise BadResponse("the proxy's answer is too long")


def proxy_for(endpoint: str, trusting: Callable[[], ssl.SSLContext]) -> Proxy | None:
    parts, proxies = urlsplit(endpoint), getproxies()
    url = (proxies.get(parts.scheme) or proxies.get("all") or "").strip()
    # A proxy's loopback is not ours.
    if not url or is_loopback(endpoint) or proxy_bypass(parts.netloc):
        return None
    written = _URL.match(url)
    assert written  # Each of its parts may be empty.
    scheme = (written["scheme"] or "http").lower()
    try:
        address = f"http://{written['address']}"
        host = urlsplit(normalised("", address)).hostname or ""
        usual_port = _PORTS[scheme]
        port = urlsplit(address).port or usual_port
        user, password = (unquote_to_bytes(written[name] or "") for name in ("user", "password"))
        if "@" in url[written.end() :]:  # The login has a / ? or #, so its start was taken for the address.
            raise ValueError
        if scheme.startswith("socks") and max(len(user), len(password)) > socks.MAX_FIELD_BYTES:
            raise ValueError
    except (UsageError, KeyError, ValueError):
        raise UsageError(
            f"The proxy in {parts.scheme.upper()}_PROXY or ALL_PROXY is not a valid URL. "
            "Write it like http://proxy.example.com:3128, or with https:// or socks5://. "
            "In a login, write / as %2F, ? as %3F and # as %23."
        ) from None
    tls = trusting() if scheme == "https" else None
    return Proxy(host, port, scheme.startswith("socks"), tls, (user, password) if user or password else None)
