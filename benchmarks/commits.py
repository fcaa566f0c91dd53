"""One of several processes that write to one record as fast as they can, with a provider that answers at once."""

import time
from pathlib import Path

import anyio

from benchmarks.contenders import ours
from benchmarks.instant import URL, InstantProviders
from benchmarks.meeting import meet
from benchmarks.work import PROMPT
from orchestrator import Orchestrator
from orchestrator.home import find_home
from orchestrator.record.location import find_record

_TURNS = 10


async def prepare(record):
    ours.sign(URL)
    async with Orchestrator(record=record):
        pass


async def write(record, meeting, index, processes, laps, seconds):
    """Each of `laps` is a number of agents, and whether all processes share one ceiling."""
    results = []
    for number, (agents, is_shared) in enumerate(laps):
        key = f"{processes} processes, lap {number}" + ("" if is_shared else f", process {index}")
        results.append(await _lap(record, key, agents, seconds, Path(meeting, str(number)), index, processes))
    return results


async def _lap(location, key, agents, seconds, meeting, index, processes):
    record, deadline = find_record(location, find_home(None)), 0.0
    transact, commit_seconds, requests = record.transact, [], 0

    async def timed(work):
        started = time.monotonic()
        result = await transact(work)
        if started < deadline:
            commit_seconds.append(time.monotonic() - started)
        return result

    async def goes_on(turn):
        nonlocal requests
        in_time = time.monotonic() < deadline
        requests += in_time
        return in_time and turn < _TURNS

    async def keep_running():
        while time.monotonic() < deadline:
            (await (await root.spawn()).run(PROMPT)).raise_for_outcome()

    record.transact = timed
    async with Orchestrator(record=record, providers=InstantProviders(goes_on)) as orch:
        root = await orch.start(ours.make_agent(URL), max_usd=ours.ROOMY_USD, key=key)
        await (await root.spawn()).run(PROMPT)
        await meet(meeting, index, processes)
        deadline = time.monotonic() + seconds
        async with anyio.create_task_group() as tasks:
            for _ in range(agents):
                tasks.start_soon(keep_running)
    return {
        "requests_per_second": requests / seconds,
        "commits_per_second": len(commit_seconds) / seconds,
        "committing_share": sum(commit_seconds) / seconds,
        "slowest_commit_ms": max(commit_seconds) * 1000,
    }
