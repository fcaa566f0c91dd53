"""`orchestrator spend`: the whole record's verified spend, by group."""

import argparse
from collections.abc import Iterator
from dataclasses import fields
from operator import attrgetter

from actors.usage import Usage
from orchestrator.cli.output import add_output_format, note, say_csv, say_json_list, say_lines
from orchestrator.cli.report import share_table, write_page
from orchestrator.cli.running import EXIT_CODES, run_with_orchestrator
from orchestrator.orchestrator import Orchestrator
from orchestrator.plurals import plural
from orchestrator.report import wording
from orchestrator.report.spend import Spend
from orchestrator.result import cost_fields

_MAX_PROBLEMS = 10
_MAX_VALUE_CHARACTERS = 120
_TOKENS = [field.name for field in fields(Usage)]


def configure_spend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        metavar="NAMES",
        nargs="+",
        action="extend",
        help="any of allowance,model,day,api_key,tag:NAME,request; default: allowance,model, and day with --html",
    )
    parser.add_argument("--since", metavar="TIME", help="such as 2027-03, 2027-03-31, 14:30, yesterday or 30d; in UTC")
    parser.add_argument("--until", metavar="TIME", help="the same; a month or day that it names is included")
    parser.add_argument("--allowance", metavar="KEY", help="only this allowance and those below it")
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page, with charts")
    add_output_format(parser, "csv")
    parser.set_defaults(handler=_spend)


def _spend(arguments: argparse.Namespace) -> int:
    by = arguments.by or ["allowance", "model", *["day"] * (arguments.html is not None)]

    async def spend(orch: Orchestrator) -> int:
        found = await orch.spend(by, since=arguments.since, until=arguments.until, allowance=arguments.allowance)
        if arguments.html is not None:
            write_page(arguments.html, found.html())
        if arguments.output_format == "json":
            _say_json(found)
        elif arguments.output_format == "csv":
            _say_csv(found)
        else:
            say_lines(_as_text(found))
        _note_unused_tags(found)
        if found.unverified_trees:
            _note_problems(found)
        return EXIT_CODES["cost_unknown"] if found.unverified_trees else 0

    return run_with_orchestrator(spend)


def _say_json(spend: Spend) -> None:
    facts = {
        name: getattr(spend, name) for name in ("by", "since", "until", "allowance", "unverified_trees", "problems")
    }
    total = {name: value for name, value in spend.total.as_dict().items() if name not in spend.total.columns}
    say_json_list(facts | {"total": total}, "rows", (row.as_dict() for row in spend))


def _say_csv(spend: Spend) -> None:
    """Print the spend as CSV, with no line for the total, so that a column can be summed."""
    tokens = attrgetter(*_TOKENS)
    say_csv(
        [*spend.total.columns, *cost_fields(spend.total.cost), "requests", "unknown_requests", *_TOKENS],
        (
            [*row.values, *cost_fields(row.cost).values(), row.requests, row.unknown_requests, *tokens(row.usage)]
            for row in spend
        ),
    )


def _as_text(spend: Spend) -> Iterator[str]:
    yield f"{wording.scope(spend)}\n"
    if not spend:
        yield "No request was admitted then." if spend.since or spend.until else "No request has been admitted yet."
        return
    heads = spend.total.columns or ("",)
    lines = [
        ([value or wording.NONE for value in row.values] if row.requests else ["(not verified)"], row.share)
        for row in (spend if spend.by else ())
    ]
    yield from share_table(heads, [*lines, (["total"], spend.total.share)], _MAX_VALUE_CHARACTERS)
    if spend.total.usage.web_searches:
        yield f"\nThese requests made {wording.searches(spend.total.share)}, whose fees are part of their cost."
    if unknown := spend.total.unknown_requests:
        reason = spend.total.cost.reason or ""  # The strongest, so with either weak one nothing can be settled.
        yield f"\n{plural(unknown, 'request')} of unknown cost: {wording.REASONS[reason]}."
        yield wording.PARTIAL
        if reason not in ("no_verified_rate_card", "usage_pending"):
            yield "To list those that can be settled: orchestrator reconcile --all"


def _note_unused_tags(spend: Spend) -> None:
    for name in spend.total.tags if spend.total.requests else ():
        if not any(row.tags[name] for row in spend):
            note(f"None of these requests has the tag {name}. Check its spelling; letter case counts.")


def _note_problems(spend: Spend) -> None:
    note(f"The spend of {plural(spend.unverified_trees, 'tree')} can't be verified, and is in no group:")
    for tree, problem in list(spend.problems.items())[:_MAX_PROBLEMS]:
        note(f"  {tree}: {problem}")
    if spend.unverified_trees > _MAX_PROBLEMS:
        note(f"  and {spend.unverified_trees - _MAX_PROBLEMS:,} more")
    note(wording.UNVERIFIED_ADVICE)
