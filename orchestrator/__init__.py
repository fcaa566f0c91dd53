"""Run LLM agents, many at once, under a dollar ceiling that holds."""

from actors.context.briefing import Passage, Section
from actors.cost import Cost, KnownCost, UnknownCost
from actors.errors import OrchestratorError, RecordError, ShuttingDown, UnverifiedRecord, UsageError
from actors.messages import Message, Prompt, Reply, ToolResults
from actors.ports import Source, SourceQuery
from actors.usage import Usage
from orchestrator.agent import Agent, Compaction, Model, Retry
from orchestrator.allowance import Allowance
from orchestrator.approvals import Approval
from orchestrator.errors import (
    AwaitingApproval,
    BudgetExhausted,
    CostUnknown,
    NotFound,
    Overloaded,
    RunCancelled,
    RunFailed,
    RunNotCompleted,
    SessionBusy,
)
from orchestrator.events import (
    CapLowered,
    Compacted,
    Event,
    Finished,
    Replied,
    Retrying,
    Started,
    TextDelta,
    ToolCalled,
    ToolReturned,
    Waiting,
)
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Ceiling, Result
from orchestrator.session import Session
from orchestrator.settings import ModelSettings
from orchestrator.sources.memory import Memory
from orchestrator.tools.delegate import delegate
from orchestrator.tools.function import tool
from orchestrator.tools.mcp import McpServer, load_mcp_servers
from orchestrator.tools.tool import ToolContext, ToolError, ToolOutput
from orchestrator.upkeep.erasing import Erased
from orchestrator.upkeep.reconciling import LostRequest
from orchestrator.workspace import Workspace, WorkspaceLimits

__all__ = [
    "Agent",
    "Allowance",
    "Approval",
    "AwaitingApproval",
    "BudgetExhausted",
    "CapLowered",
    "Ceiling",
    "Compacted",
    "Compaction",
    "Cost",
    "CostUnknown",
    "Erased",
    "Event",
    "Finished",
    "KnownCost",
    "LostRequest",
    "McpServer",
    "Memory",
    "Message",
    "Model",
    "ModelSettings",
    "NotFound",
    "Orchestrator",
    "OrchestratorError",
    "Overloaded",
    "Passage",
    "Prompt",
    "RecordError",
    "Replied",
    "Reply",
    "Result",
    "Retry",
    "Retrying",
    "RunCancelled",
    "RunFailed",
    "RunNotCompleted",
    "Section",
    "Session",
    "SessionBusy",
    "ShuttingDown",
    "Source",
    "SourceQuery",
    "Started",
    "TextDelta",
    "ToolCalled",
    "ToolContext",
    "ToolError",
    "ToolOutput",
    "ToolResults",
    "ToolReturned",
    "UnknownCost",
    "UnverifiedRecord",
    "Usage",
    "UsageError",
    "Waiting",
    "Workspace",
    "WorkspaceLimits",
    "delegate",
    "load_mcp_servers",
    "tool",
]
