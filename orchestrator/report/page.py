"""A report as one page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.plurals import plural
from orchestrator.report import layout, wording
from orchestrator.report.axis import Axis
from orchestrator.report.chart import chart
from orchestrator.report.figures import Figures, Share, shortened
from orchestrator.report.markup import Content, Markup, cost_cell, percent, tag
from orchestrator.report.timeline import model_classes, timeline
from orchestrator.report.wording import dollars, moment

MAX_TABLE_ROWS = 40
MAX_LISTED = 10


def render(report: Figures) -> str:
    return layout.document(f"Cost of {report.id}", _unverified(report) if report.problem else _verified(report))


def _header(report: Figures, facts: str, badge: Markup) -> Markup:
    return layout.header("Cost report", [tag("code", report.id), facts], badge)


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
    yield _header(report, facts, tag("span.badge", f"✓ Ledger {wording.verified(report)}"))
    yield tag("section.tiles", _tiles(report))
    yield tag(
        "section.card",
        tag("h2", "Spent and held against the ceiling" if report.charts_ceiling else "Spent and held"),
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
        yield tag("section.card", tag("h2", "Requests of unknown cost"), layout.table(heads, rows), _left_out(unknown))
    if events := report.events:
        lines = (
            tag(f"li.on-{event.kind}", tag("i"), tag("time", moment(event.at_ms)), wording.happening(event))
            for event in events[-MAX_LISTED:]
        )
        yield tag(
            "section.card", tag("h2", "Latest changes to the ceiling"), tag("ol.events", lines), _left_out(events)
        )
    yield tag("footer", layout.FOOTNOTE)


def _tiles(report: Figures) -> Iterator[Markup]:
    total, ceiling = report.total, report.ceiling
    yield layout.cost_tile("Cost, all periods" if report.by_period else "Cost", total)
    meter = None
    if ceiling and ceiling.max_usd:
        used = percent(min(1, float(ceiling.spent_usd) / float(ceiling.max_usd)))
        bar = tag("rect.lost" if ceiling.closed else "rect.spent", width=used, height="100%")
        meter = tag("svg.meter", bar, role="img", aria_label=f"{used} used")
    yield layout.tile("Ceiling", dollars(ceiling.max_usd) if ceiling else "none", wording.ceiling_remark(report), meter)
    yield layout.tile("Caching saved", *wording.saving(total))
    kinds = Counter(account.kind for account in report.accounts)
    spenders = [plural(kinds[kind], wording.kind(kind)) for kind in ("session", "gateway", "api_key") if kinds[kind]]
    yield layout.requests_tile(total, f"from {', '.join(spenders) or 'no session'}")


def _shares(what: str, shares: Sequence[tuple[str, Share]], colours: Mapping[str, str]) -> Markup | None:
    if not shares:
        return None
    named = (
        ([tag(f"i.{colours[name]}") if name in colours else None, name], share)
        for name, share in shortened(shares, MAX_TABLE_ROWS)
    )
    return tag("section.card", tag("h2", f"By {what.lower()}"), layout.share_table(what, named))


def _left_out(items: Sequence[object]) -> Markup | None:
    more = len(items) - MAX_LISTED
    return tag("p.note", f"The JSON report has {more:,} more.") if more > 0 else None
