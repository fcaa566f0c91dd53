"""Showing how a fan-out goes, where there is a terminal to show it on."""

import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from orchestrator.events import OnEvent
from orchestrator.orchestrator import Orchestrator

T = TypeVar("T")


async def with_progress(orch: Orchestrator, total: int, fan_out: Callable[[OnEvent | None], Awaitable[T]]) -> T:
    if not sys.stderr.isatty():
        return await fan_out(None)
    from orchestrator.cli.board import with_board

    return await with_board(orch, total, fan_out)
