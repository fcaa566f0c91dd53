"""`orchestrator reconcile`: list the lost requests of a tree or of the record, and sign a write-off or their usage."""

import argparse
import shlex
from collections.abc import Sequence
from functools import partial

from actors.errors import UsageError
from actors.money import to_usd
from actors.usage import NO_USAGE, Usage
from orchestrator.admin import reconciling
from orchestrator.admin.excerpt import replay_least
from orchestrator.admin.losses import find_losses
from orchestrator.admin.reconciling import LostRequest
from orchestrator.admin.selection import Selection, select
from orchestrator.cli import reconcile_views as views
from orchestrator.cli.confirming import add_yes, confirmed_async
from orchestrator.cli.ids import ACCOUNT_HELP, find_account
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.replay_views import replayed_costs
from orchestrator.cli.running import EXIT_CODES, run_with_orchestrator
from orchestrator.orchestrator import Orchestrator
from orchestrator.report.wording import UNVERIFIED_ADVICE
from orchestrator.result import Ceiling
from orchestrator.running import opening

_COUNTS = {
    "input_tokens": "uncached",
    "cache_read_tokens": "read from the cache",
    "cache_write_tokens": "written to the cache",
    "cache_write_1h_tokens": "the part of the writes that lasts an hour",
    "output_tokens": "reasoning included",
    "reasoning_tokens": "the part of the output that is reasoning",
    "web_searches": "searches that the provider billed a fee for",
}


def configure_reconcile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", nargs="?", metavar="ID", help=ACCOUNT_HELP)
    add("--all", action="store_true", help="the whole record, in place of an ID")
    add("--request", action="append", metavar="R", help="only this one, by our id or the provider's (repeatable)")
    add("--write-off", action="store_true", help="count each at its bound, or accept a bill above that")
    add("--not-billed", action="store_true", help="attest that nothing was billed; in bulk, for error replies or --why")
    add_yes(parser)
    add_output_format(parser)
    only = parser.add_argument_group("filters; a time is in UTC unless it has an offset").add_argument
    only("--since", metavar="TIME", help="such as 2027-03-31, '2027-03-31 14:30', 14:30, yesterday or 2h")
    only("--until", metavar="TIME", help="a date takes in that whole day")
    only("--model", action="append", metavar="NAME", help="a model or a provider (repeatable)")
    only("--why", action="append", metavar="CAUSE", help="as listed, such as http_500 or timeout (repeatable)")
    usage = parser.add_argument_group("attest one request's usage, as the provider's console shows it")
    for name, meaning in _COUNTS.items():
        usage.add_argument("--" + name.replace("_", "-"), type=_tokens, metavar="N", help=meaning)
    parser.set_defaults(handler=lambda arguments: run_with_orchestrator(partial(_reconcile, arguments)))


def _tokens(text: str) -> int:
    digits = text.strip().replace(",", "")
    if not (digits.isdecimal() and text.strip() in (digits, f"{int(digits):,}")):
        raise argparse.ArgumentTypeError("it must be a whole number, such as 1200")
    return int(digits)


def _given_usage(arguments: argparse.Namespace) -> Usage | None:
    counts = {name: count for name in _COUNTS if (count := getattr(arguments, name)) is not None}
    if arguments.write_off + arguments.not_billed + bool(counts) > 1:
        raise UsageError("Give only one of --write-off, --not-billed and token counts.")
    # A count that is forgotten would make a known cost that is too low.
    if counts and not {"input_tokens", "output_tokens"} <= counts.keys():
        raise UsageError("Attested usage needs both --input-tokens and --output-tokens, even if one is 0.")
    return Usage(**counts) if counts else None


