"""The part of asyncio's future that a `Poller` needs, for trio."""

from collections.abc import Generator
from typing import Any

from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled


class TrioOutcome:
    """What one task waits for. That task makes it, and awaits it at once."""

    __slots__ = ("_result", "_task")

    def __init__(self) -> None:
        self._task: Task | None = current_task()
        self._result: Any = None

    def done(self) -> bool:
        return self._task is None

    def set_result(self, result: Any, /) -> None:
        task, self._task, self._result = self._task, None, result
        assert task
        reschedule(task)

    def __await__(self) -> Generator[Any, None, Any]:
        yield from wait_task_rescheduled(self._abort).__await__()
        return self._result

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED
