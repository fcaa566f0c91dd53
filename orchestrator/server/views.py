"""What clients are shown. The OpenAPI description is made from these same types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Self

from actors.budget.entries import Period
from actors.cost import Cost, UnknownReason
from actors.messages import Message, Prompt, Reply, ToolCall
from actors.usage import Usage
from orchestrator.approvals import Approval
from orchestrator.events import Event, Finished, OwnEvent, RequestLost, SubAgentEvent, ToolReturned
from orchestrator.jobs.job import Item, Job
from orchestrator.record.jobs.rows import JobState
from orchestrator.result import Ceiling, Result, cost_fields
from orchestrator.server.advice import advice, job_advice
from orchestrator.server.policy import Offer
from orchestrator.server.refusals import Problem
from orchestrator.waits import Wait

# A failed tool's text may be an exception's, with a path or a query in it.
TOOL_FAILED = "The tool failed."
_WENT_WITHOUT = "The run went on without something that its agent should have had."


@dataclass(frozen=True, slots=True)
class Health:
    """The answer of a server that takes work. `warnings` are for its operator, as of a rate card that ends soon."""

    status: Literal["ok"] = "ok"
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class AgentView:
    """An agent on offer. Where `max_usd` is null, only your allowance limits a session."""

    name: str
    description: str
    max_usd: Decimal | None


@dataclass(frozen=True, slots=True)
class Agents:
    """The agents on offer."""

    agents: list[AgentView]


@dataclass(frozen=True, slots=True)
class CostView:
    """A cost. `cost_usd` is null when the cost is unknown."""

    cost_usd: Decimal | None
    cost_status: Literal["known", "unknown"]
    cost_reason: UnknownReason | None
    known_usd: Decimal
    upper_bound_usd: Decimal | None

    @classmethod
    def of(cls, cost: Cost) -> Self:
        return cls(**cost_fields(cost))


@dataclass(frozen=True, slots=True)
class Spending:
    """The caller's allowance in its current period."""

    period: Period | None
    cost: CostView
    allowance: Ceiling


@dataclass(frozen=True, slots=True)
class SessionView:
    """A session, with its cost and its ceilings.

    `state` is new, running, interrupted, erased, or the last run's outcome. A sub-agent's `agent` is null.
    """

    id: str
    parent_id: str | None
    agent: str | None
    created_at: datetime
    title: str
    state: str
    reason: str | None
    cost: CostView
    usage: Usage
    ceilings: list[Ceiling]


@dataclass(frozen=True, slots=True)
class Sessions:
    """A list of sessions."""

    sessions: list[SessionView]


@dataclass(frozen=True, slots=True)
class MessageView:
    """One message of a conversation.

    `automatic` marks a user's turn that the server wrote. A tool's message answers the call `call_id`.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    automatic: bool = False


@dataclass(frozen=True, slots=True)
class Messages:
    """A whole conversation."""

    messages: list[MessageView]


@dataclass(frozen=True, slots=True)
class RunView:
    """One run of a session. A `finished` run has a `result`, whatever its outcome. An `aborted` one has an `error`."""

    id: str
    session_id: str
    created_at: datetime
    state: Literal["running", "finished", "aborted"]
    result: Result[Any] | None
    error: Problem | None


@dataclass(frozen=True, slots=True)
class Runs:
    """A list of runs."""

    runs: list[RunView]


@dataclass(frozen=True, slots=True)
class JobView:
    """A job, with its state and its cost.

    `counts` has the items by state. Each item is a child of the session `session_id`.
    `message` gives the next step for a job that has stopped.
    """

    id: str
    session_id: str
    agent: str
    created_at: datetime
    state: JobState
    reason: str | None
    message: str | None
    stopped_by: str | None
    total: int
    finished: int
    counts: dict[str, int]
    usage: Usage
    max_usd: Decimal | None
    cost: CostView
    top_ups: int

    @classmethod
    def of(cls, job: Job, offers: Mapping[str, Offer]) -> Self:
        cost = CostView(job.cost_usd, job.cost_status, job.cost_reason, job.known_usd, job.upper_bound_usd)
        counts = {str(state): count for state, count in job.counts.items()}
        status = (job.state, job.reason, job_advice(job, offers), job.stopped_by, job.total, job.finished, counts)
        money = (job.usage, job.max_usd, cost, job.top_ups)
        return cls(job.job_id, job.session_id, job.agent, job.created_at, *status, *money)


@dataclass(frozen=True, slots=True)
class JobEvent:
    """An event of a job's stream, with the whole job as it then stood. `job_ended` is the last."""

    job: JobView
    type: Literal["job_changed", "job_ended"]


@dataclass(frozen=True, slots=True)
class Jobs:
    """A list of jobs."""

    jobs: list[JobView]


@dataclass(frozen=True, slots=True)
class Items:
    """A list of a job's items."""

    items: list[Item[Any]]


@dataclass(frozen=True, slots=True)
class Approvals:
    """A list of the tool calls that wait for a decision."""

    approvals: list[Approval]


@dataclass(frozen=True, slots=True)
class Waits:
    """A list of the tool calls that were put off and have not gone on."""

    waits: list[Wait]


@dataclass(frozen=True, slots=True)
class Accepted:
    """The first event of a run."""

    session_id: str
    run_id: str
    type: Literal["accepted"] = "accepted"


@dataclass(frozen=True, slots=True)
class Gap:
    """The event that stands for events which are no longer kept.

    The result and the session's messages have the whole text.
    """

    session_id: str
    first_missing: int
    last_missing: int
    type: Literal["gap"] = "gap"


@dataclass(frozen=True, slots=True)
class Aborted:
    """The last event of a run that has no result."""

    session_id: str
    error: Problem
    type: Literal["aborted"] = "aborted"


StreamEvent = Accepted | Event | Gap | Aborted | JobEvent


def shown_messages(message: Message) -> list[MessageView]:
    if isinstance(message, Prompt):
        return [MessageView("user", message.text, automatic=message.automatic)]
    if isinstance(message, Reply):
        return [MessageView("assistant", message.text, message.calls)]
    return [
        MessageView("tool", TOOL_FAILED if each.is_error else each.text, call_id=each.call_id, is_error=each.is_error)
        for each in message.results
    ]


def shown_event(event: Event) -> Event:
    if not isinstance(event, SubAgentEvent):
        return _shown_own(event)
    shown = _shown_own(event.event)
    if isinstance(shown, Finished):  # A client can't run a sub-agent, so no advice fits.
        shown = replace(shown, result=replace(shown.result, message=None))
    return event if shown is event.event else replace(event, event=shown)


def _shown_own(event: OwnEvent) -> OwnEvent:
    if isinstance(event, ToolReturned) and event.is_error:
        return replace(event, text=TOOL_FAILED)
    if isinstance(event, RequestLost) and not event.why.isidentifier():  # A sentence, on what to sign.
        return replace(event, why="unpriced_usage")
    if isinstance(event, Finished):
        return Finished(event.session_id, shown_result(event.result))
    return event


def shown_result(result: Result[Any], *, in_job: bool = False) -> Result[Any]:
    warnings = tuple(dict.fromkeys(map(_headline, result.warnings)))
    message = advice(result, in_job=in_job)
    return replace(result, message=message, warnings=warnings) if message or result.message or warnings else result


def _headline(warning: str) -> str:
    """What was missing. The cause and the remedy that follow speak to the operator, of files and commands."""
    headline = re.split(r"[:.] |\n", warning, maxsplit=1)[0].rstrip(".")
    return _WENT_WITHOUT if "/" in headline else f"{headline}."
