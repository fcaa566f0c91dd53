"""What runs tell a tracer. `telemetry.py` makes OpenTelemetry spans of it."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol

from actors.budget.admission import Quote
from actors.budget.messages import Ended
from actors.dispatch.actor import Permit
from actors.messages import ToolCall
from orchestrator.agent import Agent
from orchestrator.record.sessions import SessionRow
from orchestrator.result import Result
from orchestrator.settings import ModelSettings
from orchestrator.tools.tool import Tool, ToolOutput


@dataclass(frozen=True, slots=True)
class Sent:
    """The facts of a request's leaving, for its span. `at_seconds` is by `time.monotonic`."""

    permit: Permit
    at_seconds: float
    waited_seconds: float


class Tracer(Protocol):
    """A maker of spans. Each method that takes `work` awaits it inside a span, and gives its value."""

    async def agent(self, agent: Agent[Any, Any], row: SessionRow, work: Awaitable[Result[Any]]) -> Result[Any]: ...

    async def fan_out(self, session_id: str, size: int, work: Awaitable[list[Result[Any]]]) -> list[Result[Any]]: ...

    async def tool(
        self, session_id: str, call: ToolCall, tool: Tool[Any] | None, work: Awaitable[ToolOutput]
    ) -> ToolOutput: ...

    def chat(self, session_id: str, quote: Quote, settings: ModelSettings, sent: Sent, ended: Ended | None) -> None: ...
