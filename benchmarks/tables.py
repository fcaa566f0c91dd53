"""Readings as Markdown tables. A cell is the median, then the lowest and the highest of the repeats."""

from statistics import median

# For each part: its title, and each column's heading with the path to its number in a reading.
_TURN = {"CPU ms per turn": ("cpu_ms",), "Wall seconds": ("seconds",)}
_TABLES = {
    "burst": ("100 agents, each reply in one write", {**_TURN, "CPU ms to start": ("first_run_ms",)}),
    "paced": ("100 agents, chunks 20 ms apart", _TURN),
    "alone": ("One agent alone", _TURN),
    "crowd": ("All agents in flight at once", {**_TURN, "At once": ("most_at_once",), "Peak MB": ("peak_mb",)}),
    "memory": ("Memory", {"KB per added agent": ("kb_per_agent",)}),
    "growth": (
        "One long run",
        {"Turn 10, CPU ms": ("turn_10_ms",), "Turn 200, CPU ms": ("turn_200_ms",), "Ratio": ("ratio",)},
    ),
    "imports": ("Importing", {"CPU ms": ()}),
    "sizes": ("Small and large", {"Small, CPU ms": (0,), "Large, CPU ms": (1,)}),
    "sessions": ("Resident MB", {"5,000 sessions": (0,), "25,000": (4,), "50,000": (9,)}),
    "commits": (
        "Record, processes x agents",
        {
            "Requests/s": ("requests_per_second",),
            "Commits/s": ("commits_per_second",),
            "Seconds in commits, per second": ("committing_share",),
            "Slowest commit, ms": ("slowest_commit_ms",),
        },
    ),
    "safety": (
        "USD under a limit of 1",
        {
            f"{scenario.capitalize()}: {field}": (scenario, f"{field}_usd")
            for scenario in ("plain", "cut", "unpriced")
            for field in ("invoice", "reported")
        },
    ),
}


def readings_table(part, rows):
    title, columns = _TABLES[part]
    body = [[name, *(cell(column(readings, path)) for path in columns.values())] for name, readings in rows.items()]
    return markdown([title, *columns], body)


def targets_table(targets):
    body = [
        [each.name, " / ".join(f"{r:.3f}" for r in each.ratios)]
        + [verdict(max(each.ratios), limit) for limit in (each.limit, each.goal)]
        for each in targets
    ]
    return markdown(["Ratio", "asyncio / trio", "Must reach", "Push toward"], body)


def verdict(ratio, limit):
    return "" if limit is None else f"{limit:.3g}: {'met' if ratio <= limit else 'missed'}"


def column(readings, path):
    for step in path:
        readings = [reading[step] for reading in readings]
    return readings


def cell(values):
    if None in values:
        return "unknown"
    low, middle, high = (_number(pick(values)) for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def _number(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def markdown(headings, body):
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *body))
