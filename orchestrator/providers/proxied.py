"""Requests through an HTTP, HTTPS or SOCKS proxy, which httpx2 makes.

Each slot is a transport of one connection, because httpx2's own pool scans all its connections on every request.
"""

import ssl
from collections.abc import AsyncIterable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, cast

import anyio
import httpx2

from actors.errors import UsageError
from orchestrator.providers.slot import Listener, Post, ProxyRefused, Slot
from orchestrator.providers.time_limits import OutOfTime, TimeLimits

_ONE_CONNECTION = httpx2.Limits(max_connections=1, keepalive_expiry=None)


def proxied_slots(url: str, variable: str, tls: ssl.SSLContext) -> Callable[[], Slot]:
    try:
        proxy = httpx2.Proxy(
            url if "://" in url else f"http://{url}", ssl_context=tls if url.lower().startswith("https:") else None
        )
        ProxiedSlot(proxy, tls)
    except (ValueError, httpx2.InvalidURL):
        raise UsageError(
            f"The proxy in {variable} or ALL_PROXY is not a valid URL. Write it like http://proxy.example.com:3128."
        ) from None
    except ImportError:
        raise UsageError("A SOCKS proxy is set, which needs a package. Run: pip install socksio") from None
    return partial(ProxiedSlot, proxy, tls)


class ProxiedSlot:
    """A `Slot` whose connection goes through a proxy."""

    def __init__(self, proxy: httpx2.Proxy, tls: ssl.SSLContext) -> None:
        self._transport = httpx2.AsyncHTTPTransport(verify=tls, limits=_ONE_CONNECTION, proxy=proxy)
        self._stream: Any = None

    @property
    def is_connected(self) -> bool:
        return self._stream is not None

    def has_hung_up(self) -> bool:
        return self._stream is not None and bool(self._stream.get_extra_info("is_readable"))

    async def post(self, post: Post, body: Callable[[], bytes], listener: Listener, limits: TimeLimits) -> None:
        """httpx2 can't go on with a read that was cancelled, so another task waits for the alarm."""
        error: Exception | None = OutOfTime()
        async with anyio.create_task_group() as group:
            group.start_soon(_watch, limits, group.cancel_scope)
            try:
                await self._post(post, body, listener)
                error = None
            except Exception as raised:  # The group would wrap it.
                error = raised
            group.cancel_scope.cancel()
        if error:
            raise error

    async def _post(self, post: Post, body: Callable[[], bytes], listener: Listener) -> None:
        async def trace(step: str, details: dict[str, Any]) -> None:
            if step == "http11.send_request_headers.started" and details["request"].method != b"CONNECT":
                await listener.sending()

        content, self._stream = body(), None
        fields = [*post.headers, ("content-length", str(len(content)))]
        headers = [(name.encode(), value.encode("latin-1")) for name, value in fields]
        request = httpx2.Request(
            post.method, post.url, headers=headers, stream=httpx2.ByteStream(content), extensions={"trace": trace}
        )
        try:
            response = await self._transport.handle_async_request(request)
        except httpx2.ProxyError as error:
            raise ProxyRefused(str(error)) from error
        async with aclosing(response):
            listener.responding(response.status_code, dict(response.headers))
            async for chunk in cast(AsyncIterable[bytes], response.stream):
                if pause := listener.received(chunk):
                    await pause()
        stream = response.extensions["network_stream"]
        self._stream = stream if stream.get_extra_info("socket").fileno() >= 0 else None

    async def aclose(self) -> None:
        await self._transport.aclose()


async def _watch(limits: TimeLimits, request: anyio.CancelScope) -> None:
    with suppress(OutOfTime):
        while True:
            with limits.alarm():
                await anyio.sleep_forever()
            limits.check()
    request.cancel()
