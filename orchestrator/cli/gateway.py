"""`orchestrator gateway`: other programs' requests to providers, under allowances, for whoever has an API key."""

import argparse
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import anyio

from actors.errors import UsageError
from orchestrator.admin.gateway_service import GatewayService
from orchestrator.admin.metrics.tally import Tally
from orchestrator.admin.tokens import TOKEN_VARIABLE, Token
from orchestrator.cli.gateway_workers import WORKER_FLAG, Workers, follow_supervisor, inherited
from orchestrator.cli.listening import add_address_arguments, announce, listen, take_operator_token
from orchestrator.cli.output import add_output_format
from orchestrator.cli.running import add_drain_argument, run_with_orchestrator, until_reported
from orchestrator.gateway.proxy import DEFAULT_OUTPUT_TOKENS, DEFAULT_WAIT_SECONDS
from orchestrator.machine import descriptor_limit
from orchestrator.orchestrator import Orchestrator
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.routes import is_loopback
from orchestrator.task_groups import alongside

MAX_WORKERS = 64

_DESCRIPTORS = 65_536
_FOR_WORKERS = ("max_output_tokens", "wait_seconds", "drain_seconds")


def configure_gateway(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_address_arguments(parser, 8421)
    add("--workers", type=int, default=1, metavar="N", help="processes that share the port (default: 1)")
    cap_help = f"the cap for a request that has none (default: {DEFAULT_OUTPUT_TOKENS})"
    add("--max-output-tokens", type=int, metavar="N", help=cap_help)
    wait_help = f"how long a request may wait for room (default: {DEFAULT_WAIT_SECONDS:g})"
    add("--wait-seconds", type=float, metavar="N", help=wait_help)
    add_drain_argument(parser)
    add_output_format(parser)
    add(WORKER_FLAG, help=argparse.SUPPRESS)
    parser.set_defaults(handler=_gateway)


def _gateway(arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.workers <= MAX_WORKERS:
        raise UsageError(f"--workers takes a number from 1 to {MAX_WORKERS}. One for each core is enough.")
    if not arguments.as_worker:
        _check_no_loop(arguments.host, arguments.port)
    token, token_place = take_operator_token()
    _allow_more_descriptors()

    def service_of(orch: Orchestrator, tallies: Sequence[Tally] = ()) -> GatewayService:
        limits = {"max_output_tokens": arguments.max_output_tokens, "wait_seconds": arguments.wait_seconds}
        return GatewayService(orch.engine, Token(token), tallies, **limits)

    def say_where(listener: socket.socket) -> None:
        terms = (
            "Clients need an API key: orchestrator api-keys create NAME --allowance KEY\n"
            f"The bearer token for /metrics is in {token_place}."
        )
        announce(listener, token_place, terms, arguments.output_format)

    async def serve_alone(orch: Orchestrator) -> int:
        service = service_of(orch)
        with listen(arguments.host, arguments.port) as listener, until_reported():
            say_where(listener)
            await service.serve(listener)
        return 0

    async def serve_as_worker(orch: Orchestrator) -> int:
        listener, tallies = inherited(arguments.as_worker)
        service = service_of(orch, tallies)
        with listener, until_reported():
            async with alongside(partial(follow_supervisor, orch)):
                await service.serve(listener)
        return 0

    async def supervise() -> None:
        async with Orchestrator(drain_seconds=arguments.drain_seconds) as orch:
            service_of(orch)  # So that a bad setting or record is reported once, and not by each worker.
        given = {name: value for name in _FOR_WORKERS if (value := getattr(arguments, name)) is not None}
        words = ["gateway", *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())]
        with listen(arguments.host, arguments.port) as listener:
            await Workers(arguments.workers, listener, words, {TOKEN_VARIABLE: token}).run(partial(say_where, listener))

    with suppress(KeyboardInterrupt):  # A signal is how a server ends.
        if arguments.workers > 1:
            anyio.run(supervise)
        else:
            serve = serve_as_worker if arguments.as_worker else serve_alone
            run_with_orchestrator(serve, arguments.drain_seconds, is_service=True, has_tools=False)
    return 0


def _check_no_loop(host: str, port: int) -> None:
    """A shell that has run a client may still have its variables, and the gateway would then call itself."""
    for variable in (variable for preset in PRESETS.values() for variable in preset.url_variables):
        try:
            url = urlsplit(given := os.environ.get(variable, "").strip())
            is_ours = url.port == port and (is_loopback(given) or url.hostname == host.strip("[] "))
        except ValueError:  # The first request to that provider says what is wrong with its URL.
            continue
        if is_ours:
            raise UsageError(
                f"{variable} leads to this gateway itself. Unset it, or give the provider's URL. "
                "Only clients are pointed at the gateway."
            )


def _allow_more_descriptors() -> None:
    """Raise the limit on descriptors. A request takes two, and a shell's usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if most == resource.RLIM_INFINITY else min(most, _DESCRIPTORS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, descriptor_limit()), most))
