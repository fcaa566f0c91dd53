"""The readings as tables. `results[part][contender]` has a reading for each repeat."""

from statistics import median

from benchmarks.gateways.money import CASES, LIMIT_USD
from benchmarks.tables import cell, column, markdown, verdict

CPU_LIMIT, CPU_GOAL = 1 / 2, 1 / 3
# The target is set against governer with its ledger. Without one it writes nothing, and forgets its spend when it ends.
_GOVERNERS = YARDSTICK, _FASTEST = "governer-strict", "governer"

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
    """Our CPU a request over each governer's: the median of the repeats' ratios, as their readings are neighbours."""

    def ratio(ours, theirs):
        return median(our["cpu_ms"] / their["cpu_ms"] for our, their in zip(ours, theirs, strict=True))

    return {
        f"{part}, {name}": {other: ratio(rows[name], rows[other]) for other in _GOVERNERS if other in rows}
        for part, rows in results.items()
        for name in names
        if part in ("burst", "paced") and name in rows and not rows.keys().isdisjoint(_GOVERNERS)
    }


def ratios_table(ratios):
    def cells(ratio):
        return ["", "", ""] if ratio is None else [f"{ratio:.3f}", verdict(ratio, CPU_LIMIT), verdict(ratio, CPU_GOAL)]

    body = [[which, *cells(each.get(YARDSTICK)), cells(each.get(_FASTEST))[0]] for which, each in ratios.items()]
    headings = ["Our CPU a request", f"Over {YARDSTICK}'s", "Must reach", "Push toward", f"Over {_FASTEST}'s"]
    return markdown(headings, body) if body else None
