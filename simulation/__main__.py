"""The command: `python -m simulation`. It exits with 1 if a check fails, or if a planted fault goes unseen."""

import argparse
import sys
import time
from collections import Counter

from simulation.episode import simulate_many
from simulation.planted import MAX_SEEDS, PLANTS
from simulation.world import FAULTS


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m simulation", description="Run the kernel among faults, and audit it.")
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument(
        "--requests", type=int, default=10_000, help="run whole seeds until this many were sent (default: 10000)"
    )
    parser.add_argument("--planted", action="store_true", help="plant faults in the kernel, and see each one caught")
    options = parser.parse_args(arguments)
    if options.requests < 1:
        parser.error("--requests must be 1 or more. With 1, it runs one seed.")
    return _hunt_planted(options.seed) if options.planted else _simulate(options.seed, options.requests)


def _simulate(first_seed: int, requests: int) -> int:
    faults: Counter[str] = Counter(dict.fromkeys(FAULTS, 0))
    states: Counter[str] = Counter()
    began = time.monotonic()
    for outcome in simulate_many(first_seed, requests):
        if outcome.violation:
            print(f"Seed {outcome.seed} failed. {outcome.violation}")
            print(f"To replay it, run: python -m simulation --seed {outcome.seed} --requests 1")
            return 1
        faults.update(outcome.faults)
        states.update(outcome.states)
        if (outcome.seed - first_seed) % 50 == 49:
            so_far = f"{states['sent']:,} sent of {states['asked']:,} asked for, {faults.total():,} faults"
            print(f"Up to seed {outcome.seed}: {so_far}", file=sys.stderr)
    for title, counts in (("Faults", faults), ("States", states)):
        print(title, *(f"{count:>12,}  {name}" for name, count in sorted(counts.items())), "", sep="\n")
    print(
        f"Clean: {states['sent']:,} requests sent of {states['asked']:,} asked for, seeds {first_seed} to "
        f"{outcome.seed}, {time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)."
    )
    print(f"The last seed's ledgers have the digest {outcome.digest}.")
    return 0


def _hunt_planted(first_seed: int) -> int:
    missed = 0
    for plant in PLANTS:
        if outcome := plant.hunt(first_seed):
            print(f"Caught: {plant.name}\n    seed {outcome.seed}, {outcome.violation}")
        else:
            print(f"MISSED in {MAX_SEEDS} seeds: {plant.name}")
            missed += 1
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
