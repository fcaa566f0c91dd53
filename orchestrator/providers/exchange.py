"""One request on one connection, from before its first byte to its ending."""

import errno
import os
import ssl
from collections.abc import AsyncIterable, Iterator
from typing import Any, cast

import anyio
import httpx2

from actors.dispatch.endings import Ending, Failure, NeverSent
from actors.ports import Progress, Route
from orchestrator.providers.connections import Slot
from orchestrator.providers.decoders.decoder import Decoder
from orchestrator.providers.failures import refusal, scrub

CONNECT_SECONDS = 30.0
# Reading a body to its end keeps the connection, but a server that goes quiet after its last event isn't waited for.
LINGER_SECONDS = 2.0
MAX_ERROR_BYTES = 2**20
MAX_ERROR_SECONDS = 30.0

_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


class Exchange:
    """One cancel scope serves as the connect timeout, the request's deadline and the wait after the last event."""

    def __init__(self, route: Route, key: str, decoder: Decoder, progress: Progress, timeout_seconds: float) -> None:
        self.read_to_end = False
        self.server = ""
        self._route = route
        self._key = key
        self._decoder = decoder
        self._progress = progress
        self._timeout_seconds = timeout_seconds
        now = anyio.current_time()
        self._deadline = now + timeout_seconds
        self._scope = anyio.CancelScope(deadline=min(self._deadline, now + CONNECT_SECONDS))
        self._sent = False
        self._reporting = False  # What `progress` raises is the caller's own, and no fault of the wire.
        self._request_id = ""
        self._error_body = bytearray()

    async def run(self, slot: Slot, url: httpx2.URL, headers: list[tuple[bytes, bytes]], body: bytes) -> Ending:
        request = httpx2.Request(
            "POST",
            url,
            headers=[*headers, (b"content-length", b"%d" % len(body))],
            stream=httpx2.ByteStream(body),
            extensions={"trace": self._trace},
        )
        response = error = None
        try:
            with self._scope:
                response = await slot.handle_async_request(request)
                try:
                    await self._read(response)
                finally:
                    await response.aclose()
        except Exception as raised:
            if self._reporting:
                raise
            error = raised
        if not self._sent:
            return NeverSent(self._unreachable(error))
        if response is not None and not response.is_success:
            status, said = response.status_code, bytes(self._error_body)
            return refusal(self._route.protocol, status, response.headers, said, self._request_id)
        text, ending = self._decoder.finish(None if self.read_to_end else self._interruption(error), self._request_id)
        if text:
            self._progress.text(text)
        return ending

    async def _trace(self, step: str, details: dict[str, Any]) -> None:
        if step == "http11.send_request_headers.started" and details["request"].method != b"CONNECT":
            await anyio.lowlevel.checkpoint_if_cancelled()
            self._reporting = True
            self._progress.sending()
            self._reporting = False
            self._sent = True
            self._scope.deadline = self._deadline

    async def _read(self, response: httpx2.Response) -> None:
        headers = response.headers
        self.server = headers.get("server", "")
        self._request_id = scrub(headers.get("request-id") or headers.get("x-request-id") or "", self._key)
        chunks = cast(AsyncIterable[bytes], response.stream)
        # Both readers stop by cancelling, which unwinds httpx2's nested generators. A `break` would strand them.
        await (self._read_reply(chunks) if response.is_success else self._read_error(chunks))
        self.read_to_end = True

    async def _read_reply(self, chunks: AsyncIterable[bytes]) -> None:
        decoder, progress = self._decoder, self._progress
        answering = lingering = False
        async for chunk in chunks:
            self._reporting = True
            if not answering:
                answering = True
                progress.answering(self._request_id)
            if text := decoder.feed(chunk):
                progress.text(text)
            self._reporting = False
            if decoder.concluded:
                if decoder.malformed:
                    self._scope.cancel()
                elif not lingering:
                    lingering = True
                    self._scope.deadline = min(self._deadline, anyio.current_time() + LINGER_SECONDS)

    async def _read_error(self, chunks: AsyncIterable[bytes]) -> None:
        self._scope.deadline = min(self._deadline, anyio.current_time() + MAX_ERROR_SECONDS)
        async for chunk in chunks:
            self._error_body += chunk
            if len(self._error_body) > MAX_ERROR_BYTES:
                self._scope.cancel()

    def _interruption(self, error: Exception | None) -> Failure:
        endpoint = self._route.endpoint
        if error is None:
            message = f"{endpoint} didn't finish in {self._timeout_seconds:g} s. Try again, or raise timeout_seconds."
            return Failure("timeout", message, transient=True)
        message = f"The connection to {endpoint} broke before the reply was complete ({_reason(error)}). Try again."
        return Failure("stream_cut", message, transient=True)

    def _unreachable(self, error: Exception | None) -> Failure:
        lead = f"Can't connect to {self._route.endpoint}"
        advice = "Check the base URL, the network and any proxy, and that the server is running."
        if error is None:
            seconds = min(CONNECT_SECONDS, self._timeout_seconds)
            return Failure("timeout", f"{lead} within {seconds:g} s. {advice}", transient=True)
        causes = list(_causes(error, set()))
        if any(getattr(cause, "errno", None) in _NO_DESCRIPTORS for cause in causes) or _out_of_descriptors():
            message = f"{lead}: no file descriptors are left. Raise `ulimit -n`, or lower max_in_flight."
            return Failure("no_file_descriptors", message, transient=True)
        if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
            advice = "If its certificate is from a private authority, point SSL_CERT_FILE at that authority's."
            return Failure("connection_failed", f"{lead} ({_reason(error)}). {advice}")
        if isinstance(error, httpx2.ProxyError):
            message = f"{lead}: the proxy answered {error}. Check HTTPS_PROXY and NO_PROXY."
            return Failure("connection_failed", message, transient=not str(error).startswith("4"))
        return Failure("connection_failed", f"{lead} ({_reason(error)}). {advice}", transient=True)


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    for cause in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
        yield from _causes(cause, seen)


def _reason(error: Exception) -> str:
    """The operating system's words where there are any, since the wrappers around them often have none."""
    causes = list(_causes(error, set()))
    from_system = (cause.strerror for cause in causes if isinstance(cause, OSError) and cause.strerror)
    return next(from_system, None) or next(filter(None, map(str, causes)), type(error).__name__).rstrip(".")


def _out_of_descriptors() -> bool:
    """The resolver reports a lack of descriptors as an unknown host."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in _NO_DESCRIPTORS
    return False
