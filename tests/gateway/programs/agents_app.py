import asyncio

import openai
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    """Give a city's weather."""
    return f"Rain in {city}."


async def main():
    for model in ("cheap", OpenAIChatCompletionsModel("cheap", openai.AsyncOpenAI())):
        agent = Agent(name="Forecaster", model=model, tools=[weather])
        print((await Runner.run(agent, "Weather?")).final_output)
        streamed = Runner.run_streamed(agent, "Weather?")
        async for _ in streamed.stream_events():
            pass
        print(streamed.final_output)
    try:
        await Runner.run(Agent(name="Spender", model="dear"), "Hello.")
    except openai.APIStatusError as error:
        print(error.status_code, error)


asyncio.run(main())
