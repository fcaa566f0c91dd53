"""LangGraph's prebuilt agent, with no checkpointer."""

from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import DefaultAioHttpClient

from benchmarks.work import INSTRUCTIONS, MODEL, PROMPT, find_order


@asynccontextmanager
async def ready(url, turns):
    async def run():
        characters, start = 0, {"messages": [{"role": "user", "content": PROMPT}]}
        async for chunk, details in agent.astream(start, {"recursion_limit": 2 * turns + 1}, stream_mode="messages"):
            if details["langgraph_node"] == "model":
                characters += len(chunk.content)
        return characters

    async with DefaultAioHttpClient() as client:
        model = ChatOpenAI(model=MODEL, base_url=url, stream_usage=True, http_async_client=client)
        agent = create_agent(model, [find_order], system_prompt=INSTRUCTIONS)
        yield run
