"""`orch.spend()`: from what was asked, through a scan of the record, to sorted rows."""

from collections.abc import Callable
from functools import cache

import anyio.to_thread

from actors.budget.accounts import UNVERIFIED
from actors.budget.stored_ledger import DAY_MS
from orchestrator.admin.selection import Names, When, select
from orchestrator.clock import moment
from orchestrator.ids import allowance_key
from orchestrator.report import wording
from orchestrator.report.figures import Share
from orchestrator.report.grouping import Grouping, grouping
from orchestrator.report.scan import Scan
from orchestrator.report.spend import Spend
from orchestrator.report.spend_rows import SpendRow
from orchestrator.report.tally import Key, Sum
from orchestrator.running.allowance import Allowance, find_named
from orchestrator.running.engine import Engine

_OF_A_REQUEST = ("admitted_at", "request", "provider_request_id")


async def spend(
    engine: Engine, by: Names, since: When | None, until: When | None, allowance: Allowance | str | None
) -> Spend:
    when = select(engine.clock.now_ms(), since, until, None, None)
    found = None if allowance is None else await find_named(engine, allowance)
    tree, under = (found.tree, found.id) if found else (None, None)
    groups = grouping(by, under)
    scan = Scan(engine.adapters.trust, groups, when, tree)
    while not await engine.record.read(scan.step):
        pass
    rows, total = await anyio.to_thread.run_sync(_rows, scan, groups, abandon_on_cancel=True)
    first, last = (None if at_ms is None else moment(at_ms) for at_ms in (when.since_ms, when.until_ms))
    key = under and allowance_key(under)
    return Spend(rows, total, groups.by, first, last, key, scan.unverified, scan.problems)


def _rows(scan: Scan, groups: Grouping) -> tuple[list[SpendRow], SpendRow]:
    """The rows, sorted by their values with None last, and their total."""
    columns = tuple(column for name in groups.by for column in (_OF_A_REQUEST if name == "request" else [name]))
    readers = [_reader(groups, column) for column in columns]
    rows, everything = [], Sum()
    while scan.sums:
        key, total = scan.sums.popitem()
        everything.add(total)
        rows.append(SpendRow(columns, tuple([read(key, total) for read in readers]), total.share()))
    rows.sort(key=lambda row: row.values if all(row.values) else tuple(value or "\U0010ffff" for value in row.values))
    blank, share = (None,) * len(columns), everything.share()
    if scan.unverified:
        rows.append(SpendRow(columns, blank, Share(UNVERIFIED.cost)))
        share += rows[-1].share
    return rows, SpendRow(columns, blank, share)


def _reader(groups: Grouping, column: str) -> Callable[[Key, Sum], str | None]:
    """A function that gives a group's value in that column."""
    date = cache(lambda day: wording.moment(day * DAY_MS, "%Y-%m-%d"))

    def admitted_at(_: Key, total: Sum) -> str:
        day, ms = divmod(total.at_ms, DAY_MS)
        return f"{date(day)}T{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1_000 % 60:02}.{ms % 1_000:03}Z"

    match column:
        case "model":
            return lambda key, _: key[1]
        case "day":
            return lambda key, _: date(key[2])
        case "request":
            return lambda key, _: key[3]
        case "provider_request_id":
            return lambda _, total: total.provider_request_id or None
        case "admitted_at":
            return admitted_at
    place = groups.place(column)
    return lambda key, _: key[0][place]
