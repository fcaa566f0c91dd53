"""This library with its default settings: every agent under one ceiling, on the SQLite record."""

from contextlib import asynccontextmanager
from functools import partial

from benchmarks.work import INPUT_USD, INSTRUCTIONS, MODEL, OUTPUT_USD, PROMPT, find_order
from orchestrator import Agent, Finished, Orchestrator, TextDelta
from orchestrator.home import find_home
from orchestrator.pricing.signing import sign_card

ROOMY_USD = "100000"


def sign(url):
    prices = {"input": INPUT_USD, "output": OUTPUT_USD, "cache_read": "0.50", "cache_write": INPUT_USD}
    sign_card(find_home(None), f"openai-chat:{MODEL}", base_url=url, context_window=1_000_000, **prices)


def make_agent(url, model=MODEL, **options):
    return Agent(f"openai-chat:{model}", base_url=url, instructions=INSTRUCTIONS, tools=[find_order], **options)


@asynccontextmanager
async def ready(url, turns):
    sign(url)
    async with Orchestrator() as orch:
        root = await orch.start(make_agent(url), max_usd=ROOMY_USD)
        yield partial(run, root)
        assert (await root.cost()).status == "known"


async def run(root):
    characters = 0
    async with (await root.spawn()).stream(PROMPT) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                characters += len(event.text)
            elif isinstance(event, Finished):
                event.result.raise_for_outcome()
    return characters
