"""Connections: the way to each endpoint, and which idle ones are kept."""

import ssl
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import urlsplit

from actors.errors import UsageError
from orchestrator.machine import descriptor_limit, descriptors_for_requests
from orchestrator.providers.dialer import Dialer
from orchestrator.providers.idle_limit import MAX_SECONDS, IdleLimit
from orchestrator.providers.poller import Poller
from orchestrator.providers.proxies import proxy_for
from orchestrator.providers.slot import Server, Slot


@dataclass(slots=True, eq=False)
class Destination:
    """How to reach one endpoint, and its idle slots, oldest first, each with the time of its last use."""

    server: Server
    limit: IdleLimit
    idle: deque[tuple[float, Slot]] = field(default_factory=deque)

    def learn_from_response(self, headers: dict[str, str], idle_seconds: float | None, was_dropped: bool) -> None:
        self.limit.read(headers, now := monotonic())
        if idle_seconds is not None and was_dropped:
            self.limit.saw_dropped(idle_seconds, now)
        elif idle_seconds is not None:
            self.limit.saw_reused()

    def learn_from_idle(self, position: int, now: float) -> None:
        used_at, slot = self.idle[position]
        if slot.has_hung_up():
            self.limit.saw_closed(now - used_at, now)
        else:
            self.limit.saw_open(now - used_at)


class Connections:
    """An orchestrator's pool of connections to providers."""

    def __init__(self) -> None:
        self._destinations: dict[tuple[str, Hashable], Destination] = {}
        self._limits: dict[str, IdleLimit] = {}
        self._poller = Poller()
        self._tls: ssl.SSLContext | None = None
        self._max_idle = descriptor_limit() // 4
        self._max_open = descriptors_for_requests()
        self._idle_count = self._busy_count = 0
        self._next_sweep = 0.0
        self._closed = False

    def destination(self, endpoint: str, use: Hashable) -> Destination:
        """The destination for one use of an endpoint. Each use has connections of its own."""
        if (endpoint, use) not in self._destinations:
            limit = self._limits.setdefault(endpoint, IdleLimit())
            self._destinations[endpoint, use] = Destination(self._server(endpoint), limit)
        return self._destinations[endpoint, use]

    def take(self, destination: Destination) -> tuple[Slot, float | None]:
        """A slot, and for how many seconds its connection has been idle, if it has one."""
        if (now := monotonic()) >= self._next_sweep:
            self._next_sweep = now + MAX_SECONDS / 4
            self.close_idle(used_before=now - MAX_SECONDS)
        idle, limit = destination.idle, destination.limit
        if idle and now - idle[-1][0] >= limit.seconds(now):  # An older one that is still open vouches for it.
            destination.learn_from_idle(0, now)
            destination.learn_from_idle(-1, now)
        if idle and (age := now - idle[-1][0]) < limit.seconds(now):
            self._idle_count -= 1
            self._busy_count += 1
            slot = idle.pop()[1]
            if not slot.has_hung_up():
                return slot, age
            limit.saw_closed(age, now)
            slot.close()
            return slot, None
        if self._idle_count and self._idle_count + self._busy_count >= self._max_open:
            self._close_oldest(next(each for each in self._destinations.values() if each.idle))
        slot = Slot(destination.server)
        self._busy_count += 1
        return slot, None

    def release(self, destination: Destination, slot: Slot, *, reusable: bool) -> None:
        self._busy_count -= 1
        if reusable and slot.is_connected and not self._closed and self._idle_count < self._max_idle:
            self._idle_count += 1
            destination.idle.append((monotonic(), slot))
        else:
            slot.close()

    def close_idle(self, used_before: float = float("inf")) -> None:
        for destination in self._destinations.values():
            while destination.idle and destination.idle[0][0] < used_before:
                self._close_oldest(destination)

    def _close_oldest(self, destination: Destination) -> None:
        destination.learn_from_idle(0, monotonic())
        self._idle_count -= 1
        destination.idle.popleft()[1].close()

    def close(self) -> None:
        """A request still in flight closes its own connection when it ends."""
        self._closed = True
        self.close_idle()

    def _trusting(self) -> ssl.SSLContext:
        if self._tls is None:
            import httpx2  # Slow to import, and a local server needs none of it.

            try:
                self._tls = httpx2.create_ssl_context()
            except OSError as error:
                raise UsageError(
                    f"The trusted certificates can't be loaded ({error}). Check SSL_CERT_FILE and SSL_CERT_DIR."
                ) from None
            self._tls.set_alpn_protocols(["http/1.1"])
        return self._tls

    def _server(self, endpoint: str) -> Server:
        parts, proxy = urlsplit(endpoint), proxy_for(endpoint, self._trusting)
        tls = self._trusting() if parts.scheme == "https" else None
        host, port = parts.hostname or "", parts.port or (443 if tls else 80)
        dialer = Dialer(proxy.host, proxy.port) if proxy else Dialer(host, port)
        return Server(host, port, dialer, self._poller, tls, proxy)
