"""The dispatch actor: it runs one request's `send`, and posts the ending whatever happens."""

import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol, TypeGuard

import anyio
from anyio.abc import TaskGroup

from actors.dispatch.endings import Ending, Failure, Lost, Metered, NeverSent, Rejected
from actors.runtime import Answer

CANCELLED = Failure("cancelled", "The request was stopped before its usage arrived.")
_NO_USAGE = Failure("usage_missing", "The provider's reply had no usable token counts.")


class Permit(Protocol):
    """The permission to send one request, whose hold is durable. No method blocks.

    The request must go out with `max_output_tokens` as its cap. `lowered_by` is the ceiling that lowered that, if any.
    """

    request_id: str
    max_output_tokens: int
    bound_microusd: int | None
    lowered_by: str | None

    def sending(self) -> None:
        """Call just before the first byte of the request is written. If it raises, write nothing and let it pass."""

    def answering(self, provider_request_id: str) -> None:
        """Call when the provider names the request, so that it can be found on an invoice even if it is lost."""

    def receiving(self) -> None:
        """Call whenever bytes of the response arrive. A drain cuts a request only once it has fallen silent."""

    def notify(self, notice: object) -> None:
        """Hand something to the caller's `on_notice`, which runs on the caller's own task."""


# Makes one attempt, and never retries.
Send = Callable[[Permit], Awaitable[Ending]]


class _Withdrawn(Exception):
    """The signal that stops `send` just before its first byte."""


class Dispatch:
    """One admitted request's actor, which is also its `Permit`. `sent` says whether a byte has left."""

    __slots__ = (
        "_caller",
        "_is_stopped",
        "_provider_request_id",
        "_task",
        "bound_microusd",
        "has_heard",
        "lowered_by",
        "max_output_tokens",
        "request_id",
        "sent",
    )

    def __init__(
        self,
        request_id: str,
        max_output_tokens: int,
        bound_microusd: int | None,
        lowered_by: str | None,
        caller: Answer[Any],
    ) -> None:
        self.request_id = request_id
        self.max_output_tokens = max_output_tokens
        self.bound_microusd = bound_microusd
        self.lowered_by = lowered_by
        self.sent = False
        self.has_heard = True
        self._caller = caller
        self._provider_request_id = ""
        self._is_stopped = False

    def start(self, tasks: TaskGroup, send: Send, post: Callable[[str, Ending], None]) -> None:
        self._task = tasks.start_soon(self.run, send, post)

    def stop(self) -> None:
        self._is_stopped = True
        self._task.cancel()

    def sending(self) -> None:
        if self._is_stopped or self._caller.abandoned:
            raise _Withdrawn
        self.sent = self.has_heard = True  # Time spent connecting is no silence of the provider's.

    def answering(self, provider_request_id: str) -> None:
        self._provider_request_id = provider_request_id

    def receiving(self) -> None:
        self.has_heard = True

    def notify(self, notice: object) -> None:
        self._caller.notify(notice)

    async def run(self, send: Send, post: Callable[[str, Ending], None]) -> None:
        ending: Ending | None = None
        try:
            ending = self._believed(_well_formed(await send(self)))
        except _Withdrawn:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Even a cancellation stops here. The task ends at once, and a stray one would cancel every other request.
            if isinstance(error, Exception) or not self._is_stopped:
                # The error's own text could hold a header, and so a key.
                crash = Failure("crashed", f"The provider's adapter crashed with {type(error).__name__}.")
                ending = self._believed(Lost(crash))
        finally:
            post(self.request_id, ending or self._believed(Lost(CANCELLED)))

    def _believed(self, ending: Ending) -> Ending:
        """Correct an adapter's ending where it claims more than this actor saw."""
        match ending:
            case Metered() if not ending.usage.is_evidence:
                whole = None if ending.failure else ending.reply
                return Lost(ending.failure or _NO_USAGE, whole, ending.provider_request_id)
            case NeverSent() if self.sent:
                return Lost(ending.failure, None, self._provider_request_id)
            case Lost(reply=None) if not self.sent:
                return NeverSent(ending.failure)
            case Lost(provider_request_id=""):
                return replace(ending, provider_request_id=self._provider_request_id)
        return ending


class Silences:
    """A drain's limit on how long a request may get no byte. Chunks only set a flag, as a clock would cost more.

    A process that was paused has bytes still to read. So one gap between looks counts for half of the limit at most.
    """

    def __init__(self) -> None:
        self._limit_seconds = math.inf
        self._looked_at = self._watched_seconds = 0.0
        self._heard_at: dict[Dispatch, float] = {}

    @property
    def is_limited(self) -> bool:
        return self._limit_seconds < math.inf

    def limit(self, seconds: float) -> None:
        self._limit_seconds = min(self._limit_seconds, seconds)

    def stop_silent(self, dispatches: Iterable[Dispatch]) -> None:
        if not self.is_limited:
            return
        now = anyio.current_time()
        self._watched_seconds += min(now - self._looked_at, self._limit_seconds / 2)
        self._looked_at = now
        for dispatch in dispatches:
            if dispatch.has_heard:
                dispatch.has_heard, self._heard_at[dispatch] = False, self._watched_seconds
            elif self._watched_seconds - self._heard_at[dispatch] >= self._limit_seconds:
                dispatch.stop()


def is_final_usage(found: Any) -> TypeGuard[Metered]:
    """Whether what a look-up gave can replace a loss."""
    try:
        return isinstance(_well_formed(found), Metered) and found.usage.is_evidence
    except Exception:
        return False


def _well_formed(ending: Ending) -> Ending:
    """Check an ending's fields here, where a wrong one harms no other request, before the supervisor reads them."""
    match ending:
        case Metered(reported_microusd=None | int() as reported):
            is_sound = abs(reported or 0) < 2**60 and (ending.failure is None or _is_failure(ending.failure))
        case NeverSent() | Lost() | Rejected(status=int()):
            is_sound = _is_failure(ending.failure)
        case _:
            is_sound = False
    if not is_sound:
        raise TypeError("not an ending")
    return ending


def _is_failure(failure: object) -> bool:
    match failure:
        case Failure(kind=str(), message=str(), retry_after_seconds=None | int() | float() as seconds):
            return failure.kind.isascii() and (seconds or 0) >= 0
    return False
