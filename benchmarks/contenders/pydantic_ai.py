"""pydantic-ai, with no instrumentation and no cost limit."""

from contextlib import asynccontextmanager
from functools import partial

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.contenders.sdk_aiohttp import advised_client
from benchmarks.work import INSTRUCTIONS, MODEL, PROMPT, find_order


@asynccontextmanager
async def ready(url, turns):
    async with advised_client(url) as client:
        yield partial(run, make_agent(client), usage_limits=UsageLimits(request_limit=turns))


def make_agent(client, model=MODEL, **options):
    model = OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client))
    return Agent(model, instructions=INSTRUCTIONS, tools=[find_order], **options)


async def run(agent, **options):
    characters = 0

    async def listen(context, events):
        nonlocal characters
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                characters += len(event.delta.content_delta)
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                characters += len(event.part.content)

    await agent.run(PROMPT, event_stream_handler=listen, **options)
    return characters
