"""A report as one page. Its policy allows its own style sheet and nothing else."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from importlib.resources import files

from orchestrator.report import wording
from orchestrator.report.axis import Axis
from orchestrator.report.chart import chart
from orchestrator.report.figures import NOTHING, Figures, Share
from orchestrator.report.markup import Content, Markup, cost_cell, percent, tag
from orchestrator.report.timeline import model_classes, timeline
from orchestrator.report.wording import count, dollars, moment

MAX_TABLE_ROWS = 40
MAX_LISTED = 10


def render(report: Figures) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    digest = b64encode(sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', f'Cost of {report.id}')}<style>{style}</style></head>"
        f"{tag('body', tag('main', _unverified(report) if report.problem else _verified(report)))}</html>\n"
    )


def _header(report: Figures, facts: str, badge: Markup) -> Markup:
    return tag("header", tag("div", tag("h1", "Cost report"), tag("p", tag("code", report.id), facts)), badge)


def _unverified(report: Figures) -> Iterator[Content]:
    yield _header(report, "", tag("span.badge.bad", "Record not verified"))
    yield tag(
        "section.card.alarm",
        tag("h2", "The cost is unknown"),
        tag("p", f"The record can't be verified: {report.problem}. So no figure from it is shown."),
        tag("p", wording.UNVERIFIED_ADVICE),
    )


def _verified(report: Figures) -> Iterator[Content]:
    axis = Axis(report)
    facts = tag("span", f"{moment(axis.start_ms)} UTC · {wording.duration(axis.end_ms - axis.start_ms)}")
    yield _header(report, facts, tag("span.badge", f"✓ Ledger verified to entry {report.entries:,}"))
    yield tag("section.tiles", _tiles(report))
    yield tag(
        "section.card",
        tag("h2", "Spent and held against the ceiling" if report.ceiling else "Spent and held"),
        chart(report, axis),
        tag("h2", "Agents and their requests", tag("small", "each cost includes all below it")),
        timeline(report, axis),
    )
    yield _shares("Period", report.by_period[::-1], {})
    yield _shares("Agent", report.by_agent, {})
    yield _shares("Model", report.by_model, model_classes(report))
    if unknown := report.unknown_requests:
        rows = [
            [
                tag("th", tag("code", each.id)),
                tag("td.words", each.model, data_label="Model"),
                tag("td.words", wording.fate(each), data_label="Ending"),
                tag("td", cost_cell(each.share.cost), data_label="Cost"),
            ]
            for each in unknown[:MAX_LISTED]
        ]
        heads = [tag("th", "Request"), tag("th.words", "Model"), tag("th.words", "Ending"), tag("th", "Cost")]
        yield tag("section.card", tag("h2", "Requests of unknown cost"), _table(heads, rows), _left_out(unknown))
    if events := report.events:
        lines = (
            tag(f"li.on-{event.kind}", tag("i"), tag("time", moment(event.at_ms)), wording.happening(event))
            for event in events[-MAX_LISTED:]
        )
        yield tag(
            "section.card", tag("h2", "Latest changes to the ceiling"), tag("ol.events", lines), _left_out(events)
        )
    yield tag(
        "footer",
        f"Amounts are the signed projections that the ledger stored, not an invoice. {wording.PARTIAL} Times are UTC.",
    )


def _tiles(report: Figures) -> Iterator[Markup]:
    total, cost, ceiling = report.total, report.cost, report.ceiling
    label = "Cost, all periods" if report.by_period else "Cost"
    if cost.usd is None:
        yield _tile(label, tag("span.unknown", "unknown"), f"{wording.bounds(cost)}: {wording.REASONS[cost.reason]}")
    else:
        yield _tile(label, dollars(cost.usd), f"{total.usage.total_tokens:,} tokens, all priced")
    meter = None
    if ceiling and ceiling.max_usd:
        used = percent(min(1, float(ceiling.spent_usd) / float(ceiling.max_usd)))
        bar = tag("rect.lost" if ceiling.closed else "rect.spent", width=used, height="100%")
        meter = tag("svg.meter", bar, role="img", aria_label=f"{used} used")
    yield _tile("Ceiling", dollars(ceiling.max_usd) if ceiling else "none", wording.ceiling_remark(report), meter)
    yield _tile("Caching saved", *wording.saving(total))
    remark = f"in {count(sum(account.kind == 'session' for account in report.accounts), 'session')}"
    unknown = f"; {total.unknown_requests:,} of unknown cost" if total.unknown_requests else ""
    yield _tile("Requests", f"{total.requests:,}", remark + unknown)


def _tile(label: str, figure: str, remark: str, meter: Markup | None = None) -> Markup:
    return tag("div.card", tag("h2", label), tag("strong", figure), meter, tag("p", remark))


def _shares(what: str, shares: Sequence[tuple[str, Share]], colours: Mapping[str, str]) -> Markup | None:
    if not shares:
        return None
    listed = list(shares[:MAX_TABLE_ROWS])
    if rest := shares[MAX_TABLE_ROWS:]:
        listed.append((f"{len(rest):,} more", sum((share for _, share in rest), NOTHING)))
    rows = (
        [
            tag("th", tag(f"i.{colours[name]}") if name in colours else None, name),
            *(
                tag("td", cell, data_label=column)
                for column, cell in zip(wording.COLUMNS, [*wording.cells(share), cost_cell(share.cost)], strict=True)
            ),
        ]
        for name, share in listed
    )
    heads = [tag("th", name) for name in (what, *wording.COLUMNS)]
    return tag("section.card", tag("h2", f"By {what.lower()}"), _table(heads, rows))


def _table(heads: list[Markup], rows: Iterable[list[Markup]]) -> Markup:
    return tag("table", tag("thead", tag("tr", heads)), tag("tbody", (tag("tr", row) for row in rows)))


def _left_out(items: Sequence[object]) -> Markup | None:
    more = len(items) - MAX_LISTED
    return tag("p.note", f"The JSON report has {more:,} more.") if more > 0 else None
