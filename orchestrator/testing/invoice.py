"""What the simulated provider has received and billed. The server's thread writes it; any thread reads it."""

import threading

from orchestrator.testing.received import ReceivedRequest
from orchestrator.testing.script import ScriptError


class Invoice:
    """The simulated provider's requests and their bills."""

    def __init__(self) -> None:
        self.requests: list[ReceivedRequest] = []
        self.count_requests: list[ReceivedRequest] = []
        self.microusd = 0
        self.in_flight = 0
        self.peak_in_flight = 0
        self.failure: ScriptError | None = None
        self._changed = threading.Condition()
        self._announced = 0

    def announce(self) -> None:
        """Let waiters count the requests listed so far."""
        with self._changed:
            self._announced = len(self.requests)
            self._changed.notify_all()

    def fail(self, cause: Exception) -> ScriptError:
        error = cause if isinstance(cause, ScriptError) else ScriptError(f"The script raised {cause!r}.")
        if error is not cause:
            error.__cause__ = cause
        self.failure = self.failure or error
        return error

    def wait_for_requests(self, count: int, timeout_seconds: float) -> None:
        with self._changed:
            arrived = self._changed.wait_for(lambda: self._announced >= count or self.failure, timeout_seconds)
        if self.failure:
            raise ScriptError(str(self.failure))
        if not arrived:
            raise TimeoutError(f"{self._announced} of {count} requests arrived in {timeout_seconds:g} seconds.")
