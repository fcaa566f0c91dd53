"""`orchestrator worker`: runs jobs until it is told to stop."""

import argparse
import os
import signal
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import anyio

from actors.errors import UsageError
from orchestrator.agent import Agent, check_count
from orchestrator.cli.output import note
from orchestrator.cli.running import DRAIN_SECONDS
from orchestrator.cli.tracing import tracing_from_environment
from orchestrator.jobs.jobs import WORKER_CONCURRENCY
from orchestrator.orchestrator import Orchestrator
from orchestrator.recipes.recipe import Recipe
from orchestrator.running.building import build_agent
from orchestrator.task_groups import alongside


def configure_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--exit-when-idle", action="store_true", help="exit once no job is running and none can go on")
    add("--concurrency", type=int, default=WORKER_CONCURRENCY, metavar="N", help="items at once (default: %(default)s)")
    add(
        "--drain-seconds",
        type=float,
        default=DRAIN_SECONDS,
        metavar="N",
        help="how long SIGTERM waits for what is in flight (default: %(default)s)",
    )
    add(
        "--agent",
        action="append",
        default=[],
        metavar="[NAME=]MODULE:NAME",
        help="also run the jobs that a program submitted for an agent of this name (repeatable)",
    )
    add("--deps", metavar="MODULE:NAME", help="what tools get as `context.deps`, in jobs that name none")
    add("--temporal", metavar="ADDRESS", help="take work through the Temporal server at HOST:PORT")
    add("--task-queue", metavar="NAME", help="Temporal's task queue (default: one for each HMAC key)")
    parser.set_defaults(handler=_work)


def _work(arguments: argparse.Namespace) -> int:
    check_count("--concurrency", arguments.concurrency)
    deps = Recipe(deps=arguments.deps, deps_folder=os.getcwd()).load_deps()
    with tracing_from_environment() as tracing:
        orch = Orchestrator(drain_seconds=arguments.drain_seconds, tracer_provider=tracing)
        troubles = anyio.run(_run, orch, arguments, dict(map(_named_agent, arguments.agent)), deps)
    if not arguments.exit_when_idle:
        return 0
    for job_id, trouble in troubles.items():
        note(f"error: {job_id}: {trouble}")
    return 1 if troubles else 0


async def _run(
    orch: Orchestrator, arguments: argparse.Namespace, agents: dict[str, Agent[Any, Any]], deps: object
) -> dict[str, str]:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with orch, alongside(partial(_drain_on_signal, signals, orch, arguments.drain_seconds)):
            note(f"Working on the jobs in {orch.engine.record.location}.")
            try:
                troubles = await orch.jobs.work(
                    agents=agents,
                    deps=deps,
                    concurrency=arguments.concurrency,
                    until_idle=arguments.exit_when_idle,
                    temporal=arguments.temporal,
                    task_queue=arguments.task_queue,
                )
                return {} if orch.engine.draining.is_set() else troubles
            finally:
                await orch.drain()


async def _drain_on_signal(signals: AsyncIterator[int], orch: Orchestrator, seconds: float) -> None:
    """Unlike an interactive command, this lets tools finish too: one that is cut short is not run again."""
    await anext(signals)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(orch.drain)
        await orch.engine.draining.wait()
        note(f"Stopping. Waiting up to {seconds:g} s for what is in flight; a second signal stops waiting.")
        await anext(signals)
        await orch.engine.drain(0)


def _named_agent(given: str) -> tuple[str, Agent[Any, Any]]:
    name, equals, reference = given.rpartition("=")
    if equals and not name:
        raise UsageError(f"--agent takes NAME=MODULE:NAME or MODULE:NAME. Got {given!r}.")
    agent = build_agent(Recipe(agent=reference, import_folder=os.getcwd()))
    return name or agent.name or reference.rpartition(":")[2], agent
