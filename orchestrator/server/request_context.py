"""One request from a known caller, and what that caller may reach."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from actors.budget.accounts import Statement
from actors.budget.entries import OnLoss, Period
from actors.budget.messages import AccountReport
from actors.errors import UsageError
from actors.money import MICROUSD_PER_USD, Dollars, format_usd, to_usd
from orchestrator.agent import Agent
from orchestrator.orchestrator import Orchestrator
from orchestrator.record import ownership, sessions
from orchestrator.record.ownership import Owned
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running import opening
from orchestrator.running.allowance import Allowance
from orchestrator.running.building import build_agent
from orchestrator.running.engine import Engine
from orchestrator.running.state import SessionState
from orchestrator.serialise import to_json
from orchestrator.server.allowances import allowance_key, allowance_of, is_recorded
from orchestrator.server.file_memory import FileMemory
from orchestrator.server.job_watcher import JobWatcher
from orchestrator.server.policy import Caller, Limits, Offer
from orchestrator.server.purger import Purger
from orchestrator.server.quota import Quota
from orchestrator.server.refusals import Refusal, invalid
from orchestrator.server.relay import Relay
from orchestrator.tags import check_tags

T = TypeVar("T")


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(to_json(value), status, headers, "application/json")


@dataclass(frozen=True, slots=True)
class Policy:
    """What the service holds every caller to."""

    offers: Mapping[str, Offer]
    allowance: Dollars
    period: Period | None
    on_loss: OnLoss | None
    parent: Allowance | str | None
    limits: Limits
    jobs_lack_deps: bool


@dataclass(frozen=True, slots=True)
class RequestContext:
    """One HTTP request, its caller, and the parts of the service that an endpoint needs."""

    request: Request
    caller: Caller
    policy: Policy
    orchestrator: Orchestrator
    relay: Relay
    purger: Purger
    file_memory: FileMemory
    quota: Quota
    job_watcher: JobWatcher

    @property
    def engine(self) -> Engine:
        return self.orchestrator.engine

    @property
    def id(self) -> str:
        """The one in the path, not yet known to be the caller's."""
        return str(self.request.path_params["id"])

    def location(self, path: str) -> dict[str, str]:
        return {"Location": root_path(self.request) + path}

    async def read(self, work: Callable[[Sql], T]) -> T:
        return await self.engine.record.read(work)

    def charge(self, size_bytes: int) -> None:
        """Count bytes that the request stores against the caller's daily quota."""
        self.quota.charge(self.caller.id, size_bytes, self.engine.clock.now_ms())

    async def allowance(self) -> Allowance:
        """Get the caller's allowance. This also records a limit that the host has changed."""
        policy, (given, parent) = self.policy, self._terms()
        if isinstance(given, Allowance):
            return given
        return await allowance_of(self.orchestrator, self.caller.id, given, policy.period, policy.on_loss, parent)

    async def update_allowance(self, statement: Statement) -> None:
        """Record a limit that the host has changed. A session's fresh `statement` nearly always shows there is none."""
        policy, (given, parent) = self.policy, self._terms()
        key = allowance_key(self.caller.id, policy.period, parent)
        if not (isinstance(given, Allowance) or is_recorded(statement, key, given, policy.on_loss)):
            await self.allowance()

    def _terms(self) -> tuple[Allowance | Dollars, Allowance | str | None]:
        caller, policy = self.caller, self.policy
        return policy.allowance if caller.allowance is None else caller.allowance, caller.parent or policy.parent

    def tags(self, asked: Mapping[str, str] | None) -> dict[str, str]:
        """The client's, under those that the host gives the caller."""
        tags = {**(asked or {}), **(self.caller.tags or {})}
        try:
            check_tags(tags)
        except UsageError as error:
            raise invalid(f"tags: {error}") from None
        return tags

    def offer(self, name: str | None) -> tuple[str, Offer]:
        offers = self.policy.offers
        if name is None and len(offers) == 1:
            name = next(iter(offers))
        if name is None or name not in offers:
            raise Refusal(404, "unknown_agent", f"Name one of these agents: {', '.join(offers)}.")
        return name, offers[name]

    async def owned(self) -> Owned:
        return await self.read(partial(ownership.find, caller=self.caller.id, session_id=self.id))

    def runnable(self, sql: Sql) -> tuple[Owned, SessionRow]:
        owned = ownership.find(sql, self.caller.id, self.id)
        check_runnable(owned, self.id)
        return owned, sessions.find(sql, owned.id)

    def offer_of(self, owned: Owned) -> Offer:
        if (offer := self.policy.offers.get(owned.agent)) is None:
            raise Refusal(409, "agent_withdrawn", "This session's agent is no longer on offer. Start a new session.")
        return offer

    async def resume(
        self, owned: Owned, row: SessionRow, agent: Agent[Any, Any] | None = None, report: AccountReport | None = None
    ) -> SessionState:
        """The owned session or a fork of it, under what is on offer today. A `report` on it spares a commit."""
        offer, budget = self.offer_of(owned), self.engine.budget
        agent, most = agent or offer.agent_for(self.caller), offer.max_microusd
        if report is None:
            with self.engine.limiting_stalls(agent.max_seconds):
                report = await budget.report(row.tree, row.id)
        ceilings = report.statement.ceilings
        if most is not None and not any(each.account == owned.id and each.max_microusd <= most for each in ceilings):
            await budget.tighten(row.tree, owned.id, most)
            report = None
        return await opening.resume_row(self.engine, row, agent, build_agent, report=report)


def check_runnable(owned: Owned, session_id: str) -> None:
    if owned.id != session_id or owned.kind == "job":
        raise Refusal(409, "not_runnable", "This session is run by its parent or its job.")


def root_path(request: Request) -> str:
    """Where the app is mounted, as it goes in a URL."""
    return quote(request.scope.get("root_path", ""))


def ceiling(most: int | None, asked: float | str | None) -> Decimal | None:
    """What was `asked` for, or else the `most` micro-USD that may be."""
    if asked is None:
        return None if most is None else to_usd(most)
    numerator, denominator = Decimal(asked if isinstance(asked, str) else f"{asked:.15g}").as_integer_ratio()
    microusd = numerator * MICROUSD_PER_USD // denominator
    if most is not None and microusd > most:
        raise Refusal(403, "ceiling_too_high", f"max_usd can be at most {format_usd(most)}.")
    return to_usd(microusd)
