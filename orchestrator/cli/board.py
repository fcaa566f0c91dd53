"""A fan-out's live view on a terminal: each agent, and what is spent, held and left."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

import anyio
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from actors.errors import OrchestratorError
from orchestrator.cli.output import one_line
from orchestrator.cli.running import shared_ceiling
from orchestrator.events import (
    Event,
    Finished,
    OnEvent,
    ReasoningDelta,
    Replied,
    Retrying,
    Searched,
    Started,
    SubAgentEvent,
    TextDelta,
    ToolCalled,
    Waiting,
)
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Ceiling
from orchestrator.task_groups import alongside

T = TypeVar("T")

_FRAME_SECONDS = 0.15
_MAX_ROWS = 16
_BAR_CELLS = 24
# In the order in which rows are shown, when not all fit.
_STYLES = {"running": "cyan", "waiting": "yellow", "stopped": "red", "done": "green"}


@dataclass(slots=True)
class _Row:
    """One child's line on the board."""

    number: int
    prompt: str = ""
    state: str = "running"
    doing: str = "asking"
    usd: Decimal | None = Decimal(0)

    def add_cost(self, event: Replied) -> None:
        self.usd = None if self.usd is None or event.cost_usd is None else self.usd + event.cost_usd


class Board:
    """The state of a fan-out's live view, kept up from its events."""

    def __init__(self, total: int) -> None:
        self._total = total
        self.rows: dict[str, _Row] = {}
        self.ceiling: Ceiling | None = None
        self._row_above: dict[str, _Row] = {}

    def take(self, event: Event) -> None:
        if isinstance(event, SubAgentEvent):
            self._take_from_below(event)
            return
        row = self.rows.setdefault(event.session_id, _Row(len(self.rows) + 1))
        match event:
            case Started():
                row.prompt = one_line(event.prompt or "", 120)
            case Waiting():
                row.state, row.doing = "waiting", "waiting for room"
            case Retrying():
                row.state, row.doing = "waiting", f"retry: {event.reason}"
            case TextDelta():
                row.state, row.doing = "running", "writing"
            case ReasoningDelta():
                row.state, row.doing = "running", "reasoning"
            case Searched():
                row.state, row.doing = "running", "searching"
            case ToolCalled():
                row.state, row.doing = "running", f"→ {one_line(event.name, 22)}"
            case Replied():
                row.add_cost(event)
            case Finished(result=result):
                row.state = "done" if result.outcome == "completed" else "stopped"
                row.doing, row.usd = one_line(result.reason or result.outcome, 24), result.cost_usd

    def _take_from_below(self, wrapped: SubAgentEvent) -> None:
        """Show a deeper sub-agent's calls and costs in the row of the child above it, since it has no row of its
        own."""
        if row := self.rows.get(wrapped.parent_id) or self._row_above.get(wrapped.parent_id):
            self._row_above[wrapped.session_id] = row
            match event := wrapped.event:
                case ToolCalled():
                    row.doing = f"→→ {one_line(event.name, 21)}"
                case Replied():
                    row.add_cost(event)

    def render(self, height: int) -> Group:
        room, order = max(1, min(_MAX_ROWS, height - 4)), list(_STYLES)
        shown = sorted(self.rows.values(), key=lambda row: order.index(row.state))[:room]
        table = Table.grid(padding=(0, 2), expand=True)
        table.add_column(justify="right", no_wrap=True)
        table.add_column(width=24, no_wrap=True)
        table.add_column(width=9, no_wrap=True)
        table.add_column(ratio=1, no_wrap=True, overflow="ellipsis")
        for row in sorted(shown, key=lambda row: row.number):
            cost = "unknown" if row.usd is None else f"${row.usd:.4f}"
            table.add_row(Text(str(row.number), "dim"), Text(row.doing, _STYLES[row.state]), cost, Text(row.prompt))
        counts = Counter(row.state for row in self.rows.values())
        counts["waiting"] += self._total - len(self.rows)
        tally = Text(" · ").join(Text(f"{counts[state]:,} {state}", style) for state, style in _STYLES.items())
        return Group(table, Text(), tally, self._money())

    def _money(self) -> Text:
        if not (ceiling := self.ceiling):
            amounts = [row.usd for row in self.rows.values() if row.usd is not None]
            spent = f"${sum(amounts):.4f}" if len(amounts) == len(self.rows) else "unknown"
            return Text(f"spent {spent} · no ceiling")
        line = bar(ceiling.max_usd, ceiling.spent_usd, ceiling.held_usd)
        line.append(f" spent ${ceiling.spent_usd:.4f} · held ${ceiling.held_usd:.4f} · ")
        return line.append(*(("closed", "red") if ceiling.closed else (f"left ${ceiling.left_usd:.4f}", "")))


def bar(max_usd: Decimal, spent_usd: Decimal, held_usd: Decimal = Decimal(0)) -> Text:
    spent, taken = (
        min(_BAR_CELLS, int(usd * _BAR_CELLS / (max_usd or 1))) for usd in (spent_usd, spent_usd + held_usd)
    )
    return Text.assemble(("█" * spent, "green"), ("▒" * (taken - spent), "yellow"), ("░" * (_BAR_CELLS - taken), "dim"))


async def with_board(orch: Orchestrator, total: int, fan_out: Callable[[OnEvent | None], Awaitable[T]]) -> T:
    """Run a fan-out with a live view on stderr, which is gone at the end."""
    board, console = Board(total), Console(stderr=True, highlight=False)

    async def keep_drawing(live: Live) -> None:
        while True:
            try:
                if board.rows:
                    board.ceiling = await shared_ceiling(orch, next(iter(board.rows)))
                    live.update(board.render(console.height), refresh=True)
            except OrchestratorError:
                return  # The fan-out meets the same fault, and reports it.
            await anyio.sleep(_FRAME_SECONDS)

    with Live(console=console, auto_refresh=False, transient=True) as live:
        async with alongside(lambda: keep_drawing(live)):
            return await fan_out(board.take)
