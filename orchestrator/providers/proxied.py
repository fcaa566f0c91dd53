"""Requests through an HTTP, HTTPS or SOCKS proxy, which httpx2 makes.

Each slot is a transport of one connection, because httpx2's own pool scans all its connections on every request.
"""

import ssl
from collections.abc import AsyncIterable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, cast

import httpx2

from actors.errors import UsageError
from orchestrator.providers.slot import Listener, Post, ProxyRefused, Slot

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

    async def post(self, post: Post, body: Callable[[], bytes], listener: Listener) -> None:
        async def trace(step: str, details: dict[str, Any]) -> None:
            if step == "http11.send_request_headers.started" and details["request"].method != b"CONNECT":
                await listener.sending()

        content = body()
        headers = [*post.headers, ("content-length", str(len(content)))]
        request = httpx2.Request(
            "POST", post.url, headers=headers, stream=httpx2.ByteStream(content), extensions={"trace": trace}
        )
        try:
            response = await self._transport.handle_async_request(request)
        except httpx2.ProxyError as error:
            raise ProxyRefused(str(error)) from error
        async with aclosing(response):
            listener.responding(response.status_code, dict(response.headers))
            async for chunk in cast(AsyncIterable[bytes], response.stream):
                listener.received(chunk)

    async def aclose(self) -> None:
        await self._transport.aclose()
