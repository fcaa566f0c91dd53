"""What any contender spends on the tool loop. CPU time is the whole process's, so it counts every thread."""

import importlib
import time
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import mean

import anyio

from benchmarks.provider import LoopbackProvider
from benchmarks.work import CHARACTERS_PER_TURN, cpu_at_turn


def memory_mb(field):
    """`VmRSS` is what is resident now, and `VmHWM` its peak. Linux only."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


@asynccontextmanager
async def warmed(contender, most_turns):
    """Gives a function that runs agents at once, and fails unless each did all its work."""

    async def wave(agents, turns, **script):
        async def one():
            assert await run() == turns * CHARACTERS_PER_TURN

        provider.follow(turns=turns, **script)
        async with anyio.create_task_group() as tasks:
            for _ in range(agents):
                tasks.start_soon(one)
        invoice = provider.follow()
        assert invoice.requests == agents * turns, invoice
        return invoice

    with LoopbackProvider() as provider:
        async with importlib.import_module(f"benchmarks.contenders.{contender}").ready(provider.url, most_turns) as run:
            await wave(1, 2)
            yield wave


async def cpu(contender, agents, turns, waves=1, **script):
    async with warmed(contender, turns) as wave:
        started_cpu, started = time.process_time(), time.perf_counter()
        for _ in range(waves):
            invoice = await wave(agents, turns, **script)
        return {
            "cpu_ms": (time.process_time() - started_cpu) * 1000 / (agents * turns * waves),
            "seconds": time.perf_counter() - started,
            "first_run_ms": started_cpu * 1000,
            "most_at_once": invoice.most_at_once,
            "peak_mb": memory_mb("VmHWM"),
        }


async def memory(contender, few, many, turns):
    """On each turn, the provider answers only when every agent's request is open."""
    async with warmed(contender, turns) as wave:
        await wave(few, turns, gather=few)
        before_mb = memory_mb("VmHWM")
        await wave(many, turns, gather=many)
        return {"kb_per_agent": (memory_mb("VmHWM") - before_mb) * 1024 / (many - few)}


async def growth(contender):
    """One agent. A turn's cost runs from one tool call to the next, and is averaged over the ten nearest."""
    async with warmed(contender, 200) as wave:
        await wave(1, 200)
    early, late = (mean(cpu_at_turn[n + 1] - cpu_at_turn[n] for n in range(first, first + 10)) for first in (5, 189))
    return {"turn_10_ms": early * 1000, "turn_200_ms": late * 1000, "ratio": late / early}
