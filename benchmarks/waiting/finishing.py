"""How many items finish when there is money for under a quarter of them, for each way of starting them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio

from benchmarks.meeting import meet
from benchmarks.records import empty_record
from benchmarks.tables import markdown
from benchmarks.waiting.work import make_agent, reply, signed_provider
from orchestrator import Orchestrator

PROMPTS = [f"Item {number}" for number in range(100)]
TURNS, CAP, MAX_USD = 20, 1_500, 10
TURN_TOKENS = {"input_tokens": 0, "output_tokens": 1_400}  # $0.021
# Each way's function below, and its number of processes.
WAYS = {"Fan-out": ("fan_out", 1), "Job": ("job", 1), "Own tasks": ("own_tasks", 1), "Job, two workers": ("job", 2)}
JOB_CONCURRENCY = 32  # A job's default.
LEAST_SHARE = 0.9


def measure(launcher, reply_seconds, servers):
    body, misses = [], []
    for name, server in servers.items():
        with ThreadPoolExecutor(len(WAYS)) as pool:
            counts = list(pool.map(lambda way, on=server: _finished(launcher, reply_seconds, on, *way), WAYS.values()))
        body.append([name, *map(str, counts)])
        if not min(counts) >= LEAST_SHARE * max(counts) > 0:
            misses.append(f"On {name}, the counts of finished items are not within 10% of each other.")
    return markdown(["Items that finish", *WAYS], body), misses


def _finished(launcher, reply_seconds, server, function, processes):
    def script(request):
        return reply(request, TURNS, delay_seconds=reply_seconds / 4, **TURN_TOKENS)

    with empty_record(server) as (home, record), signed_provider(script, home) as provider:
        start = partial(launcher.measure, f"waiting.finishing:{function}", home=home, record=record, url=provider.url)
        if processes == 1:
            return start()
        with ThreadPoolExecutor(processes) as pool:
            return max(pool.map(lambda index: start(worker=(f"{home}/meeting", index, processes)), range(processes)))


async def fan_out(record, url):
    async with Orchestrator(record=record) as orch:
        session = await orch.start(make_agent(url, CAP), max_usd=MAX_USD)
        return sum(result.outcome == "completed" for result in await session.fan_out(PROMPTS))


async def own_tasks(record, url):
    outcomes = []

    async def run(prompt):
        outcomes.append((await (await session.fork()).run(prompt)).outcome)

    async with Orchestrator(record=record) as orch:
        session = await orch.start(make_agent(url, CAP), max_usd=MAX_USD)
        async with anyio.create_task_group() as tasks:
            for prompt in PROMPTS:
                tasks.start_soon(run, prompt)
    return outcomes.count("completed")


async def job(record, url, worker=None):
    """Each of several workers takes an equal share of the job's slots, or the first would take them all."""
    agent = make_agent(url, CAP)
    async with Orchestrator(record=record) as orch:
        submitted = await orch.jobs.submit(agent, items=PROMPTS, key="items", max_usd=MAX_USD)
        if worker:
            await meet(*worker)
        slots = JOB_CONCURRENCY // (worker[2] if worker else 1)
        await orch.jobs.work(agents={agent.name: agent}, concurrency=slots, until_idle=True)
        return (await orch.jobs.get(submitted.job_id)).counts.get("completed", 0)
