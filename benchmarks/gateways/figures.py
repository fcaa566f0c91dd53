"""The readings as tables. `results[part][contender]` has a reading for each repeat."""

from statistics import median

from benchmarks.gateways.money import CASES, LIMIT_USD
from benchmarks.tables import cell, column, markdown, verdict

CPU_LIMIT, CPU_GOAL = 1 / 2, 1 / 3

# Each heading, with the load and the field that it shows.
_SPEED = {
    "CPU ms, one write": ("burst", "cpu_ms"),
    "CPU ms, paced": ("paced", "cpu_ms"),
    "CPU ms, 50 KB body": ("large", "cpu_ms"),
    "CPU ms, one client": ("alone", "cpu_ms"),
    "Added ms, one client": ("alone", "added_ms"),
    "Peak MB": ("burst", "peak_mb"),
    "CPU s to start": ("burst", "start_seconds"),
}


def money_table(results):
    """Each cell is the worst of its repeats, since a limit must hold every time."""

    def worst(part, readings):
        if part == "cheap":
            return f"{max(column(readings, ['unanswered']))} refused"
        usd = max(column(readings, ["invoice_usd"]))
        return f"**{usd:.3f}**" if usd > LIMIT_USD else f"{usd:.3f}"

    parts = [part for part in CASES if part in results]
    if not parts:
        return None
    body = [
        [f"{CASES[part].title} ({CASES[part].clients * CASES[part].rounds})"]
        + [worst(part, readings) for readings in results[part].values()]
        for part in parts
    ]
    return markdown([f"Invoice in USD under a limit of {LIMIT_USD} (requests)", *results[parts[0]]], body)


def speed_table(results):
    shown = {heading: (results[part], field) for heading, (part, field) in _SPEED.items() if part in results}
    if not shown:
        return None
    names, _ = next(iter(shown.values()))
    body = [[name, *(cell(column(rows[name], [field])) for rows, field in shown.values())] for name in names]
    return markdown(["Gateway", *shown], body)


def cpu_ratios(results, names):
    """Our CPU a request over governer's: the median of the repeats' ratios, as a repeat's readings are neighbours."""
    return {
        f"{part}, {name}": median(
            ours["cpu_ms"] / theirs["cpu_ms"] for ours, theirs in zip(rows[name], rows["governer"], strict=True)
        )
        for part in ("burst", "paced")
        if "governer" in (rows := results.get(part, {}))
        for name in names
        if name in rows
    }


def ratios_table(ratios):
    body = [
        [which, f"{ratio:.3f}", *(verdict(ratio, limit) for limit in (CPU_LIMIT, CPU_GOAL))]
        for which, ratio in ratios.items()
    ]
    return markdown(["CPU a request / governer's", "Ratio", "Must reach", "Push toward"], body) if body else None
