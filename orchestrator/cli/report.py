"""`orchestrator report`: where a session's or an allowance's money went."""

import argparse
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from actors.errors import UsageError
from actors.money import to_usd
from orchestrator.cli.ids import ACCOUNT_HELP, find_account
from orchestrator.cli.output import add_output_format, note, one_line, say, say_json
from orchestrator.cli.running import EXIT_CODES, run_with_orchestrator
from orchestrator.clock import moment
from orchestrator.orchestrator import Orchestrator
from orchestrator.plurals import plural
from orchestrator.report import wording
from orchestrator.report.figures import Share, shortened
from orchestrator.report.report import Report
from orchestrator.result import cost_fields

_MAX_LINES = 20


def configure_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ACCOUNT_HELP)
    parser.add_argument("--html", metavar="FILE", help="also write the report as one self-contained page")
    add_output_format(parser)
    parser.set_defaults(handler=_report)


def _report(arguments: argparse.Namespace) -> int:
    async def report(orch: Orchestrator) -> int:
        found = await orch.report(await find_account(orch, arguments.id))
        if arguments.html is not None:
            write_page(arguments.html, found.html())
        if arguments.output_format == "json":
            say_json(_as_json(found))
        else:
            say("\n".join(_as_text(found)))
        if found.problem:
            note(wording.UNVERIFIED_ADVICE)
        return EXIT_CODES["cost_unknown"] if found.problem else 0

    return run_with_orchestrator(report)


def write_page(path: str, page: str) -> None:
    try:
        Path(os.path.expanduser(path)).write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Can't write the page to {path!r}: {error.strerror}. Give --html another file.") from None
    note(f"Wrote {path}")


def _as_text(report: Report) -> Iterator[str]:
    yield f"report         {report.id}"
    if report.problem:
        yield f"ledger         not verified: {report.problem}"
        yield "cost           unknown (unverified_record)"
        return
    cost, ceiling = report.cost, report.ceiling
    said = f"unknown ({cost.reason}): {wording.bounds(cost)}" if cost.usd is None else wording.dollars(cost.usd)
    yield f"ledger         {wording.verified(report)}"
    yield f"cost           {said}{', over all periods' if report.by_period else ''}"
    if ceiling:
        yield f"ceiling        {wording.dollars(ceiling.max_usd)} ({wording.ceiling_remark(report)})"
    if report.total.usage.web_searches:
        yield f"web searches   {report.total.usage.web_searches:,}"
    yield "caching saved  {} ({})".format(*wording.saving(report.total))
    for what, shares in (("Period", report.by_period[::-1]), ("Agent", report.by_agent), ("Model", report.by_model)):
        if shares:
            yield ""
            yield from share_table([what], [([name], share) for name, share in shortened(shares, _MAX_LINES)], 48)
    if unknown := report.unknown_requests:
        yield f"\n{wording.PARTIAL}\n{plural(len(unknown), 'request')} of unknown cost:"
        for each in unknown[:_MAX_LINES]:
            yield f"{each.id}  {each.model}  {one_line(wording.fate(each), 200)}; {wording.bounds(each.share.cost)}"
        if len(unknown) > _MAX_LINES:
            yield "For the rest, pass --output-format json."


def share_table(heads: Sequence[str], lines: Iterable[tuple[Sequence[str], Share]], width: int) -> Iterator[str]:
    """Yield a table's lines, with names under `heads`, cut to `width`. Cost comes last, since an unknown one is
    long."""
    rows = [[head.upper() for head in (*heads, *wording.COLUMNS)]]
    for names, share in lines:
        blanks = [""] * (len(heads) - len(names))
        rows.append(
            [*(one_line(name, width) for name in names), *blanks, *wording.cells(share), wording.amount(share.cost)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    named = len(heads)
    for *cells, cost in rows:
        yield "  ".join([*map(str.ljust, cells[:named], widths), *map(str.rjust, cells[named:], widths[named:]), cost])


def _as_json(report: Report) -> dict[str, object]:
    facts = {"id": report.id, "verified": report.problem is None, "problem": report.problem}
    total = _share(report.total)
    if report.problem:
        total = dict.fromkeys(total) | {"cost_status": "unknown", "cost_reason": report.cost.reason}
    return {
        **facts,
        "is_excerpt": None if report.problem else report.is_excerpt,
        **total,
        "ceiling": report.ceiling,
        "ceilings_above": report.ceilings_above,
        "by_agent": [{"agent": name} | _share(share) for name, share in report.by_agent],
        "by_model": [{"model": name} | _share(share) for name, share in report.by_model],
        "by_period": [{"period": name} | _share(share) for name, share in report.by_period],
        "accounts": [
            {
                name: getattr(each, name)
                for name in ("id", "parent", "kind", "name", "agent", "state", "max_usd", "period")
            }
            | _share(each.total)
            for each in report.accounts
        ],
        "unknown": [
            {name: getattr(each, name) for name in ("id", "account", "model", "state", "why", "written_off")}
            | cost_fields(each.share.cost)
            for each in report.unknown_requests
        ],
        "ceiling_events": [
            {
                "at": moment(each.at_ms),
                "kind": each.kind,
                "usd": None if each.microusd is None else to_usd(each.microusd),
                "reason": each.reason,
            }
            for each in report.events
        ],
    }


def _share(share: Share) -> dict[str, object]:
    names = ("cache_saved_usd", "requests", "unknown_requests", "usage")
    return cost_fields(share.cost) | {name: getattr(share, name) for name in names}
