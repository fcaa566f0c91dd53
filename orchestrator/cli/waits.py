"""`orchestrator waits` and `orchestrator deliver`: list the tool calls that wait, and give one its result."""

import argparse
import sys

from actors.errors import UsageError
from actors.messages import TIERS
from orchestrator.admin.delivering import MAX_TEXT_BYTES
from orchestrator.cli.approvals import steps_to_go_on, what_goes_on
from orchestrator.cli.ids import find_session
from orchestrator.cli.output import add_output_format, one_line, say, say_json
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.ids import allowance_key
from orchestrator.orchestrator import Orchestrator
from orchestrator.waits import Wait, what_it_awaits


def configure_waits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", nargs="?", metavar="ID", help="only those of this job, or this session and its descendants")
    add("--due", action="store_true", help="only those that can go on: decided, delivered or out of time")
    add_output_format(parser)
    parser.set_defaults(handler=_list)


def configure_deliver(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("key", metavar="KEY", help="the key that the tool gave to Suspend")
    add("text", metavar="TEXT", help="the call's result, or - to read it from stdin")
    add("--allowance", metavar="KEY", help="only for calls under this allowance")
    add("--trust", choices=TIERS, default="untrusted", help="the text's tier (default: untrusted)")
    add("--delivery-id", metavar="ID", help="the sender's own id for it, by which a repeat is known")
    add_output_format(parser)
    parser.set_defaults(handler=_deliver)


def _list(arguments: argparse.Namespace) -> int:
    async def show(orch: Orchestrator) -> int:
        within = None if arguments.id is None else await find_session(orch, arguments.id, or_job=True)
        found = await orch.waits(within, due=arguments.due)
        if arguments.output_format == "json":
            say_json({"waits": found})
        elif not found:
            say("No call is due." if arguments.due else "No call waits.")
        else:
            due = [wait for wait in found if wait.state != "waiting"]
            say("\n".join([*map(_entry, found), *steps_to_go_on(due)]))
        return 0

    return run_with_orchestrator(show)


def _entry(wait: Wait) -> str:
    where = f"job {wait.job_id}" if wait.job_id else f"session {wait.resume_id}"
    scope = f"  allowance {allowance_key(wait.allowance_id)}" if wait.allowance_id else ""
    return f"{wait.id}  {wait.state:<9}  {where}{scope}  {one_line(what_it_awaits(wait), 700)}"


def _deliver(arguments: argparse.Namespace) -> int:
    text = _from_stdin() if arguments.text == "-" else arguments.text

    async def deliver(orch: Orchestrator) -> int:
        sent = await orch.deliver(
            arguments.key, text, allowance=arguments.allowance, trust=arguments.trust, delivery_id=arguments.delivery_id
        )
        woken = sent.waits if sent.status == "delivered" else ()
        if arguments.output_format == "json":
            fields = {"key": sent.key, "status": sent.status, "message": sent.message, "waits": sent.waits}
            say_json(fields | what_goes_on(woken))
        else:
            say("\n".join([sent.message, *steps_to_go_on(woken)]))
        return 0

    return run_with_orchestrator(deliver)


def _from_stdin() -> str:
    """Read a delivery from stdin, stopping as soon as it is known to be too long."""
    if sys.stdin is None:
        raise UsageError("There is no stdin to read the delivery from. Give its text as an argument.")
    return sys.stdin.buffer.read(MAX_TEXT_BYTES + 4).decode("utf-8-sig", errors="replace")
