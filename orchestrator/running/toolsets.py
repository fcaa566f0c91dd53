"""Keeping toolsets connected, and which of a toolset's lists of tools each session sees."""

import math
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any
from weakref import ref

import anyio

from actors.backoff import backoff
from actors.errors import CallerFault
from actors.runtime import shutting_down
from orchestrator import log
from orchestrator.mcp.description import McpUnavailable
from orchestrator.task_groups import is_fault
from orchestrator.tools.tool import Tool, Toolset

FIRST_RETRY_SECONDS = 5.0
LONGEST_RETRY_SECONDS = 300.0
_MAX_SESSIONS = 20_000


@dataclass(frozen=True, slots=True, eq=False)
class ToolList:
    """A toolset's tools at one time, or the `failure` that kept it from giving any.

    `late` names those that came after its first attempt to connect.
    """

    tools: tuple[Tool[Any], ...] = ()
    late: frozenset[str] = frozenset()
    failure: Exception | None = None


class ToolsetConnection:
    """One toolset's connection. `keep` owns it, and tries an unavailable server again while runs go on without."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = ref(toolset)
        self._latest: ToolList | None = None
        self._first_names: frozenset[str] | None = None
        self._live: Sequence[Tool[Any]] | None = None
        self._seen: dict[str, ToolList] = {}
        self._attempted = anyio.Event()
        self._wanted = anyio.Event()
        self._closing = anyio.Event()
        self._attempt = anyio.CancelScope()

    @property
    def has_failed(self) -> bool:
        return self._latest is not None and self._latest.failure is not None

    async def listing(self, sessions: Sequence[str]) -> ToolList:
        """What the first of `sessions` that has seen any saw, or else the latest. Only a first attempt is awaited."""
        if self._latest is None:
            await self._attempted.wait()
        if self._latest is None or self._closing.is_set():
            raise shutting_down()
        if self._live is None:
            return self._latest
        if self._latest.tools != (tools := tuple(self._live)):
            self._list(tools)
        listing = next((self._seen[each] for each in sessions if each in self._seen), self._latest)
        if sessions:
            self._seen.pop(sessions[0], None)
            self._seen[sessions[0]] = listing
            if len(self._seen) > _MAX_SESSIONS:
                del self._seen[next(iter(self._seen))]
        return listing

    async def try_again(self) -> None:
        """Waits for one more attempt, which all callers share."""
        if self.has_failed and not self._closing.is_set():
            self._wanted.set()
            await self._attempted.wait()

    def close(self) -> None:
        self._closing.set()
        self._wanted.set()
        self._attempted.set()
        if self._live is None:
            self._attempt.cancel()

    async def keep(self) -> None:
        failures = 0
        with self._attempt:
            try:
                while failure := await self._hold():
                    self._latest, self._first_names = ToolList(failure=failure), frozenset()
                    self._attempted.set()
                    self._attempted, self._wanted = anyio.Event(), anyio.Event()
                    pause = backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, failures := failures + 1)
                    with anyio.move_on_after(pause if isinstance(failure, McpUnavailable) else math.inf):
                        await self._wanted.wait()
            finally:
                self.close()

    async def _hold(self) -> Exception | None:
        """Connect, and hold the connection open. Returns the error if it can't connect."""
        try:
            if self._closing.is_set() or (connection := self._connection()) is None:
                return None
            async with connection as self._live:
                self._list(tuple(self._live))
                self._attempted.set()
                await self._closing.wait()
        except BaseException as error:
            if not is_fault(error):
                raise
            if self._live is None:
                return error if isinstance(error, Exception) else CallerFault.of("Connecting a toolset", error)
            log.warn("toolset_failed", error=type(error).__name__)
        return None

    def _connection(self) -> AbstractAsyncContextManager[Sequence[Tool[Any]]] | None:
        """The toolset's connection. This is outside `_hold`, whose variables would keep a dropped toolset alive."""
        toolset = self._toolset()
        return None if toolset is None else toolset.connect()

    def _list(self, tools: tuple[Tool[Any], ...]) -> None:
        names = frozenset(each.spec.name for each in tools)
        self._first_names = names if self._first_names is None else self._first_names
        self._latest = ToolList(tools, names - self._first_names)
