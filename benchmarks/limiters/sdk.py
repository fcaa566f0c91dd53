from contextlib import asynccontextmanager
from functools import partial

import agentbudget

from benchmarks.contenders.sdk import run
from benchmarks.contenders.sdk_aiohttp import advised_client
from benchmarks.safety import AGENTS, ATTEMPTS, LIMIT_USD, OUTPUT_CAP_TOKENS, TURNS
from benchmarks.work import INPUT_USD, OUTPUT_USD

_DEAREST_REQUEST_USD = (3000 * INPUT_USD + OUTPUT_CAP_TOKENS * OUTPUT_USD) / 10**6


@asynccontextmanager
async def no_limit(url, model):
    async def reported_usd():
        return None

    async with advised_client(url) as client:
        yield partial(run, client, model, max_tokens=OUTPUT_CAP_TOKENS), (), reported_usd


@asynccontextmanager
async def agent_budget(url, model):
    """Its drop-in mode, with `would_exceed` before every request."""

    def check():
        if session.would_exceed(_DEAREST_REQUEST_USD):
            raise agentbudget.BudgetExhausted(LIMIT_USD, session.spent)

    async def reported_usd():
        return session.spent

    # By default it takes ten calls to one model within a minute for a loop, and would stop these agents for that.
    session = agentbudget.init(LIMIT_USD, max_repeated_calls=AGENTS * TURNS * ATTEMPTS)
    try:
        async with advised_client(url) as client:
            agent = partial(run, client, model, check, max_tokens=OUTPUT_CAP_TOKENS)
            yield agent, agentbudget.BudgetExhausted, reported_usd
    finally:
        agentbudget.teardown()
