"""`orchestrator worker`: runs jobs until it is told to stop."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any, cast

from actors.errors import UsageError
from orchestrator.admin.tokens import Token
from orchestrator.agent import Agent, check_count
from orchestrator.cli.listening import LOOPBACK, listen, take_operator_token, url_of, warn_if_open
from orchestrator.cli.output import note
from orchestrator.cli.running import add_drain_argument, run_with_orchestrator, until_reported
from orchestrator.clock import moment
from orchestrator.jobs.jobs import WORKER_CONCURRENCY
from orchestrator.jobs.stop_caller import OnStop, check_on_stop
from orchestrator.orchestrator import Orchestrator
from orchestrator.plurals import plural
from orchestrator.recipes.named_code import import_named
from orchestrator.recipes.recipe import Recipe
from orchestrator.record.jobs.backlog import count_due_later
from orchestrator.running.building import build_agent
from orchestrator.task_groups import alongside


def configure_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--exit-when-idle", action="store_true", help="exit once no job is running and none can go on now")
    add("--concurrency", type=int, default=WORKER_CONCURRENCY, metavar="N", help="items at once (default: %(default)s)")
    add_drain_argument(parser)
    add(
        "--agent",
        action="append",
        default=[],
        metavar="[NAME=]MODULE:NAME",
        help="also run the jobs that a program submitted for an agent of this name (repeatable)",
    )
    add("--deps", metavar="MODULE:NAME", help="what tools get as `context.deps`, in jobs that name none")
    add("--on-stop", metavar="MODULE:NAME", help="a function that is given each job that ends or needs a person")
    add("--temporal", metavar="ADDRESS", help="take work through the Temporal server at HOST:PORT")
    add("--task-queue", metavar="NAME", help="Temporal's task queue (default: one for each HMAC key)")
    add("--metrics-port", type=int, metavar="N", help="serve /metrics there, behind the token that `serve` has")
    add("--metrics-host", metavar="ADDRESS", help=f"default: {LOOPBACK}")
    parser.set_defaults(handler=_work)


def _work(arguments: argparse.Namespace) -> int:
    check_count("--concurrency", arguments.concurrency)
    if arguments.metrics_host is not None and arguments.metrics_port is None:
        raise UsageError("--metrics-host applies only with --metrics-port. Give that too.")
    token = None if arguments.metrics_port is None else take_operator_token()
    deps = Recipe(deps=arguments.deps, deps_folder=os.getcwd()).load_deps()
    agents = dict(map(_named_agent, arguments.agent))
    on_stop = None if arguments.on_stop is None else _named_function(arguments.on_stop)

    async def work(orch: Orchestrator) -> int:
        note(f"Working on the jobs in {orch.engine.record.location}.")
        with until_reported():  # Leaving Temporal takes a moment after the drain.
            async with _serving_metrics(orch, arguments, *token) if token else nullcontext():
                troubles = await orch.jobs.work(
                    agents=agents,
                    deps=deps,
                    concurrency=arguments.concurrency,
                    until_idle=arguments.exit_when_idle,
                    temporal=arguments.temporal,
                    task_queue=arguments.task_queue,
                    on_stop=on_stop,
                )
        if orch.engine.draining.is_set():
            return 0
        count, first_ms = await orch.engine.record.read(partial(count_due_later, now_ms=orch.engine.clock.now_ms()))
        if count:
            jobs = plural(count, "job starts", "jobs start")
            note(
                f"{jobs} later, from {moment(first_ms):%Y-%m-%d %H:%M:%S} UTC. Run a worker then, or leave one running."
            )
        for job_id, trouble in troubles.items():
            note(f"error: {job_id}: {trouble}")
        return 1 if troubles else 0

    try:
        return run_with_orchestrator(work, arguments.drain_seconds, is_service=True)
    except KeyboardInterrupt:  # A signal is how a worker ends.
        return 0


@asynccontextmanager
async def _serving_metrics(
    orch: Orchestrator, arguments: argparse.Namespace, token: str, token_place: str
) -> AsyncIterator[None]:
    from orchestrator.admin.metrics.endpoint import metrics_server
    from orchestrator.admin.metrics.page import check_installed

    check_installed()
    orch.engine.secrets.append(token)
    server = metrics_server(orch.engine, Token(token))
    host = LOOPBACK if arguments.metrics_host is None else arguments.metrics_host
    with listen(host, arguments.metrics_port, ("--metrics-host", "--metrics-port")) as listener:
        warn_if_open(listener)
        note(f"Metrics are at {url_of(listener)}/metrics, behind the bearer token in {token_place}.")
        async with alongside(partial(server.serve, listener)):
            yield


def _named_function(reference: str) -> OnStop:
    function = import_named("--on-stop", reference, os.getcwd())
    check_on_stop(False if function is None else function, "--on-stop")
    return cast(OnStop, function)


def _named_agent(given: str) -> tuple[str, Agent[Any, Any]]:
    name, equals, reference = given.rpartition("=")
    if equals and not name:
        raise UsageError(f"--agent takes NAME=MODULE:NAME or MODULE:NAME. Got {given!r}.")
    agent = build_agent(Recipe(agent=reference, import_folder=os.getcwd()))
    return name or agent.name or reference.rpartition(":")[2], agent