async def _reconcile(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    given, engine = _given_usage(arguments), orch.engine
    signs = bool(arguments.write_off or arguments.not_billed or given)
    if arguments.all == (arguments.id is not None):
        raise UsageError("Give either an ID, or --all for the whole record.")
    if not signs and (arguments.request or arguments.yes):
        raise UsageError("Say what to sign: --write-off, --not-billed, or --input-tokens and --output-tokens.")
    selection = select(engine.clock.now_ms(), arguments.since, arguments.until, arguments.model, arguments.why)
    tree = account = None
    if not arguments.all:
        tree, account = await opening.find_account(engine, await find_account(orch, arguments.id, whole=arguments.yes))
    if times := views.times_text(selection):
        note(times)
    losses, done = await find_losses(engine, tree, selection, account, to_sign=signs), None
    for damaged, problem in losses.damaged.items():
        note(f"warning: {damaged} is left out, as its record can't be verified: {problem}. {UNVERIFIED_ADVICE}")
    if signs:
        usage = reconciling.attested_usage(arguments.write_off, given, arguments.not_billed)
        if (done := await _sign(orch, arguments, losses.requests, usage, selection)) is None:
            return 1
        if done:
            losses = await find_losses(engine, tree, selection, account)
    lost, standing = losses.requests, ""
    facts: dict[str, object] = {"id": account, "reconciled": done or [], "lost": lost}
    if tree is None or account is None:
        facts["damaged"] = [{"tree": name, "problem": problem} for name, problem in losses.damaged.items()]
    else:
        # A statement has only an allowance's current period, and a loss may lie in an earlier one.
        replayed = await replay_least(engine, tree, account)
        ceilings = (await engine.budget.statement(tree, account)).ceilings
        facts |= replayed_costs(replayed) | {"ceilings": [Ceiling.of(state) for state in ceilings]}
        standing = "\n" + views.standing_text(replayed, ceilings)
    if arguments.output_format == "json":
        say_json(facts)
    else:
        nothing = "No lost request fits the filters. Leave them out to see all." if selection else "No request is lost."
        if losses.damaged:
            nothing = "No such request is lost in the trees that verify."
        say((views.signed_text(done) if done is not None else views.lost_table(lost) if lost else nothing) + standing)
        if still_open := [each for each in lost if each.state == "open"]:
            in_bulk = not signs and bool(arguments.all or selection)
            note(views.next_steps(still_open, _command(arguments, account), in_bulk=in_bulk))
    return EXIT_CODES["cost_unknown"] if losses.damaged else 0


async def _sign(
    orch: Orchestrator,
    arguments: argparse.Namespace,
    lost: list[LostRequest],
    usage: Usage | None,
    selection: Selection,
) -> list[LostRequest] | None:
    """Ask the operator, and sign only what was shown, whatever is lost meanwhile. Returns None if they say no."""
    chosen = reconciling.choose(lost, arguments.request, usage, selection, whole_record=arguments.all)
    if chosen and not arguments.yes:
        note(views.lost_table(chosen))
    taken = {each.request_id for each in chosen}
    if (
        usage == NO_USAGE
        and not arguments.request
        and (left := [each for each in lost if each.request_id not in taken])
    ):
        note(
            f"Leaving out {views.counted(left)} that may have been billed ({views.by_cause(left)}). "
            "--why CAUSE takes a cause, unless its usage was reported."
        )
    if chosen and not await confirmed_async(_question(orch, chosen, usage), arguments.yes):
        return None
    return await reconciling.reconcile(orch.engine, chosen, usage)


def _question(orch: Orchestrator, chosen: Sequence[LostRequest], usage: Usage | None) -> str:
    if usage is None:
        return f"{views.write_off_question(chosen)}?"
    if usage == NO_USAGE:
        return f"Attest that nothing was billed for {views.counted(chosen)} ({views.by_cause(chosen)})?"
    (lost,) = chosen
    usd = to_usd(reconciling.price(orch.engine, lost, usage).microusd)
    if lost.bound_usd is not None and usd > lost.bound_usd:
        note(
            f"${usd} is above the request's bound of ${lost.bound_usd}, so ceilings close until you sign for that too."
        )
    return f"Attest this usage, which comes to ${usd}?"


def _command(arguments: argparse.Namespace, account: str | None) -> str:
    """The reconcile command with the same filters, so that a suggested step signs no more than was listed."""
    words = ["orchestrator", "reconcile", account or "--all"]
    for name in ("since", "until", "model", "why"):
        value = getattr(arguments, name) or []
        words += [word for each in ([value] if isinstance(value, str) else value) for word in (f"--{name}", each)]
    return shlex.join(words)
