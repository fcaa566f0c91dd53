"""The tree of agents, each with its requests along the time axis. Every request is drawn in exactly one row."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby

from actors.cost import known_microusd
from orchestrator.plurals import plural
from orchestrator.report import wording
from orchestrator.report.axis import Axis
from orchestrator.report.chart import ticks
from orchestrator.report.figures import NOTHING, AccountLine, Figures, RequestLine
from orchestrator.report.markup import Content, Markup, cost_cell, legend, percent, tag
from orchestrator.report.wording import amount, dollars, duration, fate

ALL_ROWS_UP_TO = 80
ROWS_OF_A_LARGE_TREE = 16
_MAX_BARS_IN_A_ROW = 120
_COLUMNS = 300
_MAX_INDENT = 6
_MODEL_COLOURS = 4
_STATES = {
    "in_flight": "In flight",
    "released": "Not billed",
    "written_off": "Written off",
    "lost": "Cost unknown",
}


@dataclass(slots=True)
class _Row:
    """One account or, if `folded`, the children of one account that have no row of their own."""

    accounts: list[AccountLine]
    depth: int
    folded: bool = False
    requests: list[RequestLine] = field(default_factory=list)


def model_classes(report: Figures) -> dict[str, str]:
    return {model: f"model{min(rank, _MODEL_COLOURS)}" for rank, (model, _) in enumerate(report.by_model)}


def timeline(report: Figures, axis: Axis) -> list[Content]:
    colours = model_classes(report)
    drawn = {_class_of(request, colours) for request in report.requests}
    key = [(colour, model) for model, colour in list(colours.items())[:_MODEL_COLOURS]]
    key += [(f"model{_MODEL_COLOURS}", "Other models"), *_STATES.items()]
    key = [entry for entry in key if entry[0] in drawn]
    rows = _rows(report)
    note = "Only the dearest sessions, and some of unknown cost, have rows. The JSON report lists every session."
    return [
        legend([*key, ("idle", "Waiting, in a tool or idle")]),
        tag("ol.tree", (_draw(row, axis, colours) for row in rows)),
        tag("div.under", ticks(axis.ticks())),
        tag("p.note", note) if any(row.folded for row in rows) else None,
    ]


def _rows(report: Figures) -> list[_Row]:
    children: dict[str | None, list[AccountLine]] = defaultdict(list)
    for account in report.accounts:
        children[account.parent].append(account)
    shown = _worth_a_row(report, children)
    rows, row_of, stack = [], {}, [_Row([report.accounts[0]], 0)]
    while stack:
        rows.append(row := stack.pop())
        row_of.update({account.id: row for account in row.accounts})
        if not row.folded:
            below = children[row.accounts[0].id]
            if rest := [account for account in below if account.id not in shown]:
                stack.append(_Row(rest, row.depth + 1, folded=True))
            stack += [_Row([account], row.depth + 1) for account in reversed(below) if account.id in shown]
    for account in report.accounts:
        if account.parent and account.id not in row_of:
            row_of[account.id] = row_of[account.parent]
    for request in report.requests:
        row_of[request.account].requests.append(request)
    return rows


def _worth_a_row(report: Figures, children: dict[str | None, list[AccountLine]]) -> set[str]:
    """The accounts to show. In a large tree, up to half of the rows go to unknown costs, and the rest to the
    costliest."""
    if len(report.accounts) <= ALL_ROWS_UP_TO:
        return {account.id for account in report.accounts}
    shown = {report.id}
    for room, only_unknown in ((ROWS_OF_A_LARGE_TREE // 2, True), (ROWS_OF_A_LARGE_TREE, False)):
        candidates = [(0, report.id)]
        while candidates and len(shown) < room:
            shown.add(name := heapq.heappop(candidates)[1])
            for child in children[name]:
                if child.total.unknown_requests or not only_unknown:
                    heapq.heappush(candidates, (-known_microusd(child.total.cost), child.id))
    return shown


def _draw(row: _Row, axis: Axis, colours: dict[str, str]) -> Markup:
    first, total = row.accounts[0], sum((account.total for account in row.accounts), NOTHING)
    if row.folded:
        name = [tag("b", f"{len(row.accounts):,} more"), tag("small", plural(total.requests, "request"))]
    else:
        name = _name(first)
    return tag(
        f"li.depth{min(row.depth, _MAX_INDENT)}{'.dense' * (len(row.requests) > _MAX_BARS_IN_A_ROW)}",
        tag("div.name", name, title="" if row.folded else f"{first.agent or wording.kind(first.kind)} {first.id}"),
        tag("svg.strip", _strip(row, axis, colours), role="img", aria_label=plural(len(row.requests), "request")),
        tag("div.cost", cost_cell(total.cost)),
    )


def _name(account: AccountLine) -> list[Markup]:
    parts = [tag("b", account.agent or account.name or wording.kind(account.kind))]
    if account.name and not account.period:
        parts.append(tag("small", wording.kind(account.kind)))
    if account.agent:
        parts.append(tag("code", account.id[:8]))
    if account.max_usd is not None:
        parts.append(
            tag(
                "small",
                f"{dollars(account.max_usd)} a {account.period}"
                if account.period
                else f"max {dollars(account.max_usd)}",
            )
        )
    if account.state not in (None, "new", "completed"):
        parts.append(tag("small.state", (account.state or "").replace("_", " ")))
    return parts


def _strip(row: _Row, axis: Axis, colours: dict[str, str]) -> Iterator[Content]:
    if not row.requests:
        return
    spans = [(axis.place(each.started_at_ms), axis.place(each.ended_at_ms or axis.end_ms)) for each in row.requests]
    opened, ended = axis.place(row.accounts[0].opened_at_ms), max(end for _, end in spans)
    yield tag("line.idle", x1=percent(opened), x2=percent(ended), y1="50%", y2="50%")
    kinds = [_class_of(request, colours) for request in row.requests]
    if len(spans) > _MAX_BARS_IN_A_ROW:
        yield tag("svg", _density(spans, kinds), viewBox=f"0 0 {_COLUMNS} 20", preserveAspectRatio="none")
        return
    bars = zip(row.requests, spans, kinds, strict=True)
    for request, (start, end), kind in sorted(bars, key=lambda bar: bar[0].share.unknown_requests):
        took = duration((request.ended_at_ms or axis.end_ms) - request.started_at_ms)
        title = tag("title", f"{request.model}, {took}\n{fate(request)}\n{amount(request.share.cost)}")
        yield tag(
            f"rect.{kind}", title, x=percent(start), width=percent(max(0.005, end - start)), height="100%", rx=2.5
        )


def _density(spans: list[tuple[float, float]], kinds: list[str]) -> Iterator[Markup]:
    """Draw how many requests ran in each column. Those with no price are in front, so a single one is seen."""
    changes: dict[str, list[int]] = defaultdict(lambda: [0] * (_COLUMNS + 1))
    for (start, end), kind in zip(spans, kinds, strict=True):
        changes[kind][int(start * _COLUMNS)] += 1
        changes[kind][int(end * _COLUMNS) + 1] -= 1
    counts = {kind: list(accumulate(steps)) for kind, steps in changes.items()}
    stacked = [kind for kind in sorted(counts) if kind.startswith("model") or kind == "released"]
    heights = [0] * (_COLUMNS + 1)
    layers = []
    for kind in stacked:
        heights = [below + own for below, own in zip(heights, counts[kind], strict=True)]
        layers.append((kind, heights))
    most = max(heights)
    for kind, layer in reversed(layers):
        yield _columns(kind, [height and max(4, round(20 * height / most)) for height in layer])
    for kind in _STATES:
        if kind in counts and kind not in stacked:
            yield _columns(kind, [6 * bool(number) for number in counts[kind]])


def _columns(kind: str, heights: list[int]) -> Markup:
    steps = "".join(f"V{20 - height}h{len(list(run))}" for height, run in groupby(heights))
    return tag(f"path.{kind}", d=f"M0 20{steps}V20Z")


def _class_of(request: RequestLine, colours: dict[str, str]) -> str:
    if request.state == "booked":
        return colours[request.model]
    if request.written_off:
        return "written_off"
    return "lost" if request.state == "unpriced" else request.state
