"""A streamed turn through `orchestrator serve`, beside the same turn through the library and beside an earlier one.

The CPU time is that of the process which runs the agent: the server's, or for the library this one's.
"""

import time
from contextlib import asynccontextmanager
from functools import partial
from statistics import median

import anyio

from benchmarks.contenders.ours import ROOMY_USD, make_agent, sign
from benchmarks.interfaces import Reading
from benchmarks.interfaces._service import SESSION_USD, serving, through_chat, through_runs
from benchmarks.provider import LoopbackProvider
from benchmarks.work import PROMPT, WORD, WORDS
from orchestrator import Finished, Orchestrator, TextDelta

WAYS = {"runs": through_runs, "/chat": through_chat}
# `clients` each hold `chats` conversations of `prompts` prompts, and the model takes `turns` turns over each prompt.
LOADS = {
    "100 clients, single writes": {"clients": 100, "prompts": 10},
    "100 clients, paced chunks": {"clients": 100, "prompts": 2, "pace_seconds": 0.02},
    "100 clients, a tool loop": {"clients": 100, "prompts": 1, "turns": 10},
    "one client, single writes": {"clients": 1, "chats": 10, "prompts": 10},
    "one client, paced chunks": {"clients": 1, "prompts": 6, "pace_seconds": 0.002},
}
_LONG_CHAT = 205


def readings(launcher):
    # The command tunes its collector, so the library's process does too.
    for load, cpu_ms in launcher.measure("interfaces.serve:turns", collector="tuned", loads=LOADS).items():
        for way in WAYS:
            yield Reading(f"A turn through {way} / the library: {load}", "ms", cpu_ms[way], cpu_ms["library"], 2.5, 1.5)
    for way, (early_ms, late_ms) in launcher.measure("interfaces.serve:growth").items():
        yield Reading(f"Turn 200 / turn 10 through {way}", "ms", late_ms, early_ms, 1.5, 1.1)


async def turns(loads):
    async with _ready() as (provider, ways):
        return {name: {way: await wave(provider, *ways[way], **load) for way in ways} for name, load in loads.items()}


async def growth():
    """The median of the eleven turns around each, of two conversations that take those turns alternately."""
    found = {}
    async with _ready() as (provider, ways):
        for way in WAYS:
            conversation, cpu_seconds = ways[way]
            async with conversation() as short, conversation() as long:
                for ask in [short] * 4 + [long] * (_LONG_CHAT - 11):
                    await _checked(ask)
                spent = {short: [], long: []}
                for ask in [short, long] * 11:
                    started = cpu_seconds()
                    await _checked(ask)
                    spent[ask].append(cpu_seconds() - started)
            found[way] = [median(each) * 1000 for each in spent.values()]
        assert provider.follow().requests == len(WAYS) * (_LONG_CHAT + 15)
    return found


@asynccontextmanager
async def _ready():
    """The provider, and for each way its conversations and its CPU clock. Each has been used once."""
    with LoopbackProvider() as provider:
        sign(provider.url)
        with serving(provider.url) as server:
            async with Orchestrator() as orch:
                allowance = await orch.allowance("all", max_usd=ROOMY_USD)
                ways = {way: (partial(through, server), server.cpu_seconds) for way, through in WAYS.items()}
                ways["library"] = partial(through_library, orch, make_agent(provider.url), allowance), time.process_time
                for way in ways.values():
                    await wave(provider, *way, clients=10, prompts=1, turns=2)
                yield provider, ways


@asynccontextmanager
async def through_library(orch, agent, allowance):
    """It keeps its handle on the session from turn to turn."""

    async def ask():
        pieces = []
        async with session.stream(PROMPT) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    pieces.append(event.text)
                elif isinstance(event, Finished):
                    event.result.raise_for_outcome()
        return "".join(pieces)

    session = await orch.start(agent, max_usd=SESSION_USD, allowance=allowance)
    yield ask


async def wave(provider, conversation, cpu_seconds, *, clients, prompts, chats=1, turns=1, **script):
    """The milliseconds of CPU for each turn, with starting the conversations."""

    async def client():
        for _ in range(chats):
            async with conversation() as ask:
                for _ in range(prompts):
                    await _checked(ask, turns)

    provider.follow(turns=turns, **script)
    started = cpu_seconds()
    async with anyio.create_task_group() as tasks:
        for _ in range(clients):
            tasks.start_soon(client)
    spent, all_turns = cpu_seconds() - started, clients * chats * prompts * turns
    assert provider.follow().requests == all_turns
    return spent * 1000 / all_turns


async def _checked(ask, turns=1):
    assert await ask() == WORD * WORDS * turns
