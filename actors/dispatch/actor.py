"""One request in flight, and the wrapper that posts its ending whatever happens."""

from dataclasses import replace

import anyio

from actors.budget.admission import Fits
from actors.budget.messages import Admit
from actors.dispatch.endings import Ending, Failure, Lost, Metered, NeverSent, Rejected
from actors.ports import Request
from actors.runtime import Mailbox

CANCELLED = Failure("cancelled", "The request was stopped before its usage arrived.")
_NO_USAGE = Failure("usage_missing", "The provider's reply had no usable token counts.")


class _Withdrawn(Exception):
    """Stops the provider just before its first byte."""


class Flight:
    """The dispatch actor of one admitted request. It is also the provider's `Progress`.

    `lineage` is its account and those above it. `ceilings` are those of them that are known to have a ceiling.
    """

    __slots__ = ("_provider_request_id", "_scope", "admit", "ceilings", "fits", "lineage", "sent")

    def __init__(self, admit: Admit, fits: Fits, lineage: tuple[str, ...], ceilings: tuple[str, ...]) -> None:
        self.admit = admit
        self.fits = fits
        self.lineage = lineage
        self.ceilings = ceilings
        self.sent = False
        self._provider_request_id = ""
        self._scope = anyio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    def sending(self) -> None:
        if self._scope.cancel_called or self.admit.answer.abandoned:
            raise _Withdrawn
        self.sent = True

    def answering(self, provider_request_id: str) -> None:
        self._provider_request_id = provider_request_id
        self.admit.watcher.answering()

    def text(self, delta: str) -> None:
        self.admit.watcher.text(delta)

    async def run(self, endings: "Mailbox[tuple[Flight, Ending]]") -> None:
        ending: Ending | None = None
        admit = self.admit
        try:
            if not admit.card_stands():  # It was revoked or replaced while the request waited.
                raise _Withdrawn
            with self._scope:
                admit.watcher.admitted(self.fits.max_output_tokens, self.fits.bound_microusd)
                request = Request(
                    admit.request_id, admit.request.head, admit.request.messages(), self.fits.max_output_tokens
                )
                ending = self._checked(await admit.provider.send(request, self))
        except _Withdrawn:
            pass
        except Exception as error:
            # The error's own text could hold a header, and so a key.
            crash = Failure("crashed", f"The provider's adapter crashed with {type(error).__name__}.")
            ending = self._checked(Lost(crash))
        finally:
            if endings.is_open:
                endings.post((self, ending or self._checked(Lost(CANCELLED))))

    def _checked(self, ending: Ending) -> Ending:
        """Believe an ending only as far as what was seen here supports it."""
        match ending:
            case Metered(usage=usage) if usage.is_evidence:
                request = self.admit.request
                reply = replace(ending.reply, usage=usage, request_digest=request.digest, request_guess=request.guess)
                return replace(ending, reply=reply)
            case Metered():
                whole = None if ending.failure else ending.reply
                return Lost(ending.failure or _NO_USAGE, whole, ending.provider_request_id)
            case NeverSent() if self.sent:
                return Lost(ending.failure, None, self._provider_request_id)
            case Lost(reply=None) if not self.sent:
                return NeverSent(ending.failure)
            case Lost(provider_request_id=""):
                return replace(ending, provider_request_id=self._provider_request_id)
            case NeverSent() | Rejected() | Lost():
                return ending
        raise TypeError("not an ending")
