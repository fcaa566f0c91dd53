"""`orchestrator approvals`: list the tool calls that wait for a person, and decide them."""

import argparse
import json
import re
from functools import partial

from actors.errors import UsageError
from actors.messages import clean_text
from actors.ports import Trust
from orchestrator.approvals import Approval
from orchestrator.cli.ids import find_session, job_above
from orchestrator.cli.output import add_output_format, say, say_json
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.errors import NotFound
from orchestrator.orchestrator import Orchestrator
from orchestrator.record import approvals
from orchestrator.record.sql import Sql
from orchestrator.running import opening
from orchestrator.running.delegate import GROUP_PREFIX

# Python calls these printable, but they show as nothing: fillers, joiners and variation selectors.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def configure_approvals(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="list the calls that wait, oldest first", allow_abbrev=False)
    listing.add_argument(
        "id", nargs="?", metavar="ID", help="only those of this job, or this session and its descendants"
    )
    listing.set_defaults(handler=_list)
    approving = actions.add_parser("approve", help="let calls run when their session resumes", allow_abbrev=False)
    approving.set_defaults(handler=_decide, approve=True, note="")
    denying = actions.add_parser("deny", help="refuse calls", allow_abbrev=False)
    denying.add_argument("--note", type=clean_text, default="", metavar="TEXT", help="what the model is told")
    denying.set_defaults(handler=_decide, approve=False)
    for action in (approving, denying):
        action.add_argument("ids", nargs="+", metavar="ID", help="an approval's id, as listed")
    for action in (listing, approving, denying):
        add_output_format(action)


def describe_call(approval: Approval) -> str:
    """All of every argument, with each character visible. No value can pass for another line of the output."""
    try:
        arguments = json.loads(approval.arguments)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        return f"{_visible(approval.tool)} {_visible(approval.arguments)}"
    lines = [_visible(approval.tool)]
    for name, value in arguments.items():
        if isinstance(value, str) and "\n" in value:
            rows = value.split("\n")
            lines.append(f"  {_visible(name)} ({len(rows):,} lines):")
            lines += [f"  │ {_visible(row)}" for row in rows]
        else:
            shown = f'"{value}"' if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines.append(f"  {_visible(name)}: {_visible(shown)}")
    return "\n".join(lines)


def _visible(text: str) -> str:
    return "".join(
        character
        if character == "\t" or (character.isprintable() and not _INVISIBLE.match(character))
        else f"<U+{ord(character):04X}>"
        for character in text
    )


def _list(arguments: argparse.Namespace) -> int:
    async def show(orch: Orchestrator) -> int:
        within = None if arguments.id is None else await find_session(orch, arguments.id, or_job=True)
        waiting = await orch.approvals(within)
        if arguments.output_format == "json":
            say_json({"approvals": waiting})
        else:
            say("\n\n".join(map(_entry, waiting)) or "No call waits for approval.")
        return 0

    return run_with_orchestrator(show)


def _entry(approval: Approval) -> str:
    asked = approval.asked_at
    return f"{approval.id}  session {approval.session_id}  {asked:%Y-%m-%d %H:%M} UTC\n{describe_call(approval)}"


def _decide(arguments: argparse.Namespace) -> int:
    decision = "approved" if arguments.approve else "denied"

    async def decide(orch: Orchestrator) -> int:
        read, trust = orch.engine.record.read, orch.engine.adapters.trust
        decided, to_resume, jobs = [], dict[str, None](), dict[str, None]()
        for approval_id in await read(lambda sql: [_decidable(sql, trust, given, decision) for given in arguments.ids]):
            approval = await orch.decide(approval_id, approve=arguments.approve, note=arguments.note)
            decided.append(approval)
            session_id = await _waiting_session(orch, approval)
            if job := await read(partial(job_above, session_id=session_id)):
                jobs[job.id] = None
            else:
                to_resume[session_id] = None
            if arguments.output_format == "text":
                say(f"{decision.capitalize()} {approval.id}: {describe_call(approval)}")
        if arguments.output_format == "json":
            say_json({"decision": decision, "approvals": decided, "resume": list(to_resume), "jobs": list(jobs)})
        else:
            steps = [f"To go on, run: orchestrator resume {session_id}" for session_id in to_resume]
            say("\n".join([*steps, *(f"Job {job_id} goes on as soon as a worker is running." for job_id in jobs)]))
        return 0

    return run_with_orchestrator(decide)


def _decidable(sql: Sql, trust: Trust, given: str, decision: str) -> str:
    """Checked before any is decided, so that a slip in one id changes nothing."""
    approval_id = clean_text(given).strip().lower()
    if approval_id.startswith(("s_", "j_")):
        raise UsageError(f"{approval_id} is not an approval's id. List its calls: orchestrator approvals list {given}")
    if (found := approvals.look_up(sql, trust, approval_id)) is None:
        raise NotFound(f"No approval has the whole id {approval_id!r}. List them with: orchestrator approvals list")
    if found.decision not in (None, decision):
        raise UsageError(f"Approval {approval_id} was already {found.decision}, and that can't change.")
    return approval_id


async def _waiting_session(orch: Orchestrator, approval: Approval) -> str:
    """A sub-agent goes on when the session that delegated to it does."""
    row = await opening.find_row(orch.engine, approval.session_id)
    while row.parent and (await orch.engine.budget.report(row.tree, row.id)).lineage[1].startswith(GROUP_PREFIX):
        row = await opening.find_row(orch.engine, row.parent)
    return row.id
