"""`orchestrator reconcile`: list a tree's lost requests, and sign a write-off or their usage."""

import argparse
import shlex
from collections.abc import Sequence
from functools import partial

from actors.budget.accounts import CeilingState
from actors.errors import UsageError
from actors.money import format_usd, to_usd
from actors.usage import NO_USAGE, Usage
from orchestrator.admin import reconciling
from orchestrator.admin.reconciling import LostRequest
from orchestrator.admin.replay import Replay
from orchestrator.cli.confirming import add_yes, confirmed_async
from orchestrator.cli.ids import ACCOUNT_HELP, find_account
from orchestrator.cli.output import add_output_format, note, say, say_json, table
from orchestrator.cli.replay_views import replayed_costs, replayed_text
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Ceiling
from orchestrator.running import opening

_COUNTS = {
    "input_tokens": "uncached",
    "cache_read_tokens": "read from the cache",
    "cache_write_tokens": "written to the cache",
    "cache_write_1h_tokens": "the part of the writes that lasts an hour",
    "output_tokens": "reasoning included",
    "reasoning_tokens": "the part of the output that is reasoning",
}


def configure_reconcile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help=ACCOUNT_HELP)
    add("--request", action="append", metavar="R", help="only this one, by our id or the provider's (repeatable)")
    add(
        "--write-off", action="store_true", help="count each at its bound, or accept a bill above that; ceilings reopen"
    )
    add("--not-billed", action="store_true", help="attest that the provider billed nothing")
    add_yes(parser)
    add_output_format(parser)
    usage = parser.add_argument_group("attest one request's usage, as the provider's console shows it")
    for name, meaning in _COUNTS.items():
        usage.add_argument("--" + name.replace("_", "-"), type=_tokens, metavar="N", help=meaning)
    parser.set_defaults(handler=lambda arguments: run_with_orchestrator(partial(_reconcile, arguments)))


def _tokens(text: str) -> int:
    digits = text.strip().replace(",", "")
    if not (digits.isdecimal() and text.strip() in (digits, f"{int(digits):,}")):
        raise argparse.ArgumentTypeError("it must be a whole number of tokens, such as 1200")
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
    if not signs and (arguments.request or arguments.yes):
        raise UsageError("Say what to sign: --write-off, --not-billed, or --input-tokens and --output-tokens.")
    tree, account = await opening.find_account(orch.engine, await find_account(orch, arguments.id, whole=arguments.yes))
    lost, done = await orch.lost(account), []
    if signs:
        usage = reconciling.attested_usage(arguments.write_off, given, arguments.not_billed)
        # Only what is shown is signed, whatever else is lost while the question waits.
        if chosen := reconciling.choose(lost, arguments.request, usage):
            question = _question(orch, chosen, usage)
            if not arguments.yes:
                note(_table(chosen))
            if not await confirmed_async(question, arguments.yes):
                return 1
            done = await reconciling.reconcile(engine, tree, chosen, usage)
            lost = await orch.lost(account)
    # A statement has only an allowance's current period, and a loss may lie in an earlier one.
    replayed, ceilings = await orch.replay(account), (await engine.budget.statement(tree, account)).ceilings
    if arguments.output_format == "json":
        facts = {"id": account, "reconciled": done, "lost": lost}
        say_json(facts | replayed_costs(replayed) | {"ceilings": [Ceiling.of(state) for state in ceilings]})
    else:
        _say(done if signs else None, lost, replayed, ceilings)
    return 0


def _question(orch: Orchestrator, chosen: Sequence[LostRequest], usage: Usage | None) -> str:
    if usage is None:
        return f"{_written_off(chosen, 'write off', 'accept', ' in all')}?"
    if usage == NO_USAGE:
        return f"Attest that nothing was billed for {_counted(chosen)}?"
    (lost,) = chosen
    usd = to_usd(reconciling.price(orch.engine, lost, usage).microusd)
    if lost.bound_usd is not None and usd > lost.bound_usd:
        note(
            f"${usd} is above the request's bound of ${lost.bound_usd}, so ceilings close until you sign for that too."
        )
    return f"Attest this usage, which comes to ${usd}?"


def _written_off(requests: Sequence[LostRequest], write_off: str, accept: str, in_all: str) -> str:
    parts = []
    if lost := [each for each in requests if each.billed_usd is None]:
        parts.append(f"{write_off} {_counted(lost)}, at ${sum(each.bound_usd or 0 for each in lost)}{in_all}")
    if above := [each for each in requests if each.billed_usd is not None]:
        billed, held = sum(each.billed_usd or 0 for each in above), sum(each.bound_usd or 0 for each in above)
        parts.append(f"{accept} a bill of ${billed} for {_counted(above)} that held ${held}")
    return ", and ".join(parts).capitalize()


def _say(
    done: Sequence[LostRequest] | None, lost: Sequence[LostRequest], replayed: Replay, ceilings: Sequence[CeilingState]
) -> None:
    account = replayed.session_id
    if done is None:
        say(_table(lost) if lost else "No request is lost.")
    elif not done:
        say("There was nothing to sign.")
    elif done[0].state == "attested":
        say(f"Attested {_counted(done)}, at ${sum(each.attested_usd or 0 for each in done)}.")
    else:
        say(f"{_written_off(done, 'wrote off', 'accepted', '')}.")
    say(f"Cost of {account}: {replayed_text(replayed)}")
    for ceiling in ceilings:
        state = f"closed ({ceiling.closed})" if ceiling.closed else f"open, {format_usd(ceiling.left_microusd)} left"
        when = ", in the current period" if replayed.by_period else ""
        say(f"Ceiling of {ceiling.account}: {format_usd(ceiling.max_microusd)}, {state}{when}")
    if still_open := [each for each in lost if each.state == "open"]:
        command = f"orchestrator reconcile {shlex.quote(account)}"
        note(f"{_counted(still_open)} to reconcile. Run one of:")
        if any(each.bound_usd is not None for each in still_open):
            note(f"  {command} --write-off")
        if any(each.billed_usd is None for each in still_open):
            note(f"  {command} --request R --input-tokens N --output-tokens N\n  {command} --request R --not-billed")


def _table(requests: Sequence[LostRequest]) -> str:
    rows = [("REQUEST", "PROVIDER'S ID", "ADMITTED (UTC)", "MODEL", "BOUND", "STATE", "WHY")]
    rows += [
        (
            lost.request_id,
            " ".join((lost.provider_request_id or "-").split()),
            f"{lost.admitted_at:%Y-%m-%d %H:%M:%S}",
            lost.model,
            "none" if lost.bound_usd is None else f"${lost.bound_usd}",
            lost.state.replace("_", " "),
            " ".join(lost.why.split()) + ("" if lost.billed_usd is None else f": ${lost.billed_usd} was billed"),
        )
        for lost in requests
    ]
    return table(rows)


def _counted(requests: Sequence[LostRequest]) -> str:
    return f"{len(requests):,} {'request' if len(requests) == 1 else 'requests'}"
