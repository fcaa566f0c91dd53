"""Time each interface beside a plainer way to do the same work. Needs Linux, the `dev` extra and `make parts`."""

import argparse
import importlib
import pkgutil
from statistics import median

from benchmarks import interfaces
from benchmarks.launch import Launcher
from benchmarks.tables import cell, markdown, verdict

# A part is a module of this package. Its `readings(launcher)` gives the same `Reading`s in the same order each time.
PARTS = [module.name for module in pkgutil.iter_modules(interfaces.__path__) if not module.name.startswith("_")]
HEADINGS = ["What is measured", "Unit", "It", "Beside", "Ratio", "Must reach", "Push toward"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}. Choose from: {', '.join(PARTS)}")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")

    is_missed = False
    for part in options.parts or PARTS:
        readings = importlib.import_module(f"benchmarks.interfaces.{part}").readings
        rows = list(zip(*(list(readings(Launcher())) for _ in range(options.repeats)), strict=True))
        print(f"{part}\n\n{markdown(HEADINGS, map(_row, rows))}\n", flush=True)
        is_missed |= any(row[0].limit is not None and _figure(row) > row[0].limit for row in rows)
    return int(is_missed)


def _figure(repeats):
    return median(reading.figure for reading in repeats)


def _row(repeats):
    first, beside = repeats[0], ["", ""]
    if first.baseline is not None:
        beside = [cell([reading.baseline for reading in repeats]), cell([reading.figure for reading in repeats])]
    verdicts = [verdict(_figure(repeats), limit) for limit in (first.limit, first.goal)]
    return [first.name, first.unit, cell([reading.value for reading in repeats]), *beside, *verdicts]


if __name__ == "__main__":
    raise SystemExit(main())
