"""Measure waiting at a ceiling, against the simulated provider. Exits with 1 if a target is missed."""

import argparse

from benchmarks.launch import Launcher
from benchmarks.records import add_postgres_option, servers
from benchmarks.waiting import finishing, newcomer, slowdown

PARTS = {"slowdown": slowdown.measure, "finishing": finishing.measure, "newcomer": newcomer.measure}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--reply-seconds", type=float, default=1, help="a reply's time (default: %(default)s)")
    add_postgres_option(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}. Choose from: {', '.join(PARTS)}")
    if not 0 < options.reply_seconds <= 5:
        parser.error("--reply-seconds must be above 0, and at most 5")

    missed = []
    for part in options.parts or PARTS:
        table, misses = PARTS[part](Launcher(), options.reply_seconds, servers(options.postgres))
        print(f"{table}\n", flush=True)
        missed += misses
    for miss in missed:
        print(f"Missed: {miss}")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
