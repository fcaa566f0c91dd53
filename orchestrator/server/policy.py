"""What the operator decides and no client can change: the agents on offer, who is calling, and the limits."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

from starlette.requests import Request

from actors.errors import UsageError
from actors.messages import Tier
from actors.money import Dollars, optional_usd, parse_usd
from orchestrator.agent import Agent, check_count
from orchestrator.running.allowance import Allowance, check_parent
from orchestrator.running.specialists import team_of
from orchestrator.sources.memory import Memory
from orchestrator.tags import check_tags
from orchestrator.tools.function import check_tier
from orchestrator.workspace.workspace import Workspace

MAX_CALLER_CHARACTERS = 256


@dataclass(frozen=True, slots=True)
class Caller:
    """Whoever made a request, and what they may do.

    `allowance` is an amount for each of the service's periods, or an `Allowance`; None takes the service's default.
    An amount is kept under `parent`, an allowance or its key. `tags` go on its new sessions and jobs, over its own.
    `deps` goes to the tools. Only a caller who `may_approve` decides the calls that wait in its sessions.
    """

    id: str
    _: KW_ONLY
    allowance: Allowance | Dollars | None = None
    parent: Allowance | str | None = None
    tags: Mapping[str, str] | None = field(default=None, hash=False)
    deps: object = field(default=None, repr=False)
    may_approve: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and 0 < len(self.id) <= MAX_CALLER_CHARACTERS and self.id.isprintable()):
            raise UsageError(f"A caller's id must be a string of 1 to {MAX_CALLER_CHARACTERS} printable characters.")
        if not isinstance(self.may_approve, bool):
            raise UsageError(f"may_approve must be True or False. Got {self.may_approve!r}.")
        if self.allowance is not None and not isinstance(self.allowance, Allowance):
            parse_usd(self.allowance, "allowance")
        if isinstance(self.allowance, Allowance) and self.parent is not None:
            raise UsageError("An Allowance has its parent already. Give a caller `parent` only with an amount.")
        check_parent(self.parent)
        check_tags(self.tags)


Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


@dataclass(frozen=True, slots=True)
class Offer:
    """An agent that clients may pick, and the highest ceiling of one of its sessions.

    `agent` may be a function of the caller, to give each its own memory or workspace. `trust` is the tier of prompts.
    `shared` lets all callers use one agent's memory and writable workspace. With `max_usd=None` a session has only its
    caller's allowance over it, so a lost request is counted there and tried again. `job_max_usd` is the most that
    a job may cost with all its top-ups. By default that is `max_usd`.
    """

    agent: Agent[Any, Any] | Callable[[Caller], Agent[Any, Any]]
    _: KW_ONLY
    max_usd: Dollars | None = "1.00"
    job_max_usd: Dollars | None = None
    description: str = ""
    trust: Tier = "untrusted"
    shared: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.agent, Agent) or callable(self.agent)):
            raise UsageError(f"An offer takes an Agent, or a function that gives one. Got {type(self.agent).__name__}.")
        check_tier(self.trust)
        optional_usd(self.max_usd)
        optional_usd(self.job_max_usd, "job_max_usd")
        if isinstance(self.agent, Agent) and not self.shared and _keeps_text(self.agent):
            raise UsageError(
                "This agent, or one that it passes work to, has a memory or a writable workspace, so one caller "
                "could read what another left there. "
                "Offer a function from the caller to its own agent or, if that is meant, Offer(agent, shared=True)."
            )

    @property
    def max_microusd(self) -> int | None:
        return optional_usd(self.max_usd)

    @property
    def job_max_microusd(self) -> int | None:
        return self.max_microusd if self.job_max_usd is None else parse_usd(self.job_max_usd)

    def agent_for(self, caller: Caller) -> Agent[Any, Any]:
        return self.agent if isinstance(self.agent, Agent) else self.agent(caller)


def _keeps_text(agent: Agent[Any, Any]) -> bool:
    team = list(team_of(agent))
    is_writable = any(isinstance(each.workspace, Workspace) and each.workspace.allow for each in team)
    return is_writable or any(isinstance(source, Memory) for each in team for source in each.sources)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The server's limits. All but jobs are counted per process. A run keeps its newest `event_bytes` for
    `event_seconds`.

    `file_bytes` is for all of one request's images and PDFs, beside its `body_bytes`. With 0, none is taken.
    """

    body_bytes: int = 1024 * 1024
    file_bytes: int = 10 * 1024 * 1024
    runs_per_caller: int = 1_000
    requests_per_caller: int = 2_000
    jobs_per_caller: int = 1_000
    daily_bytes_per_caller: int = 1024**3
    event_bytes: int = 2 * 1024 * 1024
    event_seconds: float = 600
    stall_seconds: float = 60

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name == "file_bytes" and value == 0:
                continue
            if not name.endswith("_seconds"):
                check_count(name, value or 0)
            elif not isinstance(value, int | float) or not 0 < value < math.inf:
                raise UsageError(f"{name} must be a number of seconds above zero. Got {value!r}.")
