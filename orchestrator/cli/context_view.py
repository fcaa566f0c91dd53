"""A context report for people: a bar, a table, and what was left out."""

from itertools import accumulate

from orchestrator.cli.output import one_line
from orchestrator.running.context_report import ContextReport, SourceReport

_BAR_CELLS = 50
_FILLS = "█▓▒"
_WINDOW_FROM = {"card": "from its card", "agent": "as set", "assumed": "assumed, with no card"}
_MAX_NAMES = 40


def describe_context(report: ContextReport) -> str:
    used, window = report.estimated_tokens, report.window_tokens
    basis = "calibrated by the last usage" if report.calibrated else "not yet calibrated by any usage"
    threshold = report.compacts_above_tokens
    compacts = "only on demand" if threshold is None else f"above {threshold:,}"
    cache = "unknown"
    if report.cache_status == "known":
        cache = f"{report.cache_read_tokens:,} tokens read, {report.cache_write_tokens:,} written, in the last usage"
    filled = [source for source in report.sources if source.estimated_tokens]
    fills = {id(source): _FILLS[index % len(_FILLS)] for index, source in enumerate(filled)}
    lines = [
        f"{_bar(filled, window)} {used / window:.0%}",
        f"Estimate  {used:,} of {window:,} tokens, {basis}",
        f"Window    {_WINDOW_FROM[report.window_from]}; compacts {compacts}",
        f"Model     {report.model or 'none named'}",
        f"Cache     {cache}",
        f"Tier      {report.tier}",
        "",
        *_table(report.sources, fills),
    ]
    if named := [source for source in report.sources if source.origins]:
        lines += ["", "Included", *(f"  {source.name}: {_names(source.origins)}" for source in named)]
    if cuts := [f"  {source.name}: {line}" for source in report.sources for line in source.left_out]:
        lines += ["", "Left out", *cuts]
    return "\n".join(lines)


def _bar(sources: list[SourceReport], window_tokens: int) -> str:
    """Draw the window as a bar, in which each source has the same fill as its row."""
    bar = ""
    for index, end in enumerate(accumulate(source.estimated_tokens for source in sources)):
        bar = bar.ljust(min(_BAR_CELLS, -(-end * _BAR_CELLS // window_tokens)), _FILLS[index % len(_FILLS)])
    return f"[{bar.ljust(_BAR_CELLS, '·')}]"


def _table(sources: tuple[SourceReport, ...], fills: dict[int, str]) -> list[str]:
    width = max(len(source.name) for source in sources)
    rows = [f"  {'Source':<{width}}  {'Tier':<9}  {'Entries':>7}  {'Bytes':>10}  {'Est. tokens':>11}"]
    rows += [
        f"{fills.get(id(source), ' ')} {source.name:<{width}}  {source.tier if source.entries else '-':<9}  "
        f"{source.entries:>7,}  {source.bytes:>10,}  {source.estimated_tokens:>11,}"
        for source in sources
    ]
    return rows


def _names(origins: tuple[str, ...]) -> str:
    more = len(origins) - _MAX_NAMES
    return ", ".join(one_line(name, 200) for name in origins[:_MAX_NAMES]) + (f" and {more:,} more" * (more > 0))
