"""The same loop on aiohttp, which the SDK's README advises for concurrency. The frameworks get this client too."""

from contextlib import asynccontextmanager
from functools import partial

from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.contenders.sdk import run


def advised_client(url):
    return AsyncOpenAI(base_url=url, http_client=DefaultAioHttpClient())


@asynccontextmanager
async def ready(url, turns):
    async with advised_client(url) as client:
        yield partial(run, client)
