"""The ASGI app: its lifetime, and the checks that every request passes."""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from actors.budget.client import check_allowance
from actors.budget.entries import OnLoss, Period
from actors.errors import UsageError
from actors.money import Dollars, parse_usd
from orchestrator import log
from orchestrator.agent import Agent
from orchestrator.ids import check_key
from orchestrator.jobs.runner import DepsFor
from orchestrator.jobs.stop_caller import OnStop, calling, check_on_stop
from orchestrator.orchestrator import Orchestrator
from orchestrator.running.allowance import Allowance, check_parent
from orchestrator.server.allowances import DEFAULT_ALLOWANCE
from orchestrator.server.bodies import Body, read_body, read_query
from orchestrator.server.chat.posts import ChatPost, Post, read_post
from orchestrator.server.file_memory import FileMemory
from orchestrator.server.health import card_warnings
from orchestrator.server.job_watcher import JobWatcher
from orchestrator.server.metrics import MetricsEndpoint
from orchestrator.server.openapi import describe
from orchestrator.server.operations import OPERATIONS, Operation
from orchestrator.server.policy import Authenticate, Caller, Limits, Offer
from orchestrator.server.purger import Purger
from orchestrator.server.quota import Quota, stored_bytes
from orchestrator.server.refusals import RETRY_SOON, Failure, Refusal, refusal_for, shutting_down
from orchestrator.server.relay import Relay
from orchestrator.server.request_context import Policy, RequestContext, json_response, root_path
from orchestrator.server.views import Health

_NO_LIFESPAN = (
    "The service has not been started, as a mounted app gets no lifespan of its own. "
    "Give the host `lifespan=service.lifespan`, or put `async with service.lifespan():` in the host's."
)


