"""`orchestrator context` and `orchestrator compact`: see what fills the window, and free some of it."""

import argparse
from dataclasses import replace
from typing import Any

from orchestrator.agent import Agent
from orchestrator.cli.arguments import add_agent_arguments, add_ceiling_argument, recipe_from
from orchestrator.cli.context_view import describe_context
from orchestrator.cli.ids import SESSION_HELP, find_session
from orchestrator.cli.output import add_output_format, say, say_json
from orchestrator.cli.run import check_ready, concerning
from orchestrator.cli.running import add_drain_argument, exit_code, print_result, run_with_orchestrator, settled
from orchestrator.cli.watching import Narrator, watched
from orchestrator.orchestrator import Orchestrator
from orchestrator.recipes.recipe import Recipe
from orchestrator.running import opening
from orchestrator.running.building import build_agent
from orchestrator.running.context_report import ContextReport, report_context


def configure_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", metavar="ID", help=f"{SESSION_HELP}; with none, a new session in -C DIR or here"
    )
    add_output_format(parser)
    add_agent_arguments(parser)
    parser.set_defaults(handler=_context, reserves_stdout=True)


def configure_compact(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=SESSION_HELP)
    add_ceiling_argument(parser, help="tighten the recorded ceiling; it can't be raised")
    add_output_format(parser)
    add_drain_argument(parser)
    add_agent_arguments(parser)
    parser.set_defaults(handler=_compact, reserves_stdout=True)


def _context(arguments: argparse.Namespace) -> int:
    async def show(orch: Orchestrator) -> int:
        report = await (orch.context(_new_agent(arguments)) if arguments.id is None else _of_session(orch, arguments))
        if arguments.output_format == "json":
            say_json(report)
        else:
            say(describe_context(report))
        return 0

    return run_with_orchestrator(show)


def _new_agent(arguments: argparse.Namespace) -> Agent[Any, Any]:
    if arguments.folder is None and not arguments.agent:
        arguments.folder = "."
    recipe = recipe_from(arguments)
    if recipe.model or recipe.agent:
        return build_agent(recipe)
    # A recipe insists on a model, and a folder's sources need none.
    return replace(build_agent(replace(recipe, model="none")), model="")


async def _of_session(orch: Orchestrator, arguments: argparse.Namespace) -> ContextReport:
    """Report a session's context. Flags show what a change would give, but unlike resuming, this records none."""
    row = await opening.find_row(orch.engine, await find_session(orch, arguments.id))
    recipe = recipe_from(arguments, await orch.recipe(row.id))
    agent = build_agent(Recipe(model=recipe.model) if recipe.needs_python else recipe)
    journal = await (await opening.borrow(orch.engine, row.id, agent)).current_journal()
    return await report_context(
        orch.engine, agent, journal.transcript, row.allowance_id, is_stand_in=recipe.needs_python
    )


def _compact(arguments: argparse.Namespace) -> int:
    async def compact(orch: Orchestrator) -> int:
        session_id = await find_session(orch, arguments.id)
        with concerning(session_id):
            agent = build_agent(recipe_from(arguments, await orch.recipe(session_id)))
            await check_ready(orch, agent, runs_tools=False)
            session = await orch.resume(session_id, agent, max_usd=arguments.max_usd)
            if arguments.output_format == "json":
                result = await session.compact()
            else:
                narrator = Narrator(typed=False, interrupted=orch.engine.draining.is_set)
                result = await watched(lambda take: session.compact(on_event=take), narrator)
            [result] = await settled(orch, [result])
        print_result(result, arguments.output_format)
        return exit_code(result)

    return run_with_orchestrator(compact, arguments.drain_seconds)
