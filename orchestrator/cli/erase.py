"""`orchestrator erase`: remove what was said in a session and its descendants, and keep the accounts."""

import argparse
from functools import partial

from orchestrator.cli.confirming import add_yes, confirmed_async
from orchestrator.cli.ids import ACCOUNT_HELP, find_account
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.orchestrator import Orchestrator


def configure_erase(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ACCOUNT_HELP)
    add_yes(parser)
    add_output_format(parser)
    parser.set_defaults(handler=lambda arguments: run_with_orchestrator(partial(_erase, arguments)))


async def _erase(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    account = await find_account(orch, arguments.id, whole=arguments.yes)
    if not await confirmed_async(f"Erase the transcripts of {account} and all below it, for good?", arguments.yes):
        return 1
    erased = await orch.erase(account)
    if arguments.output_format == "json":
        say_json(erased)
    else:
        count = len(erased.session_ids)
        say(f"Erased {count:,} {'session' if count == 1 else 'sessions'}. The accounts stay.")
        for session_id in erased.continued_in:
            say(f"{session_id} went on from that history, and keeps its own messages.")
    if not erased.purged:
        note(
            "The database's own files may still hold copies. On PostgreSQL, run VACUUM FULL, and mind its log. "
            "On SQLite, close what is reading the record, leave room for two copies of it, and erase again."
        )
    return 0
