"""A job's item beside a fan-out's child: the same one-turn work, as many at once, under one ceiling.

A job is timed from submitting it to reading its last result. The two take turns in one process, on one record.
"""

import time

from benchmarks.contenders.ours import ROOMY_USD, make_agent, sign
from benchmarks.interfaces import Reading
from benchmarks.provider import LoopbackProvider
from benchmarks.records import empty_record, servers
from benchmarks.work import CHARACTERS_PER_TURN, PROMPT
from orchestrator import Orchestrator
from orchestrator.jobs.jobs import JOB_CONCURRENCY
from tests.parts import postgres_server

ROUNDS_BY_ITEMS = {100: 12, 2_000: 2}


def readings(launcher):
    with postgres_server() as postgres:
        for kind, url in servers(postgres.url).items():
            for items, rounds in ROUNDS_BY_ITEMS.items():
                with empty_record(url) as (home, record):
                    ms = launcher.measure("interfaces.jobs:cpu", home=home, record=record, items=items, rounds=rounds)
                name = f"A job's item / a fan-out's child, {items:,} on {kind}"
                yield Reading(name, "CPU ms", ms["job"], ms["fan_out"], limit=1.25, goal=1.1)


async def cpu(record, items, rounds):
    with LoopbackProvider() as provider:
        sign(provider.url)
        agent = make_agent(provider.url, name="support")
        async with Orchestrator(record=record) as orch:

            async def seconds(way, count):
                prompts = [f"{PROMPT} I am customer {number}." for number in range(count)]
                started = time.process_time()
                results = await way(orch, agent, prompts)
                spent = time.process_time() - started
                assert provider.follow().requests == len(results) == count
                assert all(len(result.text) == CHARACTERS_PER_TURN and result.cost_usd for result in results)
                return spent

            totals = dict.fromkeys((fan_out, job), 0.0)
            for way in totals:
                await seconds(way, JOB_CONCURRENCY)  # Imports and connections.
            for way in [*totals] * rounds:
                totals[way] += await seconds(way, items)
    return {way.__name__: total * 1000 / (items * rounds) for way, total in totals.items()}


async def fan_out(orch, agent, prompts):
    session = await orch.start(agent, max_usd=ROOMY_USD)
    return await session.fan_out(prompts, concurrency=JOB_CONCURRENCY)


async def job(orch, agent, prompts):
    submitted = await orch.jobs.submit(agent, items=prompts, max_usd=ROOMY_USD)
    await orch.jobs.work(agents={agent.name: agent}, until_idle=True)
    return [item.result async for item in orch.jobs.results(submitted.job_id)]
