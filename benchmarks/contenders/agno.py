"""Agno, with no telemetry and no database."""

from contextlib import asynccontextmanager
from functools import partial

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent

from benchmarks.contenders.sdk_aiohttp import advised_client
from benchmarks.work import INSTRUCTIONS, MODEL, PROMPT, find_order


@asynccontextmanager
async def ready(url, turns, make_client=advised_client):
    async with make_client(url) as client:
        model = OpenAIChat(id=MODEL, async_client=client)
        yield partial(run, Agent(model=model, instructions=INSTRUCTIONS, tools=[find_order], telemetry=False))


async def run(agent):
    characters = 0
    async for event in agent.arun(PROMPT, stream=True):
        if isinstance(event, RunContentEvent):
            characters += len(event.content or "")
    return characters
