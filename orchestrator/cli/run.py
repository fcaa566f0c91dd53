"""`orchestrator run` and `orchestrator resume`: one run of one session."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from actors.errors import OrchestratorError, UsageError
from orchestrator.agent import Agent
from orchestrator.cli.arguments import (
    add_agent_arguments,
    add_allowance_argument,
    add_ceiling_argument,
    add_prompt_argument,
    add_tag_argument,
    read_optional_prompt,
    read_prompt,
    recipe_from,
)
from orchestrator.cli.ids import SESSION_HELP, find_session
from orchestrator.cli.output import add_output_format, note, say_json
from orchestrator.cli.reopening import reopened
from orchestrator.cli.running import (
    add_drain_argument,
    exit_code,
    print_result,
    run_with_orchestrator,
    settled,
    until_reported,
)
from orchestrator.cli.watching import Narrator, watched
from orchestrator.events import Event, Finished
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Result
from orchestrator.running.building import build_agent
from orchestrator.running.deps import checked_deps
from orchestrator.running.prompts import PromptArg, check_prompt, checked_files
from orchestrator.running.session import Session
from orchestrator.running.target import connect


def configure_run(parser: argparse.ArgumentParser) -> None:
    add_prompt_argument(parser)
    add_ceiling_argument(parser)
    add_allowance_argument(parser)
    add_tag_argument(parser)
    parser.add_argument("--from", dest="history", metavar="ID", help="begin with that session's history and settings")
    _add_common(parser)
    parser.set_defaults(handler=_run)


def configure_resume(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=SESSION_HELP)
    add_prompt_argument(parser, "with none, a cut turn goes on, or the last answer is given again; - reads stdin")
    add_ceiling_argument(parser, help="tighten the recorded ceiling; it can't be raised")
    _add_common(parser)
    parser.set_defaults(handler=_resume)


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="goes with PROMPT (repeatable)")
    parser.add_argument("--document", action="append", default=[], metavar="FILE.pdf", help="likewise, for a PDF")
    add_output_format(parser, "stream-json")
    add_drain_argument(parser)
    add_agent_arguments(parser)
    parser.set_defaults(reserves_stdout=True)


def _run(arguments: argparse.Namespace) -> int:
    # Before stdin is read, so that a wrong flag doesn't wait for it.
    fresh = build_agent(recipe_from(arguments)) if arguments.history is None else None
    prompt = read_prompt(arguments) if fresh else read_optional_prompt(arguments)
    content = _with_files(prompt, arguments)

    async def run(orch: Orchestrator) -> int:
        history = None if fresh else await find_session(orch, arguments.history)
        agent = fresh or build_agent(recipe_from(arguments, await orch.recipe(history or "")))
        await check_ready(orch, agent)
        session = await start_session(orch, agent, arguments, history)
        return await _perform(orch, session, content, arguments.output_format)

    return run_with_orchestrator(run, arguments.drain_seconds)


def _resume(arguments: argparse.Namespace) -> int:
    prompt = read_optional_prompt(arguments)
    content = _with_files(prompt, arguments)

    async def resume(orch: Orchestrator) -> int:
        session_id = await find_session(orch, arguments.id)
        with concerning(session_id):
            agent = build_agent(recipe_from(arguments, await orch.recipe(session_id)))
        await check_ready(orch, agent, runs_tools=prompt is not None)
        session = await orch.resume(session_id, agent, max_usd=arguments.max_usd)
        if session.notice:
            note(session.notice)
        return await _perform(orch, session, content, arguments.output_format)

    return run_with_orchestrator(resume, arguments.drain_seconds)


async def start_session(
    orch: Orchestrator, agent: Agent[Any, Any], arguments: argparse.Namespace, history: str | None
) -> Session[Any, Any]:
    allowance = None if arguments.allowance is None else await orch.allowance(arguments.allowance)
    tags = arguments.tags or None
    return await orch.start(agent, max_usd=arguments.max_usd, allowance=allowance, history=history, tags=tags)


async def check_ready(orch: Orchestrator, agent: Agent[Any, Any], *, runs_tools: bool = True) -> None:
    """Find a wrong model, a missing key or deps, or a broken tool before a session is made or its settings change."""
    engine, summariser = orch.engine, agent.compaction.model
    for model in (*agent.models, *([agent.related(summariser)] if summariser else [])):
        connect(engine.adapters, model)
    resolved = await engine.toolbox.resolve(agent)
    if runs_tools:
        checked_deps(agent, resolved, None)


@contextmanager
def concerning(session_id: str) -> Iterator[None]:
    """An error that ends the command then names the session that has the work so far."""
    try:
        yield
    except OrchestratorError as error:
        vars(error)["session_id"] = session_id
        raise


def _with_files(prompt: str | None, arguments: argparse.Namespace) -> PromptArg | None:
    """Add the --image and --document files to the prompt. They are read now, so that a bad one makes no session."""
    if prompt is None and (arguments.image or arguments.document):
        raise UsageError(f"--{'image' if arguments.image else 'document'} goes with a prompt. Give one.")
    if prompt is None:
        return None
    check_prompt(prompt)
    return [*files, prompt] if (files := checked_files(arguments.image, arguments.document)) else prompt


async def _perform(orch: Orchestrator, session: Session[Any, Any], prompt: PromptArg | None, output_format: str) -> int:
    engine = orch.engine

    async def run(prompt: PromptArg | None) -> tuple[Result[Any], bool]:
        """The result, and whether its text is on the screen already."""
        if output_format == "json":
            return await session.run(prompt), False
        narrator = Narrator(typed=session.agent.output is not None, interrupted=lambda: engine.interrupted)
        show = narrator if output_format == "text" else _stream
        result = await watched(lambda take: session.run(prompt, on_event=take), show)
        narrator.end_text()
        return result, narrator.streamed

    with concerning(session.id), until_reported():
        result, streamed = await run(prompt)
        while output_format == "text" and await reopened(engine, [result]):
            result, streamed = await run(None)
        [result] = await settled(orch, [result])
        print_result(result, output_format, streamed=streamed)
    return exit_code(result)


def _stream(event: Event) -> None:
    if not isinstance(event, Finished):  # That one waits for the last request's usage.
        say_json(event)
