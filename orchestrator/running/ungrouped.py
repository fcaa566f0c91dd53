"""Errors as they were raised, without the groups that task groups put around them."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def ungrouped() -> Iterator[None]:
    """Goes around a task group. Ctrl-C comes out before any other error."""
    try:
        yield
    except BaseExceptionGroup as group:
        cause = first_cause(
            group.subgroup(KeyboardInterrupt) or group.split(anyio.get_cancelled_exc_class())[1] or group
        )
        raise cause from cause.__cause__
