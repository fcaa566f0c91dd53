"""Spend as one page: its total, charts over time and by each name, and the dearest rows."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from actors.cost import most_microusd
from orchestrator.plurals import plural
from orchestrator.report import bars, layout, wording
from orchestrator.report.figures import Share, dearest_first, grouped, shortened
from orchestrator.report.grouping import TAG_PREFIX
from orchestrator.report.markup import Content, Markup, tag
from orchestrator.report.spend_rows import SpendRow, SpendRows

MAX_BARS = 12
MAX_TABLE_ROWS = 40
DEAREST_ROWS = 20
MAX_PROBLEMS = 10
_COLOURS = 4
_OTHERS = f"model{_COLOURS}"

Ranked = Sequence[tuple[str, Share]]


def render(spend: SpendRows) -> str:
    return layout.document("Spend", _parts(spend))


def _parts(spend: SpendRows) -> Iterator[Content]:
    rows = [row for row in spend if row.requests]
    trees = plural(spend.unverified_trees, "tree")
    badge = tag("span.badge.bad", f"{trees} not verified") if spend.unverified_trees else None
    yield layout.header("Spend", wording.scope(spend), badge or tag("span.badge", "✓ Verified from the ledger"))
    if badge:
        yield tag(
            "section.card.alarm",
            tag("h2", f"The spend of {trees} is unknown, and is in no chart or row below"),
            tag(
                "ul",
                (tag("li", tag("code", tree), f": {why}") for tree, why in [*spend.problems.items()][:MAX_PROBLEMS]),
            ),
            tag("p.note", wording.UNVERIFIED_ADVICE),
        )
    yield tag("section.tiles", _tiles(spend, len(rows)))
    if not rows:
        yield tag("section.card", tag("p.empty", "No verified request was admitted then."))
    else:
        ranked = {name: _ranked(rows, name) for name in spend.by if name not in ("day", "request")}
        # Time is stacked by the first name that tells requests apart.
        stacked = next((name for name, shares in ranked.items() if len(shares) > 1), None)
        colours = {
            value: f"model{rank}" for rank, (value, _) in enumerate(ranked[stacked][:_COLOURS] if stacked else ())
        }
        yield _over_time(rows, stacked, colours)
        yield (_by(name, shares, colours if name == stacked else None) for name, shares in ranked.items())
        yield _table(rows, spend.by)
    yield tag("footer", layout.FOOTNOTE)


def _tiles(spend: SpendRows, rows: int) -> Iterator[Markup]:
    """The page's headline tiles. One loss in a month makes its cost unknown, so the known part gets its own tile."""
    total = spend.total.share
    yield layout.cost_tile("Cost", total)
    if total.cost.usd is None:
        yield layout.tile(
            "The known part",
            wording.dollars(total.cost.known_usd),
            f"for {plural(total.priced_requests, 'priced request')}",
        )
    else:
        tokens = f"{total.usage.all_input_tokens:,} in, {total.usage.output_tokens:,} out"
        yield layout.tile("Tokens", f"{total.usage.total_tokens:,}", tokens)
    yield layout.requests_tile(
        total, "in the trees that verify" if spend.unverified_trees else f"in {plural(rows, 'row')}"
    )
    yield layout.tile("Caching saved", *wording.saving(total))


def _ranked(rows: Sequence[SpendRow], name: str) -> Ranked:
    """Rank a column's values by cost. No value is empty, so the empty text stands for None."""
    place = rows[0].columns.index(name)
    return dearest_first((row.values[place] or "", row.share) for row in rows)


def _over_time(rows: Sequence[SpendRow], stacked: str | None, colours: dict[str, str]) -> Markup | None:
    columns = rows[0].columns
    if not (when := next((name for name in ("day", "admitted_at") if name in columns), None)):
        return None
    days = [str(row.values[columns.index(when)]).partition("T")[0] for row in rows]
    periods = bars.periods_between(min(days), max(days))
    length, place = len(periods[0]), columns.index(stacked or when)
    parts: dict[str, list[tuple[str, Share]]] = defaultdict(list)
    for day, row in zip(days, rows, strict=True):
        parts[day[:length]].append((colours.get(row.values[place] or "", _OTHERS) if stacked else "spent", row.share))
    shares = {period: grouped(each) for period, each in parts.items()}
    key = {colour: value or wording.NONE for value, colour in colours.items()} | {_OTHERS: "Others", "spent": "Spent"}
    key = {colour: meaning for colour, meaning in key.items() if any(colour in each for each in shares.values())}
    unit = ("year", "month", "day")[periods[0].count("-")]
    title = tag(
        "h2",
        f"By {unit}{f' and {_said(stacked)}' if stacked else ''}",
        tag("small", wording.span(min(days), max(days))),
    )
    return tag("section.card", title, bars.columns(shares, periods, key))


def _by(name: str, shares: Ranked, colours: dict[str, str] | None) -> Markup:
    listed = [
        (_value(value), "spent" if colours is None else colours.get(value, _OTHERS), share)
        for value, share in shares[:MAX_BARS]
    ]
    rest = shortened(shares, MAX_BARS)[MAX_BARS:]
    has_unknown = any(share.unknown_requests for _, _, share in listed)
    title = tag(
        "h2", f"By {_said(name)}", tag("small", "red is unknown cost, up to its bound") if has_unknown else None
    )
    return tag("section.card", title, bars.bars(listed, rest))


def _table(rows: Sequence[SpendRow], by: Sequence[str]) -> Markup:
    """The table of rows. Past the limit it has only the costliest, and one line for the rest."""
    is_whole = len(rows) <= MAX_TABLE_ROWS
    shown = rows if is_whole else heapq.nlargest(DEAREST_ROWS, rows, key=lambda row: most_microusd(row.cost))
    lines: list[tuple[Content, Share]] = [(_group(row), row.share) for row in shown]
    note = None
    if not is_whole:
        ids = set(map(id, shown))
        lines += shortened([("", row.share) for row in rows if id(row) not in ids], 0)
        note = tag("p.note", "The CSV and the JSON have every row.")
    what = ", ".join(map(_said, by)) or "group"
    title = "Rows" if is_whole else f"The {DEAREST_ROWS} dearest rows"
    return tag("section.card", tag("h2", title), layout.share_table(what[0].upper() + what[1:], lines), note)


def _group(row: SpendRow) -> Content:
    return [tag("span.part", _value(value)) for value in row.values] or "All requests"


def _value(value: str | None) -> Markup:
    return tag("bdi", value) if value else tag("span.empty", wording.NONE)


def _said(name: str) -> str:
    return "API key" if name == "api_key" else name.replace(TAG_PREFIX, "tag ", 1)
