"""Task groups whose errors come out as they were raised, not wrapped in a group."""

import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def is_fault(error: BaseException) -> bool:
    """Whether the code that raised this is at fault. A real cancellation and Ctrl-C are not faults.

    Code may call a library's command line, which exits, or await an asyncio task that another has cancelled.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_fault, error.exceptions))
    if not isinstance(error, anyio.get_cancelled_exc_class()):
        return not isinstance(error, KeyboardInterrupt | GeneratorExit)
    asyncio = sys.modules.get("asyncio")
    task = asyncio.current_task() if asyncio and isinstance(error, asyncio.CancelledError) else None
    return task is not None and not task.cancelling()


@contextmanager
def ungrouped() -> Iterator[None]:
    """Unwrap the exception group of a task group inside the block. Ctrl-C comes out before any other error."""
    try:
        yield
    except BaseExceptionGroup as group:
        cause = first_cause(
            group.subgroup(KeyboardInterrupt) or group.split(anyio.get_cancelled_exc_class())[1] or group
        )
        raise cause from cause.__cause__


@asynccontextmanager
async def alongside(background: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    """Runs `background` for as long as the block does."""
    with ungrouped():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(background)
            yield
            tasks.cancel_scope.cancel()
