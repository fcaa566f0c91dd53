"""Run the library beside its peers, and say which targets are met. Needs Linux and the `dev` extra."""

import argparse
import json
import os
import platform
import resource
import time
from pathlib import Path

from benchmarks.launch import PEERS, ROOT, Launcher
from benchmarks.parts import PARTS
from benchmarks.tables import readings_table, targets_table
from benchmarks.targets import targets

CROWD_FILES = 13_400  # The library keeps a quarter of them from its requests.
TWICE = ("crowd", "memory", "sizes", "safety")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--repeats", type=int, help="default: 3, or 2 for the slow or steady parts")
    parser.add_argument("--gc", choices=["tuned", "default"], default="tuned", help="crowd and memory use default")
    parser.add_argument("--peers", type=Path, default=PEERS, help="the peers' environment (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "benchmarks", help="for readings and charts")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}. Choose from: {', '.join(PARTS)}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if "crowd" in (options.parts or PARTS) and resource.getrlimit(resource.RLIMIT_NOFILE)[1] < CROWD_FILES:
        parser.error(f"crowd needs {CROWD_FILES:,} open files. Raise `ulimit -Hn`, or name the other parts")

    launcher, output = Launcher(options.peers.resolve(), options.gc), options.output.resolve()
    launcher.install()
    output.mkdir(parents=True, exist_ok=True)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {options.gc} collector\n")
    results = {}
    for part in options.parts or PARTS:
        started, load_before = time.monotonic(), os.getloadavg()[0]
        results[part] = PARTS[part](launcher, options.repeats or (2 if part in TWICE else 3))
        (output / f"{part}.json").write_text(json.dumps(results[part], indent=1))
        print(f"{part}: {time.monotonic() - started:.0f} s, load average {load_before:.1f} to {os.getloadavg()[0]:.1f}")
        print(f"\n{readings_table(part, results[part])}\n", flush=True)

    judged = list(targets(results))
    if judged:
        print(targets_table(judged))
    launcher.python(["-m", "benchmarks.charts", output], peer=True)
    print(f"\nThe readings and charts are in {output}")
    return int(any(each.limit is not None and max(each.ratios) > each.limit for each in judged))


if __name__ == "__main__":
    raise SystemExit(main())
