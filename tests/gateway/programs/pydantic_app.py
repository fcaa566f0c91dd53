import asyncio

from pydantic_ai import Agent, ModelHTTPError


def weather(city: str) -> str:
    """Give a city's weather."""
    return f"Rain in {city}."


async def main():
    for provider in ("openai-responses", "openai-chat", "anthropic", "google"):
        agent = Agent(f"{provider}:cheap", tools=[weather])
        print((await agent.run("Weather?")).output)
        async with agent.run_stream("Weather?") as streamed:
            print(await streamed.get_output())
    try:
        await Agent("anthropic:dear").run("Hello.")
    except ModelHTTPError as error:
        print(error.status_code, error)


asyncio.run(main())
