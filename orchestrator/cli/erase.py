"""`orchestrator erase`: remove what was said in one session's family, or in all old ones, and keep the accounts."""

import argparse
from functools import partial

import anyio

from actors.errors import UsageError
from orchestrator.admin.retention import Retention, age_ms
from orchestrator.cli.arguments import add_tag_argument
from orchestrator.cli.confirming import add_yes, confirmed_async
from orchestrator.cli.ids import ACCOUNT_HELP, find_account
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.orchestrator import Orchestrator
from orchestrator.plurals import plural
from orchestrator.record.retention import Reason
from orchestrator.record.sqlite import SqliteRecord

_WHY_KEPT: dict[Reason, str] = {
    "running": "running",
    "waiting": "waiting for approval, a time or a delivery (see: orchestrator waits)",
    "unfinished_job": "in a job that is not finished (to let one go: orchestrator jobs cancel JOB)",
    "used_since": "used since then",
    "continued": "needed by a session that stays, as its history or its parent",
}


def configure_erase(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help=ACCOUNT_HELP)
    by_age = parser.add_argument_group("by age, instead of an ID")
    by_age.add_argument("--older-than", metavar="AGE", help="all that were last used longer ago, such as 30d or 8w")
    by_age.add_argument("--allowance", metavar="KEY", help="only those under this allowance, at any depth")
    add_tag_argument(by_age, "only those that have this tag (repeatable: they must have all)")
    by_age.add_argument("--dry-run", action="store_true", help="count what would go and stay, and change nothing")
    add_yes(parser)
    add_output_format(parser)
    parser.set_defaults(handler=_handle)


def _handle(arguments: argparse.Namespace) -> int:
    if (arguments.id is None) == (arguments.older_than is None):
        raise UsageError("Give either an ID or an age, such as --older-than 30d. Nothing was erased.")
    if arguments.id is None:
        age_ms(arguments.older_than)
        return run_with_orchestrator(partial(_erase_by_age, arguments))
    if arguments.allowance is not None or arguments.tags or arguments.dry_run:
        raise UsageError("--allowance, --tag and --dry-run go with --older-than, not with an ID. Nothing was erased.")
    return run_with_orchestrator(partial(_erase, arguments))


async def _erase(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    account = await find_account(orch, arguments.id, whole=arguments.yes)
    if not await confirmed_async(f"Erase the transcripts of {account} and all below it, for good?", arguments.yes):
        return 1
    erased = await orch.erase(account)
    if arguments.output_format == "json":
        say_json(erased)
    else:
        say(f"Erased {plural(len(erased.session_ids), 'session')}. The accounts stay.")
        for session_id in erased.continued_in:
            say(f"{session_id} went on from that history, and keeps its own messages.")
    if not erased.purged:
        _note_copies()
    return 0


async def _erase_by_age(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    erase = partial(orch.erase_older_than, arguments.older_than, allowance=arguments.allowance, tags=arguments.tags)
    if not (arguments.yes or arguments.dry_run):
        plan = await erase(dry_run=True)
        if not await confirmed_async(f"Erase {_what(plan)}, for good?", yes=False):
            return 1
    try:
        done = await erase(dry_run=arguments.dry_run)
    except anyio.get_cancelled_exc_class():
        if not arguments.dry_run:
            note("Stopped partway. Repeat the command to erase the rest.")
        raise
    if arguments.output_format == "json":
        say_json(done)
    else:
        say(f"Would erase {_what(done)}." if done.dry_run else f"Erased {_what(done)}. The accounts stay.")
        if done.kept:
            say(f"{'Would keep' if done.dry_run else 'Kept'} {sum(done.kept.values()):,} that began before then:")
        for reason, number in done.kept.items():
            say(f"  {number:,} {_WHY_KEPT[reason]}")
    # PostgreSQL never purges, and cron would mail the same note every night.
    is_news = isinstance(orch.engine.record, SqliteRecord) or (not arguments.yes and done.erased)
    if is_news and not (done.purged or done.dry_run):
        _note_copies()
    return 0


def _what(done: Retention) -> str:
    sessions = f"{plural(done.erased, 'session')} last used before {done.cutoff:%Y-%m-%d %H:%M} UTC"
    deliveries = plural(done.deliveries, "unclaimed delivery", "unclaimed deliveries")
    return f"{sessions}, and {deliveries}" if done.deliveries else sessions


def _note_copies() -> None:
    note(
        "The database's own files may still hold copies. On PostgreSQL, run VACUUM FULL, and mind its log. "
        "On SQLite, close what is reading the record, leave room for two copies of it, and erase again."
    )
