"""What a host feels of a crowd of agents: the longest that its own task waits, and the collector's share of the CPU."""

import gc
import time

import anyio

from benchmarks.interfaces import Reading
from benchmarks.names import BACKENDS
from benchmarks.turns import warmed

AGENTS, TURNS = 5_000, 2
_TICK_SECONDS = 0.005


def readings(launcher):
    for backend in BACKENDS:
        felt = launcher.measure("interfaces.stalls:crowd", backend=backend, agents=AGENTS)
        yield Reading(f"The worst stall, {backend}", "ms", felt["stall_ms"], limit=750, goal=250)
        yield Reading(f"The most work in one stall, {backend}", "CPU ms", felt["stall_cpu_ms"])
        yield Reading(f"The longest collection, {backend}", "CPU ms", felt["collection_ms"])
        yield Reading(f"The collector / all the work, {backend}", "CPU s", felt["collector_s"], felt["all_s"])


async def crowd(agents):
    """All the agents start at once, and no reply comes until every one's request is open.

    A stall is timed by the clock, since a host also waits while the loop is blocked and uses no CPU.
    """
    collections, stalls, stalls_cpu = [], [], []

    def time_collection(phase, _):
        collections.append(time.thread_time() - (collections.pop() if phase == "stop" else 0))

    async def tick():
        while True:
            due, cpu_before = time.perf_counter() + _TICK_SECONDS, time.process_time()
            await anyio.sleep(_TICK_SECONDS)
            stalls.append(time.perf_counter() - due)
            stalls_cpu.append(time.process_time() - cpu_before)

    async with warmed("ours", TURNS) as wave, anyio.create_task_group() as host:
        host.start_soon(tick)
        await anyio.wait_all_tasks_blocked()
        gc.callbacks.append(time_collection)
        started = time.process_time()
        invoice = await wave(agents, TURNS, gather=agents)
        all_seconds = time.process_time() - started
        gc.callbacks.remove(time_collection)
        await anyio.sleep(2 * _TICK_SECONDS)  # The last stall counts too.
        host.cancel_scope.cancel()
    assert invoice.most_at_once == agents, invoice
    return {
        "stall_ms": max(stalls) * 1000,
        "stall_cpu_ms": max(stalls_cpu) * 1000,
        "collection_ms": max(collections) * 1000,
        "collector_s": sum(collections),
        "all_s": all_seconds,
    }
