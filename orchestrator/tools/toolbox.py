"""Everything that an agent brings to a run, worked out once for each agent: its tools, sources and preamble."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio
from anyio.abc import TaskGroup, TaskStatus

from actors.context.assembly import Preamble
from actors.context.briefing import Briefing
from actors.errors import UsageError
from actors.messages import Tier, clean_text, lowest
from actors.ports import Source
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.sources.memory import Memory
from orchestrator.tools.function import tool
from orchestrator.tools.tool import Tool, Toolset
from orchestrator.workspace import Workspace


@dataclass(frozen=True, slots=True)
class Kit:
    """`tier` is that of the tools' descriptions, which a server may have written."""

    instructions: str
    tools: dict[str, Tool[Any]]
    sources: tuple[Source, ...]
    tier: Tier
    _preambles: WeakValueDictionary[Briefing, Preamble] = field(default_factory=WeakValueDictionary)

    def preamble(self, briefing: Briefing) -> Preamble:
        """Runs with the same briefing get the same object, and so share its encoded bytes."""
        preamble = self._preambles.get(briefing)
        if preamble is None:
            system = "\n\n".join(filter(None, (self.instructions, briefing.system_text())))
            specs = tuple(each.spec for each in self.tools.values())
            preamble = self._preambles[briefing] = Preamble(system, briefing.untrusted_text(), specs)
        return preamble


class Toolbox:
    def __init__(self, home: Path, record: str, tasks: TaskGroup) -> None:
        self._home = home
        self._record = record
        self._tasks = tasks
        self._kits: WeakKeyDictionary[Agent[Any, Any], Kit] = WeakKeyDictionary()
        self._connected: dict[Toolset, Sequence[Tool[Any]]] = {}
        self._connecting: dict[Toolset, anyio.Lock] = {}
        self._closing = anyio.Event()

    async def kit(self, agent: Agent[Any, Any]) -> Kit:
        if agent not in self._kits:
            self._kits.setdefault(agent, await self._make_kit(agent))
        return self._kits[agent]

    def close(self) -> None:
        self._closing.set()

    async def _make_kit(self, agent: Agent[Any, Any]) -> Kit:
        tools: list[Tool[Any]] = []
        sources = [self._at_home(source) for source in agent.sources]
        tier: Tier = "operator"
        for each in agent.tools:
            if isinstance(each, Toolset):
                served = await self._connect(each)
                tools += served
                tier = lowest(tier, *(one.trust for one in served))
            else:
                tools.append(each if isinstance(each, Tool) else tool(each))
        if isinstance(agent.workspace, Workspace):
            tools += agent.workspace.tools(self._home, self._record)
            sources[:0] = agent.workspace.sources(self._home)
        for source in sources:
            tools += getattr(source, "tools", tuple)()
        by_name = {each.spec.name: each for each in tools}
        for each in tools:
            if by_name[each.spec.name] is not each:
                raise UsageError(f"The agent has two tools named {each.spec.name}. Rename one with @tool(name=...).")
        return Kit(clean_text(agent.instructions), by_name, tuple(sources), tier)

    def _at_home(self, source: Source) -> Source:
        if isinstance(source, Memory) and source.path is None:
            return replace(source, path=self._home / "memory.db")
        return source

    async def _connect(self, toolset: Toolset) -> Sequence[Tool[Any]]:
        async with self._connecting.setdefault(toolset, anyio.Lock()):
            if toolset not in self._connected:
                tools = await self._tasks.start(self._keep_connected, toolset)
                if isinstance(tools, Exception):
                    raise tools
                self._connected[toolset] = tools
            return self._connected[toolset]

    async def _keep_connected(
        self, toolset: Toolset, *, task_status: TaskStatus[Sequence[Tool[Any]] | Exception]
    ) -> None:
        started = False
        try:
            async with toolset.connect() as tools:
                started = True
                task_status.started(tools)
                await self._closing.wait()
        except Exception as error:
            if started:
                log.warn("toolset_failed", error=type(error).__name__)
            else:
                task_status.started(error)
