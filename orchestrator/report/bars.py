"""The charts of spend: columns over time, and a bar for each value of one name. Neither grows with the rows."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta

from actors.cost import known_microusd, most_microusd
from orchestrator.plurals import plural
from orchestrator.report import wording
from orchestrator.report.chart import HEADROOM, rules, ticks, value_labels
from orchestrator.report.figures import NOTHING, Share
from orchestrator.report.markup import Content, Markup, cost_cell, legend, percent, tag

_UNKNOWN = ("lost", "Cost unknown, at its bound")
_MAX_COLUMNS = 125
_MAX_TICKS = 7
_SLIVER = 0.01  # The least share of a chart that an unknown cost takes, so that one loss among many is seen.
_NO_BOUND = "Some cost is unknown and has no upper bound, so the chart understates it. A dot marks where."


def _period_length(first_day: str, last_day: str) -> int:
    """How much of a day's name names its column: all of it, or for a long time its month or its year."""
    days = (date.fromisoformat(last_day) - date.fromisoformat(first_day)).days
    return len("2027-03-31" if days < _MAX_COLUMNS else "2027-03" if days < 30 * _MAX_COLUMNS else "2027")


def columns(shares: Mapping[str, Mapping[str, Share]], periods: Sequence[str], key: Mapping[str, str]) -> Markup:
    """Draw stacked columns. `shares` has, for some `periods`, a share for each colour. `key` has the colours'
    meanings."""
    totals = {period: sum(stack.values(), NOTHING) for period, stack in shares.items()}
    unbounded = any(total.cost.upper_bound_usd is None for total in totals.values())
    if not (highest := max(most_microusd(total.cost) for total in totals.values())):
        return tag("p.empty", "No amount to draw.")
    top, width = highest * HEADROOM, 1 / max(len(periods), _MAX_TICKS)
    middles = {period: (number + 0.5) * width for number, period in enumerate(periods)}
    plot = tag(
        "svg.plot",
        rules(top),
        (_column(period, stack, key, middles[period], width, top) for period, stack in shares.items()),
        value_labels(top),
        role="img",
        aria_label=f"Spend from {periods[0]} to {periods[-1]}.",
    )
    labels = [(middles[period], _label(period)) for period in periods[:: -(-len(periods) // _MAX_TICKS)]]
    unknown = [_UNKNOWN] * any(total.unknown_requests for total in totals.values())
    notes = tag("p", _NO_BOUND) if unbounded else None
    return tag(
        "div.chart.days", tag("div.key", legend([*key.items(), *unknown]), notes), tag("div", plot, ticks(labels))
    )


def periods_between(first_day: str, last_day: str) -> list[str]:
    first, length = date.fromisoformat(first_day), _period_length(first_day, last_day)
    days = (first + timedelta(days) for days in range((date.fromisoformat(last_day) - first).days + 1))
    return list(dict.fromkeys(day.isoformat()[:length] for day in days))


def bars(shares: Sequence[tuple[Content, str, Share]], rest: Sequence[tuple[str, Share]]) -> Markup:
    """Draw a bar for each (name, colour, share). The `rest` gets no bar, since it could dwarf the others."""
    widest = (1 + _SLIVER) * max(most_microusd(share.cost) for _, _, share in shares) or 1

    def draw(name: Content, colour: str, share: Share) -> Markup:
        known, whole = known_microusd(share.cost) / widest, most_microusd(share.cost) / widest
        strip = tag(
            "svg.strip",
            tag("rect.lost", width=percent(max(known + _SLIVER, whole)), height="100%")
            if share.unknown_requests
            else None,
            tag(f"rect.{colour}", width=percent(max(0.002, known)), height="100%") if known else None,
            role="img",
            aria_label=plural(share.requests, "request"),
        )
        return tag("li", tag("div.label", name), strip, tag("div.cost", cost_cell(share.cost)))

    more = (
        tag("li", tag("div.empty", name), tag("div.strip"), tag("div.cost", cost_cell(share.cost)))
        for name, share in rest
    )
    return tag("ol.tree", (draw(*each) for each in shares), more)


def _column(
    period: str, stack: Mapping[str, Share], key: Mapping[str, str], middle: float, width: float, top: float
) -> Markup:
    total = sum(stack.values(), NOTHING)
    parts = [(colour, known_microusd(stack[colour].cost)) for colour in key if colour in stack]
    parts.append(("lost", most_microusd(total.cost) - known_microusd(total.cost)))

    def shapes() -> Iterator[Markup]:
        y = 1.0
        for colour, microusd in parts:
            if microusd:
                y -= (height := max(microusd / top, _SLIVER * (colour == "lost")))
                place = {"x": percent(middle - 0.4 * width), "y": percent(y)}
                yield tag(f"rect.{colour}", **place, width=percent(0.8 * width), height=percent(height))
        if total.cost.upper_bound_usd is None:
            yield tag("circle.lost", cx=percent(middle), cy=percent(y - 0.04), r=3)

    said = [f"{period}, {plural(total.requests, 'request')}", wording.amount(total.cost)]
    said += [f"{key[colour]}: {wording.amount(stack[colour].cost)}" for colour in key if colour in stack] * (
        len(key) > 1
    )
    return tag("g", tag("title", "\n".join(said)), shapes())


def _label(period: str) -> str:
    """A period's label. A day's is short, so that four fit a phone."""
    return f"{date.fromisoformat(period):%b} {int(period[-2:])}" if period.count("-") == 2 else period
