"""A task that lasts as long as a block."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio


@asynccontextmanager
async def alongside(background: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Leaving cancels `background`. The block's own error comes out as it is, not wrapped in a group."""
    failure: Exception | None = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(background)
        try:
            yield
        except Exception as error:
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure
