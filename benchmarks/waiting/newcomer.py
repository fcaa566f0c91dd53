"""How long a five-byte request waits while another process keeps their shared ceiling full."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import anyio

from benchmarks.meeting import meet
from benchmarks.records import empty_record
from benchmarks.tables import markdown
from benchmarks.waiting.work import make_agent, reply, signed_provider
from orchestrator import Orchestrator

MAX_USD, PROMPT = 2, "Hello"
RUNS_AT_ONCE, HOLDS = 64, 15  # The ceiling has room for that many holds at the default cap.
TRIES, PATIENCE_REPLIES, TARGET_REPLIES = 10, 10, 2.5
WORK = {
    "fan-out, one turn": {"is_fan_out": True, "turns": 1},
    "fan-out, ten turns": {"is_fan_out": True, "turns": 10},
    "own tasks, one turn": {"is_fan_out": False, "turns": 1},
    "own tasks, ten turns": {"is_fan_out": False, "turns": 10},
}


def measure(launcher, reply_seconds, servers):
    body, misses = [], []
    for name, server in servers.items():
        with ThreadPoolExecutor(2) as pool:
            rows = {work: pool.submit(_waits, launcher, reply_seconds, server, **how) for work, how in WORK.items()}
        for work, row in rows.items():
            waits = row.result()
            body.append([f"{name}, {work}", _shown(median(waits)), _shown(max(waits))])
            if max(waits) > TARGET_REPLIES:
                misses.append(f"On {name} ({work}), a request waited for more than {TARGET_REPLIES} replies' time.")
    return markdown(["Wait, in replies' times", "Median", "Longest"], body), misses


def _shown(replies):
    return f"{replies:.1f}" if replies < PATIENCE_REPLIES else f"over {PATIENCE_REPLIES}"


def _waits(launcher, reply_seconds, server, is_fan_out, turns):
    spread = random.Random(1)

    def script(request):
        # Replies that all end together would free the whole ceiling at once.
        seconds = reply_seconds * spread.uniform(0.5, 1.5)
        # The newcomer is answered at once, so the time of its run is its wait.
        return "Hi." if request.prompt == PROMPT else reply(request, turns, delay_seconds=seconds)

    with (
        empty_record(server) as (home, record),
        signed_provider(script, home) as provider,
        ThreadPoolExecutor(1) as pool,
    ):
        start = partial(launcher.measure, home=home, record=record, url=provider.url, meeting=f"{home}/meeting")
        filler = pool.submit(start, "waiting.newcomer:fill", is_fan_out=is_fan_out)
        waits = start("waiting.newcomer:ask", reply_seconds=reply_seconds)
        filler.result()
        if not HOLDS <= provider.peak_in_flight < RUNS_AT_ONCE:
            raise SystemExit("The ceiling was never full, so nothing was measured.")
        return waits


async def fill(record, url, meeting, is_fan_out):
    async def keep_running():
        while True:
            (await (await session.fork()).run("Work.")).raise_for_outcome()

    async def fan_out():
        await session.fan_out(["Work."] * 3_000, concurrency=RUNS_AT_ONCE)
        raise SystemExit("The work ended before the measurement did.")

    async with Orchestrator(record=record) as orch:
        session = await orch.start(make_agent(url), max_usd=MAX_USD, key="shared")
        await meet(f"{meeting}/start", 0, 2)
        async with anyio.create_task_group() as tasks:
            for work in [fan_out] if is_fan_out else [keep_running] * RUNS_AT_ONCE:
                tasks.start_soon(work)
            await meet(f"{meeting}/end", 0, 2, patience_seconds=None)
            tasks.cancel_scope.cancel()


async def ask(record, url, meeting, reply_seconds):
    waits, pauses = [], random.Random(1)
    try:
        async with Orchestrator(record=record) as orch:
            session = await orch.start(make_agent(url), max_usd=MAX_USD, key="shared")
            await (await session.fork()).run(PROMPT)
            await meet(f"{meeting}/start", 1, 2)
            await anyio.sleep(2 * reply_seconds)
            while len(waits) < TRIES and max(waits, default=0) < PATIENCE_REPLIES:
                # Long enough for the other process to take the room back.
                await anyio.sleep(pauses.uniform(1, 2) * reply_seconds)
                fork, started = await session.fork(), time.monotonic()
                with anyio.move_on_after(PATIENCE_REPLIES * reply_seconds):
                    (await fork.run(PROMPT)).raise_for_outcome()
                waits.append((time.monotonic() - started) / reply_seconds)
    finally:
        await meet(f"{meeting}/end", 1, 1)
    return waits
