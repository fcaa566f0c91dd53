"""The chart of what was spent and held against the ceiling. Its size doesn't grow with the number of requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, count, groupby

from actors.money import to_usd
from orchestrator.report.axis import Axis
from orchestrator.report.figures import Figures, Level
from orchestrator.report.markup import Content, Markup, legend, percent, tag
from orchestrator.report.wording import dollars, duration, happening, moment

HEADROOM = 1.14
_COLUMNS = 800
_HEIGHT = 1_000
_MAX_RULED_EVENTS = 12
_MAX_CEILING_TO_PEAK = 8  # A ceiling further above the peak would flatten the chart, so it is left out.
_LAYERS: tuple[tuple[str, str, Callable[[Level], int]], ...] = (
    ("spent", "Spent", lambda level: level.spent_microusd),
    ("written_off", "Written off; cost unknown", lambda level: level.written_off_microusd),
    ("lost", "Cost unknown, at its hold", lambda level: level.lost_microusd),
    ("held", "Held for requests in flight", lambda level: level.held_microusd),
)


def chart(report: Figures, axis: Axis) -> Markup:
    peak = max(level.top_microusd for level in report.levels)
    ceilings = {level.max_microusd for level in report.levels if level.max_microusd is not None}
    shown = {ceiling for ceiling in ceilings if not peak or ceiling <= _MAX_CEILING_TO_PEAK * peak}
    notes = [tag("p", note) for note in _notes(report, ceilings - shown)]
    if not (highest := max([peak, *shown])):
        return tag("div.chart", tag("div.key", notes), tag("p.empty", "No amount to draw."))
    top = highest * HEADROOM
    points = _thinned(report.levels, axis)
    layers = [layer for layer in _LAYERS if any(map(layer[2], report.levels))]
    closed = _closed_stretches(report.levels, axis)
    key = [("ceiling", "Ceiling")] * bool(shown) + [(kind, meaning) for kind, meaning, _ in reversed(layers)]
    plot = tag(
        "svg.plot",
        rules(top),
        closed,
        tag("svg", _shapes(points, top, shown), viewBox=f"0 0 {_COLUMNS} {_HEIGHT}", preserveAspectRatio="none"),
        (_cut(axis, start, end) for start, end in axis.cuts),
        _marks(report, axis),
        value_labels(top),
        [tag("text.limit", dollars(to_usd(last)), x="100%", y=percent(1 - last / top), dx=8, dy=4)]
        if (last := report.levels[-1].max_microusd) is not None and last in shown
        else None,
        role="img",
        aria_label=f"Spent and held over time. Together they peaked at {dollars(to_usd(peak))}.",
    )
    key += [("closed", "Ceiling closed")] * bool(closed) + [("cut", "A long pause, shortened")] * bool(axis.cuts)
    return tag("div.chart", tag("div.key", legend(key), notes), tag("div", plot, ticks(axis.ticks())))


def ticks(labels: Iterable[tuple[float, str]]) -> Markup:
    return tag("svg.ticks", (tag("text", label, x=percent(place), y=16) for place, label in labels))


def rules(top: float) -> list[Markup]:
    return [tag("line.rule", x1=0, x2="100%", y1=y, y2=y) for y, _ in _round_amounts(top)]


def value_labels(top: float) -> list[Markup]:
    return [tag("text.value", dollars(to_usd(value)), x=0, y=y, dx=-8, dy=4) for y, value in _round_amounts(top)]


def _round_amounts(top: float) -> list[tuple[str, int]]:
    """Up to four round amounts, each with its height on a chart that reaches `top` micro-USD."""
    step = next(size * 10**power for power in count() for size in (1, 2, 5) if size * 10**power * 5 >= top)
    return [(percent(1 - value / top), value) for value in range(step, int(top * 0.94), step)]


def _notes(report: Figures, too_high: set[int]) -> Iterator[str]:
    if report.ceiling and not report.charts_ceiling:
        yield f"This shows the session alone. The report of {report.ceiling.id} has all that was charged to that."
    elif report.ceiling and report.ceiling.id != report.id:
        yield "The ceiling is shared, so this shows all that was charged to it."
    if too_high:
        yield f"A ceiling of {dollars(to_usd(min(too_high)))} is far above the chart."
    if report.cost.upper_bound_usd is None:
        yield "Some cost is unknown and has no upper bound, so the chart understates it."


def _thinned(levels: Sequence[Level], axis: Axis) -> list[tuple[float, Level]]:
    """The highest level and the last level in each column of the chart."""
    points = []
    for column, group in groupby(levels, lambda level: int(axis.place(level.at_ms) * _COLUMNS)):
        within = list(group)
        highest = max(reversed(within), key=lambda level: level.top_microusd)
        points.append((float(column), highest))
        if highest is not within[-1]:
            points.append((column + 0.5, within[-1]))
    return points


def _shapes(points: list[tuple[float, Level]], top: float, ceilings: set[int]) -> Iterator[Content]:
    def y(microusd: int) -> int:
        return round(_HEIGHT * (1 - microusd / top))

    stacks = [list(accumulate(amount(level) for _, _, amount in _LAYERS)) for _, level in points]
    for index, (kind, _, amount) in reversed(list(enumerate(_LAYERS))):
        if any(amount(level) for _, level in points):
            steps = "".join(f"H{x:g}V{y(stack[index])}" for (x, _), stack in zip(points, stacks, strict=True))
            yield tag(f"path.{kind}", d=f"M0 {_HEIGHT}{steps}H{_COLUMNS}V{_HEIGHT}Z")
    path, drawing = "", False
    for ceiling, group in groupby(points, lambda point: point[1].max_microusd):
        x = next(group)[0]
        path += f"H{x:g}" if drawing else ""
        if ceiling is not None and ceiling in ceilings:
            path += f"V{y(ceiling)}" if drawing else f"M{x:g} {y(ceiling)}"
        drawing = ceiling in ceilings
    if path:
        yield tag("path.ceiling", d=path + (f"H{_COLUMNS}" if drawing else ""))


def _closed_stretches(levels: Sequence[Level], axis: Axis) -> list[Markup]:
    changes = [next(group) for _, group in groupby(levels, lambda level: bool(level.closed))]
    places = [*(axis.place(level.at_ms) for level in changes), 1]
    ends = {int(places[n] * _COLUMNS): places[n + 1] for n, level in enumerate(changes) if level.closed}
    return [
        tag(
            "rect.closed", x=percent(start / _COLUMNS), width=percent(max(0.003, end - start / _COLUMNS)), height="100%"
        )
        for start, end in ends.items()
    ]


def _cut(axis: Axis, start_ms: int, end_ms: int) -> Markup:
    start, end = axis.place(start_ms), axis.place(end_ms)
    title = tag("title", f"A pause of {duration(end_ms - start_ms)}")
    return tag("rect.cut", title, x=percent(start), width=percent(end - start), height="100%")


def _marks(report: Figures, axis: Axis) -> Iterator[Markup]:
    """Draw the events on the time axis. Those too close to tell apart share a mark."""
    for _, group in groupby(report.events, lambda event: int(axis.place(event.at_ms) * 60)):
        events = list(group)
        said = [f"{moment(event.at_ms)} {happening(event)}" for event in events[:5]]
        said += [f"and {len(events) - 5:,} more"] * (len(events) > 5)
        chief = min(events, key=lambda event: (event.kind in ("written_off", "reopened"), event.kind != "closed"))
        x = percent(axis.place(chief.at_ms))
        crowded = chief.kind == "written_off" and len(report.events) > _MAX_RULED_EVENTS
        line = None if crowded else tag("line", x1=x, x2=x, y1=5, y2="100%")
        dot = tag("circle", cx=x, cy=5, r=3 if crowded else 4.5)
        yield tag(f"g.mark.on-{chief.kind}", tag("title", "\n".join(said)), line, dot)
