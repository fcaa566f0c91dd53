"""One request on one connection, from before its first byte to its ending."""

import math
import os
import ssl
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import anyio

from actors.dispatch.endings import Ending, Failure, NeverSent, Rejected
from actors.ports import Progress
from orchestrator.machine import NO_DESCRIPTORS
from orchestrator.providers.advice import Asked
from orchestrator.providers.decoders.decoder import Decoder
from orchestrator.providers.failures import refusal, scrub
from orchestrator.providers.inflating import PIECE_BYTES, Inflater, gathered, inflater_for
from orchestrator.providers.post import Post
from orchestrator.providers.proxies import ProxyRefused
from orchestrator.providers.reporting import Reporter
from orchestrator.providers.response import Pause
from orchestrator.providers.slot import Slot
from orchestrator.providers.time_limits import KEEP_ALIVE_FACTOR, OutOfTime, TimeLimits

CONNECT_SECONDS = 30.0
SILENCE_SECONDS = 600.0
# Reading a body to its end keeps the connection, but a server that goes quiet after its last event isn't waited for.
LINGER_SECONDS = 2.0
MAX_ERROR_BYTES = 2**20
MAX_ERROR_SECONDS = 30.0

_REQUEST_IDS = ("request-id", "x-request-id", "x-amzn-requestid", "apim-request-id")


class Copy(Protocol):
    """Whoever is given the response itself as it arrives, whatever its status. No method blocks or raises."""

    def begin(self, status: int, headers: dict[str, str]) -> None: ...

    def take(self, piece: bytes, *, concludes: bool) -> Pause | None:
        """A piece of the body, inflated, once the decoder has read it. With one that `concludes`, the usage is in."""

    def complete(self) -> None:
        """Called if nothing that matters is missing."""


