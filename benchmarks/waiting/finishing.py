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
ITEM_TOKENS, ITEM_CAP_TOKENS = 28_000, 30_000  # $0.42 of output. Both are divided among an item's turns.
TARGET_TURNS, FEW_TURNS, LEAST_SHARE = 20, 5, 0.9
AT_ONCE = (32, 100)  # A job's default, and a fan-out's.
# Each way's function below, its number of processes, and its own arguments.
WAYS = {
    "Fan-out": ("forks", 1, {"as_own_tasks": False}),
    "Own tasks": ("forks", 1, {"as_own_tasks": True}),
    "Job": ("job", 1, {}),
    "Job, two workers": ("job", 2, {}),
}


def measure(launcher, reply_seconds, servers):
    body, misses = [], []
    for turns, at_once, (name, server) in product((TARGET_TURNS, FEW_TURNS), AT_ONCE, servers.items()):
        with ThreadPoolExecutor(len(WAYS)) as pool:
            counts = list(pool.map(partial(_finished, launcher, reply_seconds, server, turns, at_once), WAYS.values()))
        row = f"{turns} turns, {at_once} at once, {name}"
        body.append([row, *map(str, counts)])
        if turns == TARGET_TURNS and not min(counts) >= LEAST_SHARE * max(counts) > 0:
            misses.append(f"The counts of finished items ({row}) are not within 10% of each other.")
    return markdown(["Items that finish", *WAYS], body), misses


def _finished(launcher, reply_seconds, server, turns, at_once, way):
    def script(request):
        tokens = {"input_tokens": 0, "output_tokens": ITEM_TOKENS // turns}
        return reply(request, turns, delay_seconds=reply_seconds / 4, **tokens)

    function, processes, arguments = way
    with empty_record(server) as (home, record), signed_provider(script, home) as provider:
        start = partial(launcher.measure, f"waiting.finishing:{function}", home=home, record=record, url=provider.url)
        start = partial(start, cap=ITEM_CAP_TOKENS // turns, at_once=at_once, **arguments)
        if processes == 1:
            return start()
        with ThreadPoolExecutor(processes) as pool:
            start = partial(start, meeting=f"{home}/meeting", processes=processes)
            return max(pool.map(lambda index: start(index=index), range(processes)))


async def forks(record, url, cap, at_once, as_own_tasks):
    async with Orchestrator(record=record) as orch:
        session = await orch.start(make_agent(url, cap), max_usd=MAX_USD)
        return await count_finished(session, PROMPTS, as_own_tasks, at_once)


async def job(record, url, cap, at_once, meeting=None, index=0, processes=1):
    """Each worker takes an equal share of the job's slots, or the first would take them all."""
    agent = make_agent(url, cap)
    async with Orchestrator(record=record) as orch:
        submitted = await orch.jobs.submit(agent, items=PROMPTS, key="items", max_usd=MAX_USD, concurrency=at_once)
        if meeting:
            await meet(meeting, index, processes)
        await orch.jobs.work(agents={agent.name: agent}, concurrency=at_once // processes, until_idle=True)
        return (await orch.jobs.get(submitted.job_id)).counts.get("completed", 0)
