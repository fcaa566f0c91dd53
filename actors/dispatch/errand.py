"""A caller's question to its provider that costs nothing, such as for a token count, run on a task of its own."""

from collections.abc import Awaitable, Callable

import anyio

LIMIT_SECONDS = 60


class Errand:
    """One free question to a provider. The budget can do without the answer, so any failure gives None."""

    __slots__ = ("_scope",)

    def __init__(self) -> None:
        self._scope = anyio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    async def run(self, ask: Callable[[], Awaitable[object]], post: Callable[[object], None]) -> None:
        found = None
        try:
            with self._scope, anyio.move_on_after(LIMIT_SECONDS):
                found = await ask()
        except KeyboardInterrupt:
            raise
        except BaseException:  # Even a stray cancellation, which would end every request.
            found = None
        finally:
            post(found)
