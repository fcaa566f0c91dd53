"""Run our gateway beside others. Exits with 1 if it passes its limit, refuses a cheap call or takes too much CPU."""

import argparse
import json
import os
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.gateways import ours
from benchmarks.gateways.figures import CPU_LIMIT, YARDSTICK, cpu_ratios, money_table, ratios_table, speed_table
from benchmarks.gateways.money import CASES, failures, spend
from benchmarks.gateways.peers import REQUIREMENTS, peer
from benchmarks.gateways.speed import LOADS, measure
from benchmarks.launch import PEERS, ROOT, install
from benchmarks.provider import LoopbackProvider
from benchmarks.records import add_postgres_option

OURS = ("allowance", "max_usd")
POSTGRES = "allowance-postgres"
OTHERS = ("litellm", "litellm-strict", "inferrail", "governer", "governer-strict")
SLOW = ("litellm", "litellm-strict", "inferrail")
GROUPS = {"money": list(CASES), "speed": list(LOADS)}


def main():
    options = _parse()
    starts = dict(_contenders(options))
    results = defaultdict(lambda: defaultdict(list))
    load_before = os.getloadavg()[0]
    with LoopbackProvider() as provider:
        # The contenders take turns, so a busy minute on the machine falls on all of them.
        for part in options.parts:
            for _ in range(options.repeats or (1 if part in CASES else 3)):
                for name, start in starts.items():
                    if part in CASES:
                        reading = spend(start, provider, CASES[part])
                    else:
                        reading = measure(start, provider, LOADS[part], name in SLOW)
                    results[part][name].append(reading)
                    print(f"{part}, {name}: {json.dumps(reading)}", file=sys.stderr, flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "gateways.json").write_text(json.dumps(results, indent=1))
    print(f"\n{os.cpu_count()} cores, load average {load_before:.1f} to {os.getloadavg()[0]:.1f}\n")
    return _judge(dict(results))


def _parse():
    parser = argparse.ArgumentParser("python -m benchmarks.gateways", description=__doc__)
    parts = "; ".join(f"{group}, or any of {', '.join(names)}" for group, names in GROUPS.items())
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{parts} (default: all)")
    names = [*OURS, POSTGRES, *OTHERS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--repeats", type=int, help="default: 1 for money, and 3 for speed")
    parser.add_argument("--peers", type=Path, default=PEERS / "gateways", help="for the peers (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "benchmarks", help="for the readings")
    add_postgres_option(parser)
    options = parser.parse_args()
    options.parts = list(dict.fromkeys(part for each in options.parts or GROUPS for part in GROUPS.get(each, [each])))
    if unknown := set(options.parts) - {*CASES, *LOADS}:
        parser.error(f"there is no part named {min(unknown)}. Choose from: {parts}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if POSTGRES in (options.only or ()) and not options.postgres:
        parser.error(f"{POSTGRES} needs --postgres URL")
    options.only = options.only or [name for name in names if name != POSTGRES or options.postgres]
    return options


def _contenders(options):
    """Each name, with what starts that gateway for a provider's URL and a limit."""
    forms = {
        "allowance": ours.service,
        "max_usd": ours.in_program,
        POSTGRES: partial(ours.service, postgres_url=options.postgres),
    }
    folder = options.peers.resolve()
    for name in options.only:
        if name in forms:
            yield name, forms[name]
            continue
        package, _, strict = name.partition("-")
        install(folder / package, REQUIREMENTS[package])
        yield name, partial(peer, package, folder, **({"is_strict": True} if strict else {}))


def _judge(results):
    ratios = cpu_ratios(results, OURS)
    for table in (money_table(results), speed_table(results), ratios_table(ratios)):
        if table:
            print(f"{table}\n")
    missed = [
        f"{part}, {name}: {failure}"
        for part in CASES
        for name in (*OURS, POSTGRES)
        for reading in results.get(part, {}).get(name, ())
        for failure in failures(part, reading)
    ]
    missed += [
        f"{which}: {ratio[YARDSTICK]:.2f} of {YARDSTICK}'s CPU"
        for which, ratio in ratios.items()
        if ratio.get(YARDSTICK, 0) > CPU_LIMIT
    ]
    for line in missed:
        print(f"MISSED {line}")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
