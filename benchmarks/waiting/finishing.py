"""How many items finish when there is money for under a quarter of them, for each way of starting them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.meeting import meet
from benchmarks.records import empty_record
from benchmarks.tables import markdown
from benchmarks.waiting.work import count_finished, make_agent, reply, signed_provider
from orchestrator import Orchestrator

PROMPTS = [f"Item {number}" for number in range(100)]
MAX_USD = 10
ITEM_TOKENS, ITEM_CAP_TOKENS = 28_000, 30_000  # $0.42 of output. Both are divided among an item's turns.
TARGET_TURNS, FEW_TURNS, LEAST_SHARE = 20, 5, 0.9
JOB_CONCURRENCY = 32  # A job's default.
# Each way's function below, its number of processes, and its own arguments.
WAYS = {
    "Fan-out": ("forks", 1, {"as_own_tasks": False}),
    "Own tasks": ("forks", 1, {"as_own_tasks": True}),
    "Job": ("job", 1, {}),
    "Job, two workers": ("job", 2, {}),
}


def measure(launcher, reply_seconds, servers):
    body, misses = [], []
    for turns in (TARGET_TURNS, FEW_TURNS):
        for name, server in servers.items():
            with ThreadPoolExecutor(len(WAYS)) as pool:
                counts = list(pool.map(partial(_finished, launcher, reply_seconds, server, turns), WAYS.values()))
            body.append([f"{turns} turns, {name}", *map(str, counts)])
            if turns == TARGET_TURNS and not min(counts) >= LEAST_SHARE * max(counts) > 0:
                misses.append(f"On {name}, the counts of finished items are not within 10% of each other.")
    return markdown(["Items that finish", *WAYS], body), misses


def _finished(launcher, reply_seconds, server, turns, way):
    def script(request):
        tokens = {"input_tokens": 0, "output_tokens": ITEM_TOKENS // turns}
        return reply(request, turns, delay_seconds=reply_seconds / 4, **tokens)

    function, processes, arguments = way
    with empty_record(server) as (home, record), signed_provider(script, home) as provider:
        start = partial(launcher.measure, f"waiting.finishing:{function}", home=home, record=record, url=provider.url)
        start = partial(start, cap=ITEM_CAP_TOKENS // turns, **arguments)
        if processes == 1:
            return start()
        with ThreadPoolExecutor(processes) as pool:
            start = partial(start, meeting=f"{home}/meeting", processes=processes)
            return max(pool.map(lambda index: start(index=index), range(processes)))


async def forks(record, url, cap, as_own_tasks):
    async with Orchestrator(record=record) as orch:
        return await count_finished(await orch.start(make_agent(url, cap), max_usd=MAX_USD), PROMPTS, as_own_tasks)


async def job(record, url, cap, meeting=None, index=0, processes=1):
    """Each worker takes an equal share of the job's slots, or the first would take them all."""
    agent = make_agent(url, cap)
    async with Orchestrator(record=record) as orch:
        submitted = await orch.jobs.submit(agent, items=PROMPTS, key="items", max_usd=MAX_USD)
        if meeting:
            await meet(meeting, index, processes)
        await orch.jobs.work(agents={agent.name: agent}, concurrency=JOB_CONCURRENCY // processes, until_idle=True)
        return (await orch.jobs.get(submitted.job_id)).counts.get("completed", 0)
