"""`orchestrator fork`: one child of a session for each prompt, in parallel."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

import anyio

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.agent import Agent, check_count
from orchestrator.cli.arguments import (
    add_agent_arguments,
    add_ceiling_argument,
    read_stdin,
    recipe_from,
    warn_of_idle_wrap_up,
)
from orchestrator.cli.ids import SESSION_HELP, find_session
from orchestrator.cli.output import add_output_format, note, one_line, say, say_json
from orchestrator.cli.progress import with_progress
from orchestrator.cli.reopening import reopened, stopped_by_loss
from orchestrator.cli.run import check_ready, concerning
from orchestrator.cli.running import (
    add_drain_argument,
    answer_of,
    cost_of,
    ending_of,
    exit_code,
    print_warnings,
    run_with_orchestrator,
    settled,
    shared_ceiling,
    until_reported,
)
from orchestrator.cli.watching import watched
from orchestrator.events import OnEvent
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Ceiling, Result
from orchestrator.running import opening
from orchestrator.running.building import build_agent
from orchestrator.running.session import Session
from orchestrator.task_groups import ungrouped

MAX_PROMPTS = 100_000


def configure_fork(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=SESSION_HELP)
    parser.add_argument("prompts", nargs="*", default=[], metavar="PROMPT", help="with none, or -, the lines of stdin")
    add_ceiling_argument(parser, help="a ceiling on these forks together, inside the session's own")
    add_ceiling_argument(parser, "--max-usd-each", "a ceiling on each fork")
    parser.add_argument("--concurrency", type=int, metavar="N", help="default: as many as the ceiling has room for")
    history = parser.add_mutually_exclusive_group()
    history.add_argument("--fresh", action="store_true", help="share the session's ceiling but not its history")
    history.add_argument("--at", type=int, metavar="N", help="begin with only the session's first N messages")
    add_output_format(parser, "stream-json")
    add_drain_argument(parser)
    add_agent_arguments(parser)
    parser.set_defaults(handler=_fork, reserves_stdout=True)


def _fork(arguments: argparse.Namespace) -> int:
    check_count("--concurrency", arguments.concurrency)
    prompts = _read_prompts(arguments.prompts)
    warn_of_idle_wrap_up(arguments)

    async def fork(orch: Orchestrator) -> int:
        session_id = await find_session(orch, arguments.id)
        with concerning(session_id):
            parent = await _parent(orch, session_id, arguments)
            with until_reported():
                return await _fan_out(orch, parent, prompts, arguments)

    return run_with_orchestrator(fork, arguments.drain_seconds)


def _read_prompts(given: list[str]) -> list[str]:
    if not given and sys.stdin and sys.stdin.isatty():
        raise UsageError("Give one prompt for each fork, or pipe them in, one a line.")
    if given in ([], ["-"]):
        lines = (found[0] for found in re.finditer(r"[^\r\n]+", read_stdin()))
        given = list(islice(filter(str.strip, lines), MAX_PROMPTS + 1))
    if len(given) > MAX_PROMPTS:
        raise UsageError(f"fork takes at most {MAX_PROMPTS:,} prompts. Split the list.")
    for number, prompt in enumerate(given, 1):
        if prompt.strip() in ("", "-"):
            raise UsageError(f"Prompt {number} is empty. Write it; to read stdin, give - alone.")
    return [clean_text(prompt) for prompt in given]


async def _parent(orch: Orchestrator, session_id: str, arguments: argparse.Namespace) -> Session[Any, Any]:
    """A handle with the forks' agent. `orch.resume` would record that agent as the parent's own.

    With `--at`, it is a new fork that has only those messages.
    """
    agent = build_agent(recipe_from(arguments, await orch.recipe(session_id)))
    await check_ready(orch, agent)
    session = Session[Any, Any](await opening.borrow(orch.engine, session_id, agent))
    if arguments.at is None:
        return session
    earlier = await session.fork(at=arguments.at)
    if (kept := len(await earlier.messages())) < arguments.at:
        note(f"Message {arguments.at:,} can't be parted from what answers it, so the forks keep the first {kept:,}.")
    return earlier


async def _fan_out(
    orch: Orchestrator, session: Session[Any, Any], prompts: list[str], arguments: argparse.Namespace
) -> int:
    def fan_out(on_event: OnEvent | None) -> Awaitable[list[Result[Any]]]:
        return session.fan_out(
            prompts,
            max_usd=arguments.max_usd,
            max_usd_each=arguments.max_usd_each,
            concurrency=arguments.concurrency,
            fresh=arguments.fresh,
            on_event=on_event,
        )

    if arguments.output_format == "stream-json":
        results = await settled(orch, await watched(fan_out, say_json))
        say_json({"results": results, "type": "results"})
    else:
        results = await with_progress(orch, len(prompts), fan_out)
        while arguments.output_format == "text" and await reopened(orch.engine, results):
            stopped = [result.session_id for result in results if stopped_by_loss(result)]
            go_on = partial(_go_on, orch, session.agent, stopped, arguments.concurrency)
            later = await with_progress(orch, len(stopped), go_on)
            results = [later.get(result.session_id, result) for result in results]
        results = await settled(orch, results)
        if arguments.output_format == "json":
            say_json({"results": results})
        else:
            ceiling = await shared_ceiling(orch, results[0].session_id)
            _print_answers(prompts, results)
            _print_summary(session.id, results, ceiling)
    return 130 if orch.engine.interrupted else next(filter(None, map(exit_code, results)), 0)


async def _go_on(
    orch: Orchestrator, agent: Agent[Any, Any], forks: list[str], concurrency: int | None, on_event: OnEvent | None
) -> dict[str, Result[Any]]:
    """Run only these forks again. Repeating the fan-out would also give new turns to forks that hit their own
    limits."""
    waiting, results = iter(forks), {}

    async def work() -> None:
        for fork in waiting:
            results[fork] = await Session(await opening.borrow(orch.engine, fork, agent)).run(on_event=on_event)

    with ungrouped():
        async with anyio.create_task_group() as workers:
            for _ in range(min(len(forks), concurrency or len(forks), orch.engine.runs.room // 2)):
                workers.start_soon(work)
    return results


def _print_answers(prompts: Sequence[str], results: Sequence[Result[Any]]) -> None:
    for number, (prompt, result) in enumerate(zip(prompts, results, strict=True), 1):
        say(f"── {number}. {one_line(prompt, 72)}")
        say(f"   {ending_of(result)} · {cost_of(result)} · {result.session_id}")
        say(f"{answer}\n" if (answer := answer_of(result).strip("\n")) else "")


def _print_summary(session_id: str, results: Sequence[Result[Any]], ceiling: Ceiling | None) -> None:
    print_warnings(results)
    stopped: dict[str, list[Result[Any]]] = defaultdict(list)
    for result in results:
        if result.outcome != "completed":
            stopped[ending_of(result)].append(result)
    for ending, alike in stopped.items():
        note(f"{len(alike):,} {ending}{'. The first' if len(alike) > 1 else ''}: {alike[0].message}")
    known = f"${sum((result.known_usd for result in results), Decimal(0))}"
    cost = known if all(result.cost_status == "known" for result in results) else f"unknown, at least {known}"
    parts = [f"{len(results) - sum(map(len, stopped.values())):,} of {len(results):,} completed", f"cost {cost}"]
    if ceiling:
        parts.append(f"ceiling ${ceiling.max_usd}, {'closed' if ceiling.closed else f'${ceiling.left_usd} left'}")
    note(" · ".join([*parts, f"session {session_id}"]))
