"""Tenants' conversations over HTTP, and what their clients saw."""

import json
import random
import secrets
from dataclasses import dataclass, field
from decimal import Decimal

import httpx2

from benchmarks.faults.provider import answer_to, invoice_usd

_TRIES = 8
_PATIENCE_SECONDS = 120


@dataclass
class SessionLog:
    """One session: the requests that the provider got during its runs, and whether it closed."""

    id: str
    max_usd: Decimal | None
    attempts: list = field(default_factory=list)
    was_interrupted: bool = False
    ending: str | None = None  # The outcome with which its own ceiling stopped it.


@dataclass
class TenantLog:
    """One tenant: its sessions, and how each of its messages ended."""

    number: int
    limit_usd: Decimal
    is_tight: bool
    sessions: list = field(default_factory=list)
    answered: int = 0
    spent: int = 0
    unanswered: list = field(default_factory=list)  # Why, for each message that is neither of those.
    interruptions: int = 0
    invoice_when_spent_usd: Decimal | None = None
    spending: dict | None = None  # The service's last word on its cost.


class Client:
    """One tenant's connection. It sends each request to any worker that is up, as a load balancer would."""

    def __init__(self, http, workers, tenant, script):
        self._http, self._workers, self._tenant, self._script = http, workers, tenant, script
        self._session = self._terms = None

    async def begin(self, offer, max_usd):
        self._terms = {"agent": offer, "max_usd": max_usd}
        await self._open()

    async def say(self, prompt):
        tenant, body = self._tenant, {"prompt": prompt}
        for _ in range(_TRIES):
            session, seen = self._session, self._script.by_prompt[prompt]
            earlier = len(seen)
            run = await self.call("POST", f"/sessions/{session.id}/runs", **body)
            session.attempts += seen[earlier:]
            if (result := run["result"]) is None:
                if run["error"]["code"] != "interrupted":
                    return tenant.unanswered.append(f"aborted as {run['error']['code']}")
                session.was_interrupted = True
                tenant.interruptions += 1
                body = {"prompt": prompt}  # The worker may have died before it stored this.
            elif result["outcome"] == "completed" and result["text"] == answer_to(prompt):
                tenant.answered += 1
                return None
            elif result["stopped_by"] == session.id:
                session.ending = result["outcome"]
                await self._open(history=session.id)
                body = {} if result["outcome"] == "cost_unknown" and not session.was_interrupted else {"prompt": prompt}
            elif result["outcome"] == "budget_exhausted":
                if not tenant.spent:
                    tenant.invoice_when_spent_usd = invoice_usd(self._script.of_tenant(tenant.number))
                tenant.spent += 1
                return None
            else:
                if session.max_usd and await self._is_closed():  # A closed allowance is named in its place.
                    session.ending = "cost_unknown"
                return tenant.unanswered.append(f"{result['outcome']} ({result['reason'] or result['text']})")
        return tenant.unanswered.append(f"not answered in {_TRIES} runs")

    async def call(self, method, path, **body):
        """A request that the kill cuts off is repeated with the same key."""
        options = {"json": {**body, "key": secrets.token_hex(8)}} if method == "POST" else {}
        options |= {"headers": {"x-tenant": str(self._tenant.number)}, "timeout": _PATIENCE_SECONDS}
        for _ in range(_TRIES):
            worker = random.choice([worker for worker in self._workers if worker.is_up])
            try:
                response = await self._http.request(method, worker.url + path, **options)
            except (httpx2.NetworkError, httpx2.RemoteProtocolError):
                if worker.is_up:
                    worker.check_alive()
                continue
            if not response.is_success:
                raise RuntimeError(f"{method} {path} was answered with {response.status_code}: {response.text}")
            return json.loads(response.text, parse_float=Decimal)
        raise RuntimeError(f"{method} {path} was cut off {_TRIES} times.")

    async def _is_closed(self):
        return (await self.call("GET", f"/sessions/{self._session.id}"))["ceilings"][0]["closed"] is not None

    async def _open(self, **body):
        max_usd = self._terms["max_usd"]
        view = await self.call("POST", "/sessions", **self._terms, **body)
        self._session = SessionLog(view["id"], max_usd and Decimal(max_usd))
        self._tenant.sessions.append(self._session)
