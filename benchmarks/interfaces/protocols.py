"""A turn's CPU in each wire protocol and cloud, beside Chat Completions: through the library, and the gateway."""

import os
import time
from typing import NamedTuple

import anyio

from benchmarks.contenders.ours import ROOMY_USD, run
from benchmarks.interfaces import Reading
from benchmarks.interfaces._replays import replaying
from benchmarks.launch import VARIABLES
from benchmarks.work import INSTRUCTIONS, WORD, WORDS, find_order
from orchestrator import Agent, Orchestrator, sign_card
from orchestrator.home import find_home

CHAT = "openai-chat:gpt-4.1"
MODELS = {
    "Responses": "openai:gpt-4.1",
    "Messages": "anthropic:claude-sonnet-5-6",
    "Gemini": "gemini:gemini-2.5-flash",
}
# The gateway serves none of these. Bedrock wraps each event in a binary frame, and the others change only the request.
CLOUDS = {
    "Bedrock": "bedrock:global.anthropic.claude-sonnet-5-6",
    "Vertex": "vertex:claude-sonnet-5-6",
    "Azure": "azure:gpt-4.1",
}


class Size(NamedTuple):
    """`instructions` is how many times the usual 2 KB are repeated, and `words` the number of chunks in a reply."""

    agents: int
    turns: int
    instructions: int
    words: int


SIZES = {"small": Size(50, 8, 1, WORDS), "large": Size(10, 4, 100, 1000)}


def readings(launcher):
    for size in SIZES:
        chat = launcher.measure("interfaces.protocols:cpu_ms", model=CHAT, size=size)
        for name, model in (MODELS | CLOUDS).items():
            for way, ms in launcher.measure("interfaces.protocols:cpu_ms", model=model, size=size).items():
                yield Reading(f"{name} / Chat Completions, {size}, {way}", "ms a turn", ms, chat[way])


async def cpu_ms(model, size):
    agents, turns, instructions, words = SIZES[size]
    with replaying(turns, words) as (variables, call_gateway):
        os.environ.update({name: _like_real(value) for name, value in variables.items()})
        rates = {"input": 2, "output": 8, "cache_read": 1, "cache_write": 3}
        sign_card(find_home(None), model, context_window=10**6, **rates)
        agent = Agent(model, instructions=INSTRUCTIONS * instructions, tools=[find_order])
        async with Orchestrator() as orch:
            root = await orch.start(agent, max_usd=ROOMY_USD)

            async def one():
                assert await run(root) == turns * words * len(WORD)

            async def library(count):
                async with anyio.create_task_group() as tasks:
                    for _ in range(count):
                        tasks.start_soon(one)

            seconds = {"library": await _warm_seconds(library, agents)}
            if model not in CLOUDS.values():
                async with root.gateway() as gateway:
                    address = {"url": gateway.base_url(model.partition(":")[0]), "key": gateway.api_key}

                    async def through_gateway(count):
                        whole = await anyio.to_thread.run_sync(
                            lambda: call_gateway(**address, clients=count, rounds=turns)
                        )
                        assert whole == count * turns

                    seconds["gateway"] = await _warm_seconds(through_gateway, agents)
            assert (await root.cost()).status == "known"
    return {way: each * 1000 / (agents * turns) for way, each in seconds.items()}


async def _warm_seconds(work, count):
    await work(1)
    started = time.process_time()
    await work(count)
    return time.process_time() - started


def _like_real(value):
    """Replies are searched only for a key of a real one's length."""
    return VARIABLES["OPENAI_API_KEY"] if value == "simulated-key" else value
