"""Run tenants and ceilings against a provider that fails. Exits with 1 if a check fails. Needs the `dev` extra."""

import argparse
import logging
import time

import anyio

from benchmarks.faults import trials
from benchmarks.faults.checks import judge
from benchmarks.faults.figures import faults_table, tenants_table
from benchmarks.faults.tenants import Plan, run_tenants
from benchmarks.records import add_postgres_option, servers

LEAST_MESSAGES = 1_000


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--messages", type=int, default=Plan.messages, help="of all tenants (default: %(default)s)")
    parser.add_argument("--trials", type=int, default=200, help="under a max_usd (default: %(default)s)")
    parser.add_argument("--on-loss", choices=["count", "close"], help="for the allowances (default: the service's)")
    parser.add_argument("--seed", type=int, default=Plan.seed, help="chooses the faults (default: %(default)s)")
    add_postgres_option(parser)
    options = parser.parse_args()
    if options.messages < LEAST_MESSAGES or options.trials < 0:
        parser.error(f"--messages must be {LEAST_MESSAGES} or more, and --trials 0 or more")

    plan, has_failed = Plan(messages=options.messages, on_loss=options.on_loss, seed=options.seed), False
    for name, server in servers(options.postgres).items():
        started = time.monotonic()
        tenants, script = anyio.run(run_tenants, plan, server)
        print(f"{name}\n\n{tenants_table(tenants, script, time.monotonic() - started)}\n")
        print(f"{faults_table(script.attempts)}\n")
        has_failed |= _show(judge(tenants, script))
    if options.trials:
        logging.getLogger("orchestrator").setLevel(logging.ERROR)  # Every trial ends in a loss.
        cases, attempts, pauses = anyio.run(trials.run_trials, options.trials, plan.seed, plan.silence_seconds)
        print(f"{options.trials} trials, with {pauses} idle connections dropped\n\n{faults_table(attempts)}\n")
        has_failed |= _show({trials.CHECK: cases})
    return int(has_failed)


def _show(verdicts):
    """Returns whether any check failed."""
    for name, cases in verdicts.items():
        print(f"{name}: {f'FAILED, in {len(cases)} cases' if cases else 'passed'}")
        for case in cases[:5]:
            print(f"  {case}")
    print(flush=True)
    return any(verdicts.values())


if __name__ == "__main__":
    raise SystemExit(main())
