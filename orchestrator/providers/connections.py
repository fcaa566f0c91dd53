"""Connections: proxies, certificates, and which idle ones are kept.

Each slot is a transport of one connection, because httpx2's own pool scans all its connections on every request.
"""

import ssl
import sys
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx2

from actors.errors import UsageError
from orchestrator.providers.routes import is_loopback

# Under the 5 s after which many servers hang up: a close that crosses a request can't be told from a lost request.
IDLE_SECONDS = 4.0

_ONE_CONNECTION = httpx2.Limits(max_connections=1, keepalive_expiry=None)

Slot = httpx2.AsyncHTTPTransport


@dataclass(slots=True, eq=False)
class Destination:
    """How to reach one endpoint, and its idle slots, oldest first, each with the time of its last use."""

    tls: ssl.SSLContext
    proxy: httpx2.Proxy | None
    idle: deque[tuple[float, Slot]] = field(default_factory=deque)

    def new_slot(self) -> Slot:
        return Slot(verify=self.tls, limits=_ONE_CONNECTION, proxy=self.proxy)


class Connections:
    def __init__(self) -> None:
        self._destinations: dict[tuple[str, bool | None], Destination] = {}
        self._tls: ssl.SSLContext | None = None
        self._max_idle = _descriptor_limit() // 4
        self._idle_count = 0
        self._next_sweep = 0.0
        self._closed = False

    def destination(self, endpoint: str, keep_alive: bool | None) -> Destination:
        if (endpoint, keep_alive) not in self._destinations:
            # Plain HTTP never uses its context, and loading the certificates takes 25 ms.
            tls = self._trusting() if endpoint.startswith("https:") else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            try:
                destination = Destination(tls, self._proxy(endpoint))
                destination.new_slot()
            except ImportError:
                raise UsageError("A SOCKS proxy is set, which needs a package. Run: pip install socksio") from None
            self._destinations[endpoint, keep_alive] = destination
        return self._destinations[endpoint, keep_alive]

    async def take(self, destination: Destination) -> Slot:
        now = monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + IDLE_SECONDS / 4
            await self.close_idle(used_before=now - IDLE_SECONDS)
        if destination.idle and destination.idle[-1][0] > monotonic() - IDLE_SECONDS:
            self._idle_count -= 1
            return destination.idle.pop()[1]
        return destination.new_slot()

    async def release(self, destination: Destination, slot: Slot, *, reusable: bool) -> None:
        if reusable and not self._closed and self._idle_count < self._max_idle:
            self._idle_count += 1
            destination.idle.append((monotonic(), slot))
            return
        with anyio.CancelScope(shield=True):
            await slot.aclose()

    async def close_idle(self, used_before: float = float("inf")) -> None:
        with anyio.CancelScope(shield=True):
            for destination in list(self._destinations.values()):
                while destination.idle and destination.idle[0][0] < used_before:
                    self._idle_count -= 1
                    await destination.idle.popleft()[1].aclose()

    async def aclose(self) -> None:
        """A request still in flight closes its own connection when it ends."""
        self._closed = True
        await self.close_idle()

    def _trusting(self) -> ssl.SSLContext:
        if self._tls is None:
            try:
                self._tls = httpx2.create_ssl_context()
            except OSError as error:
                raise UsageError(
                    f"The trusted certificates can't be loaded ({error}). Check SSL_CERT_FILE and SSL_CERT_DIR."
                ) from None
        return self._tls

    def _proxy(self, endpoint: str) -> httpx2.Proxy | None:
        parts, proxies = urlsplit(endpoint), getproxies()
        url = (proxies.get(parts.scheme) or proxies.get("all") or "").strip()
        # A proxy's loopback is not ours.
        if not url or is_loopback(endpoint) or proxy_bypass(parts.netloc):
            return None
        tls = self._trusting() if url.lower().startswith("https:") else None
        try:
            return httpx2.Proxy(url if "://" in url else f"http://{url}", ssl_context=tls)
        except (ValueError, httpx2.InvalidURL):
            raise UsageError(
                f"The proxy in {parts.scheme.upper()}_PROXY or ALL_PROXY is not a valid URL. "
                "Write it like http://proxy.example.com:3128."
            ) from None


def _descriptor_limit() -> int:
    if sys.platform == "win32":
        return 2**14
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**20 if limit == resource.RLIM_INFINITY else limit