class Service:
    """An ASGI app. When it is mounted, give the host `lifespan=service.lifespan`.

    `authenticate` takes the request and gives the `Caller`, or None. A caller with no allowance of its own may spend
    `allowance` in each `period`: by default $20, or its recorded limit if that is lower. Such an allowance counts a
    lost request at its bound, unless it was recorded as closing; `on_loss` sets that for all of them.
    They are kept under `parent`, an allowance or its key, unless a caller names another.
    `orchestrator` is opened and closed with the service, unless it is open already.
    With `run_jobs` the service is a worker too, and `await job_deps(caller_id)` gives a job's tools their deps.
    `on_job_stop(job)`, sync or async, is called at least once whenever a job ends or needs a person.
    With a `metrics_token`, `/metrics` answers whoever sends that as a bearer token.
    """

    def __init__(
        self,
        agents: Mapping[str, Agent[Any, Any] | Offer],
        *,
        authenticate: Authenticate,
        orchestrator: Orchestrator | None = None,
        allowance: Dollars = DEFAULT_ALLOWANCE,
        period: Period | None = "month",
        on_loss: OnLoss | None = None,
        parent: Allowance | str | None = None,
        limits: Limits | None = None,
        run_jobs: bool = True,
        job_deps: DepsFor | None = None,
        on_job_stop: OnStop | None = None,
        metrics_token: str | None = None,
    ) -> None:
        if not (isinstance(agents, Mapping) and agents):
            raise UsageError("Name the agents that clients may pick, as in Service({'support': agent}, ...).")
        for name in agents:
            check_key(name)
        if not callable(authenticate):
            raise UsageError("authenticate must be a function from the request to a Caller, such as bearer_tokens().")
        check_allowance(period, on_loss)
        check_parent(parent)
        check_on_stop(on_job_stop, "on_job_stop")
        parse_usd(allowance, "allowance")
        offers = {name: each if isinstance(each, Offer) else Offer(each) for name, each in agents.items()}
        self.orchestrator = orchestrator or Orchestrator()
        self.policy = Policy(
            offers, allowance, period, on_loss, parent, limits or Limits(), run_jobs and job_deps is None
        )
        self._run_jobs = run_jobs
        self._job_deps = job_deps
        self._on_job_stop = on_job_stop
        self._authenticate = authenticate
        self._threads = anyio.CapacityLimiter(40)  # Its own, so that slow tools keep no one from signing in.
        self._relay: Relay | None = None
        self._has_started = False
        self._requests: Counter[str] = Counter()
        self._quota = Quota(self.policy.limits.daily_bytes_per_caller)
        self._file_memory = FileMemory()
        self._metrics = MetricsEndpoint(metrics_token)
        endpoints: dict[str, dict[str, ASGIApp]] = {
            "/health": dict.fromkeys(("GET", "HEAD"), _public(self._health)),
            "/metrics": {"GET": self._show_metrics},
            "/openapi.json": {"GET": _public(lambda request: describe(root_path(request)))},
        }
        for operation in OPERATIONS:
            endpoints.setdefault(operation.path, {})[operation.method] = partial(self._answer, operation)
        routes = [Route(path, _ByMethod(methods)) for path, methods in endpoints.items()]
        self._router = Router(routes, redirect_slashes=False, default=_no_such_path, lifespan=self.lifespan)

    @property
    def has_ending_to_show(self) -> bool:
        """Whether a run has ended, and its clients have yet to be told."""
        return self._relay is not None and self._relay.has_ending_to_show

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """Run the service for the block. Leaving drains the orchestrator: what is in flight is booked, and what is cut
        short can be continued."""
        if self._relay:
            raise UsageError("This service has been started already. Enter its lifespan once.")
        async with AsyncExitStack() as stack:
            if not self.orchestrator.is_open:
                await stack.enter_async_context(self.orchestrator)
            self._relay = relay = Relay(self.orchestrator.engine, self.policy.limits)
            self._metrics.start(self.orchestrator.engine)
            self._purger = Purger(self.orchestrator.engine.record)
            self.orchestrator.engine.tasks().start_soon(self._purger.run)
            self._jobs = JobWatcher(self.orchestrator.engine, self.policy.offers)
            self._has_started = True
            worker_ended = anyio.Event()
            self.orchestrator.engine.tasks().start_soon(self._work, worker_ended)
            try:
                yield
            finally:
                with anyio.CancelScope(shield=True):
                    try:
                        await self.orchestrator.drain()
                    finally:
                        await relay.aclose()
                        await worker_ended.wait()
                        await self._purger.aclose()
                        self._relay = None

    async def _work(self, ended: anyio.Event) -> None:
        agents = {name: offer.agent for name, offer in self.policy.offers.items() if isinstance(offer.agent, Agent)}
        try:
            with anyio.CancelScope(shield=True):  # Draining ends it.
                if self._run_jobs:
                    await self.orchestrator.jobs.work(agents=agents, deps_for=self._job_deps, on_stop=self._on_job_stop)
                elif self._on_job_stop:
                    async with calling(self.orchestrator.engine, self._on_job_stop, {}):
                        await self.orchestrator.engine.draining.wait()
        finally:
            ended.set()

    def _started(self, *, for_new_work: bool) -> Relay:
        if not self._has_started:
            log.warn("service_not_started", fix=_NO_LIFESPAN)
            raise Refusal(503, "not_started", _NO_LIFESPAN, RETRY_SOON)
        if self._relay is None or (for_new_work and self.orchestrator.engine.draining.is_set()):
            raise shutting_down()
        return self._relay

    def _health(self, request: Request) -> Health:
        self._started(for_new_work=True)
        return Health(warnings=card_warnings(self.orchestrator.engine.adapters, self.policy.offers.values()))

    async def _answer(self, operation: Operation, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller = None
        try:
            try:
                relay = self._started(for_new_work=operation.starts_work)
                caller = self._count(await self._identify(request))
                parts = (self.orchestrator, relay, self._purger, self._file_memory, self._quota, self._jobs)
                response = await self._handle(operation, RequestContext(request, caller, self.policy, *parts))
            except ClientDisconnect:
                return
            except Exception as error:
                response = self._refuse(error)
            await response(scope, receive, send)
        finally:
            if caller:
                self._requests[caller.id] -= 1
                if not self._requests[caller.id]:
                    del self._requests[caller.id]

    def _refuse(self, error: Exception) -> Response:
        """Answer an error. Inside `_answer`, the frame would form a cycle with the refusal and keep the request's
        body."""
        self._metrics.refused(refusal := refusal_for(error))
        return _refused(refusal)

    async def _show_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._started(for_new_work=False)
            response = await self._metrics.respond(Request(scope))
        except Refusal as refusal:
            response = _refused(refusal)
        await response(scope, receive, send)

    async def _handle(self, operation: Operation, context: RequestContext) -> Response:
        if operation.takes is None:
            return await operation.handle(context)
        if issubclass(operation.takes, Body):
            with self._file_memory.share(context.caller.id, self.policy.limits) as take:
                body: Body | Post
                if operation.takes is ChatPost:
                    body = await read_post(context.request, self.policy.limits, take)
                else:
                    body = await read_body(context.request, operation.takes, self.policy.limits, take)
                if operation.starts_work:
                    context.charge(stored_bytes(body))
                return await operation.handle(context, body)
        return await operation.handle(context, read_query(context.request, operation.takes))

    async def _identify(self, request: Request) -> Caller:
        caller: object
        if inspect.iscoroutinefunction(self._authenticate):
            caller = self._authenticate(request)
        else:
            caller = await anyio.to_thread.run_sync(self._authenticate, request, limiter=self._threads)
        if inspect.isawaitable(caller):
            caller = await caller
        if caller is None:
            raise Refusal(401, "unauthenticated", "Send valid credentials.", {"WWW-Authenticate": "Bearer"})
        if not isinstance(caller, Caller):
            raise UsageError(f"authenticate must give a Caller or None. It gave a {type(caller).__name__}.")
        return caller

    def _count(self, caller: Caller) -> Caller:
        if self._requests[caller.id] >= (most := self.policy.limits.requests_per_caller):
            raise Refusal(429, "too_many_requests", f"You have {most:,} requests open. Close some.", RETRY_SOON)
        self._requests[caller.id] += 1
        return caller


class _ByMethod:
    """One path's endpoints together, so that a 405 is JSON and lists them all."""

    def __init__(self, apps: Mapping[str, ASGIApp]) -> None:
        self._apps = apps

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (app := self._apps.get(scope["method"])) is None:
            allowed = ", ".join(self._apps)
            app = _refused(Refusal(405, "method_not_allowed", f"This path takes {allowed}.", {"Allow": allowed}))
        await app(scope, receive, send)


def _public(view: Callable[[Request], object]) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(view(Request(scope)))
        except Refusal as refusal:
            response = _refused(refusal)
        await response(scope, receive, send)

    return answer


async def _no_such_path(scope: Scope, receive: Receive, send: Send) -> None:
    missing = _refused(Refusal(404, "not_found", "There is no such path. openapi.json lists them."))
    await (missing if scope["type"] == "http" else WebSocketClose())(scope, receive, send)


def _refused(error: Exception) -> Response:
    refusal = refusal_for(error)
    return json_response(Failure(refusal.problem), refusal.status, refusal.headers)
