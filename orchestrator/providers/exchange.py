"""One request on one connection, from before its first byte to its ending."""

import os
import ssl
from collections.abc import Callable, Iterator

import anyio

from actors.dispatch.endings import Ending, Failure, NeverSent, Rejected
from actors.ports import Progress
from orchestrator.machine import NO_DESCRIPTORS
from orchestrator.providers.advice import Asked
from orchestrator.providers.decoders.decoder import Decoder
from orchestrator.providers.failures import refusal, scrub
from orchestrator.providers.slot import Post, ProxyRefused, Slot
from orchestrator.redaction import MIN_REAL_KEY_CHARACTERS, StreamWithout

CONNECT_SECONDS = 30.0
# Reading a body to its end keeps the connection, but a server that goes quiet after its last event isn't waited for.
LINGER_SECONDS = 2.0
MAX_ERROR_BYTES = 2**20
MAX_ERROR_SECONDS = 30.0


class Exchange:
    """A slot's `Listener`. One cancel scope is the connect timeout, the deadline and the wait after the last event."""

    def __init__(self, asked: Asked, key: str, decoder: Decoder, progress: Progress) -> None:
        self.read_to_end = False
        self.headers: dict[str, str] = {}
        self._asked = asked
        self._route = asked.route
        self._key = key
        self._keyless = StreamWithout(key) if len(key) >= MIN_REAL_KEY_CHARACTERS else None
        self._decoder = decoder
        self._progress = progress
        self._timeout_seconds = asked.settings.timeout_seconds
        now = anyio.current_time()
        self._deadline = now + self._timeout_seconds
        self._scope = anyio.CancelScope(deadline=min(self._deadline, now + CONNECT_SECONDS))
        self._sent = self._answering = self._lingering = False
        self._status = 0
        self._reporting = False  # What `progress` raises is the caller's own, and no fault of the wire.
        self._request_id = ""
        self._error_body = bytearray()

    async def run(self, slot: Slot, post: Post, body: Callable[[], bytes]) -> Ending:
        error = None
        try:
            with self._scope:
                await slot.post(post, body, self)
                self.read_to_end = True
        except Exception as raised:
            if self._reporting:
                raise
            error = raised
        if not self._sent:
            return NeverSent(self._unreachable(error))
        if self._status >= 300:
            said = bytes(self._error_body)
            return refusal(self._route.protocol, self._status, self.headers, said, self._request_id, self._asked)
        text, ending = self._decoder.finish(None if self.read_to_end else self._interruption(error), self._request_id)
        if self._keyless and not isinstance(ending, Rejected):
            text = self._keyless.feed(text) + (self._keyless.held if ending.reply else "")
        if text:
            self._progress.text(text)
        return ending

    async def sending(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._reporting = True
        self._progress.sending()
        self._reporting = False
        self._sent = True
        self._scope.deadline = self._deadline

    def responding(self, status: int, headers: dict[str, str]) -> None:
        self._progress.receiving()
        self._status, self.headers = status, headers
        self._request_id = scrub(headers.get("request-id") or headers.get("x-request-id") or "", self._key)
        if status >= 300:
            self._scope.deadline = min(self._deadline, anyio.current_time() + MAX_ERROR_SECONDS)

    def received(self, chunk: bytes) -> None:
        """It stops the reading by cancelling, which also unwinds httpx2's nested generators."""
        self._progress.receiving()
        if self._status >= 300:
            self._error_body += chunk
            if len(self._error_body) > MAX_ERROR_BYTES:
                self._scope.cancel()
            return
        decoder = self._decoder
        self._reporting = True
        if not self._answering:
            self._answering = True
            self._progress.answering(self._request_id)
        if (text := decoder.feed(chunk)) and self._keyless:
            text = self._keyless.feed(text)
        if text:
            self._progress.text(text)
        self._reporting = False
        if decoder.concluded:
            if decoder.malformed:
                self._scope.cancel()
            elif not self._lingering:
                self._lingering = True
                self._scope.deadline = min(self._deadline, anyio.current_time() + LINGER_SECONDS)

    def _interruption(self, error: Exception | None) -> Failure:
        endpoint = self._route.endpoint
        if error is None:
            message = f"{endpoint} didn't finish in {self._timeout_seconds:g} s; timeout_seconds sets that limit."
            return Failure("timeout", message, transient=True)
        message = f"The connection to {endpoint} broke before the reply was complete ({_reason(error)})."
        return Failure("stream_cut", message, transient=True)

    def _unreachable(self, error: Exception | None) -> Failure:
        lead = f"Can't connect to {self._route.endpoint}"
        advice = "Check the base URL, the network and any proxy, and that the server is running."
        if error is None:
            seconds = min(CONNECT_SECONDS, self._timeout_seconds)
            return Failure("timeout", f"{lead} within {seconds:g} s. {advice}", transient=True)
        causes = list(_causes(error, set()))
        if any(getattr(cause, "errno", None) in NO_DESCRIPTORS for cause in causes) or _out_of_descriptors():
            message = f"{lead}: no file descriptors are left. Raise `ulimit -n`, or lower max_in_flight."
            return Failure("no_file_descriptors", message, transient=True)
        if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
            advice = "If its certificate is from a private authority, point SSL_CERT_FILE at that authority's."
            return Failure("connection_failed", f"{lead} ({_reason(error)}). {advice}")
        if isinstance(error, ProxyRefused):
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
        return error.errno in NO_DESCRIPTORS
    return False
