"""`orchestrator allowances`: set a limit over many sessions, and list what each has left."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from decimal import Decimal
from functools import partial
from shlex import quote

from actors.budget.entries import Period
from actors.errors import UsageError
from orchestrator.agent import check_count
from orchestrator.cli.arguments import add_ceiling_argument, allowance_key_argument
from orchestrator.cli.output import add_output_format, note, one_line, say, say_json, table
from orchestrator.cli.running import EXIT_CODES, run_with_orchestrator
from orchestrator.orchestrator import Orchestrator
from orchestrator.report.wording import UNVERIFIED_ADVICE
from orchestrator.result import cost_fields
from orchestrator.running.allowance_list import AllowanceInfo

_PERIODS: dict[str, Period | None] = {"month": "month", "day": "day", "none": None}
_SPELLINGS = {"monthly": "month", "daily": "day", "total": "none"}
_TEXT_LIMIT = 200
_KEY_WIDTH = 60


def configure_allowances(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    setting = actions.add_parser("set", help="make an allowance, or change its limit", allow_abbrev=False)
    add = setting.add_argument
    add("key", type=allowance_key_argument, metavar="KEY", help="its name, in which letter case counts")
    add_ceiling_argument(setting, help="the limit for each period; a new allowance needs one")
    add("--period", type=_period, choices=_PERIODS, help="in UTC; it can't change (default: month)")
    add("--parent", type=allowance_key_argument, metavar="KEY", help="an allowance over this one; it can't change")
    on_loss = "a lost request counts at its bound, or closes the allowance (default: as before, or count)"
    add("--on-loss", type=str.lower, choices=("count", "close"), help=on_loss)
    listing = actions.add_parser("list", help="show what each has spent, holds and has left", allow_abbrev=False)
    add = listing.add_argument
    add("key", nargs="?", type=allowance_key_argument, metavar="KEY", help="only this one and those under it")
    limit = f"the deepest are left out first (default: {_TEXT_LIMIT} as text, and all as JSON)"
    add("--limit", type=int, metavar="N", help=limit)
    for action, command in ((setting, _set), (listing, _list)):
        add_output_format(action)
        action.set_defaults(handler=lambda arguments, run=command: run_with_orchestrator(partial(run, arguments)))


def _period(text: str) -> str:
    word = text.strip().lower()
    return _SPELLINGS.get(word, word)


async def _set(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    if arguments.max_usd is None and arguments.on_loss is None:
        raise UsageError("Give the limit with --max-usd USD, or --on-loss. To read one: orchestrator allowances list")
    allowance = await orch.allowance(
        arguments.key,
        max_usd=arguments.max_usd,
        period=_PERIODS.get(arguments.period, ...),
        parent=arguments.parent,
        on_loss=arguments.on_loss,
    )
    (now,) = await orch.allowances(under=allowance, limit=1)
    if arguments.output_format == "json":
        say_json(_as_json(now))
    else:
        _show([now])
    return 0


async def _list(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    check_count("--limit", arguments.limit)
    as_json = arguments.output_format == "json"
    limit = arguments.limit or (None if as_json else _TEXT_LIMIT)
    listed = await orch.allowances(under=arguments.key, limit=limit)
    if as_json:
        say_json({"allowances": [_as_json(each) for each in listed]})
    elif listed:
        _show(listed)
    else:
        say("No allowances. Make one with: orchestrator allowances set KEY --max-usd USD")
    if len(listed) == limit:
        note(f"There may be more than these {limit:,}. Raise --limit, or give a KEY to list those under it.")
    return EXIT_CODES["cost_unknown"] if any(each.max_usd is None for each in listed) else 0


def _as_json(allowance: AllowanceInfo) -> dict[str, object]:
    facts = {field.name: getattr(allowance, field.name) for field in fields(allowance) if field.name != "cost"}
    return facts | cost_fields(allowance.cost)


def _show(listed: Sequence[AllowanceInfo]) -> None:
    lines = [("ALLOWANCE", "PARENT", "PERIOD", "LIMIT", "SPENT", "HELD", "LEFT", "ON LOSS", "STATE")]
    depths: dict[str | None, int] = {}
    for each in listed:
        depths[each.key] = depth = depths.get(each.parent, -1) + 1
        names = ("  " * depth + one_line(each.key, _KEY_WIDTH), one_line(each.parent or "-", _KEY_WIDTH))
        period = "?" if each.max_usd is None else each.period or "none"
        limit, spent, held, left = map(_dollars, (each.max_usd, each.spent_usd, each.held_usd, each.left_usd))
        lines.append(
            (*names, period, limit, spent + "*" * _is_unsure(each), held, left, each.on_loss or "?", _state(each))
        )
    say(table(lines))
    if any(map(_is_unsure, listed)):
        note("* The cost is unknown. This is what counts against the limit, with some requests at their worst case.")
    if any(each.max_usd is None for each in listed):
        note(UNVERIFIED_ADVICE)
    if closed := next((each for each in listed if each.closed and each.max_usd is not None), None):
        note(f"To see what closed one, and reopen it: orchestrator reconcile {quote(closed.id)}")


def _is_unsure(allowance: AllowanceInfo) -> bool:
    return allowance.cost.reason not in (None, "usage_pending", "unverified_record")


def _state(allowance: AllowanceInfo) -> str:
    if allowance.closed:
        return f"closed ({allowance.closed})"
    if allowance.available_usd == allowance.left_usd:
        return "open"
    return f"open; those above leave it {_dollars(allowance.available_usd)}"


def _dollars(usd: Decimal | None) -> str:
    return "?" if usd is None else f"${usd}"
