"""The OpenAI Agents SDK, with tracing off and no session store."""

from contextlib import asynccontextmanager

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

from benchmarks.contenders.sdk_aiohttp import advised_client
from benchmarks.work import INSTRUCTIONS, MODEL, PROMPT, find_order


@asynccontextmanager
async def ready(url, turns):
    async def run():
        characters = 0
        async for event in Runner.run_streamed(agent, PROMPT, max_turns=turns).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                characters += len(event.data.delta)
        return characters

    set_tracing_disabled(True)
    async with advised_client(url) as client:
        agent = Agent(
            name="shop",
            instructions=INSTRUCTIONS,
            model=OpenAIChatCompletionsModel(MODEL, client),
            model_settings=ModelSettings(include_usage=True),
            tools=[function_tool(find_order)],
        )
        yield run
