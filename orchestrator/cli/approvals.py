"""`orchestrator approvals`: list the tool calls that wait for a person, and decide them."""

import argparse
import json
import re
from collections.abc import Sequence

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.admin import deciding
from orchestrator.approvals import Approval, Decision
from orchestrator.cli.ids import find_session
from orchestrator.cli.output import add_output_format, say, say_json
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.errors import NotFound
from orchestrator.orchestrator import Orchestrator
from orchestrator.record import waits
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine
from orchestrator.waits import Wait, time_of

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
    approving.set_defaults(handler=_decide, approve=True)
    denying = actions.add_parser("deny", help="refuse calls", allow_abbrev=False)
    denying.set_defaults(handler=_decide, approve=False)
    for action in (approving, denying):
        action.add_argument("ids", nargs="+", metavar="ID", help="an approval's id, as listed")
        action.add_argument("--note", type=clean_text, default="", metavar="TEXT", help="what the model is told")
    for action in (listing, approving, denying):
        add_output_format(action)


def describe_call(approval: Approval | Wait) -> str:
    """Show a call with every argument in full and each character visible, so no value can pass for another line."""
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
    limit = f"  decide by {time_of(approval.until)}" if approval.until else ""
    return f"{approval.id}  session {approval.session_id}  {asked:%Y-%m-%d %H:%M} UTC{limit}\n{describe_call(approval)}"


def _decide(arguments: argparse.Namespace) -> int:
    decision: Decision = "approved" if arguments.approve else "denied"

    async def decide(orch: Orchestrator) -> int:
        engine, decided = orch.engine, []
        found = await engine.record.read(lambda sql: [_decidable(sql, engine, it, decision) for it in arguments.ids])
        for wait in found:
            decided.append(await orch.decide(wait.id, approve=arguments.approve, note=arguments.note))
            if arguments.output_format == "text":
                say(f"{decision.capitalize()} {wait.id}: {describe_call(wait)}")
        if arguments.output_format == "json":
            say_json({"decision": decision, "approvals": decided, **what_goes_on(found)})
        else:
            say("\n".join(steps_to_go_on(found)))
        return 0

    return run_with_orchestrator(decide)


def what_goes_on(settled: Sequence[Wait]) -> dict[str, list[str]]:
    """The sessions to `resume`, and the `jobs` that need only a worker."""
    return {
        "resume": list(dict.fromkeys(wait.resume_id for wait in settled if wait.job_id is None)),
        "jobs": list(dict.fromkeys(wait.job_id for wait in settled if wait.job_id)),
    }


def steps_to_go_on(settled: Sequence[Wait]) -> list[str]:
    ids = what_goes_on(settled)
    steps = [f"To go on, run: orchestrator resume {session_id}" for session_id in ids["resume"]]
    return [*steps, *(f"Job {job_id} goes on as soon as a worker is running." for job_id in ids["jobs"])]


def _decidable(sql: Sql, engine: Engine, given: str, decision: Decision) -> Wait:
    """Find and check an approval. All are checked before any is decided, so that a slip in one id changes nothing."""
    approval_id = clean_text(given).strip().lower()
    if approval_id.startswith(("s_", "j_")):
        raise UsageError(f"{approval_id} is not an approval's id. List its calls: orchestrator approvals list {given}")
    if waits.session_of(sql, approval_id) is None:
        raise NotFound(f"No approval has the whole id {approval_id!r}. List them with: orchestrator approvals list")
    return deciding.decidable(sql, engine.adapters.trust, approval_id, decision, engine.clock.now_ms()).wait
