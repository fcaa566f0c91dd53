"""What callers see of a job: its state, its items' results, and what a submission changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Generic, Literal

from actors.cost import UnknownReason
from actors.usage import Usage
from orchestrator.jobs.estimate import Estimate
from orchestrator.record.jobs.rows import ItemState, JobState
from orchestrator.result import Output_co, Result


@dataclass(frozen=True, slots=True)
class Job:
    """A job at one moment. `counts` has its items by state. `message` says what holds it up, and what to do.

    A job that is `cost_unknown`, `awaiting_approval` or out of money goes on by itself once the cause is gone.
    `max_usd` is the most that it can cost: after `top_ups`, what it had spent before the newest, plus that one.
    A job that is `paused` has run its sample. `estimate` is then what the whole may cost.
    """

    job_id: str
    session_id: str
    key: str | None
    owner: str | None
    agent: str
    created_at: datetime
    state: JobState
    reason: str | None
    message: str | None
    total: int
    finished: int
    counts: Mapping[ItemState, int]
    usage: Usage
    max_usd: Decimal | None
    stopped_by: str | None
    cost_usd: Decimal | None
    cost_status: Literal["known", "unknown"]
    cost_reason: UnknownReason | None
    known_usd: Decimal
    upper_bound_usd: Decimal | None
    top_ups: int = 0
    priority: int = 0
    not_before: datetime | None = None
    estimate: Estimate | None = None

    @property
    def at_rest(self) -> bool:
        """Whether the job has ended, or waits for a person."""
        return self.state not in ("queued", "running")


@dataclass(frozen=True, slots=True)
class Item(Generic[Output_co]):
    """One prompt of a job, with its state.

    `result` is None until a run has ended it or stopped to wait. Its `output` is typed where the type is known.
    """

    position: int
    key: str
    state: ItemState
    result: Result[Output_co] | None


@dataclass(frozen=True, slots=True)
class Submission:
    """What submitting items did to a job.

    Each submitted item is in one count. `changed` were begun with another prompt, and are left as they are.
    """

    job_id: str
    session_id: str
    created: bool
    added: int
    pending: int
    skipped: int
    retried: int
    replaced: int
    changed: int
    notices: tuple[str, ...]
