"""How many items finish when there is money for under a quarter of them, for each way of starting them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from benchmarks.meeting import meet
from benchmarks.records import empty_record
from benchmarks.tables import markdown
from benchmarks.waiting.work import count_finished, make_agent, reply, signed_provider
from orchestrator import Orchestrator

PROMPTS = [f"Item {number}" for number in range(100)]
MAX_USD = 10
LEAST_SHARE, JOB_CONCURRENCY = 0.9, 32
# An item of each kind costs about $0.42: its output cap, and its replies.
ITEMS = {
    "20 equal turns": (1_500, {"turns": 20, "input_tokens": 0, "output_tokens": 1_400}),
    "5 equal turns": (6_000, {"turns": 5, "input_tokens": 0, "output_tokens": 5_600}),
    "10 turns, 7 KB more each": (1_500, {"turns": 10, "output_tokens": 1_100, "words": 1_450}),
    "6 turns, 32 KB more each": (1_500, {"turns": 6, "output_tokens": 500, "words": 6_500}),
}
# Each way's function below, its number of processes, and its own arguments.
WAYS = {
    "Fan-out": ("forks", 1, {"as_own_tasks": False}),
    "Own tasks": ("forks", 1, {"as_own_tasks": True}),
    "Job": ("job", 1, {}),
    "Job, two workers": ("job", 2, {}),
}


def measure(launcher, reply_seconds, servers):
    body, misses = [], []
    for (kind, item), (name, server) in product(ITEMS.items(), servers.items()):
        with ThreadPoolExecutor(len(WAYS)) as pool:
            counts = list(pool.map(partial(_finished, launcher, reply_seconds, server, *item), WAYS.values()))
        body.append([f"{kind}, {name}", *map(str, counts)])
        if not min(counts) >= LEAST_SHARE * max(counts) > 0:
            misses.append(f"The counts of finished items ({kind}, {name}) are not within 10% of each other.")
    return markdown(["Items that finish", *WAYS], body), misses


def _finished(launcher, reply_seconds, server, cap, replies, way):
    function, processes, arguments = way
    script = partial(reply, delay_seconds=reply_seconds / 4, **replies)
    with empty_record(server) as (home, record), signed_provider(script, home) as provider:
        start = partial(launcher.measure, f"waiting.finishing:{function}", home=home, record=record, url=provider.url)
        start = partial(start, cap=cap, **arguments)
        if processes == 1:
            return start()
        with ThreadPoolExecutor(processes) as pool:
            start = partial(start, meeting=f"{home}/meeting", processes=processes)
            return max(pool.map(lambda index: start(index=index), range(processes)))


async def forks(record, url, cap, as_own_tasks):
    async with Orchestrator(record=record) as orch:
        session = await orch.start(make_agent(url, cap, cache=False), max_usd=MAX_USD)
        return await count_finished(session, PROMPTS, as_own_tasks)


async def job(record, url, cap, meeting=None, index=0, processes=1):
    """Each worker takes an equal share of the job's slots, or the first would take them all."""
    agent = make_agent(url, cap, cache=False)
    async with Orchestrator(record=record) as orch:
        submitted = await orch.jobs.submit(agent, items=PROMPTS, key="items", max_usd=MAX_USD)
        if meeting:
            await meet(meeting, index, processes)
        await orch.jobs.work(agents={agent.name: agent}, concurrency=JOB_CONCURRENCY // processes, until_idle=True)
        return (await orch.jobs.get(submitted.job_id)).counts.get("completed", 0)