class Exchange:
    """A slot's `Listener` for a request that may be billed."""

    def __init__(
        self,
        asked: Asked,
        key: str,
        decoder: Decoder,
        progress: Progress,
        copy: Copy | None = None,
        other_secrets: Sequence[str] = (),
    ) -> None:
        self._copy = copy
        self.read_to_end = False
        self.was_dropped = False  # The server closed the connection, and gave no answer to this request.
        self.headers: dict[str, str] = {}
        self._asked = asked
        self._route = asked.route
        self._key = key
        self._reporter = Reporter(progress, key, *other_secrets)
        # An adapter that wraps ours may hand on a `Progress` of its own, which takes only text.
        self._live = decoder.watch() if getattr(progress, "is_watched", False) else None
        self._decoder = decoder
        self._progress = progress
        settings = asked.settings
        self._total_seconds = settings.timeout_seconds or math.inf
        # A total that was raised for a model that thinks in silence must not be cut short by the default.
        self._silence_seconds = settings.silence_seconds or (math.inf if settings.timeout_seconds else SILENCE_SECONDS)
        self._limits = TimeLimits(self._total_seconds, self._silence_seconds, decoder.output_so_far)
        self._inflater: Inflater | None = None
        self._surplus_bytes = 0
        self._sent = self._answering = self._lingering = False
        self._status = 0
        self._reporting = False  # What `progress` raises is the caller's own, and no fault of the wire.
        self._request_id = ""
        self._error_body = bytearray()

    async def run(self, slot: Slot, post: Post, body: Callable[[], bytes]) -> Ending:
        error = None
        if not slot.is_connected:
            self._limits.begin_stage(CONNECT_SECONDS)
        try:
            await slot.post(post, body, self, self._limits)
            if self._inflater and not self._inflater.is_whole:
                raise EOFError("its compressed body was cut")
            self.read_to_end = True
        except OutOfTime:
            pass
        except Exception as raised:
            if self._reporting:
                raise
            error = raised
            for cause in _causes(error, set()):  # Or the request would stay in memory until the collector ran.
                cause.__traceback__ = None
        if not self._sent:
            return NeverSent(self._unreachable(error))
        if self._copy and (self.read_to_end or self._decoder.concluded) and not self._decoder.malformed:
            self._copy.complete()
        self.was_dropped = self._status == 408 or (error is not None and not self._status)
        if self._status >= 300:
            said = bytes(self._error_body)
            return refusal(self._route.protocol, self._status, self.headers, said, self._request_id, self._asked)
        text, ending = self._decoder.finish(None if self.read_to_end else self._interruption(error), self._request_id)
        self._report(text)
        if isinstance(ending, Rejected) or (reply := ending.reply) is None:
            return ending
        self._reporter.finish()
        if reply.searches or reply.citations:
            return replace(ending, reply=self._reporter.findings_without_key(reply))
        return ending

    async def sending(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._reporting = True
        self._progress.sending()
        self._reporting = False
        self._sent = True
        self._limits.hear()
        self._limits.begin_stage()

    def responding(self, status: int, headers: dict[str, str]) -> None:
        self._progress.receiving()
        self._limits.hear()
        self._status, self.headers, self._inflater = status, headers, inflater_for(headers)
        self._request_id = scrub(next(filter(None, map(headers.get, _REQUEST_IDS)), ""), self._key)
        if status >= 300:
            self._limits.begin_stage(MAX_ERROR_SECONDS)
        if self._copy:
            self._copy.begin(status, headers)

    def received(self, chunk: bytes, is_last: bool) -> Pause | None:
        self._progress.receiving()
        self._limits.hear()
        if self._inflater is None:
            self._read(chunk, is_last)
            return self._copy.take(chunk, concludes=self._decoder.concluded) if self._copy else None
        pause = None
        for piece in gathered(self._inflater.pieces(chunk)):
            if self._decoder.has_ended or len(self._error_body) > MAX_ERROR_BYTES:
                self._surplus_bytes += len(piece)
                if self._surplus_bytes > PIECE_BYTES:  # The rest would be inflated only to be dropped.
                    self._inflater = None
                    self._limits.stop()
                    return None
            self._read(piece, is_last)
            pause = self._copy.take(piece, concludes=self._decoder.concluded) if self._copy else None
        return pause

    def _read(self, chunk: bytes, is_last: bool) -> None:
        if self._status >= 300:
            if len(self._error_body) > MAX_ERROR_BYTES:
                self._limits.stop()
            else:
                self._error_body += chunk
            return
        decoder = self._decoder
        self._reporting = True
        if not self._answering:
            self._answering = True
            self._progress.answering(self._request_id)
        self._report(decoder.feed(chunk))
        self._reporting = False
        if decoder.concluded:
            if decoder.malformed:
                self._limits.stop()
            elif not (self._lingering or is_last):
                self._lingering = True
                self._limits.begin_stage(LINGER_SECONDS)

    def _report(self, text: str) -> None:
        if self._live and self._live.pieces:
            self._reporter.show(self._live.take())
        if text:
            self._reporter.text(text)

    def _interruption(self, error: Exception | None) -> Failure:
        endpoint = self._route.endpoint
        if error is None:
            return Failure("timeout", f"{endpoint} {self._overrun()}", transient=True)
        message = f"The connection to {endpoint} broke before the reply was complete ({_reason(error)})."
        return Failure("stream_cut", message, transient=True)

    def _overrun(self) -> str:
        if self._copy:  # A gateway has none of these settings.
            return f"sent no output for {self._silence_seconds:g} s or more. Stream a reply that takes so long."
        match self._limits.nearest:
            case "total":
                return f"didn't finish in {self._total_seconds:g} s; timeout_seconds sets that limit."
            case "keep_alives":
                return (
                    f"sent only keep-alives for {KEEP_ALIVE_FACTOR * self._silence_seconds:g} s, "
                    f"which is {KEEP_ALIVE_FACTOR} times silence_seconds."
                )
        return f"was silent for {self._silence_seconds:g} s; silence_seconds sets that limit."

    def _unreachable(self, error: Exception | None) -> Failure:
        lead = f"Can't connect to {self._route.endpoint}"
        advice = "Check the base URL, the network and any proxy, and that the server is running."
        if error is None:
            seconds = min(CONNECT_SECONDS, self._total_seconds, self._silence_seconds)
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
            return Failure("connection_failed", message, transient=error.may_pass)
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
