"""Everything that an agent brings to a run, worked out once for each agent: its tools, sources and preamble."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, ref

import anyio
from anyio.abc import TaskGroup, TaskStatus

from actors.context.assembly import Preamble
from actors.context.briefing import Briefing
from actors.errors import UsageError
from actors.messages import Tier, clean_text, lowest
from actors.ports import Source
from actors.runtime import shutting_down
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.sources.gather import check_source
from orchestrator.sources.memory import Memory
from orchestrator.tools.function import tool
from orchestrator.tools.tool import Tool, Toolset
from orchestrator.workspace import Workspace


@dataclass(frozen=True, slots=True)
class Kit:
    """`tier` is that of the tools' descriptions, which a server may have written. `warnings` go in each run's result.

    `warned` has what the log was told of its sources, so that a thousand sessions say it once.
    """

    instructions: str
    tools: dict[str, Tool[Any]]
    sources: tuple[Source, ...]
    tier: Tier
    warnings: tuple[str, ...] = ()
    _preambles: WeakValueDictionary[Briefing, Preamble] = field(default_factory=WeakValueDictionary)
    warned: set[str] = field(default_factory=set)

    def preamble(self, briefing: Briefing) -> Preamble:
        """Runs with the same briefing get the same object, and so share its encoded bytes."""
        preamble = self._preambles.get(briefing)
        if preamble is None:
            system = "\n\n".join(filter(None, (self.instructions, briefing.system_text())))
            specs = tuple(each.spec for each in self.tools.values())
            preamble = self._preambles[briefing] = Preamble(system, briefing.untrusted_text(), specs)
        return preamble


@dataclass(slots=True)
class _Link:
    connecting: anyio.Lock = field(default_factory=anyio.Lock)
    closing: anyio.Event = field(default_factory=anyio.Event)
    tools: Sequence[Tool[Any]] | None = None


class Toolbox:
    """A toolset stays connected until the orchestrator closes, or until nothing else refers to it."""

    def __init__(self, home: Path, record: str, tasks: TaskGroup) -> None:
        self._home = home
        self._record = record
        self._tasks = tasks
        self._links: dict[ref[Toolset], _Link] = {}
        self._closed = False

    async def kit(self, agent: Agent[Any, Any]) -> Kit:
        if self not in agent._kits:
            agent._kits.setdefault(self, await self._make_kit(agent))
        return agent._kits[self]

    def close(self) -> None:
        self._closed = True
        for link in self._links.values():
            link.closing.set()

    async def _make_kit(self, agent: Agent[Any, Any]) -> Kit:
        tools: list[Tool[Any]] = []
        for source in agent.sources:
            check_source(source)
        sources = [self._at_home(source) for source in agent.sources]
        tier: Tier = "operator"
        for each in agent.tools:
            if isinstance(each, Toolset):
                served = await self._connect(each)
                tools += served
                tier = lowest(tier, *(one.trust for one in served))
            else:
                tools.append(_as_tool(each))
        if isinstance(agent.workspace, Workspace):
            tools += agent.workspace.tools(self._home, self._record)
            sources[:0] = agent.workspace.sources(self._home)
        of_sources: set[str] = set()
        for source in sources:
            own = [_as_tool(each) for each in getattr(source, "tools", tuple)()]
            if shared := sorted({each.spec.name for each in own} & of_sources):
                raise UsageError(
                    f"Two of the agent's sources give the tool {shared[0]}. Keep one {source.name} source; "
                    "a workspace has its own instructions, skills and outlines."
                )
            of_sources |= {each.spec.name for each in own}
            tools += own
        by_name = {each.spec.name: each for each in tools}
        for each in tools:
            if by_name[each.spec.name] is not each:
                raise UsageError(f"The agent has two tools named {each.spec.name}. Rename one with @tool(name=...).")
        return Kit(clean_text(agent.instructions), by_name, tuple(sources), tier)

    def _at_home(self, source: Source) -> Source:
        from orchestrator.sources.instructions import Instructions
        from orchestrator.sources.outlines import Outlines
        from orchestrator.sources.skills import Skills

        if isinstance(source, Memory) and source.path is None:
            return replace(source, path=self._home / "memory.db")
        if isinstance(source, Instructions | Skills | Outlines) and source.home is None:
            return replace(source, home=self._home)
        return source

    async def _connect(self, toolset: Toolset) -> Sequence[Tool[Any]]:
        if self._closed:
            raise shutting_down()
        for dropped in [each for each in self._links if each() is None]:
            self._links.pop(dropped).closing.set()
        link = self._links.setdefault(ref(toolset), _Link())
        async with link.connecting:
            if link.tools is None:
                tools = await self._tasks.start(_keep_connected, toolset.connect(), link.closing)
                if isinstance(tools, Exception):
                    raise tools
                link.tools = tools
            return link.tools


def _as_tool(given: Any) -> Tool[Any]:
    if isinstance(given, Tool):
        return given
    if isinstance(given, list | tuple):
        raise UsageError("An agent's tools hold a list. Unpack it, as in tools=[*load_mcp_servers(path), my_tool].")
    if getattr(given, "__module__", None) == "orchestrator.tools.delegate":  # Importing it here would be a cycle.
        raise UsageError("delegate makes a tool. Call it: tools=[delegate()].")
    return tool(given)


async def _keep_connected(
    connection: AbstractAsyncContextManager[Sequence[Tool[Any]]],
    closing: anyio.Event,
    *,
    task_status: TaskStatus[Sequence[Tool[Any]] | Exception],
) -> None:
    started = False
    try:
        async with connection as tools:
            started = True
            task_status.started(tools)
            await closing.wait()
    except Exception as error:
        if started:
            log.warn("toolset_failed", error=type(error).__name__)
        else:
            task_status.started(error)
