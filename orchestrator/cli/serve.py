"""`orchestrator serve`: agents over HTTP, behind a bearer token, and a worker for jobs."""

import argparse
import socket
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from actors.budget.entries import Period
from actors.errors import UsageError
from orchestrator.agent import Agent
from orchestrator.cli.arguments import add_agent_arguments, add_ceiling_argument, dollars_argument, recipe_from
from orchestrator.cli.listening import add_address_arguments, announce, listen, take_operator_token
from orchestrator.cli.output import add_output_format
from orchestrator.cli.running import add_drain_argument, run_with_orchestrator
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.jobs.submitting import check_cards
from orchestrator.orchestrator import Orchestrator
from orchestrator.record import sessions
from orchestrator.record.sql import Sql
from orchestrator.running.building import build_agent

if TYPE_CHECKING:
    from orchestrator.server import Service

_CALLER = "operator"
_LAST_WORDS_SECONDS = 5
_POLL_SECONDS = 0.02
# Longer than clients and load balancers keep an idle connection, so that none is closed under a request.
_KEEP_ALIVE_SECONDS = 125


def configure_serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_address_arguments(parser, 8420)
    add("--offer", action="append", default=[], metavar="NAME=MODULE:NAME", help="a named agent (repeatable)")
    ceiling_help = "the highest ceiling of one session or job (default: 1.00); none leaves only the allowance"
    add("--max-usd", type=_ceiling, metavar="USD", help=ceiling_help)
    add_ceiling_argument(parser, "--job-max-usd", "the most that a job may cost with its top-ups (default: --max-usd)")
    add_ceiling_argument(parser, "--allowance", "what clients may spend a period (default: 20.00, or less as before)")
    add("--period", type=str.lower, choices=["month", "day"], help="in UTC (default: month, or day as before)")
    loss_help = "what a lost request does to the allowance (default: count it at its bound, or close as before)"
    add("--on-loss", type=str.lower, choices=["count", "close"], help=loss_help)
    add("--no-jobs", action="store_true", help="take jobs, but leave running them to other workers")
    add_drain_argument(parser)
    add_output_format(parser)
    add_agent_arguments(parser)
    parser.set_defaults(handler=_serve, max_usd="1.00")


def _ceiling(text: str) -> str | None:
    return None if text.strip().lower() == "none" else dollars_argument(text)


def _serve(arguments: argparse.Namespace) -> int:
    from orchestrator.server import Caller, Offer, Service, bearer_tokens
    from orchestrator.server.allowances import DEFAULT_ALLOWANCE, allowance_of

    token, token_place = take_operator_token()
    agents = _agents(arguments)
    allowance = DEFAULT_ALLOWANCE if arguments.allowance is None else arguments.allowance
    # There is only one caller, so it is trusted and shares everything.
    offer = partial(Offer, max_usd=arguments.max_usd, job_max_usd=arguments.job_max_usd, trust="operator", shared=True)

    async def command(orch: Orchestrator) -> int:
        orch.engine.secrets.append(token)
        for agent in agents.values():
            check_cards(orch.engine.adapters, agent, has_ceiling=True)
        period = arguments.period or await _recorded_period(orch)
        service = Service(
            {name: offer(agent) for name, agent in agents.items()},
            authenticate=bearer_tokens({token: Caller(_CALLER, may_approve=True)}),
            orchestrator=orch,
            allowance=allowance,
            period=period,
            on_loss=arguments.on_loss,
            run_jobs=not arguments.no_jobs,
            metrics_token=token,
        )
        with listen(arguments.host, arguments.port) as listener:
            async with service.lifespan():
                ceiling = await (await allowance_of(orch, _CALLER, allowance, period, arguments.on_loss)).ceiling()
                terms = f"The bearer token is in {token_place}. Clients may spend ${ceiling.max_usd} a {period}."
                announce(listener, token_place, terms, arguments.output_format)
                await _serve_until_drained(service, listener)
        return 0

    try:
        return run_with_orchestrator(command, arguments.drain_seconds, is_service=True)
    except KeyboardInterrupt:  # A signal is how a server ends.
        return 0


async def _recorded_period(orch: Orchestrator) -> Period:
    """The period that the record already uses. Each has its own allowance, so another would start a second one."""
    from orchestrator.server.allowances import allowance_key

    def has_allowance(period: Period, sql: Sql) -> bool:
        return sessions.has_ledger(sql, ALLOWANCE_PREFIX + allowance_key(_CALLER, period))

    is_daily = await orch.engine.record.read(lambda sql: has_allowance("day", sql) and not has_allowance("month", sql))
    return "day" if is_daily else "month"


def _agents(arguments: argparse.Namespace) -> dict[str, Agent[Any, Any]]:
    agents = {}
    if arguments.agent or not arguments.offer:
        agent = build_agent(recipe_from(arguments))
        agents[agent.name or "default"] = agent
    for offer in arguments.offer:
        name, _, reference = (part.strip() for part in offer.partition("="))
        if not (name and reference):
            raise UsageError(f"--offer takes NAME=MODULE:NAME, such as support=app.agents:support. Got {offer!r}.")
        if name in agents:
            raise UsageError(f"Two agents are named {name}. Give each a name of its own.")
        agents[name] = build_agent(recipe_from(argparse.Namespace(**vars(arguments) | {"agent": reference})))
    return agents


async def _serve_until_drained(service: "Service", listener: socket.socket) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        """A uvicorn server that leaves signals to the command."""

        def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
            return nullcontext()  # The command has them.

    config = uvicorn.Config(
        service,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = Server(config)

    async def serve() -> None:
        with anyio.CancelScope(shield=True):
            await server.serve([listener])

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        try:
            await service.orchestrator.engine.draining.wait()
            server.should_exit = True
            await service.orchestrator.engine.runs.wait_until_none()
            with anyio.CancelScope(shield=True):
                await _last_words(service, server.server_state.connections)
        finally:
            server.should_exit = True
            for connection in list(server.server_state.connections):
                connection.transport.abort()


async def _last_words(service: "Service", connections: Collection[object]) -> None:
    """Wait for each connection to get its run's last event and close. A stall here or in the record isn't counted."""
    waited_seconds = 0.0
    while connections and waited_seconds < _LAST_WORDS_SECONDS:
        await anyio.sleep(_POLL_SECONDS)
        if not service.has_ending_to_show:
            waited_seconds += _POLL_SECONDS
