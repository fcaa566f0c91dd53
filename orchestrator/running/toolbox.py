"""Everything that an agent brings to a run, worked out once for each agent: its tools, sources and preamble."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import anyio
from anyio.abc import TaskGroup

from actors.context.assembly import Preamble
from actors.context.briefing import Briefing
from actors.errors import UsageError
from actors.messages import Tier, clean_text, lowest
from actors.ports import Source
from actors.runtime import shutting_down
from orchestrator.agent import Agent
from orchestrator.clock import Clock
from orchestrator.mcp.description import McpUnavailable
from orchestrator.mcp.server import McpServer
from orchestrator.running.specialists import parts_of_team
from orchestrator.running.toolsets import ToolList, ToolsetConnection
from orchestrator.sources.gather import check_source
from orchestrator.sources.memory import NOTES_FILE, Memory
from orchestrator.tools.function import tool
from orchestrator.tools.tool import Tool, Toolset
from orchestrator.web_search import WebSearch
from orchestrator.workspace.workspace import Workspace

if TYPE_CHECKING:
    from orchestrator.sources.source_files import KnownFolders

_TOOL_MAKERS = {  # By module, since importing delegate here would be a cycle.
    "orchestrator.running.delegate": "delegate()",
    "orchestrator.running.handoff": "handoff(agents=...)",
    "orchestrator.web_search": "WebSearch()",
}

_MAX_SERVED_VARIANTS = 8


@dataclass(frozen=True, slots=True)
class ResolvedAgent:
    """An agent as runs use it: its tools by name, its sources and its preambles.

    `tier` is that of the tools' descriptions, which a server may have written. `warnings` go in each run's result.
    `warned` has what the log was told of its sources, so that a thousand sessions say it once. The tools of `toolsets`
    are not in it: it keeps a variant of itself for each set of lists that they have given.
    """

    instructions: str | None  # None if a function gives them for each run.
    tools: dict[str, Tool[Any]]
    sources: tuple[Source, ...]
    tier: Tier
    warnings: tuple[str, ...] = ()
    _preambles: WeakValueDictionary[Briefing, Preamble] = field(default_factory=WeakValueDictionary)
    warned: set[str] = field(default_factory=set)
    toolsets: tuple[Toolset, ...] = ()
    _served: dict[tuple[ToolList, ...], "ResolvedAgent"] = field(default_factory=dict)

    def instructions_in(self, briefing: Briefing) -> str:
        return briefing.instructions if self.instructions is None else self.instructions

    def preamble(self, briefing: Briefing) -> Preamble:
        """The preamble for a briefing. Runs with the same briefing get the same object, and so share its encoded
        bytes."""
        preamble = self._preambles.get(briefing)
        if preamble is None:
            system = "\n\n".join(filter(None, (self.instructions_in(briefing), briefing.system_text())))
            specs = tuple(each.spec for each in self.tools.values())
            preamble = self._preambles[briefing] = Preamble(system, briefing.untrusted_text(), specs)
        return preamble

    def with_served(self, listings: tuple[ToolList, ...]) -> "ResolvedAgent":
        if listings not in self._served:
            if len(self._served) >= _MAX_SERVED_VARIANTS:
                del self._served[next(iter(self._served))]
            self._served[listings] = _with_served(self, listings)
        return self._served[listings]


class Toolbox:
    """A toolset stays connected until the orchestrator closes, or until nothing else refers to it."""

    def __init__(self, home: Path, record: str, clock: Clock, tasks: TaskGroup) -> None:
        self._clock = clock
        self._home = home
        self._record = record
        self._tasks = tasks
        self._links: dict[ref[Toolset], ToolsetConnection] = {}
        self._closed = False

    async def resolve(
        self, agent: Agent[Any, Any], sessions: Sequence[str] = (), calls: Collection[str] = ()
    ) -> ResolvedAgent:
        """Resolve an agent with its toolsets. `sessions` are the one that will run and the one that it began from,
        whose lists of tools it keeps.

        `calls` are the tools that its open calls name. It doesn't go on without a server that may have them.
        """
        own = self.resolve_own(agent)
        if not own.toolsets:
            return own
        links = self._link(own.toolsets)
        failed_before = [link for link in links if link.has_failed]
        listings = tuple([await link.listing(sessions) for link in links])
        if failed_before and _fatal_failure(own, listings, calls):
            async with anyio.create_task_group() as attempts:
                for link in failed_before:
                    attempts.start_soon(link.try_again)
            listings = tuple([await link.listing(sessions) for link in links])
        if failure := _fatal_failure(own, listings, calls):
            # The link keeps the error, and must not keep this run's frames through it.
            raise copy(failure) if isinstance(failure, McpUnavailable | UsageError) else failure
        return own.with_served(listings)

    def resolve_own(self, agent: Agent[Any, Any]) -> ResolvedAgent:
        """Resolve an agent without the tools of its toolsets, so that nothing is started."""
        resolutions: WeakKeyDictionary[Toolbox, ResolvedAgent] = agent.cache
        if self not in resolutions:
            resolutions[self] = self._resolved(agent)
        return resolutions[self]

    def close(self) -> None:
        self._closed = True
        for link in self._links.values():
            link.close()

    def _resolved(self, agent: Agent[Any, Any]) -> ResolvedAgent:
        toolsets = tuple(each for each in agent.tools if isinstance(each, Toolset))
        tools = [_as_tool(each) for each in agent.tools if not isinstance(each, Toolset | WebSearch)]
        for source in agent.sources:
            check_source(source)
        sources = [self._at_home(source) for source in agent.sources]
        if isinstance(agent.workspace, Workspace):
            tools += agent.workspace.tools(self._home, self._record, [*agent.tools, *sources, *parts_of_team(agent)])
            sources[:0] = map(self._at_home, agent.workspace.sources(self._home))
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
        instructions = clean_text(agent.instructions) if isinstance(agent.instructions, str) else None
        return ResolvedAgent(instructions, by_name, tuple(sources), "operator", toolsets=toolsets)

    def _at_home(self, source: Source) -> Source:
        from orchestrator.sources.instructions import Instructions
        from orchestrator.sources.outlines import Outlines
        from orchestrator.sources.skills import Skills

        if isinstance(source, Memory):
            return replace(
                source, path=self._home / NOTES_FILE if source.path is None else source.path, clock=self._clock
            )
        if isinstance(source, Instructions | Skills | Outlines):
            return replace(source, home=self._home if source.home is None else source.home, known=self._known_folders)
        return source

    @cached_property
    def _known_folders(self) -> "KnownFolders":
        from orchestrator.sources.source_files import KnownFolders

        return KnownFolders()

    def _link(self, toolsets: Sequence[Toolset]) -> list[ToolsetConnection]:
        """The connections to these toolsets. New ones all begin to connect at once."""
        if self._closed:
            raise shutting_down()
        for toolset in toolsets:
            if ref(toolset) not in self._links:
                for dropped in [each for each in self._links if each() is None]:
                    self._links.pop(dropped).close()
                link = self._links[ref(toolset)] = ToolsetConnection(toolset)
                self._tasks.start_soon(link.keep)
        return [self._links[ref(toolset)] for toolset in toolsets]


def _fatal_failure(own: ResolvedAgent, listings: Sequence[ToolList], calls: Collection[str]) -> Exception | None:
    """The toolset failure that ends the run, if any. An unavailable MCP server does so only if the run needs it or
    would have no tool at all."""
    for toolset, listing in zip(own.toolsets, listings, strict=True):
        if failure := listing.failure:
            names = {*own.tools, *(served.spec.name for each in listings for served in each.tools)}
            is_optional = isinstance(toolset, McpServer) and not toolset.required
            if not (is_optional and isinstance(failure, McpUnavailable) and names and names.issuperset(calls)):
                return failure
    return None


def _with_served(own: ResolvedAgent, listings: Sequence[ToolList]) -> ResolvedAgent:
    warnings = [f"The run went on without a server's tools. {each.failure}" for each in listings if each.failure]
    served = [(one.spec.name in listing.late, one) for listing in listings for one in listing.tools]
    tools = dict(own.tools)
    for is_late, each in sorted(served, key=lambda pair: pair[0]):
        if tools.setdefault(each.spec.name, each) is not each:
            clash = f"The agent has two tools named {each.spec.name}."
            if not is_late:
                raise UsageError(f"{clash} Give their server a prefix, or rename yours with @tool(name=...).")
            # What a server adds later must neither replace a tool nor stop an agent that works.
            warnings.append(f"{clash} The newer, from a server, was left out. Give the server a prefix.")
    tier = lowest(own.tier, *(each.trust for _, each in served))
    return ResolvedAgent(own.instructions, tools, own.sources, tier, (*own.warnings, *warnings), warned=own.warned)


def _as_tool(given: Any) -> Tool[Any]:
    if isinstance(given, Tool):
        return given
    if isinstance(given, list | tuple):
        raise UsageError("An agent's tools hold a list. Unpack it, as in tools=[*load_mcp_servers(path), my_tool].")
    if call := _TOOL_MAKERS.get(getattr(given, "__module__", "")):
        raise UsageError(f"{call.partition('(')[0]} makes a tool. Call it: tools=[{call}].")
    return tool(given)
