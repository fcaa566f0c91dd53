"""`orchestrator show`: a session's transcript, with those of its sub-agents."""

import argparse
from dataclasses import replace
from functools import partial

from actors.budget.accounts import Statement
from actors.errors import UsageError
from orchestrator.cli.ids import find_session
from orchestrator.cli.output import add_output_format, say_json_list, say_styled
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.cli.show_views import TreeText
from orchestrator.cli.transcripts import Shown, read_tree
from orchestrator.clock import moment
from orchestrator.jobs.status import describe
from orchestrator.orchestrator import Orchestrator
from orchestrator.record.jobs import rows
from orchestrator.result import cost_fields


def configure_show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a session's or a job's id, or a unique beginning of it")
    parser.add_argument(
        "--depth", type=int, metavar="N", help="levels of sub-agents to print; 0 only lists them (default: all)"
    )
    parser.add_argument("--full", action="store_true", help="don't shorten tools' arguments, results and diffs")
    add_output_format(parser)
    parser.set_defaults(handler=_show)


def _show(arguments: argparse.Namespace) -> int:
    if (arguments.depth or 0) < 0:
        raise UsageError(f"--depth must be 0 or more. Got {arguments.depth}.")

    async def show(orch: Orchestrator) -> int:
        top = await find_session(orch, arguments.id, or_job=True)
        tree = await orch.engine.record.read(partial(read_tree, session_id=top, max_depth=arguments.depth))
        await _take_jobs_state(orch, tree[top])
        accounts = [(each.listed.row.tree, session_id) for session_id, each in tree.items()]
        statements = dict(zip(tree, await orch.engine.budget.statements(accounts), strict=True))
        if arguments.output_format == "json":
            say_json_list({"session_id": top}, "sessions", map(_as_json, tree.values(), statements.values()))
        else:
            say_styled(TreeText(tree, statements, is_full=arguments.full).lines(top))
        return int(any(each.problem for each in tree.values()))

    return run_with_orchestrator(show)


async def _take_jobs_state(orch: Orchestrator, shown: Shown) -> None:
    """Show a job's session in the job's state, since the session itself never runs."""
    row = await orch.engine.record.read(partial(rows.of_session, session_id=shown.listed.row.id))
    if row and shown.listed.state != "erased":
        [job] = await describe(orch.engine, [row.id])
        shown.listed = replace(shown.listed, state=job.state, reason=job.reason)


def _as_json(shown: Shown, statement: Statement) -> dict[str, object]:
    row = shown.listed.row
    return {
        "session_id": row.id,
        "parent_id": row.parent,
        "depth": shown.depth,
        "agent": row.agent,
        "created_at": moment(row.created_at_us // 1000),
        "state": shown.listed.state,
        "reason": shown.listed.reason,
        "usage": statement.usage,
        **cost_fields(statement.cost),
        "history_from": row.base,
        "inherited_messages": shown.inherited,
        "problem": shown.problem,
        "messages": None if shown.is_cut else shown.entries,
    }
