"""The same faults under a `max_usd`: each trial sends messages until its ceiling closes."""

import random

import anyio

from benchmarks.faults.checks import closure_faults
from benchmarks.faults.provider import IDLE_SECONDS, MODELS, QUIRKS, FaultyScript, invoice_usd, make_agent, prompt_of
from orchestrator.testing import offline

# A trial ends at its first real loss, so rarer faults would only add requests that succeed.
FAULT_SHARE, PAUSE_SHARE = 0.1, 0.02
MOST_MESSAGES, AT_ONCE = 1_000, 16
CHECK = "A max_usd closes at the first real loss, and at nothing else"


async def run_trials(trials, seed, silence_seconds):
    """Gives the cases that break `CHECK`, every request, and how often a connection was left to be dropped."""
    cases, attempts, pauses = [], [], []
    numbers = iter(range(trials))

    async def keep_trying():
        for number in numbers:
            script = FaultyScript(seed, FAULT_SHARE, silence_seconds)
            agent = make_agent(MODELS[number % len(MODELS)], silence_seconds)
            found = await _trial(number, agent, script, random.Random(f"{seed} {number}"), pauses)
            cases.extend(f"trial {number}: {case}" for case in found)
            attempts.extend(script.attempts)

    async with anyio.create_task_group() as tasks:
        for _ in range(AT_ONCE):
            tasks.start_soon(keep_trying)
    return cases, attempts, len(pauses)


async def _trial(number, agent, script, chance, pauses):
    async with offline(script, quirks=QUIRKS) as orch:
        root = await orch.start(agent, max_usd=100)
        for message in range(MOST_MESSAGES):
            if message and chance.random() < PAUSE_SHARE:
                pauses.append(number)
                await anyio.sleep(1.2 * IDLE_SECONDS)
            result = await (await root.spawn()).run(prompt_of(number, message))
            if result.outcome != "completed":
                break
        sibling = await (await root.spawn()).run(prompt_of(number, MOST_MESSAGES))
        cost, invoice = await root.cost(), invoice_usd(script.attempts)
    is_closed = result.outcome == sibling.outcome == "cost_unknown"
    cases = list(closure_faults(script.attempts, is_closed))
    if not is_closed:
        cases.append(f"it ended as {result.outcome}, and a sibling as {sibling.outcome}")
    if cost.upper_bound_usd is None or not cost.known_usd <= invoice <= cost.upper_bound_usd:
        cases.append(f"an invoice of ${invoice}, with {cost}")
    return cases
